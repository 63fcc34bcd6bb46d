"""Presents timm's schedulers as torch's. Theirs are told a position, where torch's are stepped."""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorlib.recorder.pytorch.patches import Function, Patches

_LONGEST_ADVANCE = 1000  # A position that counts tokens would take long to go through.


class SteppedView:
    """One of timm's schedulers, with the attributes that torch's have for the same things."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self.optimizer = weakref.ref(scheduler), scheduler.optimizer
        self.kind = type(scheduler).__name__
        self.last_epoch, self._is_initial = 0, True

    def advance(self, position: int, stepped: Callable[["SteppedView"], None]) -> None:
        if self._is_initial:
            self._read_plan(self._scheduler())
            self.last_epoch = max(position - 1, 0)
        self.last_epoch = max(self.last_epoch, position - _LONGEST_ADVANCE)
        while self.last_epoch < position:
            self.last_epoch += 1
            stepped(self)

    def _read_plan(self, scheduler: Any) -> None:
        settings = vars(scheduler)
        self._is_initial, self.num_warmup_steps = False, settings.get("warmup_t") or None
        if "t_initial" in settings and hasattr(scheduler, "get_cycle_length"):
            self.total_steps = scheduler.get_cycle_length()
        elif isinstance(decays := settings.get("decay_t"), list | tuple):
            self.milestones = decays
        else:
            self.step_size = decays

    def step(self) -> None:
        scheduler: Any = self._scheduler()
        position = self.last_epoch + 1
        (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(position)
        self.last_epoch = position


def watch(patches: Patches, stepped: Callable[[SteppedView], None]) -> None:
    """Call `stepped` when a scheduler is made, and once for each position by which it advances."""
    base = getattr(sys.modules.get("timm.scheduler.scheduler"), "Scheduler", None)
    if base is None or "_get_values" not in vars(base):
        return
    views: weakref.WeakKeyDictionary[Any, SteppedView] = weakref.WeakKeyDictionary()

    def view_of(scheduler: Any) -> SteppedView:
        return views.get(scheduler) or views.setdefault(scheduler, SteppedView(scheduler))

    def watched_init(init: Function) -> Function:
        def watched(scheduler: Any, *args: Any, **kwargs: Any) -> None:
            init(scheduler, *args, **kwargs)
            # A plateau steps in its own way, through one of torch's schedulers.
            if type(scheduler).step is base.step:
                stepped(view_of(scheduler))

        return watched

    def watched_values(values_at: Function) -> Function:
        def watched(scheduler: Any, position: Any, *args: Any, **kwargs: Any) -> Any:
            values = values_at(scheduler, position, *args, **kwargs)
            if values is not None:  # Otherwise it counts updates and was given an epoch, or the reverse.
                with suppress(Exception):  # A subclass may differ in any way, and the training must go on.
                    view_of(scheduler).advance(int(position), stepped)
            return values

        return watched

    patches.wrap(base, "__init__", watched_init)
    patches.wrap(base, "_get_values", watched_values)
