"""Text as NumPy arrays, so that a rule can check a whole shard without a Python loop."""
