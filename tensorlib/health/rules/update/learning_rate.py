"""Detects a learning rate that is too high or too low, or a schedule that ends early."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.loss_curve import is_falling
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.layers import activations, gradients
from tensorlib.health.tensor_statistics import LEAST_SAVES, RECORDING, MissingData
from tensorlib.health.training import Audit

STEP_RATIO_HIGH = Threshold("step_ratio_high", 0.2)
STEP_RATIO_LOW = Threshold("step_ratio_low", 3e-4)
_EARLY_STEPS = 20
_OVERWRITTEN_DISTANCE = 0.3  # Pretrained weights that move by this share of their norm are overwritten.
_POINTS_PER_ZERO = 5  # The rate must be zero for at least one in this many logged points.
_RMSPROP_WARMUP_AUDITS = 4
_HARMFUL_JUMP = 5  # A loss that jumps to this multiple of its first level has set back even a mediocre run.
_JUMP = 3  # After a jump to this multiple, one layer's update ratio is enough,
_JUMP_LENIENCY = 4  # and the threshold is divided by this.
_DEATH_LENIENCY = 8  # Where units have died, it is divided by this.
_LEAST_RATES_BEFORE = 10
_PEAK_WINDOW = 5  # The peak is taken from this many rates before the divergence,
_PEAK_RATIO = 5  # and must be this multiple of the median rate.
_FAR_DISTANCE = 5  # Weights that move by this multiple of their norm explain a failed run,
_VERY_FAR_DISTANCE = 10  # and by this multiple a mediocre one.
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
_MOVING_LAYER_MARGIN = 10  # A layer is learning at this multiple of the lower threshold.
_ADVISED_UPDATE_RATIO = 3e-3
_MOST_ADVISED_FACTOR = 1e6


def _typical_weight(audit: Audit) -> str | None:
    """Return the name of the weight with the median update ratio."""
    names = sorted(audit.update_ratios, key=audit.update_ratios.__getitem__) or [
        name for name, stats in audit.parameters.items() if stats.held_by
    ]
    return names[len(names) // 2] if names else None


def _rate_text(rate: float | None) -> str:
    return "The learning rate" if rate is None else f"The learning rate of {number(rate, 3)}"


@rule(
    "learning-rate",
    RuleKind.CAUSE,
    "the learning rate doesn't suit the model",
    proof=proofs.Shown("update-ratios"),
    thresholds=(STEP_RATIO_HIGH, STEP_RATIO_LOW),
)
def learning_rate(evidence: Evidence) -> Iterator[Finding]:
    """Measure the update ratio: the norm of one step's change to a weight, over the weight's norm.

    One update changes the typical weight by too large or too small a share, and the outcome is bad; trained weights
    move by over 30% while the loss is at chance; or the schedule ends early or at 0. It needs a recording; or a loss,
    with its rate or saved weights.
    """
    has_weights = bool(evidence.training.audits) or evidence.moved is not None
    if evidence.loss is None or not (has_weights or evidence.training.curve("learning_rate")):
        raise MissingData(f"{RECORDING}, or a loss and either its rate or weights at several steps")
    checks = (
        (_ends_early, _is_zero, _too_high, _too_high_for_fine_tuning, _too_low)
        if has_weights
        else (_is_zero, _schedule_climbs)
    )
    findings = filter(None, (check(evidence) for check in checks))
    yield from sorted(findings, key=lambda finding: finding.severity == "note")[:1]


def _is_zero(evidence: Evidence) -> Finding | None:
    loss, rates = evidence.loss, evidence.training.log.usual("train", "learning_rate")
    start = int(np.flatnonzero(rates.values).max(initial=-1)) + 1
    if loss is None or len(rates) - start < max(len(rates) / _POINTS_PER_ZERO, LEAST_SAVES):
        return None
    step = int(rates.steps[start])
    # A rate that was rounded for the log, or is that of one group of several, lets the loss fall all the same.
    if is_falling(loss.values[loss.steps >= step]):
        return None
    when = f"from step {step:,} on" if start else "at every step"
    message, advice = (
        f"The learning rate is 0 {when}, so nothing is learnt.",
        "Check the schedule's length, and that it is stepped.",
    )
    return warning(loss.name, step, message, advice, basis=EXACT, exhibit="schedule")


def _too_high(evidence: Evidence) -> Finding | None:
    loss, limit = evidence.loss, evidence.limits[STEP_RATIO_HIGH]
    audits = [
        audit
        for audit in evidence.training.audits
        if audit.step <= evidence.non_finite.first_step and audit.update_ratios
    ]
    if loss is None or not audits:
        return _too_high_by_saves(evidence)
    if audits[0].optimizer_of(_typical_weight(audits[0])).kind == "RMSprop" and not loss.divergence:
        audits = audits[_RMSPROP_WARMUP_AUDITS:] or audits  # Its first updates are up to ten times its rate, by design.
    worst = max(audits, key=lambda audit: audit.update_ratio)
    largest = max(max(audit.update_ratios.values()) for audit in audits)
    is_broken = evidence.non_finite.is_lasting or loss.has_diverged
    # Without a chance level, a late peak may only be a hard batch.
    peak = loss.values.max() if is_broken or loss.chance is not None else loss.values[:_EARLY_STEPS].max()
    level = max(abs(loss.first), loss.chance or 0, 1e-30)
    jump = 1 if loss.has_moving_target and not is_broken else float(peak) / level
    is_hurt = evidence.outcome <= (Outcome.MEDIOCRE if jump > _HARMFUL_JUMP else Outcome.POOR)
    is_large = worst.update_ratio > limit or (jump > _JUMP and largest > limit / _JUMP_LENIENCY)
    if not (is_hurt and is_large):
        return _schedule_climbs(evidence) or _kills_the_units(evidence, audits, limit / _DEATH_LENIENCY)
    first = next(audit for audit in audits if audit.update_ratio >= min(worst.update_ratio, limit))
    name = max(first.update_ratios, key=first.update_ratios.__getitem__)
    rate = first.group_of(name).lr
    lower = f" to about {number(rate * 0.02 / max(first.update_ratio, 0.2), 1)}" if rate else ""
    return warning(
        "loss",
        first.step,
        f"{_rate_text(rate)} is too high. The update of step {first.step:,} changes the typical weight by "
        f"{first.update_ratio:.0%} of its size, and {name} by {first.update_ratios[name]:.0%}, where about 1% is "
        "usual.",
        f"Lower it{lower}, or warm up to it.",
        source=first.optimizer_of(name).source,
        evidence={"learning_rate": rate, "update_ratio": first.update_ratio},
    )


def _kills_the_units(evidence: Evidence, audits: list[Audit], limit: float) -> Finding | None:
    """Updates that are only a few times too large can push every unit of a layer off for good."""
    last = evidence.training.audits[-1]
    died = [name for name, stats in last.parameters.items() if stats.gradient == 0 and name in audits[0].update_ratios]
    early = max(audits[: len(audits) // 2 + 1], key=lambda audit: audit.update_ratio)
    if (
        evidence.outcome is not Outcome.FAILED
        or not died
        or early.update_ratio < limit
        or not audits[0].parameters[died[0]].gradient
    ):
        return None
    rate = early.group_of(died[0]).lr
    return warning(
        "loss",
        audits[0].step,
        f"{_rate_text(rate)} is too high. An update changes the typical weight by up to {early.update_ratio:.0%} of "
        f"its size, and by step {last.step:,} no gradient reaches {died[0]} any more.",
        "Lower it to a tenth, or use larger batches.",
        source=early.optimizer_of(died[0]).source,
        evidence={"learning_rate": rate, "update_ratio": early.update_ratio},
    )


def _too_high_for_fine_tuning(evidence: Evidence) -> Finding | None:
    """A rate that would suit fresh weights can wipe out what trained ones knew."""
    loss, moved, rates = evidence.loss, evidence.moved, evidence.training.curve("learning_rate")
    if (
        loss is None
        or not loss.is_at_chance
        or (moved or 0) < _OVERWRITTEN_DISTANCE
        or not rates
        or evidence.is_randomly_initialised
    ):
        return None
    step = max(rates, key=rates.__getitem__)
    return warning(
        loss.name,
        step,
        f"The learning rate of {number(rates[step], 3)} is too high for trained weights. The typical one has moved by "
        f"{moved:.0%} of its size, where a fine-tune usually moves it by a few percent, and the loss is no better than "
        "chance.",
        f"Lower it to about {number(rates[step] * 0.01 / (moved or 1), 1)}.",
        evidence={"learning_rate": rates[step], "moved": moved},
    )


def _schedule_climbs(evidence: Evidence) -> Finding | None:
    """Detect a schedule that climbs between audits until the loss diverges."""
    loss, rates = evidence.loss, evidence.training.curve("learning_rate")
    if loss is None or loss.divergence is None or not rates:
        return None
    step = int(loss.steps[loss.divergence.index])
    before = [rate for logged_step, rate in sorted(rates.items()) if logged_step < step]
    if len(before) < _LEAST_RATES_BEFORE or (high := max(before[-_PEAK_WINDOW:])) < _PEAK_RATIO * (
        usual := float(np.median(before))
    ):
        return None
    first = next(logged_step for logged_step, rate in sorted(rates.items()) if rate >= high / 2)
    return warning(
        loss.name,
        first,
        f"The learning rate climbs from {number(usual, 3)} to {number(high, 3)}, and the loss blows up at step "
        f"{step:,}.",
        "Check the schedule: its peak, its restarts, and how often it is stepped.",
        evidence={"learning_rate": high, "usual_learning_rate": usual},
        exhibit="schedule",
    )


def _too_high_by_saves(evidence: Evidence) -> Finding | None:
    loss, moved = evidence.loss, evidence.moved
    if (
        loss is None
        or moved is None
        or moved < _FAR_DISTANCE
        or evidence.outcome > (Outcome.MEDIOCRE if moved > _VERY_FAR_DISTANCE else Outcome.FAILED)
    ):
        return None
    step = int(loss.steps[0])
    return warning(
        loss.name,
        step,
        f"The typical weight has moved by {number(moved, 2)} times its first size, and the loss stays high.",
        "Lower the learning rate, or warm up to it. Also check that gradients are cleared after each update.",
        evidence={"moved": moved},
    )


def _ends_early(evidence: Evidence) -> Finding | None:
    loss, curve = evidence.loss, evidence.training.curve("learning_rate")
    if loss is None or not loss.is_long or len(curve) < _LEAST_SCHEDULE_POINTS:
        return None
    steps = np.array(sorted(curve))
    rates = np.array([curve[step] for step in steps])
    active = np.flatnonzero(rates > _IDLE_RATE * rates.max())
    if not active.size or active[-1] + 1 > _MOST_ACTIVE_SHARE * len(steps):
        return None
    end, idle = int(steps[active[-1] + 1]), 1 - (active[-1] + 1) / len(steps)
    # A schedule that follows a plateau has ended because there was nothing left to learn.
    before = loss.values[loss.steps < end]
    was_falling = len(before) < _LEAST_PLATEAU_POINTS or np.mean(before[len(before) // 2 :]) < _PLATEAU_RATIO * np.mean(
        before[len(before) // 4 : len(before) // 2]
    )
    has_converged = loss.progress is not None and loss.progress > _CONVERGED_PROGRESS
    return warning(
        loss.name,
        end,
        f"The learning rate has fallen from {number(float(rates.max()), 3)} to under 1% of that by step {end:,}, so "
        f"the last {idle:.0%} of the run learns next to nothing. The loss stays at {number(loss.late, 3)}.",
        "Check the schedule's length, and whether scheduler.step() is meant for each batch or for each epoch.",
        "warning" if (was_falling or idle > _MOSTLY_IDLE_SHARE) and not has_converged else "note",
        evidence={"peak_learning_rate": float(rates.max()), "last_learning_rate": float(rates[-1]), "idle_share": idle},
        exhibit="schedule",
    )


def _are_gradients_blocked(evidence: Evidence) -> bool:
    """Return whether gradients vanish or units are saturated, which stalls the weights at any usual rate."""
    for mechanism in gradients.vanishing_gradient, activations.saturated:
        with suppress(MissingData):
            if any(mechanism.find(evidence)):
                return True
    return False


def _too_low(evidence: Evidence) -> Finding | None:
    loss, moved, audits = evidence.loss, evidence.moved, evidence.training.audits
    rates = [rate for _, rate in sorted(evidence.training.curve("learning_rate").items())]
    if loss is None or not loss.is_long or evidence.outcome > Outcome.POOR or evidence.non_finite.is_lasting:
        return None
    is_warming_up = len(rates) > 1 and rates[-1] > rates[-2] >= max(rates[:-1])
    worst = max(audits, key=lambda audit: audit.update_ratio, default=None)
    name = _typical_weight(worst) if worst else None
    ratio, rate = (worst.update_ratio, worst.group_of(name).lr) if worst else (0, None)
    limit = evidence.limits[STEP_RATIO_LOW] / (1 if evidence.is_randomly_initialised else _FINE_TUNING_DIVISOR)
    if (
        not moved
        or moved > (_SHORT_DISTANCE if worst else _SHORT_DISTANCE_UNAUDITED)
        or ratio > limit
        or (is_warming_up and not evidence.learning.is_inert)
    ):
        return None
    if worst and max(worst.update_ratios.values(), default=0) > _MOVING_LAYER_MARGIN * evidence.limits[STEP_RATIO_LOW]:
        return None  # Some layers do move, so it is the gradients of the others that are too small.
    if _are_gradients_blocked(evidence):
        return None
    higher = (
        f" to about {number(rate * min(_ADVISED_UPDATE_RATIO / ratio, _MOST_ADVISED_FACTOR), 1)}"
        if ratio and rate
        else ""
    )
    return warning(
        loss.name,
        int(loss.steps[0]),
        f"{_rate_text(rate)} is too low. In {plural(int(loss.steps[-1] - loss.steps[0]), 'step')} the typical weight "
        f"has moved by {number(100 * moved, 2)}% of its size, and the loss from {number(float(loss.smooth[0]), 3)} to "
        f"{number(loss.late, 3)}.",
        f"Raise it{higher}.",
        source=worst.optimizer_of(name).source if worst else None,
        evidence={"learning_rate": rate, "update_ratio": ratio or None, "moved": moved},
    )
