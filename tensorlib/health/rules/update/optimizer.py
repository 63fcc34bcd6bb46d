"""Detects optimizer settings that don't suit the model."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.data import numpy_dtype
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, parameters_text, rule, warning
from tensorlib.health.tensor_statistics import RECORDING, MissingData
from tensorlib.semantics.name_hints import has_decoupled_weight_decay

LOST_SHARE = Threshold("lost_share", 0.2)

_HALF_DTYPES = ("float16", "bfloat16")
_SHRUNK_WITH_DECAY = 0.6  # Weights have shrunk if they keep under this share of their norm.
_SHRUNK_WITHOUT_DECAY = 0.3  # Without a known weight decay to blame, the limit is stricter.
_LEAST_DECAY_RATIO = 0.3  # The decay term must reach this share of the gradient term.
_LEAST_STEPS_UNCHANGED = 20
_LEAST_OPTIMIZERS = 4  # A training in stages has a few.


@rule(
    "weight-decay",
    RuleKind.CAUSE,
    "weight decay outweighs the gradients",
    signal="size_kept",
    proof=proofs.by("over-steps"),
)
def weight_decay(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the median weight's norm as a share of its initial norm.

    Weight decay is about as strong as the gradient, the weights shrink, and the loss stays high. It needs saved weights
    and loss.
    """
    latest = evidence.training.latest
    if latest and latest.parameters:
        kept = {
            name: stats.size / stats.first_size
            for name, stats in latest.parameters.items()
            if stats.is_matrix and stats.moved > 0 and stats.first_size
        }
    else:
        weights = evidence.needs(evidence.matrices, "weights", 2)
        kept = {
            series[0].name: (evidence[series[-1]].norm or 0) / norm
            for series in weights
            if (norm := evidence[series[0]].norm)
        }
    if not kept or evidence.outcome > Outcome.MEDIOCRE:
        return
    typical, name = float(np.median(list(kept.values()))), min(kept, key=kept.__getitem__)
    first = next((audit for audit in evidence.training.audits if name in audit.parameters), None)
    optimizer, decay = (first.optimizer_of(name), first.group_of(name).weight_decay) if first else (None, None)
    if typical > (_SHRUNK_WITH_DECAY if decay else _SHRUNK_WITHOUT_DECAY) or (
        decay and first and _decay_to_gradient_ratio(evidence, name) < _LEAST_DECAY_RATIO
    ):
        return
    setting = (
        f"A weight decay of {number(decay, 3)} outweighs the gradients"
        if decay
        else "Something pulls the weights to zero"
    )
    finding = warning(
        name,
        first.step if first else evidence.matrices[0][0].step,
        f"{setting}: the typical weight has shrunk to {number(100 * typical, 2)}% of its first size, and {name} to "
        f"{number(100 * kept[name], 2)}%, while the loss stays high.",
        "Lower the weight decay a hundredfold, or any penalty on the weights in the loss."
        + (
            " Adam adds it to the gradient, where a value meant for AdamW is far too large."
            if optimizer and optimizer.kind == "Adam"
            else ""
        ),
        source=optimizer.source if optimizer else None,
        evidence={"weight_decay": decay or None},
    )
    yield Measurement(typical, finding)


def _decay_to_gradient_ratio(evidence: Evidence, name: str) -> float:
    """Return the largest ratio of the weight decay term to the gradient term in a parameter's updates."""
    ratios = [0.0]
    for audit in evidence.training.audits:
        if (stats := audit.parameters.get(name)) and stats.gradient and stats.update:
            group = audit.group_of(name)
            is_decoupled = group.decoupled_weight_decay or has_decoupled_weight_decay(audit.optimizer_of(name).kind)
            term = (group.weight_decay or 0) * stats.size
            ratios.append(term * (group.lr or 0) / stats.update if is_decoupled else term / stats.gradient)
    return max(ratios)


