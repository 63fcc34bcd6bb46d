"""Rules about the course of the loss. One batch's loss is noisy, so they go by medians."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Curve, Evidence, LacksData
from tensorlib.health.finding import Finding
from tensorlib.health.rule import BLOWN_UP, RuleKind, found, rule

DIVERGED_GROWTH = Threshold("diverged_growth", 10)
STALLED_FALL = Threshold("stalled_fall", 0.05)
OVERFIT_RISE = Threshold("overfit_rise", 0.2)


def _curve(evidence: Evidence, steps: int, evaluation: bool = False) -> Curve:
    curve = evidence.loss(evaluation)
    if curve is None or len(curve.values) < steps:
        raise LacksData(f"{'an evaluation' if evaluation else 'a training'} loss at {steps} steps or more")
    return curve


@rule(
    "loss-diverged",
    RuleKind.OUTCOME,
    priority=20,
    advice="The learning rate is probably too high. Lower it, or add warm-up and gradient clipping.",
    proof=proofs.by("over-steps"),
    thresholds=(DIVERGED_GROWTH,),
    explains=("non-finite", *BLOWN_UP),
)
def loss_diverged(evidence: Evidence) -> Iterator[Finding]:
    curve = _curve(evidence, 2)
    first, growth = float(curve.values[0]), evidence.limits[DIVERGED_GROWTH]
    high = np.flatnonzero(curve.values >= growth * first)
    if first > 0 and high.size:
        tensor, back = curve.tensors[high[0]], bool(np.any(curve.values[high[0] :] <= 2 * first))
        message = (
            f"{tensor.label} climbs from {number(first, 3)} to {number(float(curve.values[high[0]]), 3)} at step "
            f"{tensor.step:,} (limit {number(growth)} times), and {'comes back later' if back else 'never comes back'}."
        )
        yield found("warning" if back else "error", tensor, message)


@rule(
    "loss-stalled",
    RuleKind.OUTCOME,
    priority=120,
    advice="Check that labels match inputs, that the optimizer steps, and that the learning rate isn't tiny.",
    proof=proofs.by("over-steps"),
    thresholds=(STALLED_FALL,),
)
def loss_stalled(evidence: Evidence) -> Iterator[Finding]:
    curve = _curve(evidence, 5)
    early, _, late = (float(np.median(part)) for part in np.array_split(curve.values, 3))
    start, least_fall = max(early, float(curve.values[0])), evidence.limits[STALLED_FALL]
    # The first value alone is noisy, so a fall from it has to be clear of the noise.
    noise = 2 * float(np.median(np.abs(np.diff(curve.values[1:]))))
    if early - late <= least_fall * abs(early) and start - late <= max(least_fall * abs(start), noise):
        last = curve.tensors[-1]
        message = (
            f"{last.label} doesn't fall: "
            f"about {number(early, 3)} at first and {number(late, 3)} by step {last.step:,}, "
            f"where a fall of {least_fall:.0%} is the least expected."
        )
        yield found("warning", last, message)


@rule(
    "overfit",
    RuleKind.OUTCOME,
    priority=110,
    advice="The model is memorising. Stop earlier, or add data, augmentation or regularisation.",
    proof=proofs.by("over-steps"),
    thresholds=(OVERFIT_RISE,),
)
def overfit(evidence: Evidence) -> Iterator[Finding]:
    held_out, trained = _curve(evidence, 4, evaluation=True), _curve(evidence, 4)
    padded = np.pad(held_out.values, 1, "edge")
    smooth = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)
    best = int(smooth.argmin())
    lowest, end, turn = float(smooth[best]), float(held_out.values[-2:].min()), held_out.tensors[best]
    after = trained.values[[(tensor.step or 0) >= (turn.step or 0) for tensor in trained.tensors]]
    rise = max(evidence.limits[OVERFIT_RISE] * abs(lowest), 0.05 * abs(float(held_out.values[0])))
    if (
        end - lowest > rise
        and len(after) >= 2
        and (late := float(np.median(after[len(after) // 2 :]))) < min(after[0], end / 2)
    ):
        message = (
            f"The evaluation loss rises from {number(lowest, 3)} at step {turn.step:,} to {number(end, 3)} (limit "
            f"{evidence.limits[OVERFIT_RISE]:.0%}), while the training loss falls to {number(late, 3)}."
        )
        yield found("warning", turn, message)
