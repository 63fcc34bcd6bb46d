"""Compares the steps before a resume with those after it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.checkpoints import data_order
from tensorlib.health.rules.checkpoints.across_a_resume import JUMP, WINDOW, Resume, Sides
from tensorlib.health.rules.checkpoints.history import count_of, is_learnt, names_text
from tensorlib.health.tensor_statistics import MissingData

SETBACK_SHARE = Threshold("setback_share", 0.3)
_NEAR_CHANCE, _REPEATED_SHARE = 0.8, 0.2
_MOST_RESUMES = 8  # A model that is loaded more often is a federated client, or is swapped with its average.


@rule(
    "resume",
    RuleKind.CAUSE,
    "training doesn't go on from where it stopped",
    signal="lost_share",
    proof=proofs.Shown("resume"),
    thresholds=(SETBACK_SHARE,),
)
def resume(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the weights, optimizer state, schedule, progress or data order that a resume loses.

    At a resume the weights, the optimizer's state, the schedule or an unfinished first epoch start again, or the loss
    gives up much of its progress. It is a note if the data goes back in a later epoch. A new optimizer on
    other data is a new stage. It needs a recording of both sides, or of a start with a restored optimizer.
    """
    history = evidence.training.weights_history
    starts = [
        Resume(evidence, step, event, history[place - 1][1] if place else None)
        for place, (step, event) in enumerate(history)
        if event.use == "trained"
    ]
    if len({start.step for start in starts}) < 2 and not any(start.has_optimizer_state for start in starts):
        raise MissingData("a recording of a training that is resumed")
    if len(starts) <= _MOST_RESUMES:
        yield from first_fault(measurement for start in starts for measurement in _lost_at(start))


def _lost_at(start: Resume) -> Iterator[Measurement | None]:
    yield _forgotten_weights(start)
    yield _restarted_schedule(start)
    if start.has_both_sides:
        yield _partly_loaded(start)
        # A new optimizer may begin a second stage, whose loss is rightly another.
        yield _forgotten_optimizer(start) or _set_back(start)
    yield from _restarted_data(start)


def _forgotten_weights(start: Resume) -> Measurement | None:
    loss, step = start.evidence.loss, start.step
    first = loss.value_at(step) if loss else None
    if start.load or not start.has_optimizer_state or loss is None or first is None:
        return None
    earlier = loss.values[loss.steps < step]
    # Weights may also come in ways that aren't seen, and the loss then shows that they are trained.
    level = float(earlier[0] + earlier[-WINDOW:].mean()) / 2 if len(earlier) else _NEAR_CHANCE * (loss.chance or np.inf)
    if first < level or start.evidence.training.audits[0].step > step:
        return None
    message = (
        f"Training starts at step {step:,} with a restored optimizer and weights that weren't loaded. The loss is "
        f"back at {number(first, 3)}."
    )
    return _lost(start, 1, message, "Load the model's state dict too.", basis=EXACT, evidence={"loss": first})


def _restarted_schedule(start: Resume) -> Measurement | None:
    rate = start.restarted_rate if start.has_optimizer_state else None
    if rate is None:
        return None
    what = "the optimizer goes on but the schedule starts again"
    message = (
        f"{_at(start)}, {what}: {_change('rate', rate)}, and {_change('loss', start.loss)}."
        if start.has_both_sides
        else f"At the resume{at_line(start.source)}, {what}: {_change('rate', rate)}."
    )
    advice = "Save and load the scheduler's state dict, after making the scheduler."
    numbers = {"rate_before": rate.before, "rate_after": rate.after}
    return _lost(start, 1, message, advice, basis=EXACT if start.has_both_sides else LIKELY, evidence=numbers)


