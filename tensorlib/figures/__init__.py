"""Figures as values, the functions that build them, and their renderers."""
