"""The chat page and the rating page."""
