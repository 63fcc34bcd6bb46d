"""Measures the loss, the rate and the schedule on both sides of a step at which training starts."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.facts import Schedule, WeightsEvent
from tensorlib.core.log import Curve
from tensorlib.health.evidence import Evidence

WINDOW, JUMP = 10, 1.5
_FIRST_STEPS, _LEAST_STEPS, _LONG_WINDOW = 3, 20, 40


class Sides(NamedTuple):
    before: float
    after: float


def _is_a_jump(before: float, after: float) -> bool:
    return max(before, after) > JUMP * min(before, after)


@dataclass(frozen=True, eq=False)
class Resume:
    evidence: Evidence
    step: int
    weights: WeightsEvent  # As the first step finds them.
    previous: WeightsEvent | None

    @property
    def load(self) -> WeightsEvent | None:
        return self.previous if self.previous and self.previous.use == "loaded" else None

    @cached_property
    def saved_step(self) -> int:
        """Return the step whose weights it goes on from, which is earlier if it goes back to a checkpoint."""
        origins = (group.origin for group in self.weights.groups if group.is_trained and group.origin)
        return min(max((origin.step for origin in origins if origin.step), default=self.step), self.step - 1)

    @property
    def source(self) -> str | None:
        return (self.load or self.weights).source

    @property
    def has_optimizer_state(self) -> bool:
        return bool(self.weights.has_optimizer_state)

    @property
    def has_both_sides(self) -> bool:
        """Return whether the same training was recorded for long enough before this step, and after it."""
        steps = self._losses.steps
        return len(steps) > 0 and steps[0] + _LEAST_STEPS <= self.step <= steps[-1] and not self._is_a_new_stage()

    def _is_a_new_stage(self) -> bool:
        """A new optimizer rightly starts on weights that were rewound to their first values, or on other data."""
        if self.has_optimizer_state:
            return False
        if self.load and all(group.origin and group.origin.step is None for group in self.load.groups):
            return True
        if not self.evidence.samples.has_training:
            return False
        samples = self.evidence.samples.training.samples
        earlier, later = samples[samples["first_step"] < self.step], samples[samples["last_step"] >= self.step]
        had_come_round = len(earlier) > 0 and np.mean(earlier["visits"] > 1) > 1 / 2
        return bool(had_come_round and np.isin(later["content"], earlier["content"]).mean() < 1 / 2)

    @cached_property
    def _losses(self) -> Curve:
        return self.evidence.training.log.usual("train", "loss")

    @cached_property
    def _losses_before(self) -> Array:
        """Steps after the latest checkpoint are undone by its load. An older one may have been loaded by mistake."""
        steps, history = self._losses.steps, self.evidence.training.weights_history
        is_the_latest = not any(self.saved_step < step < self.step and event.use == "saved" for step, event in history)
        last = max(self.saved_step, steps[0]) if is_the_latest else self.step - 1
        return np.asarray(self._losses.values[steps <= last][-WINDOW:], float)

    @cached_property
    def loss(self) -> Sides:
        return Sides(float(self._losses_before.mean()), self._loss_after(WINDOW))

    def _loss_after(self, steps: int) -> float:
        return float(self._losses.values[self._losses.steps >= self.step][:steps].mean(dtype=float))

    def _share_lost_at(self, loss: float) -> float:
        """Return how much of the progress before the resume is given up at this loss. Mere noise is none."""
        learnt = float(self._losses.values[:_FIRST_STEPS].mean()) - self.loss.before
        return (loss - self.loss.before) / learnt if learnt > self._losses_before.std() else 0

    @property
    def setback(self) -> float:
        return self._share_lost_at(self._loss_after(_LONG_WINDOW))

    @property
    def progress_lost(self) -> float:
        return max(self.setback, self._share_lost_at(self.loss.after))

    @cached_property
    def rates(self) -> Curve:
        return self.evidence.training.log.usual("train", "learning_rate")

    @cached_property
    def rate(self) -> Sides | None:
        earlier = self.rates.values[self.rates.steps < self.step]
        later = self.rates.values[self.rates.steps >= self.step]
        # The first rate is the one that the optimizer was made or restored with. The scheduler sets the second.
        return Sides(float(earlier[-1]), float(later[:2][-1])) if len(earlier) and len(later) else None

    @property
    def has_jumped(self) -> bool:
        return self.rate is not None and _is_a_jump(*self.rate)

    def _last_schedule(self, is_after: bool) -> Schedule | None:
        noted = reversed(self.evidence.training.noted(lambda facts: facts.schedules))
        return next((plans[-1] for step, plans in noted if plans and (step >= self.step) == is_after), None)

    @cached_property
    def _replaced_schedule(self) -> tuple[Schedule, Schedule] | None:
        """Return the schedule from before, and the one that was made at the resume."""
        before, after = self._last_schedule(is_after=False), self._last_schedule(is_after=True)
        return (before, after) if before and after and after.updates <= self.rates.steps[-1] - self.step + 1 else None

    @property
    def has_restarted(self) -> bool:
        pair = self._replaced_schedule
        return pair is not None and pair[0].kind == pair[1].kind and not pair[1].first_position

    @property
    def restarted_rate(self) -> Sides | None:
        """Return the rate on both sides, if the schedule starts again."""
        rates = self.rates
        if self.has_both_sides:
            is_back = self.rate is not None and self.has_jumped and self.rate.after >= rates.values[0]
            return self.rate if self.has_restarted or is_back else None
        # Where the steps before weren't recorded, a restored optimizer still has the rate that they ended with.
        plan = next(
            (plans[-1] for _, plans in self.evidence.training.noted(lambda facts: facts.schedules) if plans), None
        )
        if plan is None or plan.first_position or len(rates) < 2 or rates.steps[0] < self.step:
            return None
        first = Sides(*rates.values[:2].tolist())
        return first if first.before and _is_a_jump(*first) else None

    @property
    def has_restored_schedule(self) -> bool:
        return self._replaced_schedule is not None and self._replaced_schedule[1].first_position > 0

    @property
    def has_the_same_settings(self) -> bool:
        """A second stage of training rightly starts with a new optimizer, and then has another rate or schedule."""
        if self.rate is None or (self.has_jumped and self.rate.after not in self.rates.values[:2]):
            return False
        return (self._last_schedule(is_after=False) is None) == (self._last_schedule(is_after=True) is None)
