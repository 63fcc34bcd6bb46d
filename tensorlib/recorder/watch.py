"""Notices a non-finite loss without making a GPU wait.

On a GPU the loss is fetched in the background and looked at one step later, when the device already has that next
step's work queued. By then the update has spoilt the weights, so a copy of them is kept on the device.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def is_immediate(loss: torch.Tensor) -> bool:
    return not loss.is_cuda


def fetch(loss: torch.Tensor) -> Callable[[], bool]:
    """Start bringing a loss to the host. The result tells whether it is finite."""
    loss = loss if loss.ndim == 0 else loss.sum()
    if not loss.is_cuda:
        return lambda: math.isfinite(loss.item())
    on_host = torch.empty((), dtype=loss.dtype, pin_memory=True).copy_(loss, non_blocking=True)
    arrival: Any = torch.cuda.Event()
    arrival.record(torch.cuda.current_stream(loss.device))

    def is_finite() -> bool:
        arrival.synchronize()
        return math.isfinite(on_host.item())

    return is_finite


class Snapshot:
    """A model's parameters and buffers as they were before the last update."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: list[torch.Tensor] = []
        self.fits = True

    def take(self) -> None:
        live = [tensor.data for tensor in self._live()]
        if [tensor.shape for tensor in live] == [copy.shape for copy in self._copies] and live:
            torch._foreach_copy_(self._copies, live)
        elif self.fits:
            try:
                self._copies = [tensor.clone() for tensor in live]
            except torch.OutOfMemoryError:
                self._copies, self.fits = [], False

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Let the model have the kept values for a while."""
        swapped = [(tensor, tensor.data) for tensor in self._live()]
        for (tensor, _), copy in zip(swapped, self._copies, strict=False):
            tensor.data = copy
        try:
            yield
        finally:
            for tensor, own in swapped:
                tensor.data = own

    def _live(self) -> list[torch.Tensor]:
        return [*self._model.parameters(), *self._model.buffers()]
