"""Work out a file's container, layout and spacing from its content."""
