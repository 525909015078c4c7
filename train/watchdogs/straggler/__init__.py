"""Detect a slow rank or a slow link."""
