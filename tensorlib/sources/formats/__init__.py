"""One module for each format, each with its record."""
