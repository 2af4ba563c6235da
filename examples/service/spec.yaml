# yaml-language-server: $schema=../../configs/schema.json
# Tests a running service. Set SERVICE_URL and SERVICE_TOKEN in the environment or in .env.
name: service
dataset: datasets/support.jsonl
target:
  http:
    url: ${oc.env:SERVICE_URL}/ask
    headers: {Authorization: "Bearer ${oc.env:SERVICE_TOKEN}"}
    body: {question: "{input}"}
    output: reply.text
  concurrency: 4
evaluators:
  contains: {params: {ignore_case: true}}
  latency: {aggregate: [p95, median]}
gates:
  latency: {max: 2}
