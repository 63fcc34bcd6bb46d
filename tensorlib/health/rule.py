"""The declaration of a rule, and helpers that build its findings."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum, auto
from typing import Any

from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, number, plural
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import Finding
from tensorlib.health.loss_curve import LossCurve
from tensorlib.health.measurement import Measurement
from tensorlib.health.proofs import Prove


class Stage(IntEnum):
    """The stage of training in which a fault lies. Each is a folder of rules, and earlier stages rank first."""

    STORAGE = auto()
    DATA = auto()
    LEAKAGE = auto()
    FORWARD = auto()
    LOSS = auto()
    BACKWARD = auto()
    UPDATE = auto()
    CHECKPOINTS = auto()
    SWEEP = auto()
    EVALUATION = auto()
    LAYERS = auto()
    CONVERGENCE = auto()
    STRUCTURE = auto()


class Area(StrEnum):
    """The six stages that a verdict goes by, each of which covers some of the finer ones."""

    DATA = "data"
    MODEL = "model"
    LOSS = "loss"
    UPDATE = "update"
    EVALUATION = "evaluation"
    CHECKPOINTS = "checkpoints"


_AREAS = {
    **dict.fromkeys([Stage.DATA, Stage.LEAKAGE], Area.DATA),
    **dict.fromkeys([Stage.FORWARD, Stage.LAYERS, Stage.STRUCTURE], Area.MODEL),
    **dict.fromkeys([Stage.LOSS, Stage.CONVERGENCE], Area.LOSS),
    **dict.fromkeys([Stage.BACKWARD, Stage.UPDATE, Stage.SWEEP], Area.UPDATE),
    **dict.fromkeys([Stage.STORAGE, Stage.CHECKPOINTS], Area.CHECKPOINTS),
    Stage.EVALUATION: Area.EVALUATION,
}


class RuleKind(StrEnum):
    CAUSE = "cause"  # A mistake that can be fixed in one place.
    MECHANISM = "mechanism"  # Something that has gone wrong inside the network.
    OUTCOME = "outcome"  # Something that the loss does.


@dataclass(frozen=True)
class NotJudged:
    """A rule yields this in place of a finding for what it applies to but did not judge."""

    what: str


Find = Callable[[Evidence], Iterator[Measurement | NotJudged]]


@dataclass(frozen=True)
class Rule:
    id: str
    kind: RuleKind
    title: str  # The fault in a few words, as a clause.
    signal: str  # The name of the one number that it measures, which leads the evidence of its findings.
    stage: Stage
    find: Find
    advice: str  # What to try, where a finding has nothing more particular to say.
    proof: Prove  # The figure that holds the fault.
    thresholds: tuple[Threshold, ...]
    area: Area

    @property
    def description(self) -> list[str]:
        """Return the paragraphs of its function's docstring: what it measures, and when it fires."""
        return [" ".join(paragraph.split()) for paragraph in (self.find.__doc__ or "").split("\n\n")]

    def finding_of(self, measurement: Measurement) -> Finding:
        finding = measurement.finding
        numbers = {self.signal: measurement.value} | finding.evidence
        return replace(
            finding,
            rule=self.id,
            kind=self.kind.value,
            stage=finding.stage or self.area.value,
            advice=finding.advice or self.advice,
            evidence={
                name: value if isinstance(value, int) else float(value)
                for name, value in numbers.items()
                if value is not None and math.isfinite(value)
            },
        )


def rule(
    id: str,
    kind: RuleKind,
    title: str,
    *,
    signal: str,
    advice: str = "",
    proof: Prove,
    thresholds: tuple[Threshold, ...] = (),
    area: Area | None = None,
) -> Callable[[Find], Rule]:
    """Makes a rule of the function beneath it. The rule's stage is the folder that its module lies in."""

    def declared(find: Find) -> Rule:
        stage = Stage[find.__module__.split(".")[-2].upper()]
        return Rule(id, kind, title, signal, stage, find, advice, proof, thresholds, area or _AREAS[stage])

    return declared


def tensor_finding(
    severity: str, tensor: Tensor, message: str, channels: Sequence[int] = (), **details: Any
) -> Finding:
    """Build a finding about a saved tensor. The checker fills in the rule's id."""
    details |= {"mode": tensor.frame.mode, "worker": tensor.frame.worker}
    return Finding("", severity, tensor.name, tensor.step, list(channels), message, **details)


def warning(
    name: str, step: int | None, message: str, advice: str, severity: str = "warning", **details: Any
) -> Finding:
    """Build a finding about the training, at a step that may not have been saved."""
    return Finding("", severity, name, step, [], message, advice=advice, **details)


def merged(measurements: Sequence[Measurement], noun: str) -> Iterator[Measurement]:
    """Merge measurements of several tensors into one, which keeps the value and the message of the earliest."""
    if measurements:
        first, *rest = sorted(measurements, key=lambda measurement: measurement.finding.step or 0)
        others = [measurement.finding.name for measurement in rest]
        likewise = f" Likewise {plural(len(others), f'more {noun}')}: {listing(others, 3)}." if others else ""
        yield first.with_finding(message=first.finding.message + likewise, others=others)


def parameters_text(names: Sequence[str]) -> str:
    """Describe parameters briefly, as in "head.weight and head.bias" or "272 parameters of base_model"."""
    if len(names) <= 2:
        return " and ".join(names)
    shared = ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names]))  # noqa: RUF071
    return f"{len(names):,} parameters" + (f" of {shared}" if shared else f" ({listing(names, 2)})")


def high_start_text(loss: LossCurve | None) -> str:
    if loss is None or not loss.starts_high:
        return ""
    return f" The first loss is {number(loss.first, 3)}, where chance is {number(loss.chance, 3)}."


def rate_text(rate: float | None) -> str:
    return "The learning rate" if rate is None else f"The learning rate of {number(rate, 3)}"


def since(tensor: Tensor) -> str:
    return "" if tensor.step is None else f" from step {tensor.step:,} on"
