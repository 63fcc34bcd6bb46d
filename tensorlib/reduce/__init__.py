"""Reductions: exact figures over every value of a tensor, read in bounded pieces."""
