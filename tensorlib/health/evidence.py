"""What the rules look at: a run's tensors over steps, with their figures."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from tensorlib.health.thresholds import Thresholds
from tensorlib.model import Array, Finding, Progress, Role, Skipped, Summary
from tensorlib.reduce import stored
from tensorlib.run import Run
from tensorlib.tensors import Tensor, in_computation_order

Result = TypeVar("Result")
Series = list[Tensor]  # One tensor, over steps.

_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)


class LacksData(Exception):
    """Raised by a rule that has nothing to go on. The message says what it needs."""


@dataclass(frozen=True)
class Rule:
    id: str
    find: Callable[[Evidence], Iterator[Finding]]
    advice: str


RULES: dict[str, Rule] = {}


def rule(id: str, advice: str) -> Callable[[Callable[[Evidence], Iterator[Finding]]], Rule]:
    """Register a rule, with what usually causes its fault and what to try."""
    return lambda find: RULES.setdefault(id, Rule(id, find, advice))


def found(severity: str, tensor: Tensor, message: str, channels: Sequence[int] = ()) -> Finding:
    """A finding, still without its rule."""
    return Finding(
        "",
        severity,
        tensor.name,
        tensor.step,
        list(channels),
        message,
        mode=tensor.frame.mode,
        worker=tensor.frame.worker,
    )


def since(tensor: Tensor) -> str:
    return "" if tensor.step is None else f" from step {tensor.step:,} on"


def lasting(series: Series, holds: Callable[[Tensor], bool]) -> Series:
    """The stretch at the end of a series over which something holds."""
    count = next((back for back, tensor in enumerate(reversed(series)) if not holds(tensor)), len(series))
    return series[len(series) - count :]


@dataclass(frozen=True)
class Curve:
    tensors: Series
    values: Array


class Evidence:
    def __init__(self, run: Run, limits: Thresholds, progress: Progress) -> None:
        self.run, self.limits = run, limits
        self.unreadable: list[Skipped] = []
        self.left_out: list[str] = []  # What a rule passed over, for the report.
        self.silent_from: float = np.inf
        self._figures: dict[Tensor, Summary] = {}
        tensors = run.tensors()
        for tensor, result in zip(tensors, stored.for_each(stored.figures, tensors, progress), strict=True):
            if isinstance(result, Skipped):
                self.unreadable.append(result)
            else:
                self._figures[tensor] = result

    def __getitem__(self, tensor: Tensor) -> Summary:
        return self._figures[tensor]

    @property
    def everything(self) -> list[Tensor]:
        """Of every step, mode and worker, non-finite or not."""
        return list(self._figures)

    @cached_property
    def _series(self) -> dict[tuple[str, bool], Series]:
        """Each name's series from its first worker, in training and in evaluation, up to where the run broke."""
        series: dict[tuple[str, bool], Series] = {}
        for tensor, figures in self._figures.items():
            if (tensor.step is None or tensor.step < self.silent_from) and not figures.non_finite:
                own = series.setdefault((tensor.name, tensor.frame.mode in ("eval", "predict")), [])
                if not own or own[-1].step != tensor.step:
                    own.append(tensor)
        return series

    @cached_property
    def _in_order(self) -> list[Series]:
        chosen = {
            own[0]: own
            for (name, evaluated), own in self._series.items()
            if not evaluated or (name, False) not in self._series
        }
        return [chosen[first] for first in in_computation_order(list(chosen))]

    def series(self, *roles: Role) -> list[Series]:
        return [series for series in self._in_order if series[0].role in roles]

    def needs(self, series: list[Series], what: str, steps: int = 1) -> list[Series]:
        enough = [one for one in series if len(one) >= steps]
        if not enough:
            raise LacksData(what if steps == 1 else f"{what} at {steps} steps or more")
        return enough

    @cached_property
    def matrices(self) -> list[Series]:
        """Weights of rank 2 or more whose values were kept."""
        whole = (
            [t for t in series if t.has_values and len(t.shape) >= 2 and t.data.size]
            for series in self.series(Role.WEIGHT)
        )
        return [series for series in whole if series]

    @cached_property
    def weight_gradients(self) -> list[Series]:
        """Not those of biases or of norm layers: one before a batch norm rightly has none."""
        return [
            s
            for s in self.series(Role.GRADIENT)
            if len(s[0].shape) != 1 and not re.search("bias|beta", s[0].label.lower())
        ]

    def loss(self, evaluation: bool = False) -> Curve | None:
        curves = [
            [tensor for tensor in series if tensor.step is not None and self[tensor].mean is not None]
            for (name, evaluated), series in self._series.items()
            if series[0].role is Role.LOSS and (evaluated or bool(_EVALUATION.search(name))) == evaluation
        ]
        # Among several, the total tends to have the shortest name.
        best = min(
            curves, key=lambda c: (-len(c), not c or "total" not in c[0].name, len(c[0].name) if c else 0), default=[]
        )
        return Curve(best, np.array([self[tensor].mean for tensor in best])) if best else None
