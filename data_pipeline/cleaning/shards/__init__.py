"""The files that one pass over the shards leaves for the next."""
