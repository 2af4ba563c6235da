# yaml-language-server: $schema=schema.json
dataset: datasets/support.jsonl
model: null                       # set one, such as openai/gpt-6-luna, to generate the answers
target:
  run_fn: examples.rag:answer
  params: {corpus: datasets/help_centre.jsonl, top_k: 3, model: "${model}"}
evaluators:
  recall_at_k:
    inputs: {retrieved_ids: "output.passages[*].id"}
  mrr:
    inputs: {retrieved_ids: "output.passages[*].id"}
  has_answer:
    use: contains
    inputs: {output: output.answer}
    params: {ignore_case: true}
  token_f1:
    inputs: {output: output.answer}
gates:
  recall_at_k: {min: 0.9}
  has_answer: {min: 0.6}
