# yaml-language-server: $schema=../../configs/schema.json
# Two prompts, from the config group in prompt/, against two models. It needs their keys:
#   evalpipe run examples/sweep/spec.yaml prompt=plain,stepwise model=openai/gpt-6-luna,anthropic/claude-haiku-5-5
defaults: [{prompt: plain}, _self_]

name: sums
dataset:
  - {input: "A plan costs $8 a month. What is a year, less 20 percent?", expected: 76.8}
  - {input: "Seven members pay $14 each. What does the team pay?", expected: 98}
  - {input: "At 600 requests a minute, how many fit in a day?", expected: 864000}
model: openai/gpt-6-luna
n_trials: 3
evaluators: [numeric_match, tokens]