def _restarted_data(start: Resume) -> Iterator[Measurement]:
    """Without the optimizer's state it is a new stage, which rightly takes its data from the beginning."""
    if not (start.load and start.has_optimizer_state):
        return
    advice = (
        "Save the epoch, the count of its batches and the random generators' states. Restore them and skip those "
        "batches, or use torchdata's StatefulDataLoader."
    )
    if (found := data_order.repeated_in_the_first_epoch(start)) and found.repeated:
        message = (
            f"{_at(start)}, the data starts again: {found.repeated:,} of the {plural(found.seen, 'sample')} from "
            "before it are trained on a second time, while others haven't had their first."
        )
        share = found.repeated / min(found.seen, found.later)
        numbers = {"repeated": found.repeated, "samples": found.seen}
        yield _lost(start, share, message, advice, _REPEATED_SHARE, basis=EXACT, evidence=numbers, exhibit="repeats")
    if replay := data_order.replayed_batches(start):
        message = (
            f"{_at(start)}, the data goes back to where it was at step {start.step - replay.lag:,}: the "
            f"{plural(replay.batches, 'batch')} compared come again, in the same order."
        )
        share, numbers = min(replay.lag / start.step, 1), replay._asdict()
        yield _lost(start, share, message, advice, severity="note", basis=EXACT, evidence=numbers, exhibit="replay")


def _partly_loaded(start: Resume) -> Measurement | None:
    groups = start.weights.groups
    fresh = [group for group in groups if group.is_trained and not (group.is_constant or is_learnt(group))]
    if not (start.load and _is_set_back(start) and fresh and any(map(is_learnt, groups))):
        return None
    message = (
        f"{_at(start)}, the trained weights are loaded except for {names_text(fresh)}, and "
        f"{_change('loss', start.loss)}."
    )
    advice = "The data is the same, so load the whole checkpoint, with strict=True."
    share = count_of(fresh) / count_of([group for group in groups if group.is_trained])
    return _lost(start, share, message, advice, basis=LIKELY, evidence={"setback": start.setback})


def _forgotten_optimizer(start: Resume) -> Measurement | None:
    optimizers = (optimizer for audit in start.evidence.training.audits for optimizer in audit.optimizers)
    had_state = any(group.momentum or group.betas for optimizer in optimizers for group in optimizer.groups)
    if not (start.load and had_state) or start.has_optimizer_state:
        return None
    rate = start.rate if start.has_restarted or start.has_jumped else None
    has_risen = start.loss.after > JUMP * start.loss.before
    is_harmful = start.has_the_same_settings and (rate is not None or _is_set_back(start) or has_risen)
    schedule = f" and its schedule ({_change('rate', rate)})" if rate else ""
    return _lost(
        start,
        1,
        f"{_at(start)}, the weights go on without the optimizer's state{schedule}, and {_change('loss', start.loss)}.",
        "To resume, load the optimizer's state dict too" + (", and the scheduler's." if rate else "."),
        severity="warning" if is_harmful or start.has_restored_schedule else "note",
        basis=LIKELY,
        evidence={"setback": start.setback},
    )


def _set_back(start: Resume) -> Measurement:
    message = f"{_at(start)}, {_change('loss', start.loss)}, so it isn't the same model or the same data."
    advice = "Check which checkpoint is loaded, and that all of it is."
    limit = start.evidence.limits[SETBACK_SHARE]
    return _lost(start, start.progress_lost, message, advice, limit, evidence={"setback": start.setback})


def _is_set_back(start: Resume) -> bool:
    return start.progress_lost > start.evidence.limits[SETBACK_SHARE]


def _at(start: Resume) -> str:
    return f"At the resume of step {start.step:,}{at_line(start.source)}"


def _change(what: str, sides: Sides) -> str:
    return f"the {what} goes from {number(sides.before, 3)} to {number(sides.after, 3)}"


def _lost(start: Resume, share: float, message: str, advice: str, least: float = 0, **details: Any) -> Measurement:
    return Measurement(share, warning("loss", start.step, message, advice, source=start.source, **details), least)
