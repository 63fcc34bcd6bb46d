"""Detects workers whose replicas of one model diverge."""

import math
from collections.abc import Iterator

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import MissingData
from tensorlib.health.training import Training

_NOT_AVERAGED = (
    "Their gradients aren't averaged. Call the DistributedDataParallel wrapper rather than its .module, leave "
    "no_sync before the last backward, or all-reduce each grad in place."
)


@rule(
    "replicas-differ",
    RuleKind.CAUSE,
    "the workers' copies of the model drift apart",
    signal="differing_steps",
    proof=proofs.by("over-steps"),
)
def replicas_differ(evidence: Evidence) -> Iterator[Measurement]:
    """Count the compared steps at which the weights of one name differ across workers.

    Workers' copies of the weights differ. It needs weights of several workers.
    """
    copies: dict[int | None, dict[str, list[Tensor]]] = {}
    for tensor, summary in evidence.statistics.items():
        is_whole = not tensor.name.startswith("shards/") and not summary.non_finite
        if (
            tensor.role is Role.WEIGHT
            and tensor.frame.worker
            and is_whole
            and tensor.frame.mode in (None, "train", "global")
        ):
            copies.setdefault(tensor.step, {}).setdefault(tensor.name, []).append(tensor)
    shared = {
        step: [
            replicas
            for replicas in by_name.values()
            if len(replicas) > 1 and len({tensor.shape for tensor in replicas}) == 1
        ]
        for step, by_name in copies.items()
    }
    if not any(shared.values()):
        raise MissingData("the weights of several workers")
    differing = {
        step: [
            replicas
            for replicas in weights
            if not all(evidence.is_unchanged(replicas[0], tensor) for tensor in replicas[1:])
        ]
        for step, weights in shared.items()
        if weights
    }
    steps = list(differing)
    if not differing[steps[-1]]:
        yield from _differing_checksums(evidence, shared[steps[-1]][0], steps[-1] or 0)
    # A model that is split over workers has different weights under one name from the start, and keeps its norms alike.
    began_alike = not differing[steps[0]]
    if differing[steps[-1]] and (began_alike or len(differing[steps[-1]]) == len(shared[steps[-1]])):
        step = next(step for step in steps if differing[step])
        names, (first, other, *_) = [replicas[0].name for replicas in differing[steps[-1]]], differing[step][0]
        finding = warning(
            names[0],
            step,
            f"{len(names):,} of {plural(len(shared[steps[-1]]), 'weight')} differ between {first.frame.worker} and "
            f"{other.frame.worker}, {'by' if began_alike else 'already at'} step {step:,}. Each worker trains a model "
            "of its own.",
            _NOT_AVERAGED
            if began_alike
            else "Wrap the model in DistributedDataParallel, which starts all workers alike and averages gradients.",
            others=names[1:],
            basis=EXACT,
            evidence={"weights": len(names)},
        )
        yield Measurement(sum(map(bool, differing.values())), finding)


def _differing_checksums(evidence: Evidence, copies: list[Tensor], alike_at: int) -> Iterator[Measurement]:
    """Compare the workers' weight checksums, since a run may end before its second save."""
    first, other = (Training(evidence.run, tensor.frame.worker) for tensor in copies[:2])
    ours, theirs = (training.noted(lambda facts: facts.weight_checksum) for training in (first, other))
    checksums = {step: checksum for step, checksum in theirs if step > alike_at}
    steps = [step for step, checksum in ours if abs(checksums.get(step, math.nan) - checksum) > 0]
    if steps and steps[-1] == max(checksums):
        message = f"The weights of {first.worker} and {other.worker} differ from step {steps[0]:,} on."
        finding = warning(copies[0].name, steps[0], message, _NOT_AVERAGED, basis=EXACT)
        yield Measurement(len(steps), finding)
