"""The `tensorloupe` command."""

from tensorlib.cli.command import main

__all__ = ["main"]
