"""The ways in which a record can hold a conversation."""
