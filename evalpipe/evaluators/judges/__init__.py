"""The LLM judges: their catalog, strategies, prompts, and the parsing of their replies."""
