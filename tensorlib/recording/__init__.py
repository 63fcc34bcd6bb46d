"""Writes recordings, with NumPy alone. docs/recording.md describes the format."""
