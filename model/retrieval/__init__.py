"""Find the stored texts that are most like a query."""
