"""Detect silent data corruption."""
