"""The PanGu-α network, and the conversion of its published weights."""
