"""A step, and its phases: the passes that lead up to one optimizer's update."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from tensorlib.recorder.network.forward import ForwardPass
from tensorlib.recorder.network.models import Model
from tensorlib.recorder.network.norms import Norms

_MOST_PASSES, _MOST_COPIED_BYTES = 256, 2**26


@dataclass(eq=False)
class Gradients:
    """The gradients of one backward pass. Several optimizers may use them, each in its own phase."""

    norms: Norms | None = None  # These are measured right after backward.
    scale: torch.Tensor | None = None  # The loss scale.
    unscaled: set[int] = field(default_factory=set)  # The ids of the parameters that a scaler has divided by it.
    unreadable_reason: str = ""  # Why they can't be read, if so.


@dataclass(eq=False)
class Phase:
    passes: list[ForwardPass] = field(default_factory=list)
    last_batch: int = 0  # Under gradient accumulation, the last batch's passes begin at this index.
    backwards: int = 0
    is_after_backward: bool = False  # Whether nothing has been called since the last backward.
    loss: torch.Tensor | None = None
    has_cached_loss: bool = False  # Whether that is the loss of outputs that were computed without gradients.
    gradients: Gradients = field(default_factory=Gradients)
    is_suspect: bool = False  # Whether its loss or gradients already show a fault.
    passed: dict[str, torch.Tensor] = field(default_factory=dict)  # What the user gave to step().
    copied_bytes: int = 0

    @property
    def is_empty(self) -> bool:
        return not self.passes and not self.backwards

    @property
    def last_passes(self) -> list[ForwardPass]:
        """Return the passes of the last backward, leaving out loss and metric modules."""
        return [forward for forward in self.passes[self.last_batch :] if forward.has_layers]

    @property
    def has_room(self) -> bool:
        return len(self.passes) - self.last_batch < _MOST_PASSES

    def add(self, forward: ForwardPass) -> None:
        # An evaluation that left gradients on is over once its module runs in training mode again.
        for earlier in self.passes[self.last_batch :] if forward.training else ():
            if not earlier.training and (earlier.model, earlier.path) == (forward.model, forward.path):
                self.passes.remove(earlier)
                self.copied_bytes -= earlier.copied_bytes
        self.passes.append(forward)
        self.copied_bytes += forward.copied_bytes
        while len(self.passes) > 1 and (len(self.passes) > _MOST_PASSES or self.copied_bytes > _MOST_COPIED_BYTES):
            self.copied_bytes -= self.passes.pop(0).copied_bytes
            self.last_batch = max(self.last_batch - 1, 0)

    def split_off_earlier_batches(self) -> Phase:
        """Split off the earlier batches, keeping only the passes that the coming backward is for."""
        earlier = replace(self, passes=self.passes[: self.last_batch], last_batch=0)
        self.passes, self.last_batch = self.passes[self.last_batch :], 0
        self.copied_bytes = sum(forward.copied_bytes for forward in self.passes)
        self.backwards, self.loss, self.is_suspect = 0, None, False
        return earlier

    def leave_out(self, models: Collection[Model]) -> None:
        self.passes = [forward for forward in self.passes if forward.model not in models]

    def pin_last_batch(self, is_pinned: bool) -> None:
        for forward in self.passes[self.last_batch :]:
            if forward.arguments:
                forward.arguments.pin() if is_pinned else forward.arguments.release()


@dataclass(eq=False)
class Step:
    """With several optimizers, as in a GAN, a step is one round of them all."""

    number: int
    is_due: bool  # Whether it is saved by the schedule.
    optimizers: set[int] = field(default_factory=set)  # The ids of those that have updated.
