"""Judges how well a training went, once for all the rules."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tensorlib.analysis import batches
from tensorlib.core.roles_and_axes import Role
from tensorlib.health import saved_batches
from tensorlib.health.loss_curve import LEAST_STEPS, LossCurve

if TYPE_CHECKING:
    from tensorlib.health.evidence import Evidence

_POOR_PROGRESS, _GOOD_PROGRESS = 0.3, 0.7  # These are limits on `LossCurve.progress`.
_STILL_DISTANCE, _MEMORISING_DISTANCE = 1e-3, 0.3  # These are limits on `Evidence.moved`.
_CONSTANT_OUTPUT = 1e-4  # This is the standard deviation across samples, over the output's RMS.
NEAR_CHANCE = 0.9  # A term above this share of its chance level has learnt next to nothing.
_WARMED_UP = 0.01  # Steps before the rate reaches this share of its peak can't be expected to learn.
_LEAST_FALL = 0.03
_LAST_BATCHES = 3
LEAST_BATCH_SIZE = 4  # Statistics across the samples of a smaller batch mean little.


class Outcome(IntEnum):
    FAILED = auto()  # Its values stopped being finite, or its loss diverged or stalled.
    POOR = auto()
    MEDIOCRE = auto()
    GOOD = auto()
    UNKNOWN = auto()  # It has no loss, or is too short, or its loss has a moving target.


@dataclass(frozen=True, eq=False)
class Learning:
    """The measurements that an outcome rests on."""

    evidence: Evidence

    @cached_property
    def outcome(self) -> Outcome:
        loss = self.evidence.loss
        if self.evidence.non_finite.is_lasting or self.has_stalled or (loss is not None and loss.has_diverged):
            return Outcome.FAILED
        if loss is None or not loss.is_long or loss.has_moving_target:
            return Outcome.UNKNOWN
        progress = self._progress(loss)
        if progress < _POOR_PROGRESS:
            return Outcome.POOR
        return Outcome.MEDIOCRE if progress < _GOOD_PROGRESS else Outcome.GOOD

    @property
    def underfits(self) -> bool:
        """Return whether the weights move and the loss comes down only in part, as when a model is too weak."""
        loss = self.evidence.loss
        is_broken = self.evidence.non_finite.is_lasting or loss is None or loss.has_diverged or self.is_inert
        return self.outcome <= Outcome.MEDIOCRE and not is_broken

    @property
    def late_shares_of_chance(self) -> list[float]:
        """Return the main term of the loss at the last few audits, each as a share of its chance level."""
        return [target.loss / target.chance for _, target in self.evidence.targets[-_LAST_BATCHES:] if target.chance]

    def _progress(self, loss: LossCurve) -> float:
        if loss.progress is not None:
            return loss.progress
        # A loss with extra terms has no chance level, but its main term does.
        late = self.late_shares_of_chance
        if len(late) == _LAST_BATCHES and min(late) > 0:
            return (1 - float(np.mean(late))) / loss.learnable
        # Without a chance level, halving the loss counts as full progress.
        return 2 * (float(loss.smooth[0]) - loss.late) / (abs(float(loss.smooth[0])) or 1)

    @cached_property
    def has_stalled(self) -> bool:
        loss = self.evidence.loss
        if loss is None or loss.has_moving_target or self.is_mostly_frozen:
            return False
        # Weights that have hardly moved can't have memorised anything, so such a fall is slow learning.
        if loss.is_still_falling and _STILL_DISTANCE < (self.evidence.moved or 0) < _MEMORISING_DISTANCE:
            return False
        rates = self.evidence.training.curve("learning_rate")
        least = _WARMED_UP * max(rates.values(), default=0)
        start = min((step for step, rate in rates.items() if rate >= least), default=0)
        is_early = loss.steps[-1] - max(loss.steps[0], start) < 2 * LEAST_STEPS and not self.is_inert
        return (loss.is_at_chance and not is_early and not self._main_term_has_learnt) or (
            loss.is_flat and loss.is_long and self.is_inert and not loss.has_learnt
        )

    @property
    def _main_term_has_learnt(self) -> bool:
        """A penalty, such as a VAE's divergence, may hold the sum at the level that chance gives its main term."""
        paths = (path for _, noted in self.evidence.training.loss_paths for path in noted)
        has_terms = any(node.operation == "add" and not node.has_one_grad_input for path in paths for node in path[:3])
        return has_terms and max(self.late_shares_of_chance, default=1) < NEAR_CHANCE

    @cached_property
    def output_variety(self) -> float | None:
        """Return how much the last saved output differs between samples, as a share of its size."""
        saved = (series[-1] for series in self.evidence.series(Role.PREDICTION))
        output = next(filter(saved_batches.is_readable, saved), None)
        if output is None or output.shape[0] < LEAST_BATCH_SIZE:
            return None
        stats = batches.of_input("output", saved_batches.values_of(output))
        return stats.between_samples / (math.hypot(stats.mean, stats.std) or 1)

    @cached_property
    def is_inert(self) -> bool:
        """Return whether the weights hardly move, or the model gives every sample the same output."""
        if self.output_variety is not None and self.output_variety <= _CONSTANT_OUTPUT:
            return True
        return self.evidence.moved is not None and self.evidence.moved < _STILL_DISTANCE

    @cached_property
    def is_mostly_frozen(self) -> bool:
        """Return whether the loss has fallen with most of the model frozen, which may keep it from falling further."""
        loss, latest = self.evidence.loss, self.evidence.training.latest
        if loss is None or loss.late > (1 - _LEAST_FALL) * loss.smooth[0]:
            return False
        total, with_gradients = (
            sum(math.prod(series[0].shape) for series in self.evidence.series(role))
            for role in (Role.WEIGHT, Role.GRADIENT)
        )
        trained = sum(stats.count for stats in latest.parameters.values()) if latest else with_gradients
        return 0 < trained < total / 2

    @property
    def mechanism_severity(self) -> str:
        """A fault inside the network warns unless the loss shows that it does no harm."""
        loss = self.evidence.loss
        if loss is None or len(loss.values) < 2 or loss.divergence or self.outcome is Outcome.FAILED:
            return "warning"
        is_poor = self.outcome is Outcome.POOR and loss.progress is not None and not self.is_mostly_frozen
        return "warning" if is_poor else "note"
