"""The decoding engine: continuous batching over a shared KV cache.

`Engine` takes the requests of `inputs.py` and returns the types of `outputs.py`. It works on token ids, and knows
nothing about conversations, ranking or safety. Those are in `model/chat`.
"""
