"""Start the ranks on their hosts, and restart them after a fault."""
