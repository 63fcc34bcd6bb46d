"""Handles on tensors that haven't been read, and the frames that hold them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorlib import roles
from tensorlib.model import (
    Data,
    Entry,
    Layout,
    Origin,
    Role,
    Shape,
    Skipped,
    SourceError,
    TensorRef,
)
from tensorlib.text import Pattern


class Frame:
    """The tensors of one step, mode and worker. Their headers are read on first use."""

    def __init__(
        self,
        load: Callable[[], Iterable[Entry | Skipped]],
        step: int | None = None,
        mode: str | None = None,
        worker: str | None = None,
    ) -> None:
        self.load, self.step, self.mode, self.worker = load, step, mode, worker
        self._lock = threading.Lock()
        self._loaded: tuple[dict[str, Entry], list[Skipped]] | None = None

    @property
    def loaded(self) -> bool:
        return self._loaded is not None

    @property
    def entries(self) -> dict[str, Entry]:
        return (self._loaded or self._listed())[0]

    @property
    def skipped(self) -> list[Skipped]:
        return self._listed()[1]

    @cached_property
    def usual_matrix_layout(self) -> Layout:
        return roles.usual_matrix_layout(self.entries)

    def _listed(self) -> tuple[dict[str, Entry], list[Skipped]]:
        with self._lock:
            if self._loaded is None:
                entries: dict[str, Entry] = {}
                skipped = []
                for item in self.load():
                    if isinstance(item, Skipped):
                        skipped.append(item)
                        continue
                    name, repeat = item.name, 1
                    while item.name in entries:  # Such as the keys "a/b" and "a" → "b": neither may hide the other.
                        repeat += 1
                        item.name = f"{name} ({repeat})"
                    entries[item.name] = item
                self._loaded = entries, skipped
            return self._loaded


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """One tensor at one step, not yet read."""

    entry: Entry
    frame: Frame
    role: Role
    chosen_layout: Layout | None = None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def label(self) -> str:
        return self.entry.label or self.entry.name

    @property
    def step(self) -> int | None:
        return self.frame.step

    @property
    def shape(self) -> Shape:
        return self.entry.content.shape or ()

    @property
    def dtype(self) -> str:
        return self.entry.content.dtype or ""

    @property
    def has_values(self) -> bool:
        return isinstance(self.entry.content, Data)

    @property
    def is_scalar(self) -> bool:
        return self.has_values and len(self.shape) <= 1 and self.data.size == 1

    @property
    def is_parameter_shaped(self) -> bool:
        return self.role in (Role.WEIGHT, Role.BIAS, Role.GRADIENT, Role.OPTIMIZER)

    @property
    def data(self) -> Data:
        content = self.entry.content
        if isinstance(content, Data):
            return content
        raise SourceError(
            f"{content.origin.name} keeps only {'a summary' if content.figures else 'the shape'} of {self.name}, "
            "not its values. Save the tensor in full to see them."
        )

    @property
    def files(self) -> tuple[Origin, ...]:
        content = self.entry.content
        return content.files if isinstance(content, Data) else (content.origin,)

    @property
    def ref(self) -> TensorRef:
        stamp = "|".join([file.stamp for file in self.files])
        return TensorRef(self.entry.name, self.frame.step, self.frame.mode, self.frame.worker, stamp)

    @property
    def layout(self) -> Layout:
        known = self.chosen_layout or self.entry.layout
        return known or roles.guess_layout(self.entry, self.frame.entries, self.frame.usual_matrix_layout)

    @property
    def channel_axis(self) -> int:
        """Output channels for parameters and their gradients, features for the rest."""
        if self.is_parameter_shaped:
            return roles.output_axis(self.layout, len(self.shape))
        if len(self.shape) == 3 and self.entry.module.endswith("1d"):
            return 1
        return roles.guess_channel_axis(self.shape, self.entry.layout is Layout.LAST_IN_OUT)

    @property
    def layer(self) -> str:
        layer = roles.layer_of(self.label)
        return layer.replace(f"{self.entry.owner}_", "", 1) if self.entry.owner else layer


def in_computation_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inputs and weights, then activations, the loss and gradients; within each, the source's own order."""
    # A forward pass updates batch norm statistics, so they follow its activations where those were saved.
    buffers = 4 if any(tensor.role is Role.ACTIVATION for tensor in tensors) else 1
    phases = {Role.INPUT: 0, Role.TARGET: 0, Role.ACTIVATION: 2, Role.PREDICTION: 3, Role.BUFFER: buffers}
    phases |= {Role.LOSS: 5, Role.GRADIENT: 6, Role.OPTIMIZER: 7}
    return sorted(tensors, key=lambda tensor: phases.get(tensor.role, 1))


def matching(tensors: Sequence[Tensor], regex: str | None) -> list[Tensor]:
    """Those in whose name or label the pattern is found."""
    if not regex:
        return list(tensors)
    distinct = {tensor.name: tensor.entry for tensor in tensors}
    names = {entry.name for entry in matching_entries(list(distinct.values()), regex)}
    return [tensor for tensor in tensors if tensor.name in names]


def matching_entries(entries: list[Entry], regex: str | None) -> list[Entry]:
    if not regex:
        return entries
    pattern = Pattern(regex)
    return [entry for entry in entries if pattern.finds(entry.name) or (entry.label and pattern.finds(entry.label))]


def batches(tensors: Sequence[Tensor], most_values: int, most_tensors: float) -> Iterator[list[Tensor]]:
    """In order. A batch ends with the tensor that brings it to either limit."""
    batch: list[Tensor] = []
    values = 0
    for tensor in tensors:
        batch.append(tensor)
        values += math.prod(tensor.shape)
        if values >= most_values or len(batch) >= most_tensors or tensor is tensors[-1]:
            yield batch
            batch, values = [], 0
