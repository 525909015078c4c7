"""What can be evaluated: a local model, an endpoint or a file of replies."""
