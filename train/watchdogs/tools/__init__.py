"""The commands `cluster check`, `cluster diagnose` and `cluster drill`."""
