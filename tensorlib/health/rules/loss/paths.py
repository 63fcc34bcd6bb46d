"""Judges a loss by its autograd graph, or else by recomputing it from the saved output and target."""

from collections.abc import Callable
from typing import NamedTuple

from tensorlib.core.facts import LossPath
from tensorlib.core.tensor import Tensor
from tensorlib.health.evidence import Evidence
from tensorlib.health.tensor_statistics import RECORDING, MissingData

LINEAR_OPERATIONS = ("addmm", "mm", "bmm", "convolution")
REARRANGING = ("transpose", "permute", "t", "slice", "select")


class Match(NamedTuple):
    step: int
    path: LossPath  # The first that has the mistake.
    mistake: str
    share: float  # Of that step's paths from an output to the loss.


def judged_by_graph(evidence: Evidence, judge: Callable[[LossPath], str]) -> Match | None:
    for step, paths in evidence.training.loss_paths:
        if mistaken := [(path, mistake) for path in paths if (mistake := judge(path))]:
            return Match(step, *mistaken[0], len(mistaken) / len(paths))
    return None


def judged_by_values(evidence: Evidence, *mistakes: str) -> tuple[int, str, Tensor, Tensor] | None:
    """Without a recorded graph, return the step, mistake, output and target that reproduce the saved loss."""
    if evidence.training.loss_paths:
        return None
    known = [
        (step or 0, saved.mistake, saved.output, saved.target)
        for step, saved in evidence.saved_batches
        if saved.mistake is not None and saved.output and saved.target
    ]
    if not known:
        raise MissingData(f"{RECORDING}, or an output, a target and the loss that they give")
    # Every save whose loss is recognised must agree.
    return (known[0][0], *known[-1][1:]) if all(mistake in mistakes for _, mistake, _, _ in known) else None


def line_of(path: LossPath) -> str | None:
    return next((node.source for node in reversed(path) if node.source), None)
