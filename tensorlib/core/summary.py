"""A tensor's statistics."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.display import Displayed

_HARMLESS = np.zeros(0, np.int64)


def _no_numbers() -> Array:
    return _HARMLESS


@dataclass(frozen=True, slots=True, eq=False)
class Summary(Displayed):
    """Statistics of every value of a tensor. Min, max, mean, std and the histogram cover the finite ones."""

    count: int
    nan: int
    posinf: int
    neginf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    counts: Array = field(default_factory=_no_numbers, repr=False)
    edges: Array = field(default_factory=_no_numbers, repr=False)
    mean_abs: float | None = field(default=None, repr=False)
    norm: float | None = field(default=None, repr=False)
    integer: bool = field(default=False, repr=False)  # Of an integer type.
    counted: bool = field(default=True, repr=False)  # False where a file kept figures but not these counts.
    # How many values share each pattern of 16 leading float64 bits: a histogram on edges that never move.
    sketch_keys: Array = field(default_factory=_no_numbers, repr=False)
    sketch_counts: Array = field(default_factory=_no_numbers, repr=False)

    def bare(self) -> Summary:
        """Without the histograms."""
        nothing = _no_numbers()
        return replace(self, counts=nothing, edges=nothing, sketch_keys=nothing, sketch_counts=nothing)

    @property
    def non_finite(self) -> int:
        return self.nan + self.posinf + self.neginf

    @property
    def finite(self) -> int:
        return self.count - self.non_finite

    @property
    def max_abs(self) -> float | None:
        return None if self.min is None or self.max is None else max(abs(self.min), abs(self.max))


class Summaries(Displayed, list[Summary]):
    """One for each channel."""

    def __repr__(self) -> str:
        return self._as_text()
