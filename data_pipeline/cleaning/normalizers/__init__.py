"""Rules that change text."""
