"""What a check reports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is wrong, or worth knowing."""

    rule: str
    severity: str  # "error", "warning" or "note".
    name: str
    step: int | None
    channels: list[int]
    message: str
    cause: int | None = None  # The index of the finding that explains this one.
    advice: str = ""
    mode: str | None = None
    worker: str | None = None
    source: str | None = None  # The line of the user's code, as file.py:34, where a recording knows it.
