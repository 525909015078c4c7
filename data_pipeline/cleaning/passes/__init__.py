"""The four passes over the shards. pipeline.py runs them in this order: prepare, count, filter, write."""
