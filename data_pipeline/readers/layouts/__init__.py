"""Layouts: the ways in which a record can hold a conversation. `registry.py` lists them, and says how to add one."""
