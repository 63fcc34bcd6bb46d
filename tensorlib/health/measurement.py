"""A value of a rule's one signal, and the choice among several."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from tensorlib.health.finding import Finding

MORE_THAN_HALF = math.nextafter(0.5, 1)
TINY = 1e-30  # As a divisor in place of 0, it keeps a signal finite.


class Measurement(NamedTuple):
    value: float
    finding: Finding  # What to say of that value.
    least: float = -math.inf  # Healthy trainings come up to this by the same evidence, so a lower value means nothing.

    @property
    def is_below_least(self) -> bool:
        return self.value < self.least

    def with_finding(self, **changes: Any) -> "Measurement":
        return self._replace(finding=replace(self.finding, **changes))


def first_fault(measurements: Iterable[Measurement | None], warns_from: float = 0) -> list[Measurement]:
    """Of a signal that is 0 where all is well, keep the first warning, or else the first note."""
    notes = []
    for measurement in filter(None, measurements):
        if measurement.value > 0 and not measurement.is_below_least:
            if measurement.value < warns_from and measurement.finding.severity == "warning":
                measurement = measurement.with_finding(severity="note")
            if measurement.finding.severity != "note":
                return [measurement]
            notes.append(measurement)
    return notes[:1]


def share_of(flags: Iterable[object]) -> float:
    """Return the share of the flags that are true, or 0 if there are none."""
    truths = list(map(bool, flags))
    return sum(truths) / max(len(truths), 1)
