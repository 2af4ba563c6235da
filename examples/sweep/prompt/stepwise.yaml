# @package _global_
target:
  prompt: "{input} Work it out step by step, and end with the number."
