"""Takes copies of what flows through a model, without changing what it computes."""

from __future__ import annotations

import dataclasses
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tensorlib.core.meaning import Role
from tensorlib.semantics.names import unwrapped


@dataclass
class Captured:
    name: str
    value: torch.Tensor
    role: Role | None = None
    module: nn.Module | None = None
    layer: str | None = None  # The module's path.


def tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a tuple, dict or dataclass, named by their keys."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{name}/{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{name}/{index}")
    elif dataclasses.is_dataclass(value):
        yield from tensors_in({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, name)


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy on the CPU, safe from whatever happens to the original."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_conj().resolve_neg()
    dtype = torch.complex64 if tensor.is_complex() else tensor.dtype  # The only complex type of safetensors.
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


@dataclass
class Batch:
    """One call of the model, kept so that it can be run again."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool
    random_state: torch.Tensor
    cuda_random_state: torch.Tensor | None
    device: torch.device
    autocast: torch.dtype | None

    @classmethod
    def of(cls, model: nn.Module, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        cuda_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None  # Read on the host: no wait.
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return cls(args, kwargs, model.training, torch.get_rng_state(), cuda_state, device, autocast)

    def detached(self) -> Batch:
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (self.args, self.kwargs))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def inputs(self) -> Iterator[tuple[str, torch.Tensor]]:
        lone = len(self.args) == 1 and not self.kwargs
        return tensors_in(self.args[0] if lone else {**dict(enumerate(self.args)), **self.kwargs}, "input")

    def run(self, model: nn.Module) -> Any:
        """With the random numbers and the precision that it had. Call it inside `undisturbed`."""
        torch.set_rng_state(self.random_state)
        if self.cuda_random_state is not None:
            torch.cuda.set_rng_state(self.cuda_random_state, self.device)
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None, cache_enabled=False):
            return model(*self.args, **self.kwargs)


@contextmanager
def undisturbed(model: nn.Module, device: torch.device, compiled: bool) -> Iterator[None]:
    """For a pass on the side: eager, without gradients, and leaving buffers, modes and random state as they were."""
    modules = list(model.modules())
    modes = [module.training for module in modules]
    buffers = [dict(module._buffers) for module in modules]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002 (a dataset may draw from it)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.no_grad())
        if compiled:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The pass gets copies, as a backward pass still to come may check that the originals are untouched.
        for module in modules:
            module._buffers.update({key: value.clone() for key, value in module._buffers.items() if value is not None})
        try:
            yield
        finally:
            for module, mode, originals in zip(modules, modes, buffers, strict=True):
                module.training = mode
                module._buffers.update(originals)
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


class Hook:
    """A lasting hook on the model that runs outside compiled code, and is inert in a copy or pickle of the model."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action
        self.traced = False

    def __call__(self, *args: Any) -> None:
        if self._action and torch.compiler.is_compiling():
            torch.compiler.disable(self._from_compiled)(*args)
        elif self._action:
            self._action(*args)

    def _from_compiled(self, *args: Any) -> None:
        self.traced = True
        self(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class Tap:
    """Hooks that copy each leaf module's output, for the length of one forward pass."""

    def __init__(
        self, model: nn.Module, batch: Batch, samples: int, wanted: Callable[[str], bool], faults: bool
    ) -> None:
        self._wanted = wanted
        self._calls: Counter[str] = Counter()
        self.captured: list[Captured] = []
        inputs = list(batch.inputs())
        self._batch_size = next((len(value) for _, value in inputs if value.ndim), None)
        self._samples, self._faults = samples, faults
        for name, value in inputs:
            self._keep(name, value, Role.INPUT)
        self._handles = [
            module.register_forward_hook(partial(self._on_output, name))
            for name, module in model.named_modules()
            if name and _is_leaf(module) and not isinstance(module, torch.jit.ScriptModule)
        ]

    def finish(self, output: Any) -> None:
        for handle in self._handles:
            handle.remove()
        for name, value in tensors_in(output, "output"):
            self._keep(name, value, Role.PREDICTION)

    def _on_output(self, layer: str, module: nn.Module, args: Any, output: Any) -> None:
        self._calls[layer] += 1
        call = "" if self._calls[layer] == 1 else f"#{self._calls[layer]}"
        for name, value in tensors_in(output, unwrapped(f"activations/{layer}{call}").replace("._orig_mod", "")):
            self._keep(name, value, Role.ACTIVATION, module, layer)

    def _keep(
        self, name: str, value: torch.Tensor, role: Role, module: nn.Module | None = None, layer: str | None = None
    ) -> None:
        if not self._wanted(name):
            return
        value = torch.nested.to_padded_tensor(value.detach(), 0.0) if value.is_nested else value.detach()
        # The model's input and output stay whole, to line up with the targets.
        if role is Role.ACTIVATION and value.ndim and len(value) == self._batch_size:
            value = self._faulty_first(value)[: self._samples] if self._faults else value[: self._samples]
        self.captured.append(Captured(name, copied(value), role, module, layer))

    def _faulty_first(self, value: torch.Tensor) -> torch.Tensor:
        """The sample that went wrong may not be among the first few."""
        finite = torch.isfinite(value).reshape(len(value), -1).all(1)
        return value[torch.argsort(finite.to(torch.int8), stable=True)[: self._samples]]


def _is_leaf(module: nn.Module) -> bool:
    # Attention uses its child's weights without calling it, and parametrisations are part of their layer.
    children = [name for name, _ in module.named_children() if name != "parametrizations"]
    return not children or isinstance(module, nn.MultiheadAttention)
