name: spec
dataset:
  name: questions
evaluators:
  exact_match:
    use: exact_match
  corpus_chrf:
    use: corpus_chrf
