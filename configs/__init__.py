"""Packaged training recipes, which `--config NAME` finds."""
