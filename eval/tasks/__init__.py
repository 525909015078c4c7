"""One module for each evaluation: static, self-chat, decoding strategies, tuning and comparison."""
