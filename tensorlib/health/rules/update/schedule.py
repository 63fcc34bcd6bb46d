"""Compares a schedule's unit, length and direction with the training's."""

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
_SIMULATED = "Simulated to the script's end"


@dataclass(frozen=True)
class _Usage:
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

    def off_plan(self, share: float, message: str, advice: str) -> Measurement:
        numbers = {"calls": self.plan.calls, "updates": self.plan.updates, "length": self.plan.length}
        finding = warning("loss", self.step, message, advice, basis=EXACT, source=self.plan.source, evidence=numbers)
        return Measurement(share, finding, self.limit)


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

    A scheduler is stepped too often, too seldom or never for its plan; its warm-up never ends; it is re-created before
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
    yield from _recreated(_Usage(schedules[-1], int(rates.steps[0]), limit), schedules)
    is_over = "last_step" in evidence.run.settings and not evidence.training.dry_run.is_cut_short
    for plan in (plan for plan in schedules if plan.updates >= _LEAST_UPDATES):
        values = rates.values[-plan.updates :]
        idle = np.sum(values[int(values.argmax()) :] < _IDLE_RATE * values.max()) / len(values)
        # A schedule that decays now and then does no harm before its first decay.
        step = int(rates.steps[-len(values) :][np.argmax(values != values[0]) if plan.period else 0])
        usage = _Usage(plan, step, limit, float(idle))
        yield from _too_often(usage)
        if values[-1] < values[0]:
            yield from _wrong_way(usage, evidence)
        if is_over and len(schedules) == 1:  # The parts of a sequence each have a turn.
            yield from _too_seldom(usage)


def _ahead(forecast: Forecast, step: int, limit: float) -> Iterator[Measurement]:
    plan, rates = forecast.schedule, np.array(forecast.rates)
    if not forecast.is_of_the_script:
        return
    if forecast.failure:
        usage, failure = _Usage(plan, step, limit=0), forecast.failure.removesuffix(".")
        message = f"{usage.name} will fail at step {forecast.steps[-1]:,} of {plan.updates:,}, with {failure}."
        undone = max(plan.updates - forecast.steps[-1], 1) / plan.updates
        yield usage.off_plan(undone, message, "Count its length in updates, over all epochs.")
        return
    share = (1 - forecast.steps[0] / plan.updates) / len(rates)  # Of the training, for each point.
    usage = _Usage(plan, step, limit, share * float(np.sum(rates[int(rates.argmax()) :] <= _IDLE_RATE * forecast.peak)))
    for measurement in chain(_too_often(usage), _too_seldom(usage)):
        yield measurement.with_finding(message=f"{_SIMULATED}, {measurement.finding.message}")
    if rates[-1] == forecast.peak > _RUNAWAY * forecast.initial > 0:
        rise = f"from {number(forecast.initial, 3)} to {number(forecast.peak, 3)}"
        message = f"{_SIMULATED}, {usage.name} raises the rate {rise}, and never lowers it."
        yield usage.off_plan(1, message, "Give it a factor below 1.")
    zero = share * float(np.sum(rates == 0))
    message = f"{_SIMULATED}, {usage.name} holds the rate at 0 for {zero:.0%} of the training."
    yield usage.off_plan(zero, message, "Check its factor and its length.")


def _recreated(usage: _Usage, schedules: list[Schedule]) -> Iterator[Measurement]:
    """Making a scheduler again is a restart if it has gone through its plan by then."""
    plan = usage.plan
    alike = [other for other in schedules if (other.kind, other.source) == (plan.kind, plan.source)]
    calls = max(other.first_position + other.calls for other in alike)
    if len(alike) >= _MANY_CYCLES and calls:
        yield usage.off_plan(
            1 - calls / (plan.length or plan.period or 2),
            f"{plan.kind} is created again and again, and is stepped only {plural(calls, 'time')}"
            f"{at_line(plan.source)} before it starts from the beginning.",
            "Create the scheduler once, before the loop over epochs.",
        )


def _is_of_timm(plan: Schedule) -> bool:
    return plan.kind.endswith("LRScheduler")


def _too_often(usage: _Usage) -> Iterator[Measurement]:
    plan = usage.plan
    if plan.calls <= plan.updates / 2:
        return
    past_the_end = 0 if plan.length is None else 1 - plan.length / usage.position
    is_overrun = past_the_end >= usage.limit
    opening = f"{usage.stepped}, and is planned for {plan.length:,}." if plan.length else f"{usage.stepped}."
    resting = f" The rate is next to 0 for {usage.idle:.0%} of the run." if usage.idle > usage.limit / 2 else ""
    if is_overrun or resting:
        advice = "Step it once for each update of the optimizer, not for each batch."
        yield usage.off_plan(1 - plan.updates / plan.calls, opening + resting, advice)
    advice = "Count its length in updates, over all epochs, or step it once an epoch."
    # A class of torch or timm is often left to go through a few cycles, unlike a function of Hugging Face.
    cycles = _MANY_CYCLES if plan.kind[0].isupper() else 1
    if "cosine" in plan.kind.lower() and plan.calls > cycles * (plan.length or 0):
        beyond = "The rest of the run is past its end." if _is_of_timm(plan) else "Past its end, the rate climbs again."
        yield usage.off_plan(past_the_end, opening + (resting or f" {beyond}"), advice)
    if is_overrun or plan.length is None:
        yield usage.off_plan(usage.idle, opening + resting, advice)


def _too_seldom(usage: _Usage) -> Iterator[Measurement]:
    plan = usage.plan
    if not plan.calls:
        yield usage.off_plan(
            1,
            f"{plan.kind} is made{at_line(plan.source)} and never stepped.",
            "Call step(epoch) if it has t_in_epochs, and otherwise step_update(updates). It ignores the other call."
            if _is_of_timm(plan)
            else "Call scheduler.step() after each update or epoch.",
        )
    is_per_epoch = plan.updates > _PER_EPOCH * plan.calls
    # A plan that is as long as the run's updates was counted in them.
    if is_per_epoch and plan.length and plan.length > max(_PER_EPOCH * usage.position, plan.updates / _PER_EPOCH):
        warming = f" Its warm-up of {plan.warm_up:,} never ends." if (plan.warm_up or 0) > usage.position else ""
        yield usage.off_plan(
            1 - usage.position / plan.length,
            f"{usage.stepped}, and is planned for {plan.length:,}.{warming}",
            "Step it after each update of the optimizer.",
        )
    if plan.warm_up:
        yield usage.off_plan(
            1 - usage.position / plan.warm_up,
            f"{usage.stepped}, so its warm-up of {plan.warm_up:,} never ends.",
            "Count its length in updates, and keep the warm-up to a small part of the run.",
        )


def _wrong_way(usage: _Usage, evidence: Evidence) -> Iterator[Measurement]:
    first, last, mode = usage.plan.first_metric, usage.plan.last_metric, usage.plan.mode
    if first is None or last is None:
        return
    # A validation loss may rise, so a metric that rises counts only if it is an accuracy.
    results = evidence.training.by_module(lambda facts: facts.evaluated)
    accuracies = {round(result.accuracy or 0, 4) for _, _, result in results}
    is_a_score = not accuracies.isdisjoint([round(last, 4), round(last / 100, 4)])
    if (last > first) == is_a_score == (mode == "min"):
        message = (
            f"{usage.name} has the mode {mode!r}, and cuts the rate as its metric improves from {number(first, 3)} to "
            f"{number(last, 3)}."
        )
        yield usage.off_plan(1, message, f"Pass mode={'max' if is_a_score else 'min'!r}.")
