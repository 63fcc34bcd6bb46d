"""Opens whatever the user points at. Nothing outside this package knows a file format."""
