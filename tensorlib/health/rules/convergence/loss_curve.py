"""Detects a loss that diverges, stalls or drops to zero."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.loss_curve import DIVERGED_GROWTH, LEAST_POINTS, STALLED_FALL, LossCurve
from tensorlib.health.measurement import TINY, Measurement
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.evaluation.generalisation import loss_finding, require_loss

_LEAST_ZEROS = 3
_RESET_SHARE = 0.9  # A loss that ends above this share of its chance level has lost all progress.
_FADED_RATIO = 50  # A loss that has already fallen by this factor may round to zero.
_TRAILING_ZEROS_RATIO = 5  # The final zeros must outnumber earlier ones by this factor.


@rule(
    "loss-diverged",
    RuleKind.OUTCOME,
    "the loss blows up",
    signal="growth",
    advice="Look at the batch, the learning rate and the gradient norm just before that step.",
    proof=proofs.by_curve("loss"),
    thresholds=(DIVERGED_GROWTH,),
)
def loss_diverged(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the loss where it blows up, as a multiple of its first or lowest level.

    The loss climbs to many times its first value or chance, whatever its sign. It also fires if the loss settles at 1.8
    times its best or more, having lost a third of what it had learnt. It is an error if it ends no better than it
    began, and otherwise a warning.
    """
    stand_ins = [] if evidence.loss else evidence.fallback_losses
    loss = require_loss(evidence.loss or min(stand_ins, key=lambda curve: curve.divergence is None, default=None), 2)
    if (rise := loss.divergence) is not None:
        step, value = loss.steps[rise.index], float(loss.values[rise.index])
        ending = "comes back later" if rise.comes_back else f"never comes back. It ends at about {number(loss.late, 3)}"
        message = (
            f"{loss.name} climbs from {number(rise.level, 3)} to {number(value, 3)} at step {step:,}, and {ending}."
        )
        has_lost_all = not rise.comes_back and loss.late >= _RESET_SHARE * (loss.chance or loss.first)
        finding = loss_finding(
            loss, "error" if has_lost_all else "warning", step, message, before=rise.level, loss=value
        )
        yield Measurement(value / max(abs(rise.level), TINY), finding)


@rule(
    "loss-stalled",
    RuleKind.OUTCOME,
    "the loss doesn't fall",
    signal="fall",
    advice="Train for longer, try a higher or a lower rate, and see whether it can overfit a single batch.",
    proof=proofs.by_curve("loss"),
    thresholds=(STALLED_FALL,),
)
def loss_stalled(evidence: Evidence) -> Iterator[Measurement]:
    """Measure how far the loss has fallen from its first level.

    The loss comes to rest at chance, or never falls. It is a warning if it is at chance after 80 steps, or if the
    weights or outputs hardly change either; and otherwise a note, and the verdict is no all-clear.
    """
    loss = require_loss(evidence.loss, LEAST_POINTS)
    if evidence.learning.has_stalled or (
        loss.is_flat
        and not loss.has_learnt
        and not loss.is_still_falling
        and not loss.has_moving_target
        and loss.divergence is None
    ):
        level = f", and chance is {number(loss.chance, 3)}" if loss.chance else ""
        message = (
            f"{loss.name} goes from about {number(float(loss.smooth[0]), 3)} to {number(loss.late, 3)} by step "
            f"{loss.steps[-1]:,}{level}."
        )
        severity = "warning" if evidence.learning.has_stalled else "note"
        finding = loss_finding(loss, severity, loss.steps[-1], message, first=float(loss.smooth[0]), last=loss.late)
        yield Measurement(float(loss.smooth[0]) - loss.late, finding)


@rule(
    "loss-zero",
    RuleKind.OUTCOME,
    "the loss is exactly 0",
    signal="zeros",
    advice="A Trainer logs a loss that is NaN as 0. Look for an overflow in float16, and for batches in which every "
    "label is ignored.",
    proof=proofs.by_curve("loss"),
)
def loss_zero(evidence: Evidence) -> Iterator[Measurement]:
    """Count the exact zeros at the end of the loss curve.

    The training or evaluation loss drops to exactly 0, and stays there. It is a warning.
    """
    drops = map(_drop_to_zero, filter(None, [require_loss(evidence.loss, _LEAST_ZEROS), evidence.evaluation_loss]))
    if evidence.loss and not evidence.loss.has_moving_target:  # A policy's surrogate loss may be 0 by design.
        yield from list(filter(None, drops))[:1]


def _drop_to_zero(loss: LossCurve) -> Measurement | None:
    start = int(np.flatnonzero(loss.values).max(initial=-1)) + 1
    before = np.abs(loss.values[:start])
    # A loss that fades away may round to 0.
    is_sudden = not start or np.median(before[-_LEAST_ZEROS:]) > before[0] / _FADED_RATIO
    if len(loss.values) - start >= max(_LEAST_ZEROS, _TRAILING_ZEROS_RATIO * np.sum(before == 0)) and is_sudden:
        step = int(loss.steps[start])
        message = (
            f"{loss.name} drops from {number(float(loss.values[start - 1]), 3)} to exactly 0 at step {step:,}, "
            "and stays there."
            if start
            else f"{loss.name} is exactly 0 at every step."
        )
        finding = loss_finding(loss, "warning", step, message)
        return Measurement(len(loss.values) - start, finding)
    return None
