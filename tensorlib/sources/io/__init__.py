"""Bytes and arrays, read in bounded pieces from disk, memory, archives and object storage."""
