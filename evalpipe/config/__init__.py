"""The spec: its models, Hydra composition, and names to objects."""
