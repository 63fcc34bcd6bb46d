"""Numbers that a run kept at every step, apart from its saved tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Logged:
    values: Mapping[tuple[str, str], Mapping[int, float]]  # By mode and name, and then by step.
    facts: Mapping[tuple[str, int], Mapping[str, Any]]  # By mode and step.
    # The log's own names for what the recorder calls loss, gradient_norm and learning_rate, by mode and that name.
    aliases: Mapping[tuple[str, str], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Log:
    """One worker's. It is parsed on first use."""

    worker: str  # Empty for a log that a training framework wrote.
    load: Callable[[], Logged]
    prefix: str = ""  # What comes before its names, where it is part of a larger run.

    def names(self) -> list[tuple[str, str]]:
        """Each mode and name that it has a curve of."""
        return [(mode, self.prefix + name) for mode, name in self.load().values]

    def own_name(self, mode: str, name: str) -> str:
        bare = name.removeprefix(self.prefix)
        return self.prefix + self.load().aliases.get((mode, bare), bare)

    def curve(self, mode: str, name: str) -> Mapping[int, float]:
        if not name.startswith(self.prefix):
            return {}
        return self.load().values.get((mode, self.own_name(mode, name).removeprefix(self.prefix)), {})
