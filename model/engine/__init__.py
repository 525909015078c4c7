"""The decoding engine: continuous batching over one shared cache, for every strategy."""
