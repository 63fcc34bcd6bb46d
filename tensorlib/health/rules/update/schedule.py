"""Compares a schedule's unit, length and direction with the training's."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.facts import Forecast, Schedule
from tensorlib.core.text import number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.rule import RuleKind, at_line, rule, warning
from tensorlib.health.tensor_statistics import MissingData

_LEAST_UPDATES = 20
_OVERRUN = 1.4  # A plan is overrun, or left unfinished, by this factor.
_MANY_CYCLES = 4
_RUNAWAY = 10  # No schedule means to end at this multiple of the rate that its optimizer was given.
_IDLE_RATE, _IDLE_SHARE = 0.02, 0.3  # The rate is under that share of its peak for this share of the run.
_PER_EPOCH = 4  # A scheduler that waits for so many updates counts epochs.

Fault = tuple[str, str]  # A message and its advice.


@rule("schedule", RuleKind.CAUSE, "the schedule doesn't fit the training", proof=proofs.Shown("schedule"))
def schedule(evidence: Evidence) -> Iterator[Finding]:
    """Compare each scheduler's calls with its plan and with the optimizer's updates.

    A scheduler is stepped too often, too seldom or never for its plan; its warm-up never ends; it is made anew before
    it has run; or a plateau has the wrong mode. It needs a recording, with a scheduler of torch, Hugging Face or timm.
    """
    training = evidence.training
    schedules, rates = training.last(lambda facts: facts.schedules), training.log.usual("train", "learning_rate")
    if (forecast := training.dry_run.forecast) and rates and (fault := _fault_ahead(forecast)):
        numbers = {
            "calls": forecast.schedule.calls,
            "updates": forecast.schedule.updates,
            "length": forecast.schedule.length,
        }
        yield warning(
            "loss", int(rates.steps[0]), *fault, basis=EXACT, source=forecast.schedule.source, evidence=numbers
        )
        return
    if not schedules or not rates:
        raise MissingData("a recording of a training with a scheduler")
    if fault := _made_anew(schedules):
        yield warning("loss", int(rates.steps[0]), *fault, basis=EXACT, source=schedules[-1].source)
        return
    is_alone = len(schedules) == 1  # The parts of a sequence each have a turn.
    for plan in (plan for plan in schedules if plan.updates >= _LEAST_UPDATES):
        values = rates.values[-plan.updates :]
        idle = float(
            np.mean(values[int(values.argmax()) :] < _IDLE_RATE * values.max()) * (1 - values.argmax() / len(values))
        )
        is_over = "last_step" in evidence.run.settings and not training.dry_run.is_cut_short
        fault = _too_often(plan, idle) or _wrong_way(plan, evidence, values[-1] < values[0])
        if fault := fault or (_too_seldom(plan, is_over) if is_alone else None):
            numbers = {"calls": plan.calls, "updates": plan.updates, "length": plan.length}
            # A schedule that decays now and then does no harm before its first decay.
            step = int(rates.steps[-len(values) :][np.argmax(values != values[0]) if plan.period else 0])
            yield warning("loss", step, *fault, basis=EXACT, source=plan.source, evidence=numbers)
            return


def _fault_ahead(forecast: Forecast) -> Fault | None:
    plan, rates = forecast.schedule, np.array(forecast.rates)
    if not forecast.is_of_the_script:
        return None
    if forecast.failure:
        return (
            f"{plan.kind}{at_line(plan.source)} will fail at step {forecast.steps[-1]:,} of {plan.updates:,}, with "
            f"{forecast.failure.removesuffix('.')}.",
            "Count its length in updates, over all epochs.",
        )
    share = (1 - forecast.steps[0] / plan.updates) / len(rates)  # Of the training, for each point.
    idle = share * float(np.sum(rates[int(rates.argmax()) :] <= _IDLE_RATE * forecast.peak))
    if fault := _too_often(plan, idle) or _too_seldom(plan, is_over=True):
        return f"Run ahead to the script's end, {fault[0]}", fault[1]
    if rates[-1] == forecast.peak > _RUNAWAY * forecast.initial > 0:
        message = (
            f"Run ahead, {plan.kind}{at_line(plan.source)} raises the rate from {number(forecast.initial, 3)} to "
            f"{number(forecast.peak, 3)}, and never lowers it."
        )
        return message, "Give it a factor below 1."
    if (zero := share * float(np.sum(rates == 0))) > _IDLE_SHARE:
        message = f"Run ahead, {plan.kind}{at_line(plan.source)} holds the rate at 0 for {zero:.0%} of the training."
        return message, "Check its factor and its length."
    return None


def _made_anew(schedules: list[Schedule]) -> Fault | None:
    """Making a scheduler again is a restart if it has gone through its plan by then."""
    plan = schedules[-1]
    alike = [other for other in schedules if (other.kind, other.source) == (plan.kind, plan.source)]
    calls = max(other.first_position + other.calls for other in alike)
    if len(alike) < _MANY_CYCLES or not calls or _OVERRUN * calls >= (plan.length or plan.period or 2):
        return None
    return (
        f"{plan.kind} is made anew again and again, and is stepped only {plural(calls, 'time')}{at_line(plan.source)} "
        "before it starts from the beginning.",
        "Create the scheduler once, before the loop over epochs.",
    )


def _is_of_timm(plan: Schedule) -> bool:
    return plan.kind.endswith("LRScheduler")


def _stepped(plan: Schedule) -> str:
    return (
        f"{plan.kind} is stepped {plural(plan.calls, 'time')}{at_line(plan.source)} in {plural(plan.updates, 'update')}"
    )


def _too_often(plan: Schedule, idle: float) -> Fault | None:
    resting = f" The rate is next to 0 for {idle:.0%} of the run." if idle > _IDLE_SHARE / 2 else ""
    planned = f", and is planned for {plan.length:,}" if plan.length else ""
    is_overrun = plan.length is not None and plan.first_position + plan.calls > _OVERRUN * plan.length
    if plan.calls > _OVERRUN * plan.updates and (is_overrun or resting):
        return (
            f"{_stepped(plan)}{planned}.{resting}",
            "Step it once for each update of the optimizer, not for each batch.",
        )
    is_per_batch = plan.calls > plan.updates / 2
    is_cycling = (
        "cosine" in plan.kind.lower()
        and is_overrun
        and plan.calls > (_MANY_CYCLES if plan.kind[0].isupper() else 1) * (plan.length or 0)
    )
    if is_per_batch and (is_cycling or (idle > _IDLE_SHARE and (is_overrun or plan.length is None))):
        advice = "Count its length in updates, over all epochs, or step it once an epoch."
        beyond = (
            " The rest of the run is past its end." if _is_of_timm(plan) else " Past its end, the rate climbs again."
        )
        return f"{_stepped(plan)}{planned}.{resting or beyond}", advice
    return None


def _too_seldom(plan: Schedule, is_over: bool) -> Fault | None:
    position = plan.first_position + plan.calls
    if not plan.calls and is_over:
        return (
            f"{plan.kind} is made{at_line(plan.source)} and never stepped.",
            "Call step(epoch) if it has t_in_epochs, and otherwise step_update(updates). It ignores the other call."
            if _is_of_timm(plan)
            else "Call scheduler.step() after each update or epoch.",
        )
    is_per_epoch = plan.updates > _PER_EPOCH * max(plan.calls, 1)
    # A plan that is as long as the run's updates was counted in them.
    if is_per_epoch and plan.length and plan.length > max(_PER_EPOCH * position, plan.updates / _PER_EPOCH) and is_over:
        warming = f" Its warm-up of {plan.warm_up:,} never ends." if (plan.warm_up or 0) > position else ""
        return (
            f"{_stepped(plan)}, and is planned for {plan.length:,}.{warming}",
            "Step it after each update of the optimizer.",
        )
    if is_over and plan.warm_up and plan.warm_up > _OVERRUN * position:
        return (
            f"{_stepped(plan)}, so its warm-up of {plan.warm_up:,} never ends.",
            "Count its length in updates, and keep the warm-up to a small part of the run.",
        )
    return None


def _wrong_way(plan: Schedule, evidence: Evidence, has_fallen: bool) -> Fault | None:
    first, last = plan.first_metric, plan.last_metric
    if first is None or last is None or not has_fallen or (last > first) != (plan.mode == "min"):
        return None
    # A validation loss may rise, so a metric that rises counts only if it is an accuracy.
    accuracies = [
        round(result.accuracy or 0, 4) for _, _, result in evidence.training.by_module(lambda facts: facts.evaluated)
    ]
    is_a_score = round(last, 4) in accuracies or round(last / 100, 4) in accuracies
    if is_a_score != (plan.mode == "min"):
        return None
    other = "max" if plan.mode == "min" else "min"
    message = (
        f"{plan.kind}{at_line(plan.source)} has the mode {plan.mode!r}, and cuts the rate as its metric improves from "
        f"{number(first, 3)} to {number(last, 3)}."
    )
    return message, f"Pass mode={other!r}."
