"""Starts the app from the command."""

from collections.abc import Sequence
from pathlib import Path

from tensorlib.ui import internals


def launch(flags: Sequence[str], paths: Sequence[str]) -> None:
    package = Path(__file__).parents[1]
    checkout = package.parent
    is_checkout = (checkout / "app.py").exists() and (checkout / "pyproject.toml").exists()
    script = checkout / "app.py" if is_checkout else package / "_app" / "app.py"
    internals.run([str(script), *flags, "--", *paths])
