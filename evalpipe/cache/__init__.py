"""What is reused: fingerprints, keys and segments."""
