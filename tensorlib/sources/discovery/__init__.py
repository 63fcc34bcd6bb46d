"""Tells what files are, and makes one run of them."""
