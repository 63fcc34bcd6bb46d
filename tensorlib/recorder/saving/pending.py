"""A save that observers are still adding to. Its tensors are named and ordered only when it is complete."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tensorlib.core.facts import Fault
from tensorlib.core.roles_and_axes import Role
from tensorlib.recorder.saving.activation_capture import ActivationCapture
from tensorlib.recorder.saving.weights import StateItem
from tensorlib.recording.items import Item
from tensorlib.recording.space import SaveBudget
from tensorlib.recording.spool import Spool


@dataclass(eq=False)
class PendingSave:
    step: int
    budget: SaveBudget
    spool: Spool  # This holds small tensors. Activations and weights have their own spools.
    fault: Fault | None = None
    captures: list[ActivationCapture] = field(default_factory=list)  # If names clash, the earlier capture wins.
    traced: list[ActivationCapture] = field(default_factory=list)  # These are of the faulty batch, and win over all.
    target: Item | None = None  # What the loss was given, in case the model wasn't.
    weights: dict[int, StateItem] = field(default_factory=dict)  # The keys are tensor ids.
    gradients: dict[int, StateItem] = field(default_factory=dict)
    named: dict[str, Item] = field(default_factory=dict)  # The user's names, which outrank ours.
    samples: list[Item] | None = None

    def items(self) -> list[Item]:
        activations = _merged([*self.traced, *self.captures])
        weights = [replace(item, name=address.name, layer=address.layer) for address, item in self.weights.values()]
        ordered = in_forward_order(activations, weights)
        named = list(self.named.values())
        if self.target and not any(item.role is Role.TARGET for item in (*activations, *named)):
            named.insert(0, _shaped_like_a_prediction(self.target, activations))
        rank = {item.name: index for index, item in enumerate(ordered)}
        in_order = sorted(self.gradients.values(), key=lambda gradient: rank.get(gradient.address.name, 0))
        gradients = [replace(item, name=f"gradients/{address.name}") for address, item in in_order]
        all_items = [*ordered, *named, *gradients, *(self.samples or ())]
        return list(({item.name: item for item in all_items} | self.named).values())


def _merged(captures: Iterable[ActivationCapture]) -> list[Item]:
    """A model's inputs come before its layers, and its outputs after them, whichever capture has each."""
    by_model: dict[object, dict[str, Item]] = {}
    for capture in captures:
        for item in capture.items():
            by_model.setdefault(capture.model.label, {}).setdefault(item.name, item)

    def section(item: Item) -> int:
        return 1 if item.layer is not None else 0 if item.name.startswith("input") else 2

    return [item for items in by_model.values() for item in sorted(items.values(), key=section)]


def in_forward_order(activations: Sequence[Item], weights: Sequence[Item]) -> list[Item]:
    """A layer's parameters come just before its output. Those that no hook saw run stay after their neighbour."""
    position = {item.layer: index for index, item in reversed(list(enumerate(activations)))}
    parents = {layer.rpartition(".")[0] for layer in position if layer}
    index, placed = sum(item.role in (Role.INPUT, Role.TARGET) for item in activations), []
    for item in weights:
        # A block's output comes after all its parts, and its own parameters may be used before any of them.
        if item.layer and item.layer not in parents:
            index = position.get(item.layer, index)
        placed.append((index - 0.5, item))
    return [item for _, item in sorted([*placed, *enumerate(activations)], key=lambda pair: pair[0])]


def _shaped_like_a_prediction(target: Item, activations: Sequence[Item]) -> Item:
    """A loss often gets its targets flattened, with the batch and the tokens on one axis."""
    if target.values is None or len(target.values.shape) != 1:
        return target
    predictions = (item for item in activations if item.role is Role.PREDICTION)
    shapes = [item.values.shape if item.values else tuple(item.about["summary"]["shape"]) for item in predictions]
    # A causal model's last position has nothing to predict.
    fitting = [shape[:-1] for shape in shapes if len(shape) > 2] + [
        (shape[0], shape[1] - 1) for shape in shapes if len(shape) == 3
    ]
    shape = next((shape for shape in fitting if math.prod(shape) == target.values.shape[0]), target.values.shape)
    return replace(target, values=replace(target.values, shape=shape))
