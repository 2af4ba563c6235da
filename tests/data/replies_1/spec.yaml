dataset: [{input: one, expected: "11"}, {input: two, expected: "22"}]
models: {m: {name: hosted_vllm/m, api_base: "http://127.0.0.1:18099/v1", version: 1}}
target: app:answer
evaluators: [exact_match]
