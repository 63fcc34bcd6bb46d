"""The same few samples, run again at each save."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import Role
from tensorlib.recorder.copies import copied, tensors_in
from tensorlib.recording.items import SAMPLES_PREFIX, Item

Predict = Callable[[nn.Module, Any], tuple[Any, Any, Any]]


class FixedSamples:
    def __init__(self, dataset: Any, which: int | Sequence[int], predict: Predict | None) -> None:
        indices = range(min(which, len(dataset))) if isinstance(which, int) else [int(index) for index in which]
        if not indices or not all(-len(dataset) <= index < len(dataset) for index in indices):
            raise TensorlibError(f"samples is {which!r}. Give a count, or indices below {len(dataset)}.")
        self._batch = default_collate([dataset[index] for index in indices])  # Once, or augmentation would vary them.
        self._predict = predict or _predict
        if predict is None and not isinstance(self._batch, list | tuple | torch.Tensor):
            raise TensorlibError("The dataset's items aren't (input, target). Pass predict= to say how to run them.")

    def run(self, model: nn.Module, device: torch.device) -> Iterator[Item]:
        model.eval()
        batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), self._batch)
        for role, value in zip((Role.INPUT, Role.TARGET, Role.PREDICTION), self._predict(model, batch), strict=True):
            for name, tensor in tensors_in(value, f"{SAMPLES_PREFIX}{role}"):
                yield Item(name, copied(tensor), role)


def _predict(model: nn.Module, batch: Any) -> tuple[Any, Any, Any]:
    inputs, *targets = [batch] if isinstance(batch, torch.Tensor) else batch
    return (
        inputs,
        targets[0] if len(targets) == 1 else targets,
        model(inputs.clone() if torch.is_tensor(inputs) else inputs),
    )
