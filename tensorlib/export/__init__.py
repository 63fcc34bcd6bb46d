"""Writes pictures, tables, arrays and reports."""
