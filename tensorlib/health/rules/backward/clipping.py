"""Detects gradient clipping that leaves too little of the gradients."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule, warning

CLIPPED_SHARE = Threshold("clipped_share", 0.02)
_POOR_RUN_LENIENCY = 5  # A run that learns poorly is flagged at this multiple of the threshold.
_LEAST_LOSS_SCALE = 64
_SCALED_SHARE = 0.01  # Clipping gradients that are still scaled leaves less than this share.
_LEAST_MAX_NORM = 0.01
_MOST_MAX_NORM = 101  # The usual values of max_norm lie between these two.
_NEAR_EPS = 3  # Adam's eps starts to damp gradients below this multiple of it.
_SLOW_DISTANCE = 0.5  # Weights that moved further than this share of their norm weren't held back.


@rule(
    "clipping",
    RuleKind.CAUSE,
    "clipping leaves too little of the gradients",
    signal="kept_share",
    proof=proofs.by_curve("gradient_norm"),
    thresholds=(CLIPPED_SHARE,),
)
def clipping(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the gradient norm at the optimizer step as a share of the norm after backward.

    Gradients are clipped before they are unscaled, or clipping leaves only a tiny share of them and learning is slow.
    Adam is hardly affected by a constant factor, and the rule allows for that. It needs a recording.
    """
    audits = evidence.audits(with_parameters=False)
    updates = [
        (audit, optimizer, optimizer.norm, optimizer.norm_at_update)
        for audit in audits
        for optimizer in audit.optimizers
        if optimizer.norm and optimizer.norm < math.inf and optimizer.norm_at_update
    ]
    shares = [clipped_norm / norm for _, _, norm, clipped_norm in updates]
    if len(shares) < 2 or (share := float(np.median(shares))) > _POOR_RUN_LENIENCY * evidence.limits[CLIPPED_SHARE]:
        return
    audit, update, norm, clipped_norm = updates[int(np.argsort(shares)[len(shares) // 2])]
    scale = update.loss_scale
    numbers = {"norm_after_backward": norm, "norm_at_update": clipped_norm, "loss_scale": scale}
    measured = (
        f"The gradients' norm is {number(norm, 3)} after backward and {number(clipped_norm, 3)} at the "
        f"update{at_line(update.source)}"
    )
    if (
        scale
        and scale >= _LEAST_LOSS_SCALE
        and share < _SCALED_SHARE
        and _LEAST_MAX_NORM < clipped_norm * scale < _MOST_MAX_NORM
    ):
        finding = warning(
            "loss",
            updates[0][0].step,
            f"Gradients are clipped while still scaled. {measured}, which is "
            f"{number(clipped_norm * scale, 3)} over the loss scale of {number(scale, 6)}.",
            "Call scaler.unscale_(optimizer) before clipping.",
            basis=EXACT,
            source=update.source,
            evidence=numbers,
        )
        yield Measurement(share, finding)
        return
    eps = update.groups[0].eps
    count = sum(stats.count for stats in audit.parameters.values() if stats.gradient) or 1
    # Adam divides a constant factor out again, until the gradients are as small as its eps.
    largest_eps = max(filter(None, eps), default=0) if isinstance(eps, list) else eps
    matters = largest_eps is None or clipped_norm / math.sqrt(count) < _NEAR_EPS * largest_eps
    is_tight = share < evidence.limits[CLIPPED_SHARE]
    if (
        matters
        and evidence.outcome <= (Outcome.MEDIOCRE if is_tight else Outcome.POOR)
        and (evidence.moved or 0) < _SLOW_DISTANCE
    ):
        finding = warning(
            "loss",
            updates[0][0].step,
            f"Clipping leaves {number(100 * share, 2)}% of the gradients, and the model learns slowly. {measured}.",
            f"Raise max_norm to about {number(norm, 1)}, so that it clips only the unusual steps.",
            source=update.source,
            evidence=numbers,
        )
        yield Measurement(share, finding)
