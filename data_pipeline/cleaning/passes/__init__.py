"""The passes over the shards, which pipeline.py runs in order."""
