"""A loss curve, compared with chance level and with its own minimum."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.selection import Threshold, Thresholds

DIVERGED_GROWTH = Threshold("diverged_growth", 10)
STALLED_FALL = Threshold("stalled_fall", 0.05)

LEAST_STEPS = 40  # A shorter run hasn't had the time to learn.
_WINDOWS = 30
_RELAPSE_RATIO = 1.8  # A loss has relapsed if it settles at this multiple of its minimum.
_LEAST_POINTS_AFTER = 5
LEAST_POINTS = 5  # A loss curve with fewer points has no shape to judge.
_LEAST_TREND_POINTS = 6
STANDARD_ERRORS = 3  # A difference counts as real beyond this many standard errors.
_LEARNT_PROGRESS = 0.5
_FAR_ABOVE = 3  # A loss is far above a level at this multiple of it.
_MOVING_TARGET_EXPONENT = 3  # Such a loss swings widely, so its growth limit is raised to this power.
_MEDIAN_STEP_TO_STD = 1.05  # This turns the median absolute difference of Gaussian noise into its std.
_RELAPSE_STANDARD_ERRORS = 6
_RELAPSE_GAIN_DIVISOR = 3  # A relapse gives back over a third of what the loss had gained.
_UPPER_QUARTILE = 0.75


def is_falling(values: Array) -> bool:
    """Return whether the second half of the values is lower than the first by more than noise explains."""
    if len(values) < _LEAST_TREND_POINTS:
        return False
    earlier, later = np.array_split(values, 2)
    noise = float(np.std(np.diff(values))) * (2 / len(values)) ** 0.5
    return bool(earlier.mean() - later.mean() > STANDARD_ERRORS * noise)


@dataclass(frozen=True)
class Divergence:
    index: int
    level: float  # The loss rose from this level.
    comes_back: bool


@dataclass(frozen=True, eq=False)
class LossCurve:
    name: str
    mode: str | None
    worker: str | None
    steps: Array
    values: Array  # All values are finite.
    limits: Thresholds
    chance: float | None = None  # The loss of a model that ignores its input, where the loss's form is known.
    learnable: float = 1  # A good model removes this share of the chance-level loss.
    patience: int = LEAST_STEPS  # Leaving chance level may take this many steps, more with many classes.
    has_moving_target: bool = False  # Whether its target moves, as in a GAN, so that its level says little.

    @cached_property
    def smooth(self) -> Array:
        """Return the means of up to 30 windows, since one batch's loss is noisy."""
        return np.array([part.mean() for part in np.array_split(self.values, min(len(self.values), _WINDOWS))])

    @property
    def first(self) -> float:
        return float(self.values[0])

    @cached_property
    def late(self) -> float:
        return float(np.median(self.smooth[-max(len(self.smooth) // 5, 1) :]))

    @cached_property
    def middle(self) -> float:
        return float(np.median(np.array_split(self.smooth, min(len(self.smooth), 3))[len(self.smooth) > 1]))

    @property
    def is_long(self) -> bool:
        return len(self.values) >= LEAST_POINTS and int(self.steps[-1] - self.steps[0]) >= LEAST_STEPS

    @property
    def progress(self) -> float | None:
        """Return 0 at chance level, and 1 at the loss that a good model reaches."""
        return (1 - self.late / self.chance) / self.learnable if self.chance and not self.has_moving_target else None

    @property
    def has_learnt(self) -> bool:
        return (self.progress or 0) > _LEARNT_PROGRESS

    @property
    def starts_high(self) -> bool:
        return bool(self.chance and self.first > _FAR_ABOVE * self.chance)

    @cached_property
    def is_flat(self) -> bool:
        """Return whether the loss never fell from its first level."""
        if len(self.values) < LEAST_POINTS:
            return False
        early, _, late = (float(np.median(part)) for part in np.array_split(self.values, 3))
        start, least = max(early, float(self.smooth[0])), self.limits[STALLED_FALL]
        # The first value alone is noisy, so a fall from it has to be clear of the noise.
        noise = 2 * float(np.median(np.abs(np.diff(self.smooth[1:]))))
        return early - late <= least * abs(early) and start - late <= max(least * abs(start), noise)

    @property
    def is_still_falling(self) -> bool:
        """Return whether the loss falls, however slowly, by more than noise over its last two thirds."""
        return is_falling(self.values[len(self.values) // 3 :])

    @property
    def is_at_chance(self) -> bool:
        """Return whether the loss has plateaued no lower than chance level."""
        least = self.limits[STALLED_FALL]
        if self.progress is None or not self.is_long or self.late < 0 or self.steps[-1] - self.steps[0] < self.patience:
            return False
        return self.progress < 2 * least and self.middle - self.late <= least * abs(self.middle)

    @cached_property
    def divergence(self) -> Divergence | None:
        values, growth = self.values, self.limits[DIVERGED_GROWTH]
        if len(values) < 2:
            return None
        best_so_far = np.minimum.accumulate(values)
        size = np.maximum(max(abs(self.first), self.chance or 0), -best_so_far)
        early = np.abs(values[: max(len(values) // 3, 1)])
        if self.has_moving_target or values[: len(early)].min() < 0 < values[: len(early)].max():
            size = np.maximum(size, np.median(early))
        high = np.flatnonzero(
            (values >= size * (growth**_MOVING_TARGET_EXPONENT if self.has_moving_target else growth)) & (size > 0)
        )
        if not high.size:
            return self._relapse()
        index = int(high[0])
        tail = values[index:][-max(len(values) // 10, 1) :]
        comes_back = bool(np.median(tail) <= 2 * size[index])
        # Without a chance level, a first loss that happened to be small mustn't make ordinary ones look huge.
        is_usual = (
            self.chance is None
            and len(values) >= _WINDOWS
            and values.max() < growth * np.quantile(early, _UPPER_QUARTILE)
        )
        return (
            self._relapse()
            if is_usual and index > 0 and (comes_back or np.median(early[:LEAST_POINTS]) > _FAR_ABOVE * size[index])
            else Divergence(index, self.first, comes_back)
        )

    def _relapse(self) -> Divergence | None:
        """Find where the loss jumps to a level far above its minimum and stays there."""
        if self.has_moving_target or len(self.values) < 2 * _LEAST_POINTS_AFTER or self.values.min() <= 0:
            return None
        logs, width = np.log(self.values), max(len(self.values) // _WINDOWS, 3)
        noise = _MEDIAN_STEP_TO_STD * float(np.median(np.abs(np.diff(logs))))
        # Each level is a window's median. The first is a single value, so its margin is wider.
        starts = np.arange(0, len(logs) - _LEAST_POINTS_AFTER - width, max(width // 3, 1))
        levels = np.array([logs[0], *(np.median(logs[start : start + width]) for start in starts)])
        margins = _RELAPSE_STANDARD_ERRORS * noise / np.sqrt([1, *[width] * len(starts)])
        index = int(np.argmin(levels + margins))
        best = float(np.exp(levels[index]))
        late = float(np.median(self.values[-max(len(logs) // 5, _LEAST_POINTS_AFTER) :]))
        has_lost_much = late - best > ((self.chance or self.first) - best) / _RELAPSE_GAIN_DIVISOR
        if not has_lost_much or math.log(late / best) < max(math.log(_RELAPSE_RATIO), margins[index]):
            return None
        since = int(starts[index - 1]) + width if index else 1
        # The jump is where the loss gets halfway up and stays there, or goes higher.
        is_high = logs[since:] > (levels[index] + math.log(late)) / 2
        return Divergence(since + int(np.argmin(np.cumsum(np.append(0, np.where(is_high, 1, -1)))[:-1])), best, False)

    @property
    def has_diverged(self) -> bool:
        return self.divergence is not None and not self.divergence.comes_back

    def value_at(self, step: int) -> float | None:
        index = int(np.searchsorted(self.steps, step))
        return float(self.values[index]) if index < len(self.steps) and self.steps[index] == step else None
