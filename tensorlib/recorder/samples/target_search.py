"""Finds the targets of a pass without gradients, by watching what the script compares its output with."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorlib.core.facts import LossKind
from tensorlib.recorder.pytorch import functions, source_lines
from tensorlib.recorder.pytorch.functions import FunctionCall
from tensorlib.recorder.pytorch.tensors import all_tensors

Use = LossKind | Literal["equality", "difference"]

_MOST_CALLS = 200
_RESCALED = 0.999  # Predictions that correlate so well with the outputs are the outputs, in other units.
_USES: dict[str, Use] = {
    **dict.fromkeys(["cross_entropy", "nll_loss"], "classes"),
    **dict.fromkeys(["binary_cross_entropy", "binary_cross_entropy_with_logits"], "binary"),
    "mse_loss": "squares",
    **dict.fromkeys(["l1_loss", "smooth_l1_loss", "huber_loss"], "distances"),
    **dict.fromkeys(["eq", "__eq__", "ne", "__ne__"], "equality"),
    **dict.fromkeys(["sub", "__sub__", "__rsub__"], "difference"),
}
_OVERLAPS = ("__and__", "logical_and", "bitwise_and", "mul", "__mul__")
_PICKS = ("__getitem__", "masked_select")
_LAYOUT_FROM_OTHERS = ("view_as", "expand_as", "reshape_as", "type_as", "to")  # Only their first operand has values.


class Match(NamedTuple):
    use: Use
    output: str  # The name of the model's output that the prediction comes from.
    prediction: torch.Tensor
    target: torch.Tensor
    ignored: int
    is_on_logits: bool
    rows: torch.Tensor | None = None  # Which of the output's rows it has, if the script has picked some.
    mask: torch.Tensor | None = None  # The mask that it was picked by, if any.

    def with_positions_put_back(self, count: int) -> "Match":
        """Undo `output[mask]` and `target[mask]`, with the positions that were left out as ignored."""
        target, prediction, mask = self.target, self.prediction.detach(), self.mask
        if mask is None or mask.numel() <= count or not target.shape == prediction.shape[:1] == (int(mask.sum()),):
            return self
        # A single class's positions are picked for a metric of that class alone.
        if self.use not in ("classes", "equality") or target.is_floating_point() or len(target.unique()) < 2:
            return self
        mask, predictions = mask.flatten(), prediction.new_zeros(mask.numel(), *prediction.shape[1:])
        targets = torch.full(mask.shape, self.ignored, device=target.device)
        predictions[mask], targets[mask] = prediction, target.long()
        return self._replace(prediction=predictions, target=targets)

    def is_broadcast(self, count: int) -> bool:
        """Return whether a batch's targets each meet several samples' predictions, or all meet the same one."""
        ours, theirs = self.prediction, self.target
        if count < 2 or theirs.numel() != count or self.use == "classes":
            return False
        is_crossed = ours.numel() == count and math.prod(torch.broadcast_shapes(ours.shape, theirs.shape)) > count
        return is_crossed or (self.use == "equality" and ours.numel() == 1)


def match_by_values(
    name: str, outputs: Sequence[torch.Tensor], first: torch.Tensor, second: torch.Tensor, are_classes: bool
) -> Match | None:
    """Arrays can't be followed out of torch, so one is taken for the model's if its values follow from the outputs."""
    if len({part.shape[1:] for part in outputs}) > 1 or outputs[0].ndim > 2 or sum(map(len, outputs)) != len(first):
        return None
    scores = torch.cat(list(outputs)).float().reshape(len(first), -1)
    for prediction, target in (second, first), (first, second):
        if are_classes and _are_chosen_from(scores, prediction):
            return Match("equality", name, prediction.long(), target.long(), -100, False)
        if (
            not are_classes
            and scores.shape[1] == 1
            and torch.stack([scores[:, 0], prediction]).corrcoef()[0, 1] > _RESCALED
        ):
            return Match("squares", name, prediction, target, -100, False)
    return None


def _are_chosen_from(scores: torch.Tensor, classes: torch.Tensor) -> bool:
    """Return whether they come from a threshold on one score, or are one name for each best class."""
    if scores.shape[1] == 1:
        # A baseline's constant guess would pass for any threshold beyond the scores.
        is_varied = len(classes.unique()) > 1 or len((scores > 0).unique()) == len((scores > 0.5).unique()) == 1
        return is_varied and bool((classes[scores[:, 0].argsort(stable=True)].diff() >= 0).all())
    best = scores.argmax(1)
    return len(best.unique()) == len(classes.unique()) == torch.stack([best, classes.long()]).unique(dim=1).shape[1]


class TargetSearch:
    """One thread's search. It follows the tensors that are computed from the outputs, and holds none for long."""

    def __init__(self, report: Callable[[Match], None]) -> None:
        self._report, self._calls = report, 0
        self._derived = WeakIdKeyDictionary()
        self._class_masks = WeakIdKeyDictionary()  # The labels behind each result of `labels == 3`.
        self._rows = WeakIdKeyDictionary()  # Which of the output's rows a derived tensor comes from.
        self._masks = WeakIdKeyDictionary()  # The mask by which its values were picked.
        self._row_count = 0
        self._item: tuple[float, str | None] | None = None  # The last number taken out, and its output's name.
        self.listed_integers = 0  # How many predicted ids the script has taken out as lists, as one does for a text.

    def start(self, outputs: Mapping[str, torch.Tensor], row_count: int = 0) -> None:
        """With the outputs' `row_count`, it also follows which of their rows the script picks."""
        self._derived.update({tensor: name for name, tensor in outputs.items()})
        self.stop()
        self._calls, self._row_count, self._item = 0, row_count, None
        functions.listen(self._function_called)

    def stop(self) -> None:
        functions.stop_listening(self._function_called)

    def forget(self) -> None:
        self.stop()
        self._derived, self.listed_integers = WeakIdKeyDictionary(), 0

    def is_derived(self, tensor: torch.Tensor) -> bool:
        return tensor in self._derived

    def _function_called(self, call: FunctionCall) -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            self.stop()
            return
        try:
            self._follow(call)
        except Exception:  # This runs inside the script's own call, and the evaluation is then left without targets.
            self.stop()

    def _follow(self, call: FunctionCall) -> None:
        operands = all_tensors(call.args[:1] if call.name in _LAYOUT_FROM_OTHERS else [call.args, call.kwargs])
        names = [self._derived.get(operand) for operand in operands]
        is_with_a_number = call.name in ("eq", "__eq__") and len(operands) == 1
        if is_with_a_number and isinstance(call.result, torch.Tensor) and not operands[0].is_floating_point():
            self._class_masks[call.result] = operands[0]
        if len(operands) == 1 and operands[0].numel() == 1:
            self._follow_number(call, operands[0], names[0])
        if (name := next(filter(None, names), None)) is None:
            return
        # An IoU or a Dice score is counted class by class, as in `(predicted == 3) & (target == 3)`.
        if call.name in _OVERLAPS and names.count(None) == 1 and all(mask in self._class_masks for mask in operands):
            prediction, target = (self._class_masks[mask] for mask in (operands if names[0] else operands[::-1]))
            self._report(Match("equality", name, prediction, target, -100, False))
        if call.name == "tolist" and operands[0].dtype is torch.int64:
            self.listed_integers += operands[0].numel()
        rows = self._rows_after(call, operands) if self._row_count else None
        mask = next((self._masks[operand] for operand in operands if operand in self._masks), None)
        if call.name in _PICKS and len(operands) == 2 and names[0] and operands[1].dtype is torch.bool:
            mask = operands[1] if operands[0].shape[: operands[1].ndim] == operands[1].shape and mask is None else None
        for result in all_tensors(call.result):
            self._derived[result] = name
            if mask is not None:
                self._masks[result] = mask
            if rows is not None:
                self._rows[result] = rows
        if (use := _USES.get(call.name)) and len(operands) > 1 and names[:2].count(None) == 1:
            prediction, target = operands[:2] if names[0] else operands[1::-1]
            if not target.requires_grad:
                ignored = call.kwargs.get("ignore_index", -100)
                self._report(Match(use, name, prediction, target, ignored, call.name.endswith("logits"), rows, mask))

    def _rows_after(self, call: FunctionCall, operands: Sequence[torch.Tensor]) -> torch.Tensor | None:
        rows = next((self._rows[operand] for operand in operands if operand in self._rows), None)
        if call.name != "__getitem__" or (whole := call.args[0]) not in self._derived or not call.result.ndim:
            return rows
        index = call.args[1][0] if isinstance(call.args[1], tuple) and call.args[1] else call.args[1]
        if getattr(index, "ndim", 0) != 1 and not isinstance(index, slice | range | list):
            return rows
        known = torch.arange(self._row_count, device=whole.device) if rows is None else rows
        return picked if len(known) == len(whole) and len(picked := known[index]) < len(whole) else rows

    def _follow_number(self, call: FunctionCall, tensor: torch.Tensor, name: str | None) -> None:
        """A script that takes one sample at a time compares Python's numbers, as in `guess.item() == label`."""
        is_taken_out = call.name in ("item", "__int__")
        if self._item and (self._item[1] is None) != (name is None):
            number, earlier_name = self._item
            is_equated = call.name in ("eq", "__eq__") and call.args[1:] == (number,)
            if is_equated or (is_taken_out and source_lines.caller_compares_the_result()):
                earlier = torch.tensor(number, device=tensor.device)
                prediction, target = (tensor, earlier) if name else (earlier, tensor)
                if not prediction.is_floating_point():
                    self._report(Match("equality", name or earlier_name or "", prediction, target, -100, False))
        if is_taken_out:
            self._item = call.result, name
