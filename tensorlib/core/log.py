"""Numbers that a run kept at every step, apart from its saved tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Logged:
    values: Mapping[tuple[str, str], Mapping[int, float]]  # By mode and name, and then by step.
    facts: Mapping[tuple[str, int], Mapping[str, Any]]  # By mode and step.


@dataclass(frozen=True)
class Log:
    """One worker's. It is parsed on first use."""

    worker: str
    load: Callable[[], Logged]
    prefix: str = ""  # What comes before its names, where it is part of a larger run.

    def names(self) -> list[tuple[str, str]]:
        """Each mode and name that it has a curve of."""
        return [(mode, self.prefix + name) for mode, name in self.load().values]

    def curve(self, mode: str, name: str) -> Mapping[int, float]:
        return (
            self.load().values.get((mode, name.removeprefix(self.prefix)), {}) if name.startswith(self.prefix) else {}
        )
