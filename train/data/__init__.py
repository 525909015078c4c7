"""From corpora to batches: mixing, tokenizing and packing."""
