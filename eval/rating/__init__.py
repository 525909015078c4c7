"""Ratings by people and by a judge model: the form, the store and the report."""
