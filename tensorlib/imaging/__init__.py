"""Turns values into pictures, for the pages and the exports alike."""
