"""Tables, pages and comparisons of finished evaluations."""
