"""What a rule declares, and the words that rules share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import Finding
from tensorlib.health.proofs import Prove

# The rules whose faults follow when gradients don't arrive, and when values grow out of bounds.
NO_GRADIENT = ("all-zero", "vanishing-gradient")
STARVED = (*NO_GRADIENT, "update-ratio", "loss-stalled", "precision")
BLOWN_UP = (
    *("loss-diverged", "exploding-gradient", "dead-units", "saturated", "outliers", "low-rank"),
    *("duplicate-channels", "dead-channels", "overfit", *STARVED),
)


class RuleKind(StrEnum):
    CAUSE = "cause"  # A mistake that can be mended in one place.
    MECHANISM = "mechanism"  # Something that has gone wrong inside the network.
    OUTCOME = "outcome"  # Something that the loss does.


@dataclass(frozen=True)
class PassedOver:
    """A rule yields this in place of a finding for what it applies to but did not judge."""

    what: str


Find = Callable[[Evidence], Iterator[Finding | PassedOver]]


@dataclass(frozen=True)
class Rule:
    id: str
    kind: RuleKind
    priority: int  # Of two findings at one step, that of the lower number is taken for the cause.
    find: Find
    advice: str  # What usually causes the fault, and what to try.
    proof: Prove  # The figure that holds the fault.
    thresholds: tuple[Threshold, ...]
    explains: tuple[str, ...]  # The rules whose faults this one's can bring about later on.
    explained_in_layer_by: tuple[str, ...]  # The rules whose fault in the same layer accounts for this one's.
    shows_before_its_cause: bool


def rule(
    id: str,
    kind: RuleKind,
    *,
    priority: int,
    advice: str,
    proof: Prove,
    thresholds: tuple[Threshold, ...] = (),
    explains: tuple[str, ...] = (),
    explained_in_layer_by: tuple[str, ...] = (),
    shows_before_its_cause: bool = False,
) -> Callable[[Find], Rule]:
    """Makes a rule of the function beneath it."""
    return lambda find: Rule(
        id, kind, priority, find, advice, proof, thresholds, explains, explained_in_layer_by, shows_before_its_cause
    )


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
