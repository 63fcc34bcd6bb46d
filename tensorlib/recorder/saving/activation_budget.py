"""Fits activations into a save's byte budget, first by keeping one sample and then by keeping summaries."""

from dataclasses import dataclass, field

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import size_text
from tensorlib.recorder.saving.policy import SavePolicy
from tensorlib.recorder.saving.reducing import FEW_BINS, SUMMARY_BYTES, summary_of
from tensorlib.recorder.saving.streams import Stream
from tensorlib.recording.items import Item
from tensorlib.recording.space import SaveBudget
from tensorlib.recording.spool import Spooled


@dataclass(eq=False)
class Activation:
    """One tensor and its names. A block's output is often its last layer's, and is stored once for both."""

    has_samples: bool  # Whether its first axis is the batch, of which fewer samples would do.
    items: list[Item] = field(default_factory=list)

    @property
    def values(self) -> Spooled | None:
        return self.items[0].values

    @property
    def depth(self) -> int:
        """Return the nesting depth. Shallow outputs are kept first, and the model's inputs and outputs before all."""
        return min(item.layer.count(".") if item.role is Role.ACTIVATION and item.layer else -1 for item in self.items)


class ActivationBudget:
    def __init__(self, policy: SavePolicy, budget: SaveBudget) -> None:
        self._policy, self._save_budget, self.spool = policy, budget, policy.writer.spool()
        self._room = budget.activations
        self._held: list[Activation] = []
        self._keeps_one_sample = False

    def add(self, activation: Activation, stream: Stream) -> None:
        (item,) = activation.items
        if stream.nbytes > self._room and not self._keeps_one_sample and not self._policy.is_summarised(item.name):
            self._keep_one_sample()
        stream = stream.head(1) if activation.has_samples and self._keeps_one_sample else stream
        self._policy.filled(item, stream, self.spool, has_room=self._make_room(activation, stream.nbytes))
        if item.values is not None:
            self._room -= stream.nbytes
            self._held.append(activation)

    def add_again(self, activation: Activation, item: Item, stream: Stream) -> None:
        """Add a second name for a tensor. As a block's output, it may get the room that it was refused as a layer's."""
        first = activation.items[0]
        activation.items.append(item)
        stream = stream.head(1) if activation.has_samples and self._keeps_one_sample else stream
        if first.values is None and self._make_room(activation, stream.nbytes):
            self._set(activation, stream.written_to(self.spool))
            self._room -= stream.nbytes
            self._held.append(activation)
        elif first.values is None:
            item.about["summary"] = first.about["summary"]
        else:
            item.values = first.values

    def _keep_one_sample(self) -> None:
        self._keeps_one_sample = self._policy.writer.space.are_activations_large = True
        self._policy.writer.notes.add(
            f"Inputs and layer outputs would take over {size_text(int(self._save_budget.activations))} at each save. "
            f"To leave room for later saves within {self._save_budget.limit}, layer outputs keep one sample, and the "
            "largest only a summary.",
            "flows",
            warn=False,
        )
        for activation in self._held:
            if activation.has_samples and activation.values:
                self._room += activation.values.nbytes - activation.values.first_sample().nbytes
                self._set(activation, activation.values.first_sample())

    def _make_room(self, activation: Activation, size: int) -> bool:
        if size <= self._room:
            return True

        def rank(activation: Activation, size: int) -> tuple[bool, int, int]:
            return size > self._save_budget.activations / 2, activation.depth, size

        held = [(other, other.values) for other in self._held if other.values and other.values.nbytes > SUMMARY_BYTES]
        lesser = [(other, values) for other, values in held if rank(other, values.nbytes) > rank(activation, size)]
        if self._room + sum(values.nbytes for _, values in lesser) < size:
            return False
        lesser.sort(key=lambda pair: rank(pair[0], pair[1].nbytes))
        while self._room < size:
            other, values = lesser.pop()
            self._held.remove(other)
            self._room += values.nbytes
            summary = summary_of(Stream.of_spooled(values), FEW_BINS)
            for item in other.items:
                item.values, item.about["summary"] = None, summary
        return True

    @staticmethod
    def _set(activation: Activation, values: Spooled) -> None:
        for item in activation.items:
            item.values = values
            item.about.pop("summary", None)
