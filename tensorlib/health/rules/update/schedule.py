"""Compares a schedule's unit, length and direction with the training's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tensorlib.core.facts import Forecast, Schedule
from tensorlib.core.log import Curve
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import MissingData

OFF_PLAN_SHARE = Threshold("off_plan_share", 0.3)
_LEAST_UPDATES = 20
_MANY_CYCLES = 4
_RUNAWAY = 10  # No schedule means to end at this multiple of the rate that its optimizer was given.
_IDLE_RATE = 0.02  # A rate under this share of its peak is next to 0.
_PER_EPOCH = 4  # A scheduler that waits for so many updates counts epochs.
# These are the shares that lie off the plan at over so many cycles, or updates for each call.
_MANY_CYCLES_SHARE, _PER_EPOCH_SHARE = (math.nextafter(1 - 1 / count, 1) for count in (_MANY_CYCLES, _PER_EPOCH))


@dataclass(frozen=True)
class _Use:
    """A scheduler's plan, and the training that it is used in."""

    plan: Schedule
    step: int
    limit: float
    idle: float = 0  # The share of the training after the peak in which the rate is next to 0.

    @property
    def position(self) -> int:
        return self.plan.first_position + self.plan.calls

    @property
    def name(self) -> str:
        return f"{self.plan.kind}{at_line(self.plan.source)}"

    @property
    def stepped(self) -> str:
        kind, calls, updates = self.plan.kind, plural(self.plan.calls, "time"), plural(self.plan.updates, "update")
        return f"{kind} is stepped {calls}{at_line(self.plan.source)} in {updates}"

    def off_plan(self, share: float, message: str, advice: str, least: float = 0) -> Measurement:
        numbers = {"calls": self.plan.calls, "updates": self.plan.updates, "length": self.plan.length}
        finding = warning("loss", self.step, message, advice, basis=EXACT, source=self.plan.source, evidence=numbers)
        return Measurement(share, finding, max(least, self.limit))


