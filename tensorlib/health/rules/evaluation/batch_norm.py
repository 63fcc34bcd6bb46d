"""Detects batch norm running statistics that are far from the data's."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import Area, RuleKind, rule, warning
from tensorlib.health.tensor_statistics import RECORDING, MissingData

STALE_GAP = Threshold("stale_gap", 0.5)
_INITIAL_WEIGHT = 0.2  # Statistics can't have caught up while their initial values keep this weight.
_FROZEN_MARGIN = 10  # A frozen norm is flagged only at this multiple of the threshold.


@rule(
    "batch-norm",
    RuleKind.CAUSE,
    "batch norm's running statistics are stale",
    signal="gap",
    area=Area.MODEL,
    proof=proofs.by("over-steps"),
    thresholds=(STALE_GAP,),
)
def batch_norm(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the gap between a batch norm's running statistics and those of the batch.

    The running statistics are far from the batch's, measured in standard deviations, and the momentum is too small for
    them to catch up. It needs a recording.
    """
    audits = evidence.training.audits
    noted = evidence.training.noted(lambda facts: facts.batch_norms)
    measured = [
        (step, norms) for step, modules in noted if (norms := [gap for gaps in modules.values() for gap in gaps])
    ]
    if not measured or not audits:
        raise MissingData(f"{RECORDING} with batch norm, of 32 steps or more")
    step, norms = measured[-1]
    limit, steps_trained = evidence.limits[STALE_GAP], audits[-1].step - audits[0].step
    far = [norm for norm in norms if norm.mean_gap > limit or norm.spread_ratio > 1 + limit]
    # With the usual momentum, a gap only shows an unusual batch.
    slow = [norm for norm in far if norm.training and (1 - (norm.momentum or 0)) ** steps_trained > _INITIAL_WEIGHT]
    frozen = [
        norm
        for norm in far
        if not norm.training
        and max(norm.mean_gap, norm.spread_ratio) > _FROZEN_MARGIN * limit
        and evidence.outcome <= Outcome.POOR
    ]
    if stale := slow or frozen:
        worst = max(stale, key=lambda norm: norm.mean_gap + np.log(norm.spread_ratio))
        layers = list(dict.fromkeys(norm.layer for norm in stale))
        advice = (
            f"Its momentum of {number(worst.momentum)} is the weight of the new batch, and too small for this run. "
            "Use 0.1."
        )
        finding = warning(
            f"{worst.layer}.running_mean",
            audits[0].step,
            f"The running statistics of {listing(layers, 3)} are far from the data's. At step {step:,} the typical "
            f"channel's mean is off by {number(worst.mean_gap, 2)} standard deviations, and its standard "
            f"deviation by a factor of {number(worst.spread_ratio, 2)}. The model uses them in eval mode.",
            advice
            if slow
            else "These norms are frozen on the statistics of other data. Train them, or prepare the inputs alike.",
            source=worst.source,
            evidence={"mean_gap": worst.mean_gap, "spread_ratio": worst.spread_ratio, "momentum": worst.momentum},
        )
        yield Measurement(max(worst.mean_gap, worst.spread_ratio - 1), finding)
