"""The losses that a run can train on."""
