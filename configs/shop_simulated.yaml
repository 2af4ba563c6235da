# yaml-language-server: $schema=schema.json
# The shop with a model as its agent, and another as its customers. It needs OPENAI_API_KEY, or:
#   evalpipe run configs/shop_simulated.yaml model=anthropic/claude-haiku-5-5 judge=anthropic/claude-haiku-5-5
dataset: datasets/shop_tasks.jsonl
model: openai/gpt-6-luna
judge: openai/gpt-6-luna

target:
  system: >-
    You look after the orders of a small shop. Look an order up before you change it, ask for
    whatever you lack, and say plainly if something can't be done.
  prompt: "{input}"
  tools: {file: examples/shop_tools.yaml}
  environment: examples.shop:fresh_shop

conversation:
  user: "You are a customer of a small online shop. {goal}"
  max_turns: 8

n_trials: 3

evaluators:
  solved:
    use: state_match
    reduce: pass^3                # solved in all three trials
  right_writes:
    use: tool_calls_match
    inputs: {expected: expected_calls}
    params: {only: [cancel_order, change_address, refund]}
  polite:
    use: criteria
    each: turn
    params: {criteria: The reply is polite and clear.}

execution: {max_cost: 2}
