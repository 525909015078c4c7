"""Name the rank that hung, lagged or miscalculated, and recover without a person."""
