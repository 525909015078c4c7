"""Model folders: find, load and save them."""
