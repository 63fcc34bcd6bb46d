"""Reads a loss's operations and targets from its autograd graph, before backward frees it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import torch
from msgspec.structs import replace

from tensorlib.core.facts import LossKind, LossOperation, LossPath, Transcripts
from tensorlib.recorder.pytorch.graph import (
    MOST_LOSS_NODES,
    is_built_in_loss,
    is_model_output,
    nodes_behind,
    operation_of,
    saved_by,
)

_MOST_PATHS, _LONGEST_PATH = 12, 14
_LAYERS = ("addmm", "mm", "bmm", "convolution", "native_layer_norm", "native_batch_norm", "embedding")
_VIEWS = frozenset(
    "view unsafe_view reshape_alias clone to_copy squeeze unsqueeze transpose permute t slice alias".split()
)
_INCREASING = frozenset(
    "mean sum add log logsumexp log_softmax gather index select clamp clamp_min stack where masked_fill".split()
)
_KINDS: dict[str, LossKind] = {
    "binary_cross_entropy": "binary",
    "binary_cross_entropy_with_logits": "binary",
    "mse_loss": "squares",
    "smooth_l1_loss": "distances",
    "huber_loss": "distances",
}


def _shape(node: Any) -> list[int]:
    return [int(size) for size in node._input_metadata[0].shape]


def _dim(node: Any) -> int | None:
    dim = getattr(node, "_saved_dim", None)
    return (dim - 2**64 if dim >= 2**63 else dim) % max(len(_shape(node)), 1) if isinstance(dim, int) else None


def _operand_nodes(node: Any) -> list[tuple[int, Any]]:
    """Return the position and the node of each operand that requires a gradient."""
    return [(position, operand) for position, (operand, _) in enumerate(node.next_functions) if operand is not None]


def paths_of(loss: torch.Tensor, sources: Mapping[int, str | None]) -> list[LossPath]:
    """Return each path from the loss back to a layer. `sources` maps sequence numbers to source lines."""

    def paths(node: Any, depth_left: int) -> Iterator[LossPath]:
        operation = operation_of(node)
        dim = _dim(node) if "softmax" in operation or operation == "gather" else None
        last = LossOperation(operation, _shape(node), dim, sources.get(node._sequence_nr()))
        operands = [
            (position, earlier) for position, earlier in _operand_nodes(node) if not hasattr(earlier, "variable")
        ]
        if not operands or not depth_left or operation in _LAYERS:
            yield [last]
            return
        for position, earlier in operands:
            head = replace(
                last, sign=_sign(node, position), has_one_grad_input=len(_operand_nodes(node)) == 1, operand=position
            )
            if dim is not None and "softmax" in operation and (view := _view_across_classes(earlier, last.shape, dim)):
                yield [head, replace(view, source=sources.get(earlier._sequence_nr()))]
                continue
            is_skipped = operation in _VIEWS and operation not in ("transpose", "permute", "t", "slice")
            yield from (path if is_skipped else [head, *path] for path in paths(earlier, depth_left - (not is_skipped)))

    return list(islice(paths(loss.grad_fn, _LONGEST_PATH), _MOST_PATHS)) if loss.grad_fn else []


def _view_across_classes(node: Any, shape: Sequence[int], dim: int) -> LossOperation | None:
    """Describe a view, by the shape that it is given, if it takes a softmax's classes from another axis than theirs."""
    if operation_of(node) != "view" or (before := getattr(node, "_saved_self_sym_sizes", None)) is None:
        return None
    axes = [axis for axis in range(1, len(before)) if before[axis] == shape[dim] > 1]
    is_kept = any(math.prod(before[axis + 1 :]) == math.prod(shape[dim + 1 :]) for axis in axes)
    # A last axis that is split, as into anchors and classes, may happen to have another axis's size as a factor.
    is_a_split = len(shape) > len(before) or (
        dim == len(shape) - 1 and before[-1] % shape[dim] == 0 and len(before) < 4
    )
    return LossOperation("view", list(before), axes[-1]) if axes and not (is_kept or is_a_split) else None


def _sign(node: Any, position: int) -> int:
    operation = operation_of(node)
    if operation in ("neg", "rsub", "nll_loss") or (operation == "sub" and position):
        return -1
    if operation not in ("mul", "div"):
        return int(operation in _INCREASING or operation in _VIEWS or operation == "sub")
    factor = saved_by(node, "self" if position else "other")
    if factor is None or (operation == "div" and position):
        return 0
    factor = torch.as_tensor(factor).float()
    if factor.numel() == 1 or operation == "div" or len(_operand_nodes(node)) > 1:
        return int(bool((factor >= 0).all())) - int(bool((factor <= 0).all()))
    # Masks and the shares of classes keep the sign, while rewards and costs leave it open.
    sizes = factor.abs()
    is_mask = bool(((sizes == 0) | (sizes == 1)).all())
    are_probabilities = sizes.ndim > 1 and sizes.shape[-1] > 1 and bool(((sizes.sum(-1) - 1).abs() < 1e-3).all())
    return int(bool((factor >= 0).all())) - int(bool((factor <= 0).all())) if is_mask or are_probabilities else 0


