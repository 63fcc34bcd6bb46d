"""Watches the outermost calls of a session's models, and keeps each so that it can be run again."""

import re
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.loss import _Loss

from tensorlib.recorder import devices, places
from tensorlib.recorder.copies import tensors_in
from tensorlib.recorder.hooks import Arguments
from tensorlib.recorder.models import Model, Models, runs_out_of_sight
from tensorlib.recorder.tap import Tap, named_inputs
from tensorlib.recording.writer import Writer

_MOST_KEPT_OUTPUT_VALUES = 2**20
_NO_DATA = re.compile(r"mask|label|target|position|length")


@dataclass(eq=False)
class Call:
    model: Model
    path: str
    module: nn.Module
    has_gradients: bool
    device: torch.device
    random_state: list[torch.Tensor]
    autocast: torch.dtype | None
    place: list[places.Place]
    training: bool
    input_is_part_of: float = 1  # How many times larger the tensor is that its first input is a view of.
    args: Arguments = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[torch.Tensor] = field(default_factory=list)  # Only small ones, so as not to keep logits alive.

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [tensor for _, tensor in tensors_in([self.args, self.kwargs], "")]

    @property
    def name(self) -> str:
        return self.model.full_name(self.path)

    @property
    def source(self) -> str | None:
        return places.chosen_source(self.place)

    @property
    def named_inputs(self) -> dict[str, torch.Tensor]:
        """By the names that they are saved under."""
        return dict(named_inputs(self.args, self.kwargs))

    @property
    def main_input(self) -> tuple[str, torch.Tensor] | None:
        """The first that holds data, rather than a mask, labels or a single number."""
        inputs = self.named_inputs.items()
        return next(((name, one) for name, one in inputs if one.ndim and not _NO_DATA.search(name)), None)

    def keep(self, args: Arguments, kwargs: Mapping[str, Any], output: Any, copy: bool) -> None:
        self.args, self.kwargs = detached(args, copy), detached(dict(kwargs), copy)
        first = next((one for _, one in tensors_in([args, kwargs], "")), None)
        if first is not None and first._base is not None:
            self.input_is_part_of = first._base.numel() / max(first.numel(), 1)
        self.outputs = [one.detach() for _, one in tensors_in(output, "") if one.numel() <= _MOST_KEPT_OUTPUT_VALUES]


def detached(value: Any, copy: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if copy else value.detach()
    if type(value) in (tuple, list):
        return type(value)(detached(item, copy) for item in value)
    return {key: detached(item, copy) for key, item in value.items()} if type(value) is dict else value


class Owner(Protocol):
    models: Models
    writer: Writer

    def call_begins(self, call: Call) -> Tap | None: ...

    def call_ended(self, call: Call, args: Arguments, kwargs: dict[str, Any], output: Any) -> None: ...

    def loss_module_ran(self, loss: torch.Tensor) -> None: ...


class CallWatcher:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.outermost: nn.Module | None = None
        self.every_module = False
        self._call: Call | None = None
        self._tap: Tap | None = None
        self._thread = 0
        self._depth = 0  # How often the outermost module has called itself.

    def entering(self, module: nn.Module, args: Arguments) -> None:
        with self._owner.writer.guarded("Watching a forward pass"):
            if self._call is None:
                self._begin(module, args)
            elif threading.get_ident() == self._thread:
                self._depth += module is self.outermost
                if self._tap and self.every_module:
                    self._tap.entering(module, args)

    def left(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any], output: Any) -> None:
        with self._owner.writer.guarded("Watching a forward pass"):
            call, tap = self._call, self._tap
            if call is None:
                if isinstance(module, _Loss) and isinstance(output, torch.Tensor):
                    self._owner.loss_module_ran(output)
                return
            if threading.get_ident() != self._thread:
                return
            is_over = module is self.outermost and not self._depth
            self._depth -= module is self.outermost and not is_over
            try:
                if tap and self.every_module:
                    tap.left(module, output)
            finally:
                if is_over:
                    self.abandon()
            if is_over:
                if tap:
                    tap.end(args, kwargs, output, is_root=not call.path)
                self._owner.call_ended(call, args, kwargs, output)

    def abandon(self) -> None:
        """Also for a call that an interrupt has cut short, of whose end no hook tells."""
        if self._tap:
            self._tap.stop()
        self._call = self._tap = self.outermost = None
        self.every_module, self._depth = False, 0

    def _begin(self, module: nn.Module, args: Arguments) -> None:
        models, has_gradients = self._owner.models, torch.is_grad_enabled()
        found = models.find(module)
        if found is None and has_gradients and (module._parameters or module._modules):
            models.adopt(module)
            found = models.find(module)
        if found is None:
            return
        device = found[0].device
        if device.type == "meta":
            return
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        place = list(islice(places.stack_from(sys._getframe()), 16))
        call = Call(
            *found, module, has_gradients, device, devices.random_state(device), autocast, place, module.training
        )
        self._call, self.outermost, self._thread = call, module, threading.get_ident()
        self._tap = tap = self._owner.call_begins(call)
        if tap:
            # Looking into compiled code would compile it anew, and looking into an evaluation would slow it.
            self.every_module = has_gradients and not (call.model.is_opaque or runs_out_of_sight(module))
            tap.is_blind |= not self.every_module
            tap.begin(args, watch_attention=self.every_module)
            if self.every_module:
                tap.entering(module, args)
