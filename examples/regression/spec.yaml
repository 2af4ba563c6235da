# yaml-language-server: $schema=../../configs/schema.json
# Fails if retrieval is more than a point worse than the committed baseline. Try it with
# target.params.top_k=1. To accept a change, run with baseline=null and then:
#   evalpipe baseline regression examples/regression/baseline.json
name: regression
dataset: datasets/support.jsonl
target:
  run_fn: examples.rag:answer
  params: {corpus: datasets/help_centre.jsonl}
evaluators:
  recall_at_k:
    inputs: {retrieved_ids: "output.passages[*].id"}
baseline: baseline.json
gates:
  recall_at_k: {max_drop: 0.01}
