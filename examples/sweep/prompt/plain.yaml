# @package _global_
target:
  prompt: "{input} Reply with the number alone."
