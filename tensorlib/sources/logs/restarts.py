"""Steps that go back or repeat. No curve is made of points that no one training had."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.log import Curve
from tensorlib.core.text import plural
from tensorlib.sources.logs.series import RawLog, Series

Attempt = dict[str, Series]

_MAX_VALUES_PER_STEP = 1.5
_LEVEL_POINTS = 3  # A loss's level is the median of so many points.


@dataclass
class Resolved:
    current: dict[str, Curve] = field(default_factory=dict)
    superseded: list[dict[str, Curve]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # Each continues a sentence that begins with the file's name.


def resolve(log: RawLog, leader: str) -> Resolved:
    """Resolves restarts and repeated steps. The series `leader`, which is the loss if there is one, decides for all."""
    result, leading = Resolved(), log.series[leader]
    series = log.series
    starts = np.flatnonzero(leading.steps[1:] < leading.steps[:-1]) + 1
    if len(starts) > len(leading) / 4 and len(np.unique(leading.steps)) == len(leading):  # Its rows were sorted anew.
        series = {name: scalar[np.argsort(scalar.steps, kind="stable")] for name, scalar in series.items()}
        starts = starts[:0]
    chain, *attempts = _split_at_restarts(series, leading, starts)
    chains, superseded, carried_on = {name: [scalar] for name, scalar in chain.items()}, [], 0
    for start, attempt in zip(starts.tolist(), attempts, strict=True):
        first_step, so_far = int(leading.steps[start]), chains[leader]
        if len(attempt[leader]) == 1 and start == len(leading) - 1 > _LEVEL_POINTS:  # Such as a row for the best epoch.
            superseded.append(attempt)
            continue
        if _is_a_new_epoch(log, leading, start) or (
            first_step <= so_far[0].steps[0]
            and _continues(so_far[0].values, so_far[-1].values, attempt[leader].values, carried_on > 0)
        ):
            attempt, carried_on = _shifted(attempt, chains, leader), carried_on + 1
        else:
            earlier = {name: Series.joined(parts) for name, parts in chains.items()}
            is_resumed = first_step > so_far[0].steps[0]
            kept = {
                name: scalar.steps < min([first_step, *attempt.get(name, scalar[:0]).steps[:1]])
                if is_resumed
                else slice(0)
                for name, scalar in earlier.items()
            }
            chains = {name: [scalar[kept[name]]] for name, scalar in earlier.items() if len(scalar[kept[name]])}
            superseded.append({name: scalar[sum(map(len, chains.get(name, []))) :] for name, scalar in earlier.items()})
        for name, continuation in attempt.items():
            chains.setdefault(name, []).append(continuation)
    if carried_on:
        result.remarks.append(f"restarts its step counter {plural(carried_on, 'time')}. They are numbered through.")
    current = {name: Series.joined(parts) for name, parts in chains.items()}
    result.current = _curves(current, leader, log.has_steps, result.remarks)
    result.superseded = [_curves(attempt, leader, log.has_steps, []) for attempt in superseded]
    return result


def _split_at_restarts(series: Mapping[str, Series], leading: Series, starts: Array) -> list[Attempt]:
    """Cuts every series where the leading one goes back."""
    attempts: list[Attempt] = [{} for _ in range(len(starts) + 1)]
    for name, scalar in series.items():
        cuts = []
        # Between the leader's last point and its next, this series belongs to the next attempt once it goes back.
        lows = scalar.order.searchsorted(leading.order[starts - 1], "right")
        highs = scalar.order.searchsorted(leading.order[starts])
        for low, high, first_step in zip(lows.tolist(), highs.tolist(), leading.steps[starts].tolist(), strict=True):
            restarts = (
                index
                for index in range(low, high)
                if scalar.steps[index] <= (scalar.steps[index - 1] - 1 if index else first_step)
            )
            cuts.append(next(restarts, high))
        for attempt, (start, stop) in zip(
            attempts, pairwise([0, *(starts if scalar is leading else cuts), len(scalar)]), strict=True
        ):
            if stop > start:
                attempt[name] = scalar[start:stop]
    return attempts


def _is_a_new_epoch(log: RawLog, leading: Series, start: int) -> bool:
    if log.epochs is None:
        return False
    indices = log.epochs.order.searchsorted(leading.order[start - 1 : start + 1], "right") - 1
    before, after = log.epochs.values[indices.clip(0)]
    return bool(after > before)


def _continues(beginning: Array, end: Array, following: Array, has_before: bool) -> bool:
    """Tells whether the values after a restart are nearer to where the training ended than to where it began."""
    with np.errstate(all="ignore"):
        began, ended, follows = (
            np.median(part) for part in (beginning[:_LEVEL_POINTS], end[-_LEVEL_POINTS:], following[:_LEVEL_POINTS])
        )
        if has_before:  # Its steps count within each epoch, so only a return to the start is a new training.
            return bool(abs(follows - began) > min(abs(began) / 4, abs(follows - ended)) or np.isnan(follows))
        is_after_a_rise = ended > began and follows < ended / 2
        return bool(abs(follows - ended) < abs(follows - began) and not is_after_a_rise)


def _shifted(attempt: Attempt, chains: Mapping[str, list[Series]], leader: str) -> Attempt:
    """Numbers an attempt's steps on from the last. A series that counts on by itself is left as it is."""
    offset = _offset(chains[leader][-1].steps, attempt[leader].steps)
    return {
        name: scalar
        if name in chains and scalar.steps[0] > chains[name][-1].steps[-1]
        else replace(scalar, steps=scalar.steps + offset)
        for name, scalar in attempt.items()
    }


