"""The size of gradients, as it is right after backward."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from tensorlib.recorder import devices
from tensorlib.recorder.copies import local
from tensorlib.recorder.devices import Number
from tensorlib.recorder.models import parameters_of

_NARROW = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Norms:
    owners: list[int]  # The ids of the parameters that have gradients.
    each: torch.Tensor  # On their device, and still times the loss scale.
    scale: torch.Tensor | None

    @classmethod
    def of(cls, parameters: Iterable[torch.Tensor], scale: torch.Tensor | None = None) -> Norms | None:
        groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradient = gradient.coalesce().values()
            elif type(gradient) is not torch.Tensor or gradient.requires_grad:
                gradient = local(gradient)
            groups.setdefault((gradient.device, gradient.dtype), {})[id(parameter)] = gradient
        if not groups:
            return None
        device = next(iter(groups))[0]
        parts = [
            torch.stack(torch._foreach_norm(list(own.values()), 2, dtype=torch.float32 if dtype in _NARROW else None))
            for (_, dtype), own in groups.items()
        ]
        each = parts[0] if len(parts) == 1 else torch.cat([part.to(device, torch.float32) for part in parts])
        return cls([owner for own in groups.values() for owner in own], each, scale)

    @property
    def is_deferred(self) -> bool:
        return devices.is_deferred(self.each.device)

    def total(self, only_of: Optimizer | None = None) -> Number:
        own = None if only_of is None else {id(parameter) for parameter in parameters_of(only_of)}
        if not self.is_deferred:
            norms = (
                norm for owner, norm in zip(self.owners, self.each.tolist(), strict=True) if own is None or owner in own
            )
            return math.hypot(*norms) / (1 if self.scale is None else float(self.scale))
        each = self.each
        if own is not None:  # Indexing by a list would wait for the device.
            chosen = [norm for owner, norm in zip(self.owners, each.unbind(), strict=True) if owner in own]
            each = torch.stack(chosen) if chosen else each[:0]
        total: torch.Tensor = torch.linalg.vector_norm(each)
        return total if self.scale is None else total / self.scale.to(total.device)
