"""Runs a learning rate schedule ahead, at the pace at which the script has been stepping it."""

import math
import time
import warnings
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tensorlib.core.facts import Forecast
from tensorlib.recorder.dry_run.planned_length import PlannedLength
from tensorlib.recorder.dry_run.script_state import Untestable
from tensorlib.recorder.observers.schedules import plan_of

_MOST_POINTS, _MOST_SECONDS = 400, 3.0


def forecast(
    calls: Mapping[Any, int], sources: Mapping[Any, str | None], updates: int, length: PlannedLength | None, peak: float
) -> Forecast:
    """`calls` has how often each scheduler was stepped in these updates, and `peak` their highest rate."""
    parts = {id(part) for scheduler in calls for part in getattr(scheduler, "_schedulers", ())}
    outermost = [scheduler for scheduler in calls if id(scheduler) not in parts]
    if len(outermost) != 1:
        raise Untestable("there are several schedulers" if outermost else "no scheduler was made")
    scheduler = outermost[0]
    if isinstance(scheduler, ReduceLROnPlateau):
        raise Untestable("it follows a metric")
    # A sequence passes each call on to one of its parts, and a chain to all of them.
    inner = [calls.get(part, 0) for part in getattr(scheduler, "_schedulers", ())]
    done = calls[scheduler] or getattr(scheduler, "last_epoch", max(inner, default=0)) * bool(inner)
    plan, pace = plan_of(scheduler), _pace(done, updates, length)
    position = getattr(scheduler, "last_epoch", done)
    # A resumed training has only the rest of its length to go.
    planned = length.updates - int((position - done) / pace) if length else int((plan.length or 0) / pace)
    if planned <= updates:
        raise Untestable("the training's length couldn't be read" if length is None else "the training has ended")
    steps, rates, failure, deadline = [], [], "", time.monotonic() + _MOST_SECONDS
    with warnings.catch_warnings(action="ignore"):
        for step in [*range(updates, planned - 1, -(-planned // _MOST_POINTS)), planned - 1]:
            try:
                while done < int(step * pace + 1e-6):
                    scheduler.step()
                    done += 1
            except Exception as error:
                failure, step = f"{type(error).__name__}: {error}"[:300], int(done / pace)
            steps.append(step)
            rates.append(max(float(group["lr"]) for group in scheduler.optimizer.param_groups))
            if failure or time.monotonic() > deadline:
                break
    schedule = replace(plan, source=sources.get(scheduler), calls=int(planned * pace + 1e-6), updates=planned)
    groups = scheduler.optimizer.param_groups
    initial = max(float(group.get("max_lr") or group.get("initial_lr") or 0) for group in groups)
    return Forecast(schedule, steps, rates, max(peak, *rates), initial, length is not None, failure)


def _pace(calls: int, updates: int, length: PlannedLength | None) -> float:
    """Return the scheduler's calls for each update."""
    if calls > updates / 2:
        return round(calls / updates)
    if length and length.per_epoch and math.isfinite(length.per_epoch) and calls == int(updates / length.per_epoch):
        return 1 / length.per_epoch
    if calls < 2:
        raise Untestable("it isn't known how often the scheduler is stepped")
    return 1 / round(updates / calls)
