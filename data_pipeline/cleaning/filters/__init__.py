"""Rules that drop a turn or a conversation, with a reason."""
