"""What is reused: model replies, and the results of stages that are safe to reuse."""
