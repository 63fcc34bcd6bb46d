"""A callback for each training framework."""

from tensorlib.lazy import integration as __getattr__

__all__ = ["__getattr__"]
