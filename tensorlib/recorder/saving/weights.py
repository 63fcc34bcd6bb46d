"""Decides which weights, buffers and gradients a save has room for, before any of them is copied."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from tensorlib.core.roles_and_axes import Role
from tensorlib.recorder.network.state import Address, StateTensor
from tensorlib.recorder.pytorch.tensors import local
from tensorlib.recorder.saving.policy import SavePolicy
from tensorlib.recorder.saving.reducing import digest_of
from tensorlib.recorder.saving.streams import Stream
from tensorlib.recording.items import Item
from tensorlib.recording.space import SaveBudget

_LEAST_SHARED_BYTES = 4096  # A smaller tensor is stored again, rather than tie an old save to the new one.


class StateItem(NamedTuple):
    address: Address
    item: Item


class StateCopier:
    def __init__(self, state: Sequence[StateTensor], policy: SavePolicy, budget: SaveBudget) -> None:
        self._state = [entry for entry in state if _can_be_read(entry, policy)]
        self._policy, self._save_budget, self._spool = policy, budget, policy.writer.spool()
        self._with_room = self._chosen()

    def _chosen(self) -> set[tuple[int, bool]]:
        """Return the (tensor id, is_gradient) pairs that fit, smallest first and weights before gradients."""
        sizes = []
        for index, entry in enumerate(self._state):
            name, size = entry.address.name, local(entry.tensor).numel() * entry.tensor.itemsize
            is_stored = (
                entry.role is not Role.BUFFER and not entry.is_trainable and self._policy.writer.space.stored(name)
            )
            sizes += [(0 if is_stored or not self._is_whole(name) else size, False, index)]
            sizes += [(size, True, index)] if entry.is_trainable and self._is_whole(f"gradients/{name}") else []
        chosen, room = set(), self._save_budget.state
        for size, is_gradient, index in sorted(sizes):
            if (room := room - size) >= 0:
                chosen.add((id(self._state[index].tensor), is_gradient))
        return chosen

    def _is_whole(self, name: str) -> bool:
        return self._policy.is_wanted(name) and not self._policy.is_summarised(name)

    def _among(self, ids: Collection[int] | None, left_out: Collection[int] = ()) -> Iterable[StateTensor]:
        keys = ((entry, id(entry.tensor)) for entry in self._state)
        return (entry for entry, key in keys if key not in left_out and (ids is None or key in ids))

    def weights(self, ids: Collection[int] | None = None, left_out: Collection[int] = ()) -> dict[int, StateItem]:
        """Copy the parameters and buffers, keyed by tensor id."""
        copies = {}
        for entry in self._among(ids, left_out):
            trainable = {} if entry.role is Role.BUFFER else {"requires_grad": entry.tensor.requires_grad}
            item = Item(entry.address.name, None, entry.role, entry.about | trainable)
            if self._policy.is_wanted(item.name):
                with self._policy.writer.notes.guarded(f"Copying a tensor of {entry.tensor.dtype}"):
                    stream = Stream.of(entry.tensor)
                    if not refer_if_unchanged(item, stream, self._policy):
                        self._fill(item, stream, (id(entry.tensor), False))
                    copies[id(entry.tensor)] = StateItem(entry.address, item)
        return copies

    def gradients(
        self, scale: torch.Tensor | None, unscaled: Collection[int] = (), ids: Collection[int] | None = None
    ) -> dict[int, StateItem]:
        """Copy the unscaled gradients, keyed by parameter id. The scaler has already divided those in `unscaled`."""
        copies, divisor = {}, None if scale is None else float(scale)
        for entry in self._among(ids):
            # A parameter that was frozen after some training keeps its last gradient, which isn't this step's.
            gradient = entry.tensor.grad if entry.is_trainable and entry.tensor.is_leaf else None
            key = id(entry.tensor)
            item = Item(f"gradients/{entry.address.name}", None, Role.GRADIENT, dict(entry.about))
            if gradient is not None and gradient.numel() and self._policy.is_wanted(item.name):
                with self._policy.writer.notes.guarded(f"Copying a gradient of {gradient.dtype}"):
                    self._fill(item, Stream.of(gradient, None if key in unscaled else divisor), (key, True))
                    copies[key] = StateItem(entry.address, item)
        return copies

    def _fill(self, item: Item, stream: Stream, key: tuple[int, bool]) -> None:
        self._policy.filled(item, stream, self._spool, has_room=key in self._with_room)
        if item.values is None and not self._policy.is_summarised(item.name):
            limit = self._save_budget.limit
            text = f"To stay within {limit}, the largest tensors are kept as summaries, without their values."
            self._policy.writer.notes.add(text)


def _can_be_read(entry: StateTensor, policy: SavePolicy) -> bool:
    notes = policy.writer.notes
    if hasattr(entry.tensor, "ds_id"):
        notes.add("DeepSpeed ZeRO-3 keeps each weight in pieces on all the ranks, so weights aren't recorded.")
        return False
    if entry.tensor.is_meta:
        notes.add("Weights that are offloaded, and so are on the meta device, aren't recorded.")
        return False
    if entry.address.is_shard:
        notes.add("Each worker saves only its own shards of the weights and gradients, under shards/.")
    return bool(entry.tensor.numel()) or not entry.address.is_shard


def refer_if_unchanged(item: Item, stream: Stream, policy: SavePolicy) -> bool:
    """Give the item a digest, and return whether it could refer to identical values in an earlier save."""
    if stream.nbytes < _LEAST_SHARED_BYTES or policy.is_summarised(item.name):
        return False
    item.about["digest"], stored = digest_of(stream), policy.writer.space.stored(item.name)
    # A summary made to fit an earlier bound doesn't stand in for values when there is no bound.
    if stored.get("digest") != item.about["digest"] or not ("same_as" in stored or policy.writer.space.is_bounded):
        return False
    item.about |= stored
    return True
