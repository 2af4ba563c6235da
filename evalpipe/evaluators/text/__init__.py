"""Code metrics of text."""
