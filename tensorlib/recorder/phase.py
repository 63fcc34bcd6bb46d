"""A step, and its phases: the passes that lead up to one optimizer's update."""

from dataclasses import dataclass, field
from typing import Any

import torch

from tensorlib.recorder.calls import Call
from tensorlib.recorder.devices import Number
from tensorlib.recorder.loss_graph import LossCode
from tensorlib.recorder.models import Model
from tensorlib.recorder.tap import Tap
from tensorlib.recording.items import Item

_MOST_CALLS, _MOST_CALL_BYTES = 256, 2**28  # Of those that are kept to be run again.


@dataclass(eq=False)
class Phase:
    calls: list[Call] = field(default_factory=list)
    last_group: int = 0  # Where in the calls those of the last backward begin.
    taps: dict[Model, Tap] = field(default_factory=dict)
    backwards: int = 0
    is_after_backward: bool = False  # Whether nothing has been called since the last backward.
    loss: torch.Tensor | None = None
    scale: torch.Tensor | None = None
    loss_code: list[LossCode] = field(default_factory=list)
    loss_code_is_broken: bool = False
    target: torch.Tensor | None = None
    gradients: dict[int, Item] | None = None  # By the parameter's id, if they were copied right after backward.
    passed: dict[str, torch.Tensor] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    modes: dict[str, Any] = field(default_factory=dict)  # Facts that are logged whether or not the step is saved.
    sampled: dict[str, Number] = field(default_factory=dict)  # Likewise, but still on the device.
    fault: str = ""
    _bytes: int = 0

    @property
    def is_empty(self) -> bool:
        return not self.calls and not self.backwards

    @property
    def last_calls(self) -> list[Call]:
        """Those that the last backward followed, without the losses and metrics that a model may hold."""
        return [call for call in self.calls[self.last_group :] if call.module._modules or call.module._parameters]

    def begin_group(self) -> None:
        """With accumulation, a save shows the last batch."""
        self.taps, self.last_group, self.is_after_backward = {}, len(self.calls), False

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self._bytes += _size(call)
        while len(self.calls) > 1 and (len(self.calls) > _MOST_CALLS or self._bytes > _MOST_CALL_BYTES):
            self._bytes -= _size(self.calls.pop(0))
            self.last_group = max(self.last_group - 1, 0)

    @property
    def has_room(self) -> bool:
        return len(self.calls) - self.last_group < _MOST_CALLS


def _size(call: Call) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in (*call.inputs, *call.outputs))


@dataclass(eq=False)
class Step:
    """With several optimizers, as in a GAN, a step is one round of them all."""

    number: int
    optimizers: set[int] = field(default_factory=set)
    items: dict[str, Item] = field(default_factory=dict)
    fault: str = ""
    values: dict[str, float] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
