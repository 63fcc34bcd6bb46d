"""Matrices whose rows are items."""
