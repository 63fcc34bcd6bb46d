"""Measures by what factor the updates are too large, in a training that shows the harm of that."""

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import number
from tensorlib.health.evidence import Evidence
from tensorlib.health.loss_curve import LossCurve
from tensorlib.health.measurement import TINY, Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import rate_text, warning
from tensorlib.health.training import Audit

STEP_RATIO_HIGH = Threshold("step_ratio_high", 0.2)
_EARLY_STEPS = 20
_RMSPROP_WARMUP_AUDITS = 4
_HARMFUL_JUMP = 5  # A loss that jumps to this multiple of its first level has set back even a mediocre run.
_JUMP = 3  # After a jump to this multiple, one layer's update ratio is enough,
_JUMP_LENIENCY = 4  # and the threshold is divided by this.
_DEATH_LENIENCY = 8  # Where units have died, it is divided by this.
_OVERWRITTEN_DISTANCE = 0.3  # Pretrained weights that move by this share of their norm are overwritten.
# Weights that move by such a multiple of their norm explain each outcome.
_FAR_DISTANCES = {Outcome.FAILED: 5, Outcome.POOR: 10, Outcome.MEDIOCRE: 10}
_LEAST_RATES_BEFORE = 10
_PEAK_WINDOW = 5  # The peak is taken from this many rates before the divergence,
_PEAK_RATIO = 5  # and must be this multiple of the median rate.
_ADVISED_RATIO, _ADVISED_DISTANCE = 0.02, 0.01  # An advised rate aims at these, for a step and for a fine-tune.


def _measured_audits(evidence: Evidence, loss: LossCurve) -> list[Audit]:
    last_step = evidence.non_finite.first_step
    audits = [audit for audit in evidence.training.audits if audit.step <= last_step and audit.update_ratios]
    # L-BFGS takes many iterations in a step, and sizes each by the curvature.
    audits = [audit for audit in audits if audit.optimizer_of(audit.typical_weight).kind != "LBFGS"]
    if audits and audits[0].optimizer_of(audits[0].typical_weight).kind == "RMSprop" and not loss.divergence:
        return audits[_RMSPROP_WARMUP_AUDITS:] or audits  # Its first updates are up to ten times its rate, by design.
    return audits


def _jump_of(evidence: Evidence, loss: LossCurve) -> float:
    """Return the loss's peak as a multiple of its first level."""
    is_broken = evidence.non_finite.is_lasting or loss.has_diverged
    # Without a chance level, a late peak may only be a hard batch.
    peak = loss.values.max() if is_broken or loss.chance is not None else loss.values[:_EARLY_STEPS].max()
    return 1 if loss.has_moving_target and not is_broken else float(peak) / max(abs(loss.first), loss.chance or 0, TINY)


