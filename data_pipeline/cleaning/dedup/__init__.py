"""Deduplication over the whole corpus: exact duplicates, near duplicates, and leaks of test data into training."""
