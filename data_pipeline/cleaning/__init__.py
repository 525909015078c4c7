"""Rules, and the passes that apply them to a corpus shard by shard."""