@rule(
    "optimizer-eps",
    RuleKind.CAUSE,
    "the optimizer's eps is zero in the weights' type",
    signal="eps",
    proof=proofs.Shown("eps"),
)
def optimizer_eps(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the optimizer's eps against the smallest number of a parameter's dtype.

    The optimizer's `eps` rounds to zero in the weights' dtype. It needs a recording.
    """
    for audit in evidence.audits():
        for name, stats in audit.parameters.items():
            optimizer, eps = audit.optimizer_of(name), audit.group_of(name).eps
            if (
                isinstance(eps, int | float)
                and stats.dtype in (*_HALF_DTYPES, "float32")
                and np.array(eps).astype(numpy_dtype(stats.dtype)) == 0
            ):
                finding = warning(
                    name,
                    audit.step,
                    f"{optimizer.kind}'s eps of {number(float(eps))} is zero in {stats.dtype}, the type of {name}. "
                    "Wherever a gradient is tiny, the update divides by zero.",
                    "Keep the weights in float32 and use autocast, or use bfloat16, or raise eps to 1e-4."
                    if eps
                    else "Set eps above zero.",
                    basis=EXACT,
                    source=optimizer.source,
                )
                yield Measurement(eps, finding)
                return


@rule(
    "updates-lost",
    RuleKind.CAUSE,
    "16-bit weights round their updates away",
    signal="unchanged_share",
    proof=proofs.by("updates"),
    thresholds=(LOST_SHARE,),
)
def updates_lost(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of values that get gradients but never change in a 16-bit dtype.

    A large share of 16-bit weights gets gradients but has never changed, because the updates are rounded away. It needs
    a recording.
    """
    latest = evidence.training.latest
    if latest is None or not latest.parameters:
        raise MissingData(RECORDING)
    trained = {
        name: stats
        for name, stats in latest.parameters.items()
        if stats.stuck is not None and (stats.held_by or not latest.optimizers)
    }
    stuck = {name: stats.count * (stats.stuck or 0) for name, stats in trained.items() if stats.dtype in _HALF_DTYPES}
    if not stuck or latest.counts.steps < _LEAST_STEPS_UNCHANGED or not any(stats.moved for stats in trained.values()):
        return
    share = sum(stuck.values()) / sum(stats.count for stats in trained.values())
    if share > evidence.limits[LOST_SHARE]:
        names = [name for name in sorted(stuck, key=lambda name: -stuck[name]) if stuck[name]]
        finding = warning(
            names[0],
            evidence.training.audits[0].step,
            f"{share:.0%} of the values that have gradients haven't changed by step {latest.step:,}, in "
            f"{parameters_text(names)}. Their updates are smaller than the gaps between "
            f"{trained[names[0]].dtype} numbers.",
            "Keep the trained weights in float32, and use autocast for the forward pass.",
            others=names[1:],
            basis=EXACT,
        )
        yield Measurement(share, finding)


@rule(
    "optimizer-reset",
    RuleKind.CAUSE,
    "the optimizer is created again and again",
    signal="optimizers",
    proof=proofs.Shown("optimizers"),
)
def optimizer_reset(evidence: Evidence) -> Iterator[Measurement]:
    """Count how often an optimizer with a state is created.

    Most updates are the first of a new optimizer that has momentum. A new one for each round is a note. It needs a
    recording.
    """
    first, latest = evidence.audits()[0], evidence.training.latest
    stateful = [stats for stats in first.optimizers if any(group.betas or group.momentum for group in stats.groups)]
    if latest is None or not stateful or latest.counts.first_updates < _LEAST_OPTIMIZERS * len(first.optimizers):
        return
    made, updates, source = latest.counts.first_updates, latest.counts.updates, stateful[0].source
    # Rounds of federated learning, pruning or relabelling each start afresh on purpose, and then take many steps.
    finding = warning(
        "loss",
        first.step,
        f"The {updates:,} updates{at_line(source)} are made by {made:,} different {stateful[0].kind} optimizers, "
        "each of which starts without momentum or averages.",
        "Create the optimizer once, before the loop. To change its rate, use a scheduler.",
        "warning" if made > updates / 2 and updates >= _LEAST_STEPS_UNCHANGED else "note",
        basis=EXACT,
        source=source,
        evidence={"updates": updates},
    )
    yield Measurement(made, finding)
