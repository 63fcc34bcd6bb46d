"""Measures by what factor the updates are too small, or too many of them next to nothing."""

from contextlib import suppress

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import number, plural
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.loss_curve import LossCurve, is_falling
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import rate_text, warning
from tensorlib.health.rules.layers import activations, gradients
from tensorlib.health.tensor_statistics import LEAST_SAVES, MissingData

STEP_RATIO_LOW = Threshold("step_ratio_low", 3e-4)
_POINTS_PER_ZERO = 5  # The rate must be zero for at least one in this many logged points.
_LEAST_SCHEDULE_POINTS = 20
_IDLE_RATE = 0.01  # A rate under this share of its peak learns next to nothing.
_MOST_ACTIVE_SHARE = 0.6  # A schedule ends early if it is active for at most this share of the run.
_LEAST_PLATEAU_POINTS = 50
_PLATEAU_RATIO = 0.9  # A loss that keeps this share of its earlier level is on a plateau.
_CONVERGED_PROGRESS = 0.95
_MOSTLY_IDLE_SHARE = 0.75
_FINE_TUNING_DIVISOR = 10  # Pretrained weights are rightly tuned with update ratios this many times smaller.
_SHORT_DISTANCE = 0.1  # Weights that move by more than this share of their norm are learning.
_SHORT_DISTANCE_UNAUDITED = 0.02  # Without update ratios to confirm it, the limit is stricter.
_MOVING_LAYER_MARGIN = 10  # A layer is learning at this multiple of the threshold.
_ADVISED_UPDATE_RATIO = 3e-3
_MOST_ADVISED_FACTOR = 1e6


def at_a_rate_of_zero(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    rates = evidence.training.log.usual("train", "learning_rate")
    start = int(np.flatnonzero(rates.values).max(initial=-1)) + 1
    # A rate that was rounded for the log, or is that of one group of several, lets the loss fall all the same.
    if len(rates) - start < LEAST_SAVES or is_falling(loss.values[loss.steps >= rates.steps[start]]):
        return None
    step = int(rates.steps[start])
    message = f"The learning rate is 0 {f'from step {step:,} on' if start else 'at every step'}, so nothing is learnt."
    advice = "Check the schedule's length, and that it is stepped."
    finding = warning(loss.name, step, message, advice, basis=EXACT, exhibit="schedule")
    return Measurement(_POINTS_PER_ZERO * (len(rates) - start) / len(rates), finding)


def after_the_schedule(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    curve = evidence.training.curve("learning_rate")
    if not loss.is_long or len(curve) < _LEAST_SCHEDULE_POINTS:
        return None
    steps, rates = np.array(sorted(curve.items())).T
    active = int(np.flatnonzero(rates > _IDLE_RATE * rates.max()).max(initial=-1)) + 1
    if not 0 < active < len(steps):
        return None
    end, idle = int(steps[active]), 1 - active / len(steps)
    # A schedule that follows a plateau has ended because there was nothing left to learn.
    before = loss.values[loss.steps < end]
    half = len(before) // 2
    was_falling = (
        len(before) < _LEAST_PLATEAU_POINTS or before[half:].mean() < _PLATEAU_RATIO * before[half // 2 : half].mean()
    )
    has_converged = loss.progress is not None and loss.progress > _CONVERGED_PROGRESS
    finding = warning(
        loss.name,
        end,
        f"The learning rate has fallen from {number(float(rates.max()), 3)} to under 1% of that by step {end:,}, so "
        f"the last {idle:.0%} of the run learns next to nothing. The loss stays at {number(loss.late, 3)}.",
        "Check the schedule's length, and whether scheduler.step() is meant for each batch or for each epoch.",
        "warning" if (was_falling or idle > _MOSTLY_IDLE_SHARE) and not has_converged else "note",
        evidence={"peak_learning_rate": float(rates.max()), "last_learning_rate": float(rates[-1]), "idle_share": idle},
        exhibit="schedule",
    )
    return Measurement(_MOST_ACTIVE_SHARE * len(steps) / active, finding)


def _are_gradients_to_blame(evidence: Evidence, largest_ratio: float) -> bool:
    """Return whether some layers do move, gradients vanish or units are saturated. No usual rate would fix that."""
    for mechanism in gradients.vanishing_gradient, activations.saturated:
        with suppress(MissingData):
            if any(mechanism.find(evidence)):
                return True
    return largest_ratio > _MOVING_LAYER_MARGIN * evidence.limits[STEP_RATIO_LOW]


def throughout(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    moved, is_stalled = evidence.moved, evidence.outcome <= Outcome.POOR and not evidence.non_finite.is_lasting
    rates = [rate for _, rate in sorted(evidence.training.curve("learning_rate").items())]
    is_warming_up = len(rates) > 1 and rates[-1] > rates[-2] >= max(rates[:-1]) and not evidence.learning.is_inert
    worst = max(evidence.training.audits, key=lambda audit: audit.update_ratio, default=None)
    if not (moved and loss.is_long and is_stalled) or is_warming_up:
        return None
    if _are_gradients_to_blame(evidence, max(worst.update_ratios.values(), default=0) if worst else 0):
        return None
    ratio, rate = (worst.update_ratio, worst.group_of(worst.typical_weight).lr) if worst else (0, None)
    limit = evidence.limits[STEP_RATIO_LOW] / (1 if evidence.is_randomly_initialised else _FINE_TUNING_DIVISOR)
    advised = rate * min(_ADVISED_UPDATE_RATIO / ratio, _MOST_ADVISED_FACTOR) if ratio and rate else None
    finding = warning(
        loss.name,
        int(loss.steps[0]),
        f"{rate_text(rate)} is too low. In {plural(int(loss.steps[-1] - loss.steps[0]), 'step')} the typical weight "
        f"has moved by {number(100 * moved, 2)}% of its size, and the loss from {number(float(loss.smooth[0]), 3)} to "
        f"{number(loss.late, 3)}.",
        f"Raise it to about {number(advised, 1)}." if advised else "Raise it.",
        source=worst.optimizer_of(worst.typical_weight).source if worst else None,
        evidence={"learning_rate": rate, "update_ratio": ratio or None, "moved": moved},
    )
    by_distance = (_SHORT_DISTANCE if worst else _SHORT_DISTANCE_UNAUDITED) / moved
    return Measurement(min(by_distance, limit / ratio) if ratio else by_distance, finding)
