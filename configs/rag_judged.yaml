# yaml-language-server: $schema=schema.json
# rag.yaml, with generated answers and LLM judges. It needs OPENAI_API_KEY, or other models:
#   evalpipe run configs/rag_judged.yaml model=ollama_chat/llama3.2 judge=anthropic/claude-haiku-5-5
defaults: [rag, _self_]

model: openai/gpt-6-luna
judge: openai/gpt-6-luna
evaluators:
  correctness:
    inputs: {output: output.answer}
  faithfulness:
    inputs: {output: output.answer, context: "output.passages[*].text"}
  plain_words:
    use: classifier
    inputs: {output: output.answer}
    params:
      prompt: |
        Would a customer who is not technical understand this reply from a help desk?
        <reply>{output}</reply>
      choices: {yes: 1, no: 0}
group_by: [topic]
gates:
  faithfulness: {min: 0.8}
