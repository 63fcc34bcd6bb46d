"""Brings targets and predictions, as people save them, into one form for each task."""

from dataclasses import dataclass

import numpy as np

from tensorlib.core.data import Array, is_integer
from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import TASKS, AxisKind
from tensorlib.core.text import listing
from tensorlib.reduce.passes import as_float
from tensorlib.semantics.axes import Axes, Basis

MOST_CLASSES = 2**20


@dataclass(frozen=True, eq=False)
class Answers:
    """Class ids (N,) or (N, H, W); depths (N, H, W); or pictures (N, H, W, C). A class of -1 stands for no answer."""

    predicted: Array
    wanted: Array | None
    classes: int = 0
    probabilities: Array | None = None  # (N, classes), for classification from scores.


def answers(task: str, prediction: Array, axes: Axes, target: tuple[Array, Axes] | None) -> Answers:
    if task not in TASKS:
        raise TensorlibError(f"There is no task {task!r}. Choose from {listing(TASKS)}.")
    try:
        if not prediction.size:
            raise ValueError
        with np.errstate(all="ignore"):
            found = _FORMS[task](in_order(prediction, axes, task), in_order(*target, task) if target else None)
        if found.wanted is not None and found.wanted.shape != found.predicted.shape:
            raise ValueError
    except ValueError:
        given = "no target" if target is None else f"a target of shape {target[0].shape}"
        raise TensorlibError(
            f"A prediction of shape {prediction.shape} and {given} don't fit {task}, which takes {_EXPECTED[task]}. "
            "Choose other tensors or another task, or correct their axes."
        ) from None
    return found


def in_order(values: Array, axes: Axes, task: str) -> Array:
    """With the batch first and the channels or classes last, which is how each task's form takes its arrays.

    Below four axes a guess is not applied, since the task knows better what such an array must be.
    """
    is_one_picture = task == "image" and values.ndim == 3 and axes.find(AxisKind.BATCH) is None
    if not (values.ndim == 4 or axes.basis is Basis.USER or is_one_picture):
        return values
    batch, channel = axes.find(AxisKind.BATCH), axes.named_channel
    between = [axis for axis in range(values.ndim) if axis not in (batch, channel)]
    ordered = values.transpose([axis for axis in (batch, *between, channel) if axis is not None])
    return ordered[None] if batch is None else ordered


def pictures(values: Array) -> Array:
    """Arrays in order, as (N, H, W, C)."""
    if values.ndim not in (2, 3, 4):
        raise ValueError
    if values.ndim == 2:
        return values[None, :, :, None]
    return values[..., None] if values.ndim == 3 else values


def _is_ids(values: Array) -> bool:
    return is_integer(values.dtype.name) or bool(np.all(as_float(values) == np.rint(as_float(values))))


def _ids(values: Array) -> Array:
    if not _is_ids(values):
        raise ValueError
    return values.astype(np.int64)


def _best(scores: Array, axis: int) -> Array:
    scores = as_float(scores)
    return np.where(np.isnan(scores).any(axis), -1, scores.argmax(axis))


def _chance_of_one(scores: Array) -> Array:
    """For one column of logits or probabilities."""
    scores = as_float(scores).astype(np.float64)
    return scores if not np.any((scores < 0) | (scores > 1)) else 1 / (1 + np.exp(-scores))


def _classification(prediction: Array, target: Array | None) -> Answers:
    if prediction.ndim == 1 and target is not None and target.size == 1 < prediction.size:
        prediction = prediction[None]  # One sample's scores.
    scores = np.atleast_1d(prediction)
    if len([size for size in scores.shape[1:] if size > 1]) > 1:
        raise ValueError
    scores = scores.reshape(len(scores), -1)
    wanted = None
    if target is not None:
        target = np.atleast_1d(target).reshape(len(np.atleast_1d(target)), -1)
        wanted = _ids(target[:, 0]) if target.shape[1] == 1 else _best(target, 1)
        if target.shape[1] > 1 and scores.shape[1] not in (1, target.shape[1]):
            raise ValueError
    if scores.shape[1] == 1 and _is_ids(scores) and (is_integer(scores.dtype.name) or scores.min() >= 0):
        return Answers(_ids(scores[:, 0]), wanted)
    if scores.shape[1] == 1:
        chance = _chance_of_one(scores)
        probabilities = np.concatenate([1 - chance, chance], axis=1)
        return Answers(_best(probabilities, 1), wanted, 2, probabilities)
    probabilities = as_float(scores).astype(np.float64)
    if np.any(probabilities < 0) or np.any(np.abs(probabilities.sum(1) - 1) > 0.02):
        probabilities = np.exp(probabilities - probabilities.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
    return Answers(_best(scores, 1), wanted, scores.shape[1], probabilities)


def _segmentation(prediction: Array, target: Array | None) -> Answers:
    if target is not None and target.ndim == 1:  # Pixels in a row, as ids or with a row of scores each.
        target, prediction = target[None, None], prediction[None, None]
    if target is not None and target.ndim == 2:
        if prediction.ndim == 3 and prediction.shape[1:] == target.shape and len(prediction) > 1:
            prediction = np.moveaxis(prediction, 0, 2)  # These are one sample's scores, with the classes first.
        has_batch = prediction.ndim == 4 or prediction.shape == (1, *target.shape)
        target, prediction = target[None], prediction if has_batch else prediction[None]
    if target is not None and target.ndim == 4:  # One channel of ids, or one-hot.
        target = target.squeeze(3) if target.shape[3] == 1 else _best(target, 3)
    wanted = None if target is None else _ids(target)
    prediction = prediction[None] if prediction.ndim == 2 else prediction
    if prediction.ndim == 4:
        if prediction.shape[3] > 1:
            return Answers(_best(prediction, 3), wanted, prediction.shape[3])
        prediction = prediction.squeeze(3)
    if prediction.ndim != 3:
        raise ValueError
    if _is_ids(prediction) and (is_integer(prediction.dtype.name) or prediction.min() >= 0):
        return Answers(_ids(prediction), wanted)
    chance = _chance_of_one(prediction)
    return Answers(np.where(np.isnan(chance), -1, chance > 0.5), wanted, 2)


def _depth(prediction: Array, target: Array | None) -> Answers:
    def maps(values: Array) -> Array:
        values = values.squeeze(3) if values.ndim == 4 else values
        if values.ndim not in (2, 3):
            raise ValueError
        return as_float(values if values.ndim == 3 else values[None])

    return Answers(maps(prediction), None if target is None else maps(target))


def _image(prediction: Array, target: Array | None) -> Answers:
    return Answers(pictures(prediction), None if target is None else pictures(target))


_FORMS = {"classification": _classification, "segmentation": _segmentation, "depth": _depth, "image": _image}
_EXPECTED = {
    "classification": "scores (N, classes) or ids (N,), and ids or one-hot rows for the same N",
    "segmentation": "scores (N, classes, H, W) or (N, H, W, classes) or ids (N, H, W), and ids of the same N, H and W",
    "depth": "two sets of maps (N, H, W), with or without an axis of one channel",
    "image": "two sets of pictures of one size, channels first or last",
}
