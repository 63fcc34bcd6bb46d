"""A model's parameters, buffers and gradients, and their place among its outputs."""

from collections.abc import Callable

from torch import nn

from tensorlib.core.meaning import Role
from tensorlib.recorder.capture import Captured, copied
from tensorlib.semantics.names import unwrapped


def of(model: nn.Module, wanted: Callable[[str], bool]) -> tuple[list[Captured], list[Captured]]:
    """Copies of the parameters and buffers, and of the gradients."""
    own, gradients, seen = [], [], set()
    for layer, module in model.named_modules():
        for key, value in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if id(value) in seen or nn.parameter.is_lazy(value):
                continue
            seen.add(id(value))
            name = unwrapped(f"{layer}.{key}".lstrip("."))
            role = Role.BUFFER if not isinstance(value, nn.Parameter) else Role.BIAS if "bias" in key else Role.WEIGHT
            if wanted(name):
                own.append(Captured(name, copied(value), role, module, layer))
            if role is not Role.BUFFER and value.grad is not None and wanted(f"gradients/{name}"):
                gradients.append(Captured(f"gradients/{name}", copied(value.grad), Role.GRADIENT, module, layer))
    return own, gradients


def in_forward_order(
    flowed: list[Captured], own: list[Captured], gradients: list[Captured]
) -> tuple[list[Captured], list[Captured]]:
    """A layer's parameters come just before its output. Those that no hook saw run stay after their neighbour."""
    position = {item.layer: at for at, item in reversed(list(enumerate(flowed)))}
    at, placed = sum(item.role is Role.INPUT for item in flowed), []
    for item in own:
        at = position.get(item.layer, at) if item.layer else at
        placed.append((at - 0.5, item))
    ordered = [item for _, item in sorted([*placed, *enumerate(flowed)], key=lambda pair: pair[0])]
    rank = {item.name: at for at, item in enumerate(ordered)}
    return ordered, sorted(gradients, key=lambda item: rank.get(item.name.removeprefix("gradients/"), 0))
