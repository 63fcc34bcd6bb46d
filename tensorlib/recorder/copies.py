"""Finds tensors, and copies them out of the training's reach."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tensorlib.core.data import Array
from tensorlib.sources.io.memory import as_array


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
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, name)


@contextmanager
def quietly() -> Iterator[None]:
    """For our own arithmetic, which autograd, autocast and any mode that counts or caches operations must not see."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's own part of a tensor. Gathering the rest would need every rank to take part."""
    tensor = tensor.detach()
    return cast(torch.Tensor, tensor.to_local()) if hasattr(tensor, "to_local") else tensor


def is_shard(tensor: torch.Tensor) -> bool:
    placements = getattr(tensor, "placements", ())
    return bool(placements) and (local(tensor).shape != tensor.shape or any(one.is_partial() for one in placements))


def dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = local(tensor)
    if tensor.is_nested:
        return cast(torch.Tensor, torch.nested.to_padded_tensor(tensor, 0.0))
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def copied(tensor: torch.Tensor) -> Array:
    """A plain copy on the host, safe from whatever happens to the original."""
    with quietly():
        tensor = dense(tensor).resolve_conj().resolve_neg()
        dtype = torch.complex64 if tensor.is_complex() else tensor.dtype  # safetensors has no other complex type.
        return as_array(torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor))


def is_finite(tensor: torch.Tensor) -> bool:
    with quietly():
        values = dense(tensor)
        return not values.is_floating_point() or bool(
            torch.isfinite(values if values.itemsize > 1 else values.float()).all()
        )


def has_nan(tensor: torch.Tensor) -> bool:
    with quietly():
        values = dense(tensor)
        return values.is_floating_point() and bool(torch.isnan(values).any())
