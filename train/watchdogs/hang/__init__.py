"""Detect a job that has stopped making progress, and name the rank that caused it."""
