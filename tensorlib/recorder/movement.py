"""How far parameters move, judged by an even sample of each one's values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tensorlib.core.data import Array
from tensorlib.recorder.copies import copied, dense, quietly
from tensorlib.recorder.model_state import Owned

_SAMPLED = 1024


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    # An odd stride doesn't keep to a few columns of a matrix, whose sides are usually even.
    return dense(tensor).reshape(-1)[:: tensor.numel() // _SAMPLED | 1]


def samples_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """One transfer for each device."""
    found: dict[str, Array] = {}
    with quietly():
        for device in {tensor.device for tensor in tensors.values()}:
            own = {name: sample_of(tensor) for name, tensor in tensors.items() if tensor.device == device}
            has_doubles = any(one.dtype is torch.float64 for one in own.values())
            joined = copied(
                torch.cat([one.real.to(torch.float64 if has_doubles else torch.float32) for one in own.values()])
            )
            found |= zip(
                own, np.split(joined.astype(np.float64), np.cumsum([len(one) for one in own.values()])), strict=False
            )
    return found


def _size(values: Array) -> float:
    return float(f"{np.sqrt(np.dot(values, values) / max(len(values), 1)):.3g}")


@dataclass
class _Start:
    values: Array
    had_gradient: Array


class Movement:
    def __init__(self) -> None:
        self._starts: dict[str, _Start] = {}
        self._before: dict[str, Array] = {}
        self._gradients: dict[str, Array] = {}

    def before_update(self, trained: Sequence[Owned]) -> None:
        self._before, self._gradients = samples_of({one.name: one.tensor for one in trained}), {}
        for name, values in self._before.items():
            if name not in self._starts or len(self._starts[name].values) != len(values):
                self._starts[name] = _Start(values, np.zeros(len(values), bool))

    def after_backward(self, trained: Sequence[Owned]) -> None:
        with_gradients = (one for one in trained if one.tensor.grad is not None and not one.tensor.grad.is_sparse)
        self._gradients |= samples_of(
            {one.name: one.tensor.grad for one in with_gradients if one.tensor.grad is not None}
        )

    def rows(self, trained: Sequence[Owned], with_update: bool) -> dict[str, dict[str, Any]]:
        """Sizes are roots of mean squares. `stuck` is the share with gradients that hasn't changed from the start."""
        rows = {}
        for name, now in samples_of({one.name: one.tensor for one in trained if one.name in self._starts}).items():
            start, before, gradient = self._starts[name], self._before.get(name), self._gradients.get(name)
            if len(now) != len(start.values):
                continue
            with np.errstate(all="ignore"):
                row = {"size": _size(before if with_update and before is not None else now)}
                row |= {"first_size": _size(start.values), "moved": _size(now - start.values)}
                if with_update and before is not None:
                    row["update"] = _size(now - before)
                    if gradient is not None and row["update"] and _size(gradient):
                        row["uphill"] = round(np.mean((now - before) * gradient) / row["update"] / _size(gradient), 2)
            if gradient is not None:
                start.had_gradient |= gradient != 0
            if start.had_gradient.any():
                row["stuck"] = round(float(np.mean((now == start.values)[start.had_gradient])), 2)
            rows[name] = row
        return rows

    def checksum(self) -> float:
        """Of the values before the update. Replicas have the same."""
        return float(sum(np.abs(values).sum() for values in self._before.values()))
