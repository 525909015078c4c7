"""A model over HTTP and in the terminal."""
