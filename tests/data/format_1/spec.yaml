dataset: {name: questions}
evaluators: [exact_match, corpus_chrf]
