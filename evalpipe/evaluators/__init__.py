"""The built-in evaluators, by family."""
