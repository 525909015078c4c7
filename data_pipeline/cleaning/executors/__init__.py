"""Where the work on shards runs."""
