# yaml-language-server: $schema=schema.json
# An agent with tools and state, and scripted customers. Does it help to remember earlier turns?
#   evalpipe run configs/shop.yaml target.params.memory=1,5
dataset: datasets/shop_tasks.jsonl

target:
  run_fn: examples.shop:reply
  environment: examples.shop:fresh_shop
  params: {memory: 5}

conversation:
  turns: turns                    # the column of each customer's messages

evaluators:
  solved:
    use: state_match
  right_writes:
    use: tool_calls_match
    inputs: {expected: expected_calls}
    params: {only: [cancel_order, change_address, refund]}

group_by: [topic]
