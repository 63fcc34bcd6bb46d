"""What a recorder noted about a training, besides its tensors. docs/recording.md describes the facts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorlib.core.run import Run

Facts = Mapping[str, Any]
Chain = list[Facts]


def _with_floats(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so the log holds them as text."""
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    return float(value) if value in ("nan", "inf", "-inf") else value


@dataclass(frozen=True)
class Parameter:
    """A trainable one, at one audit. Sizes are roots of mean squares."""

    name: str
    count: int
    size: float
    first_size: float
    moved: float  # From where it was first seen.
    held_by: list[int] | None  # The places of its optimizer and of its group in that.
    gradient: float | None = None
    update: float | None = None
    uphill: float | None = None  # The cosine of its update and its gradient.
    stuck: float | None = None
    dtype: str = "float32"
    is_matrix: bool = False
    is_evaluating: bool = False


@dataclass(frozen=True, eq=False)
class Audit:
    step: int
    facts: Facts

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        known = Parameter.__dataclass_fields__
        return {
            name: Parameter(name, **{key: value for key, value in row.items() if key in known})
            for name, row in self.facts["parameters"].items()
        }

    @property
    def optimizers(self) -> list[Facts]:
        return list(self.facts["optimizers"])

    def group_of(self, parameter: Parameter) -> Facts:
        if parameter.held_by is None:
            return {}
        optimizer = self.optimizers[parameter.held_by[0]]
        return {
            "class": optimizer["class"],
            "source": optimizer.get("source"),
            **optimizer["groups"][parameter.held_by[1]],
        }

    @cached_property
    def update_ratios(self) -> dict[str, float]:
        """Each updated weight's change in this step, over its size. One that began at zero has nothing to go by."""
        weights = [one for one in self.parameters.values() if one.update and one.first_size and one.size]
        chosen = [one for one in weights if one.is_matrix] or weights
        return {one.name: ratio for one in chosen if math.isfinite(ratio := (one.update or 0) / one.size)}

    @property
    def update_ratio(self) -> float:
        return float(np.median(list(self.update_ratios.values()))) if self.update_ratios else 0.0


def _is_weighted(chain: Chain) -> bool:
    operations = [link["operation"] for link in chain]
    for at, link in enumerate(chain):
        weighs = link["operation"] == "mul" and link.get("is_alone") and {"gather", "index"} & set(operations[at + 1 :])
        # An episode's terms may be weighted one by one, and then joined.
        if weighs and (not link["sign"] or {"cat", "stack"} & set(operations[:at])):
            return True
    return False


class Training:
    """That of one worker: by default, the first."""

    def __init__(self, run: Run, worker: str | None = None) -> None:
        self._run = run
        self.worker = worker or next(iter(sorted(log.worker for log in run.logs if not log.prefix)), None)
        self._facts = run.all_facts(self.worker)
        self._curves: dict[str, dict[int, float]] = {}

    def noted(self, key: str, mode: str = "train") -> Iterator[tuple[int, Any]]:
        for (own_mode, step), facts in self._facts.items():
            if own_mode == mode and key in facts:
                yield step, _with_floats(facts[key])

    @cached_property
    def audits(self) -> list[Audit]:
        return [Audit(step, facts) for step, facts in self.noted("audit")]

    @cached_property
    def latest(self) -> Audit | None:
        """How things stood at the end, or else at the last audit."""
        if not self.audits:
            return None
        last = self.audits[-1]
        for step, ending in self.noted("ending"):
            if step >= last.step:
                rows = {
                    name: row | ending["parameters"].get(name, {}) for name, row in last.facts["parameters"].items()
                }
                return Audit(step if ending["parameters"] else last.step, {**last.facts, **ending, "parameters": rows})
        return last

    @cached_property
    def evaluation_passes(self) -> list[tuple[int, Facts]]:
        return [
            (step, _with_floats(look))
            for (mode, step), facts in self._facts.items()
            for key, look in facts.items()
            if mode == "eval" and key.startswith("pass/")
        ]

    def probed(self, key: str) -> list[tuple[int, Facts]]:
        """The probes of single calls that have this key."""
        probes = ((audit.step, audit.facts.get("probes", {})) for audit in self.audits)
        return [(step, call) for step, own in probes for call in own.get("calls", ()) if key in call]

    @cached_property
    def forms(self) -> list[tuple[int, list[Chain]]]:
        return [(audit.step, audit.facts["loss_form"]) for audit in self.audits if audit.facts.get("loss_form")]

    @cached_property
    def has_rivals(self) -> bool:
        """Whether several optimizers follow losses of their own, as in a GAN or an actor and its critic."""
        return self.latest is not None and self.latest.facts["totals"].get("turns", 0) >= 3

    @cached_property
    def is_weighted_by_rewards(self) -> bool:
        """Whether log-probabilities are multiplied by numbers that are neither masks nor labels."""
        return any(_is_weighted(chain) for _, chains in self.forms for chain in chains)

    def curve(self, name: str) -> Mapping[int, float]:
        if name not in self._curves:
            logs = (log for log in self._run.logs if log.worker == self.worker and not log.prefix)
            self._curves[name] = next((dict(log.curve("train", name).points()) for log in logs), {})
        return self._curves[name]
