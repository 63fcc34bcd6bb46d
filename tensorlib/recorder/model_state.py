"""Copies of a model's parameters, buffers and gradients, and their place among its outputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from tensorlib.core.meaning import Role
from tensorlib.core.text import shape_text
from tensorlib.recorder.copies import copied, is_shard
from tensorlib.recorder.models import Model, Models, clean_path
from tensorlib.recording.items import Item

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)


@dataclass(frozen=True)
class Owned:
    """A parameter or a buffer."""

    name: str
    tensor: torch.Tensor
    role: Role
    layer: str | None
    about: dict[str, Any]

    def item(self) -> Item:
        trainable = {} if self.role is Role.BUFFER else {"requires_grad": self.tensor.requires_grad}
        return Item(self.name, copied(self.tensor), self.role, self.about | trainable, self.layer)

    def gradient_item(self, gradient: torch.Tensor) -> Item:
        return Item(f"gradients/{self.name}", copied(gradient), Role.GRADIENT, dict(self.about), self.layer)


def described(module: nn.Module) -> dict[str, Any]:
    # FSDP gives a module a class of its own making, with a prefix.
    about: dict[str, Any] = {"module": type(module).__name__.removeprefix("FSDP")}
    if isinstance(module, _TRANSPOSED) or about["module"] == "Conv1D":
        about["layout"] = "in_out"
    elif isinstance(module, _PLAIN):
        about["layout"] = "out_in"
    return about


def owned_by(models: Models) -> list[Owned]:
    """A tensor that several modules share comes once."""
    found: dict[int, Owned] = {}
    for model in models.all:
        for path, module in model.root.named_modules() if model.root is not None else ():
            for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if id(tensor) not in found and not nn.parameter.is_lazy(tensor):
                    found[id(tensor)] = _owned(model, clean_path(path), module, key, tensor)
    loose = [
        Owned(name, one, Role.WEIGHT if one.ndim > 1 else Role.BIAS, None, {}) for name, one in models.loose.items()
    ]
    return [*found.values(), *loose]


def _owned(model: Model, path: str, module: nn.Module, key: str, tensor: torch.Tensor) -> Owned:
    name, about = model.full_name(f"{path}.{key}".lstrip(".")), described(module)
    role = Role.BIAS if "bias" in key else Role.WEIGHT
    if scale := _lora_scale(model, path):
        about["scale"] = scale
    if key in module._buffers:
        role = Role.BUFFER
    if is_shard(tensor):
        whole = f"of {shape_text(tensor.shape)}"
    elif model.is_flat and role is not Role.BUFFER and tensor.ndim == 1:
        whole = "that FSDP has flattened"
    else:
        return Owned(name, tensor, role, model.full_name(path), about)
    about["note"] = f"This is one worker's shard of a tensor {whole}."
    return Owned(f"shards/{name}", tensor, role, model.full_name(path), about)


def _lora_scale(model: Model, path: str) -> float | None:
    """PEFT keeps it on the layer, by the adapter's name."""
    layer, is_a_factor, adapter = path.rpartition(".lora_A.")
    with suppress(AttributeError, LookupError, TypeError):
        return float(cast(Any, model.root).get_submodule(layer).scaling[adapter]) if is_a_factor else None
    return None


def in_forward_order(
    flowed: Sequence[Item], own: Sequence[Item], gradients: Sequence[Item]
) -> tuple[list[Item], list[Item]]:
    """A layer's parameters come just before its output. Those that no hook saw run stay after their neighbour."""
    position = {item.layer: at for at, item in reversed(list(enumerate(flowed)))}
    parents = {layer.rpartition(".")[0] for layer in position if layer}
    at, placed = sum(item.role in (Role.INPUT, Role.TARGET) for item in flowed), []
    for item in own:
        # A block's output comes after all its parts, and its own parameters may be used before any of them.
        if item.layer and item.layer not in parents:
            at = position.get(item.layer, at)
        placed.append((at - 0.5, item))
    ordered = [item for _, item in sorted([*placed, *enumerate(flowed)], key=lambda pair: pair[0])]
    rank = {item.name: at for at, item in enumerate(ordered)}
    return ordered, sorted(gradients, key=lambda item: rank.get(item.name.removeprefix("gradients/"), 0))
