"""Draws each kind of figure, once for each medium."""
