"""Metrics, and the evaluations built on them."""