def _in_one_step(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    audits, jump, limit = _measured_audits(evidence, loss), _jump_of(evidence, loss), evidence.limits[STEP_RATIO_HIGH]
    if not audits or evidence.outcome > (Outcome.MEDIOCRE if jump > _HARMFUL_JUMP else Outcome.POOR):
        return None
    typical = max(audit.update_ratio for audit in audits)
    largest = max(max(audit.update_ratios.values()) for audit in audits) if jump > _JUMP else 0
    first = next(audit for audit in audits if audit.update_ratio >= min(typical, limit))
    name = max(first.update_ratios, key=first.update_ratios.__getitem__)
    rate = first.group_of(name).lr
    lower = (
        f" to about {number(rate * _ADVISED_RATIO / max(first.update_ratio, STEP_RATIO_HIGH.default), 1)}"
        if rate
        else ""
    )
    finding = warning(
        "loss",
        first.step,
        f"{rate_text(rate)} is too high. The update of step {first.step:,} changes the typical weight by "
        f"{first.update_ratio:.0%} of its size, and {name} by {first.update_ratios[name]:.0%}, where about 1% is "
        "usual.",
        f"Lower it{lower}, or warm up to it.",
        source=first.optimizer_of(name).source,
        evidence={"learning_rate": rate, "update_ratio": first.update_ratio},
    )
    return Measurement(max(typical, _JUMP_LENIENCY * largest) / max(limit, TINY), finding)


def _at_the_peak_rate(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    """A schedule may climb between audits until the loss diverges."""
    rates = sorted(evidence.training.curve("learning_rate").items())
    step = int(loss.steps[loss.divergence.index]) if loss.divergence else 0
    before = [rate for logged_step, rate in rates if logged_step < step]
    if len(before) < _LEAST_RATES_BEFORE:
        return None
    high, usual = max(before[-_PEAK_WINDOW:]), float(np.median(before))
    finding = warning(
        loss.name,
        next(logged_step for logged_step, rate in rates if rate >= high / 2),
        f"The learning rate climbs from {number(usual, 3)} to {number(high, 3)}, and the loss blows up at step "
        f"{step:,}.",
        "Check the schedule: its peak, its restarts, and how often it is stepped.",
        evidence={"learning_rate": high, "usual_learning_rate": usual},
        exhibit="schedule",
    )
    return Measurement(high / max(_PEAK_RATIO * usual, TINY), finding)


def _before_units_die(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    """Updates that are only a few times too large can push every unit of a layer off for good."""
    if not (audits := _measured_audits(evidence, loss)) or evidence.outcome is not Outcome.FAILED:
        return None
    last = evidence.training.audits[-1]
    died = [name for name, stats in last.parameters.items() if stats.gradient == 0 and name in audits[0].update_ratios]
    if not (died and audits[0].parameters[died[0]].gradient):
        return None
    early = max(audits[: len(audits) // 2 + 1], key=lambda audit: audit.update_ratio)
    rate = early.group_of(died[0]).lr
    finding = warning(
        "loss",
        audits[0].step,
        f"{rate_text(rate)} is too high. An update changes the typical weight by up to {early.update_ratio:.0%} of "
        f"its size, and by step {last.step:,} no gradient reaches {died[0]} any more.",
        "Lower it to a tenth, or use larger batches.",
        source=early.optimizer_of(died[0]).source,
        evidence={"learning_rate": rate, "update_ratio": early.update_ratio},
    )
    return Measurement(_DEATH_LENIENCY * early.update_ratio / max(evidence.limits[STEP_RATIO_HIGH], TINY), finding)


def _between_saves(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    moved, limit = evidence.moved, _FAR_DISTANCES.get(evidence.outcome)
    if not (moved and limit) or _measured_audits(evidence, loss):
        return None
    finding = warning(
        loss.name,
        int(loss.steps[0]),
        f"The typical weight has moved by {number(moved, 2)} times its first size, and the loss stays high.",
        "Lower the learning rate, or warm up to it. Also check that gradients are cleared after each update.",
        evidence={"moved": moved},
    )
    return Measurement(moved / limit, finding)


def _over_a_fine_tune(evidence: Evidence, loss: LossCurve) -> Measurement | None:
    """A rate that would suit fresh weights can wipe out what trained ones knew."""
    moved, rates = evidence.moved, evidence.training.curve("learning_rate")
    if not (loss.is_at_chance and moved and rates) or evidence.is_randomly_initialised:
        return None
    step = max(rates, key=rates.__getitem__)
    finding = warning(
        loss.name,
        step,
        f"{rate_text(rates[step])} is too high for trained weights. The typical one has moved by {moved:.0%} of its "
        "size, where a fine-tune usually moves it by a few percent, and the loss is no better than chance.",
        f"Lower it to about {number(rates[step] * _ADVISED_DISTANCE / moved, 1)}.",
        evidence={"learning_rate": rates[step], "moved": moved},
    )
    return Measurement(moved / _OVERWRITTEN_DISTANCE, finding)


MEASURES = _in_one_step, _between_saves, _at_the_peak_rate, _before_units_die, _over_a_fine_tune
