"""Executors run a function on every shard: in this process, in local worker processes, or on Ray."""
