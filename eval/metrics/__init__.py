"""Metrics and their confidence intervals. To add one, see registry.py, or self_chat.py for whole dialogues."""
