"""Works out of a saved input, target, output and loss what a recorder would have noted of that batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorlib.analysis import batches
from tensorlib.analysis.batches import Form
from tensorlib.core.data import Array, is_integer
from tensorlib.core.meaning import Role, Subrole
from tensorlib.core.tensor import Tensor
from tensorlib.reduce.passes import as_float

_POWERS: dict[Form, int] = {"squares": 2, "distances": 1}


@dataclass(frozen=True)
class Candidate:
    """A loss that the output and the target would give, and what would be wrong with it."""

    form: Form
    value: float
    mistake: str = ""


def is_readable(tensor: Tensor) -> bool:
    is_of_the_batch = tensor.subrole is not Subrole.FIXED_SAMPLE and bool(tensor.shape)
    return is_of_the_batch and tensor.has_values and 0 < tensor.data.size <= batches.MOST_VALUES


def values_of(tensor: Tensor) -> Array:
    values = tensor.data.read()
    return values.astype(np.int64) if is_integer(tensor.dtype) else as_float(values).astype(np.float64)


def described(beside: Sequence[Tensor], loss: float | None) -> dict[str, Any]:
    """Of the tensors of one step. Targets are described only if a known loss of theirs equals the one saved."""
    inputs, targets, outputs = (
        [tensor for tensor in beside if tensor.role is role and is_readable(tensor)][:3]
        for role in (Role.INPUT, Role.TARGET, Role.PREDICTION)
    )
    given = {tensor.name: values_of(tensor) for tensor in inputs if "mask" not in tensor.name}
    main = next(iter(given), None)
    facts: dict[str, Any] = {"input": batches.of_input(given[main]) | {"name": main}} if main else {}
    for target in targets if loss is not None else ():
        labels = values_of(target)
        for output in outputs:
            predicted = values_of(output)
            with np.errstate(all="ignore"):
                fitting = [
                    one for one in _candidates(predicted, labels) if math.isclose(one.value, loss or 0, rel_tol=1e-4)
                ]
            if fitting:
                # Near the start several may fit, and then none is a mistake for sure.
                one = min(fitting, key=lambda candidate: bool(candidate.mistake))
                facts |= {"mistake": one.mistake} if len({candidate.mistake for candidate in fitting}) == 1 else {}
                classes = predicted.size // labels.size if one.form == "classes" else 0
                facts["target"] = batches.of_target(one.form, labels, classes) | {
                    "loss": abs(one.value),
                    "name": target.name,
                }
                facts |= {
                    "terms": 1,
                    "output": output.name,
                    "shapes": [output.shape, target.shape],
                }
                return facts | batches.of_pair(given, one.form, labels)
    return facts


def _candidates(output: Array, target: Array) -> Iterator[Candidate]:
    if output.dtype.kind != "f":
        return
    if output.size == target.size:
        yield from _of_numbers(output, target.astype(np.float64))
    elif target.dtype.kind == "i" and output.size % target.size == 0:
        classes = output.size // target.size
        for axis in {axis for axis in (1, output.ndim - 1) if axis < output.ndim and output.shape[axis] == classes}:
            rows, labels = np.moveaxis(output, axis, -1).reshape(-1, classes), target.reshape(-1)
            kept = (labels >= 0) & (labels < classes)
            yield from _of_classes(rows, kept, labels[kept]) if kept.any() else ()


def _log_sum_exp(rows: Array, axis: int) -> Array:
    top = rows.max(axis, keepdims=True)
    return np.asarray(top + np.log(np.exp(rows - top).sum(axis, keepdims=True)))


def _of_classes(rows: Array, kept: Array, labels: Array) -> Iterator[Candidate]:
    def picked(values: Array) -> float:
        return float(values[kept][np.arange(len(labels)), labels].mean())

    are_shares = rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=1e-2)
    is_over_batch = np.allclose(rows.sum(0), 1, atol=1e-2) or np.allclose(_log_sum_exp(rows, 0), 0, atol=1e-2)
    are_logs = np.allclose(_log_sum_exp(rows, 1), 0, atol=1e-2)
    before = ""
    if are_shares:
        before = "softmax"
    elif is_over_batch and not are_logs:
        before = "over the batch"
    elif rows.min() >= 0:
        before = "relu" if np.mean(rows == 0) > 0.05 else "sigmoid" if rows.max() <= 1 else ""
    entropy = -picked(rows - _log_sum_exp(rows, 1))
    yield Candidate("classes", entropy, before)
    yield Candidate("classes", -entropy, "sign")
    yield Candidate("classes", -picked(rows), "" if are_logs else "over the batch" if is_over_batch else "no log")
    if are_shares:
        yield Candidate("classes", -picked(np.log(rows)))


def _of_numbers(output: Array, target: Array) -> Iterator[Candidate]:
    flat, wanted = output.reshape(-1), target.reshape(-1)
    could_broadcast = output.shape != target.shape and len(flat) == len(output) <= 2048
    for form, power in _POWERS.items():
        yield Candidate(form, float(np.mean(np.abs(flat - wanted) ** power)))
        if could_broadcast:
            yield Candidate(form, float(np.mean(np.abs(flat[:, None] - wanted) ** power)), "broadcast")
    are_shares = flat.min() >= 0 and flat.max() <= 1
    entropy = float(np.mean(np.logaddexp(0, flat) - wanted * flat))
    yield Candidate("binary", entropy, "sigmoid twice" if are_shares and len(flat) >= 16 else "")
    if are_shares:
        logs = np.maximum(np.log(flat), -100), np.maximum(np.log1p(-flat), -100)
        yield Candidate("binary", float(-np.mean(wanted * logs[0] + (1 - wanted) * logs[1])))
