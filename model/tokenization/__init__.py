"""Tokenizers, their training, and the chat format."""