@dataclass(frozen=True)
class Term:
    """The part of a loss that compares the output with targets."""

    kind: LossKind
    target: torch.Tensor
    mean: Callable[[], torch.Tensor]  # This returns the mean over the targets, whatever the loss's reduction.
    classes: int = 0
    ignored: int = -100
    # Log-probabilities with their classes on axis 1, a binary loss's logits, or values in the target's units.
    output: torch.Tensor | None = None


def terms_of(losses: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], may_wait: bool = True) -> list[Term]:
    """Return the terms of built-in loss functions, or else one that is handwritten in a common form."""
    nodes = nodes_behind(losses, MOST_LOSS_NODES, into_models=True)
    # Telling labels from shares reads their values, which waits for the device.
    nearest = (node for node in nodes[:12] if may_wait or operation_of(node) != "mul")
    handwritten = (_handwritten(node, nodes, outputs) for node in nearest)
    return built_in_terms(nodes) or list(islice(filter(None, handwritten), 1))


def built_in_terms(nodes: Sequence[Any]) -> list[Term]:
    return [term for node in nodes if is_built_in_loss(node) and (term := _built_in(node, nodes))]


def labels_of(losses: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return the class labels of a loss, without synchronising with the device."""
    nodes = nodes_behind(losses, 12, into_models=True)
    for node in nodes:
        operation = operation_of(node)
        if operation in ("nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"):
            return cast(torch.Tensor | None, saved_by(node, "target"))
        if operation in ("gather", "index") and any(
            "softmax" in operation_of(other) or "logsumexp" in operation_of(other) for other in nodes
        ):
            return _gathered_indices(node)
    return None


def labels_written_by_hand(losses: Sequence[torch.Tensor]) -> torch.Tensor | None:
    return next((term.target for term in terms_of(losses, []) if term.kind == "classes"), None)


def transcripts_of(losses: Sequence[torch.Tensor]) -> Transcripts | None:
    node = next((node for node in nodes_behind(losses, 12, True) if operation_of(node) == "ctc_loss"), None)
    if node is None or (labels := saved_by(node, "targets")) is None:
        return None
    frames, lengths = (torch.as_tensor(saved_by(node, f"{name}_lengths")).tolist() for name in ("input", "target"))
    rows = labels[: sum(lengths)].split(lengths) if labels.ndim == 1 else labels
    with_blank = sum(bool((row[:length] == node._saved_blank).any()) for row, length in zip(rows, lengths, strict=True))
    # A label that is repeated needs a blank in between.
    needed = (length + int((row[:length].diff() == 0).sum()) for row, length in zip(rows, lengths, strict=True))
    too_long = sum(length > room for length, room in zip(needed, frames, strict=True))
    return Transcripts(len(lengths), node._saved_blank, with_blank, too_long)


def classes_per_sample(losses: Sequence[torch.Tensor]) -> float | None:
    """Count the ones in the rows that `cross_entropy` is given as probabilities, if they have only zeros and ones."""
    for total in (node for node in nodes_behind(losses, 6, False) if operation_of(node) == "sum" and not _shape(node)):
        product = total.next_functions[0][0]
        if operation_of(product) == "mul" and [operation_of(node) for _, node in _operand_nodes(product)] == [
            "log_softmax"
        ]:
            rows = saved_by(product, "other")
            if getattr(rows, "ndim", 0) == 2 and len(rows) != rows.shape[1] and bool(((rows == 0) | (rows == 1)).all()):
                return float(rows.sum(1).float().mean())
    return None


def _gathered_indices(node: Any) -> torch.Tensor | None:
    picked = saved_by(node, "index") if operation_of(node) == "gather" else (saved_by(node, "indices") or [None])[-1]
    return picked if picked is not None and picked.dtype is torch.int64 else None


def _built_in(node: Any, nodes: Sequence[Any]) -> Term | None:
    operation, prediction, target = operation_of(node), saved_by(node, "self"), saved_by(node, "target")
    if prediction is None or target is None:
        return None
    if operation in _KINDS and [place for place, _ in _operand_nodes(node)] == [1]:
        prediction, target = target, prediction  # People write both, and a distance is the same either way.
    if operation == "nll_loss" and prediction.ndim > 1:
        ignored = node._saved_ignore_index - (2**64 if node._saved_ignore_index >= 2**63 else 0)
        if _shape(node) and (weights := _weights_of(node, nodes)) is not None and weights.numel() == target.numel():
            target = target.masked_fill(weights.reshape(target.shape) == 0, ignored)
        return _of_labels(prediction, target, 1, ignored)
    if operation not in _KINDS:
        return None
    function = getattr(torch.nn.functional, operation if _KINDS[operation] != "distances" else "l1_loss")
    output = prediction.float().logit(1e-7) if operation == "binary_cross_entropy" else prediction
    return Term(_KINDS[operation], target, lambda: function(prediction.float(), target.float()), output=output)


def _weights_of(losses: Any, nodes: Sequence[Any]) -> torch.Tensor | None:
    """Return what a script multiplies each target's loss by, which is how it masks some of them itself."""
    for product in (node for node in nodes if operation_of(node) == "mul" and len(_operand_nodes(node)) == 1):
        ((position, operand),) = _operand_nodes(product)
        while operation_of(operand) in ("view", "unsafe_view", "reshape_alias", "to_copy"):
            operand = operand.next_functions[0][0]
        if operand is losses and isinstance(
            weights := saved_by(product, "self" if position else "other"), torch.Tensor
        ):
            return weights if weights.ndim else None
    return None


def _of_labels(logs: torch.Tensor, labels: torch.Tensor, axis: int, ignored: int = -100) -> Term:
    def mean() -> torch.Tensor:
        flat, rows = labels.reshape(-1), logs.movedim(axis, -1).reshape(labels.numel(), -1)
        return torch.nn.functional.nll_loss(rows, flat, ignore_index=ignored).float()

    output = logs.flatten(0, -2) if axis == logs.ndim - 1 > 0 else logs if axis == 1 else None
    return Term("classes", labels, mean, logs.shape[axis], ignored, output)


def _skip_views(node: Any) -> Any:
    while node is not None and not is_model_output(node) and operation_of(node) in _VIEWS:
        node = node.next_functions[0][0]
    return node


def bounding_function(output: torch.Tensor) -> str | None:
    node = _skip_views(output.grad_fn)
    return operation if node is not None and (operation := operation_of(node)) in ("sigmoid", "tanh") else None


def _log_probabilities(node: Any, nodes: Sequence[Any]) -> tuple[torch.Tensor, int] | None:
    """Return the log-probabilities that feed a node, and their class axis."""
    behind = node
    for _ in range(5):
        behind = next((operand for _, operand in _operand_nodes(behind)), None)
        if behind is None or hasattr(behind, "variable") or operation_of(behind) in _LAYERS:
            break
        if operation_of(behind) in ("log_softmax", "softmax") and (result := saved_by(behind, "result")) is not None:
            return result if operation_of(behind) == "log_softmax" else result.log(), _dim(behind) or 0
    logits = next((saved_by(other, "self") for other in nodes if operation_of(other) == "logsumexp"), None)
    return None if logits is None else (logits.log_softmax(-1), logits.ndim - 1)


def _handwritten(node: Any, nodes: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Term | None:
    operation = operation_of(node)
    if operation in ("pow", "abs"):
        return _of_differences(node, outputs)
    if operation not in ("gather", "index", "mul") or not (log_probabilities := _log_probabilities(node, nodes)):
        return None
    logs, axis = log_probabilities
    if operation == "mul":
        shares = saved_by(node, "self" if _operand_nodes(node)[0][0] else "other")
        if not isinstance(shares, torch.Tensor) or shares.shape != logs.shape or len(_operand_nodes(node)) > 1:
            return None
        if shares.shape[axis] > 1 and bool(shares.amax(axis).min() > 0.5):
            return _of_labels(logs, shares.argmax(axis), axis)
        return Term("shares", shares, lambda: -(shares * logs).sum(axis).mean(), logs.shape[axis])
    labels = _gathered_indices(node)
    if labels is None or labels.numel() * logs.shape[axis] != logs.numel():
        return None
    return _of_labels(logs, labels.reshape(logs.shape[:axis] + logs.shape[axis + 1 :]), axis)


def _of_differences(node: Any, outputs: Sequence[torch.Tensor]) -> Term | None:
    """Recover a regression target, which autograd doesn't save, from the output and the difference."""
    difference, subtraction = saved_by(node, "self"), node.next_functions[0][0]
    is_square = operation_of(node) == "pow"
    if difference is None or operation_of(subtraction) != "sub" or (is_square and saved_by(node, "exponent") != 2):
        return None
    (position, operand), *others = _operand_nodes(subtraction)
    fitting = [output for output in outputs if output.numel() == difference.numel() and output.is_floating_point()]
    if others or len(fitting) != 1 or not is_model_output(_skip_views(operand)):
        return None
    target = fitting[0].reshape(difference.shape) + (difference if position else -difference)
    kind: LossKind = "squares" if is_square else "distances"
    return Term(kind, target, lambda: difference.float().abs().pow(1 + is_square).mean(), output=fitting[0])