@rule(
    "schedule",
    RuleKind.CAUSE,
    "the schedule doesn't fit the training",
    signal="off_plan_share",
    proof=proofs.Shown("schedule"),
    thresholds=(OFF_PLAN_SHARE,),
)
def schedule(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of a scheduler's plan that is never reached, or of the training that lies outside the plan.

    A scheduler is stepped too often, too seldom or never for its plan; its warm-up never ends; it is made anew before
    it has run; or a plateau has the wrong mode. It needs a recording, with a scheduler of torch, Hugging Face or timm.
    """
    training, limit = evidence.training, evidence.limits[OFF_PLAN_SHARE]
    schedules, rates = training.last(lambda facts: facts.schedules), training.log.usual("train", "learning_rate")
    forecast = training.dry_run.forecast if rates else None
    faults = first_fault(_ahead(forecast, int(rates.steps[0]), limit)) if forecast else []
    if not (faults or (schedules and rates)):
        raise MissingData("a recording of a training with a scheduler")
    yield from faults or first_fault(_so_far(evidence, schedules or [], rates, limit))


def _so_far(evidence: Evidence, schedules: list[Schedule], rates: Curve, limit: float) -> Iterator[Measurement]:
    yield from _made_anew(_Use(schedules[-1], int(rates.steps[0]), limit), schedules)
    is_over = "last_step" in evidence.run.settings and not evidence.training.dry_run.is_cut_short
    for plan in (plan for plan in schedules if plan.updates >= _LEAST_UPDATES):
        values = rates.values[-plan.updates :]
        idle = np.sum(values[int(values.argmax()) :] < _IDLE_RATE * values.max()) / len(values)
        # A schedule that decays now and then does no harm before its first decay.
        step = int(rates.steps[-len(values) :][np.argmax(values != values[0]) if plan.period else 0])
        use = _Use(plan, step, limit, float(idle))
        yield from _too_often(use)
        if values[-1] < values[0]:
            yield from _wrong_way(use, evidence)
        if is_over and len(schedules) == 1:  # The parts of a sequence each have a turn.
            yield from _too_seldom(use)


def _ahead(forecast: Forecast, step: int, limit: float) -> Iterator[Measurement]:
    plan, rates = forecast.schedule, np.array(forecast.rates)
    if not forecast.is_of_the_script:
        return
    if forecast.failure:
        use, failure = _Use(plan, step, limit=0), forecast.failure.removesuffix(".")
        message = f"{use.name} will fail at step {forecast.steps[-1]:,} of {plan.updates:,}, with {failure}."
        undone = max(plan.updates - forecast.steps[-1], 1) / plan.updates
        yield use.off_plan(undone, message, "Count its length in updates, over all epochs.")
        return
    share = (1 - forecast.steps[0] / plan.updates) / len(rates)  # Of the training, for each point.
    use = _Use(plan, step, limit, share * float(np.sum(rates[int(rates.argmax()) :] <= _IDLE_RATE * forecast.peak)))
    for measurement in chain(_too_often(use), _too_seldom(use)):
        yield measurement.with_finding(message=f"Run ahead to the script's end, {measurement.finding.message}")
    if rates[-1] == forecast.peak > _RUNAWAY * forecast.initial > 0:
        rise = f"from {number(forecast.initial, 3)} to {number(forecast.peak, 3)}"
        message = f"Run ahead, {use.name} raises the rate {rise}, and never lowers it."
        yield use.off_plan(1, message, "Give it a factor below 1.")
    zero = share * float(np.sum(rates == 0))
    message = f"Run ahead, {use.name} holds the rate at 0 for {zero:.0%} of the training."
    yield use.off_plan(zero, message, "Check its factor and its length.")


def _made_anew(use: _Use, schedules: list[Schedule]) -> Iterator[Measurement]:
    """Making a scheduler again is a restart if it has gone through its plan by then."""
    plan = use.plan
    alike = [other for other in schedules if (other.kind, other.source) == (plan.kind, plan.source)]
    calls = max(other.first_position + other.calls for other in alike)
    if len(alike) >= _MANY_CYCLES and calls:
        yield use.off_plan(
            1 - calls / (plan.length or plan.period or 2),
            f"{plan.kind} is made anew again and again, and is stepped only {plural(calls, 'time')}"
            f"{at_line(plan.source)} before it starts from the beginning.",
            "Create the scheduler once, before the loop over epochs.",
        )


def _is_of_timm(plan: Schedule) -> bool:
    return plan.kind.endswith("LRScheduler")


def _too_often(use: _Use) -> Iterator[Measurement]:
    plan = use.plan
    if plan.calls <= plan.updates / 2:
        return
    past_the_end = 0 if plan.length is None else 1 - plan.length / use.position
    is_overrun = past_the_end >= use.limit
    opening = f"{use.stepped}, and is planned for {plan.length:,}." if plan.length else f"{use.stepped}."
    resting = f" The rate is next to 0 for {use.idle:.0%} of the run." if use.idle > use.limit / 2 else ""
    if is_overrun or resting:
        advice = "Step it once for each update of the optimizer, not for each batch."
        yield use.off_plan(1 - plan.updates / plan.calls, opening + resting, advice)
    advice = "Count its length in updates, over all epochs, or step it once an epoch."
    if "cosine" in plan.kind.lower():
        beyond = "The rest of the run is past its end." if _is_of_timm(plan) else "Past its end, the rate climbs again."
        # A class of torch or timm is often left to go through a few cycles, unlike a function of Hugging Face.
        least = _MANY_CYCLES_SHARE if plan.kind[0].isupper() else 0
        yield use.off_plan(past_the_end, opening + (resting or f" {beyond}"), advice, least)
    if is_overrun or plan.length is None:
        yield use.off_plan(use.idle, opening + resting, advice)


def _too_seldom(use: _Use) -> Iterator[Measurement]:
    plan = use.plan
    if not plan.calls:
        yield use.off_plan(
            1,
            f"{plan.kind} is made{at_line(plan.source)} and never stepped.",
            "Call step(epoch) if it has t_in_epochs, and otherwise step_update(updates). It ignores the other call."
            if _is_of_timm(plan)
            else "Call scheduler.step() after each update or epoch.",
        )
    # A plan that is as long as the run's updates was counted in them.
    if plan.length and _PER_EPOCH * plan.calls < plan.updates < _PER_EPOCH * plan.length:
        warming = f" Its warm-up of {plan.warm_up:,} never ends." if (plan.warm_up or 0) > use.position else ""
        yield use.off_plan(
            1 - use.position / plan.length,
            f"{use.stepped}, and is planned for {plan.length:,}.{warming}",
            "Step it after each update of the optimizer.",
            _PER_EPOCH_SHARE,
        )
    if plan.warm_up:
        yield use.off_plan(
            1 - use.position / plan.warm_up,
            f"{use.stepped}, so its warm-up of {plan.warm_up:,} never ends.",
            "Count its length in updates, and keep the warm-up to a small part of the run.",
        )


def _wrong_way(use: _Use, evidence: Evidence) -> Iterator[Measurement]:
    first, last, mode = use.plan.first_metric, use.plan.last_metric, use.plan.mode
    if first is None or last is None:
        return
    # A validation loss may rise, so a metric that rises counts only if it is an accuracy.
    results = evidence.training.by_module(lambda facts: facts.evaluated)
    accuracies = {round(result.accuracy or 0, 4) for _, _, result in results}
    is_a_score = not accuracies.isdisjoint([round(last, 4), round(last / 100, 4)])
    if (last > first) == is_a_score == (mode == "min"):
        message = (
            f"{use.name} has the mode {mode!r}, and cuts the rate as its metric improves from {number(first, 3)} to "
            f"{number(last, 3)}."
        )
        yield use.off_plan(1, message, f"Pass mode={'max' if is_a_score else 'min'!r}.")
