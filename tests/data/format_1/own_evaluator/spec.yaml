dataset: [{input: a, expected: A}, {input: b, expected: B}]
target: app:answer
evaluators:
  same: app:same
  contains: {params: {ignore_case: true}, inputs: {output: output}}
  tone:
    use: classifier
    params: {prompt: "Polite? {output}", choices: {yes: 1.0, no: 0}}
judge: {name: hosted_vllm/m, api_base: "${oc.env:URL}", params: {top_p: 0.5}}
baseline: baseline.json
gates: {same: {max_drop: 0}, contains: {max_drop: 0}, tone: {max_drop: 0}}
