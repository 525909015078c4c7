"""Corpora in, clean dialogues out. Nothing here imports torch."""
