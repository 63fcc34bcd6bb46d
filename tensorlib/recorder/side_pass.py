"""Runs a model on the side, and leaves it and the process exactly as they were."""

from __future__ import annotations

import copy
import random
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tensorlib.core.errors import TensorlibError
from tensorlib.recorder import devices, hooks
from tensorlib.recorder.copies import tensors_in
from tensorlib.recorder.hooks import ModuleListener
from tensorlib.recorder.models import Model

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class NeedsOtherRanks(Exception):
    """A pass on the side would have to talk to ranks that aren't running one."""


@contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    state = devices.random_state(device)
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002 (a dataset may draw from it)
    try:
        yield
    finally:
        devices.set_random_state(device, state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def undisturbed(
    model: Model, listeners: Sequence[ModuleListener] = (), stand_ins: Mapping[int, torch.Tensor] | None = None
) -> Iterator[None]:
    """The pass is eager and without gradients. `stand_ins` take the place of the parameters that have their ids."""
    if model.is_sharded:
        raise NeedsOtherRanks
    modules = list(model.root.modules()) if model.root is not None else []
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise TensorlibError("Some lazy layers haven't run yet, and running them would initialise them.")
    with ExitStack() as stack:
        stack.enter_context(hooks.heard_only_by(listeners))
        stack.enter_context(own_random_state(model.device))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        aliases: dict[int, torch.Tensor] = {}
        guard = _Guard()
        stack.callback(guard.restore)
        for module in modules:
            stack.enter_context(_lent(module, aliases, stand_ins or {}, guard))
        stack.enter_context(guard)
        yield


@contextmanager
def _lent(
    module: nn.Module, aliases: dict[int, torch.Tensor], stand_ins: Mapping[int, torch.Tensor], guard: _Guard
) -> Iterator[None]:
    """A backward pass still to come checks that the module's tensors are untouched, so the pass gets others."""
    attributes, was_training = dict(vars(module)), module.training
    parameters, buffers = dict(module._parameters.items()), dict(module._buffers.items())
    generators = [(one, one.bit_generator.state) for one in attributes.values() if isinstance(one, np.random.Generator)]
    for value in (*parameters.values(), *attributes.values()):
        if isinstance(value, torch.Tensor):
            guard.protect(value)
    try:
        # A forward may append to a list of its own, of losses or of log-probabilities.
        for key, value in attributes.items():
            if type(value) in (list, dict, set, deque, defaultdict, Counter) and key not in _OF_EVERY_MODULE:
                vars(module)[key] = copy.copy(value)
        for key, parameter in parameters.items():
            if type(parameter) is nn.Parameter:
                if id(parameter) not in aliases:
                    values = stand_ins.get(id(parameter), parameter.data)
                    aliases[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
                    vars(aliases[id(parameter)]).update(vars(parameter))
                module._parameters[key] = cast(nn.Parameter, aliases[id(parameter)])
        for key, buffer in buffers.items():
            if buffer is not None:
                module._buffers[key] = buffer.clone()
        yield
    finally:
        vars(module).clear()
        vars(module).update(attributes)
        module.training = was_training  # A scripted module keeps this elsewhere.
        for key, parameter in parameters.items():
            module._parameters[key] = parameter
        for key, buffer in buffers.items():
            module._buffers[key] = buffer
        for generator, state in generators:
            generator.bit_generator.state = state


class _Guard(TorchDispatchMode):
    """Refuses collectives, and copies a protected tensor just before anything writes to it, as max_norm does."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._protected: dict[int | None, list[torch.Tensor]] = {}
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []

    def protect(self, tensor: torch.Tensor) -> None:
        if address := storage_of(tensor):
            self._protected.setdefault(address, []).append(tensor.data)

    def restore(self) -> None:
        for tensor, original in self._originals:
            tensor.copy_(original)
        for generator, state in reversed(self._generators):
            generator.set_state(state)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _COLLECTIVES:
            raise NeedsOtherRanks
        if (generator := (kwargs or {}).get("generator")) is not None:
            self._generators.append((generator, generator.get_state()))
        schema = getattr(func, "_schema", None)
        if schema is not None and schema.is_mutable:
            given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
            written = [given.get(one.name) for one in schema.arguments if one.alias_info and one.alias_info.is_write]
            for _, tensor in tensors_in(written, ""):
                self._originals += [(own, own.clone()) for own in self._protected.pop(storage_of(tensor), [])]
        return func(*args, **(kwargs or {}))


def storage_of(tensor: torch.Tensor) -> int | None:
    """An address that a tensor shares with its views. Sparse tensors and some subclasses have none."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return None
