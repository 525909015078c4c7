"""Normalizers change a text and never drop it. registry.py lists them in the order in which they run."""