def _offset(before: Array, after: Array) -> int:
    interval = int(before[-1] - before[-2]) if len(before) > 1 else 1
    return int(before[-1] - after[0]) + max(interval, 1)


def _curves(attempt: Attempt, leader: str, has_steps: bool, remarks: list[str]) -> dict[str, Curve]:
    leading = attempt.get(leader)
    if leading and _repeats(leading) and (not has_steps or leading.steps[0] == leading.steps[-1]):
        remarks.append("has many values for a step, so they are numbered in the order of writing.")
        attempt = {
            name: replace(scalar, steps=(leading.order.searchsorted(scalar.order, "right") - 1).clip(0))
            for name, scalar in attempt.items()
        }
    attempt = {name: _with_monotonic_steps(scalar) for name, scalar in attempt.items() if len(scalar)}
    if averaged := [name for name, scalar in attempt.items() if _repeats(scalar)]:
        remarks.append(f"has several values of {averaged[0]} for a step. The curves have their means.")
    return {name: _curve(scalar, name in averaged) for name, scalar in attempt.items()}


def _with_monotonic_steps(series: Series) -> Series:
    """Renumbers a series whose own counter restarts, as the batches of each evaluation do."""
    if not (restarts := np.flatnonzero(series.steps[1:] < series.steps[:-1]) + 1).size:
        return series
    offsets = np.zeros(len(series), np.int64)
    offsets[restarts] = series.steps[restarts - 1] - series.steps[restarts] + 1
    return replace(series, steps=series.steps + offsets.cumsum())


def _repeats(series: Series) -> bool:
    """Tells whether a series usually has several different values for a step."""
    is_same_step = series.steps[1:] == series.steps[:-1]
    others = np.count_nonzero(is_same_step & (series.values[1:] != series.values[:-1]))
    return bool(others > (_MAX_VALUES_PER_STEP - 1) * (len(series) - np.count_nonzero(is_same_step)))


def _curve(series: Series, is_averaged: bool) -> Curve:
    """Reduces each step's values to their mean or their last, but never loses a non-finite one."""
    starts = np.flatnonzero(np.append(True, series.steps[1:] != series.steps[:-1]))
    if len(starts) == len(series):
        return Curve(series.steps, series.values)
    stops = np.append(starts[1:], len(series))
    with np.errstate(all="ignore"):
        means = np.add.reduceat(series.values.astype(np.float64), starts) / (stops - starts)
    values = means if is_averaged else np.where(np.isfinite(means), series.values[stops - 1], means)
    return Curve(series.steps[starts], values.astype(series.values.dtype))
