"""Brings targets and predictions, as people save them, into one form for each task."""

from dataclasses import dataclass

import numpy as np

from tensorlib.model import TASKS, Array, Shape, TensorlibError, is_whole
from tensorlib.reduce.passes import as_float
from tensorlib.text import listing

MOST_CLASSES = 2**20


@dataclass(frozen=True, eq=False)
class Answers:
    """Class ids (N,) or (N, H, W); depths (N, H, W); or pictures (N, H, W, C). A class of -1 stands for no answer."""

    predicted: Array
    wanted: Array | None
    classes: int = 0
    probabilities: Array | None = None  # (N, classes), for classification from scores.


def answers(task: str, prediction: Array, target: Array | None) -> Answers:
    if task not in TASKS:
        raise TensorlibError(f"There is no task {task!r}. Choose from {listing(TASKS)}.")
    try:
        if not prediction.size:
            raise ValueError
        with np.errstate(all="ignore"):
            found = _FORMS[task](prediction, target)
        if found.wanted is not None and found.wanted.shape != found.predicted.shape:
            raise ValueError
    except ValueError:
        given = "no target" if target is None else f"a target of shape {target.shape}"
        raise TensorlibError(
            f"A prediction of shape {prediction.shape} and {given} don't fit {task}, which takes {_EXPECTED[task]}. "
            "Choose other tensors, or another task."
        ) from None
    return found


def guess_task(prediction: Shape, prediction_dtype: str, target: Shape | None, target_dtype: str) -> str:
    if len([size for size in prediction[1:] if size > 1]) < 2:
        return "classification"
    if is_whole(prediction_dtype) and not (len(prediction) == 4 and 3 in (prediction[1], prediction[3])):
        return "segmentation"
    if target is not None and is_whole(target_dtype) and (target != prediction or len(target) == 3 or 1 in target[1:]):
        return "segmentation"
    channels = 1 if len(prediction) == 3 else min(prediction[1], prediction[-1])
    return "depth" if channels == 1 else "image" if channels == 3 else "segmentation"


def pictures(values: Array, channels_last: bool | None = None) -> Array:
    """As (N, H, W, C)."""
    if values.ndim == 2:
        return values[None, :, :, None]
    if values.ndim == 3:
        return values[None] if values.shape[2] == 3 and values.shape[0] > 4 else values[..., None]
    if values.ndim != 4:
        raise ValueError
    if channels_last is None:
        channels_last = values.shape[3] in (1, 3, 4) and values.shape[1] not in (1, 3)
    return values if channels_last else values.transpose(0, 2, 3, 1)


def _is_ids(values: Array) -> bool:
    return is_whole(values.dtype.name) or bool(np.all(as_float(values) == np.rint(as_float(values))))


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
    if scores.shape[1] == 1 and _is_ids(scores) and (is_whole(scores.dtype.name) or scores.min() >= 0):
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
        target, prediction = (
            target[None],
            prediction[None] if prediction.ndim < 4 and prediction.shape != (1, *target.shape) else prediction,
        )
    if target is not None and target.ndim == 4:  # One channel of ids, or one-hot.
        axis = _class_axis(target.shape, None)
        target = target.squeeze(axis) if target.shape[axis] == 1 else _best(target, axis)
    wanted = None if target is None else _ids(target)
    prediction = prediction[None] if prediction.ndim == 2 else prediction
    if prediction.ndim == 4:
        axis = _class_axis(prediction.shape, None if wanted is None else wanted.shape)
        if prediction.shape[axis] > 1:
            return Answers(_best(prediction, axis), wanted, prediction.shape[axis])
        prediction = prediction.squeeze(axis)
    if prediction.ndim != 3:
        raise ValueError
    if _is_ids(prediction) and (is_whole(prediction.dtype.name) or prediction.min() >= 0):
        return Answers(_ids(prediction), wanted)
    chance = _chance_of_one(prediction)
    return Answers(np.where(np.isnan(chance), -1, chance > 0.5), wanted, 2)


def _class_axis(shape: Shape, labels: Shape | None) -> int:
    fitting = [axis for axis in (1, 3) if labels is None or shape[:axis] + shape[axis + 1 :] == labels]
    if len(fitting) == 2 and (shape[1] == shape[2]) != (shape[2] == shape[3]) and 1 not in (shape[1], shape[3]):
        return 3 if shape[1] == shape[2] else 1
    return min(fitting, key=shape.__getitem__)  # Raises ValueError where neither fits.


def _depth(prediction: Array, target: Array | None) -> Answers:
    def maps(values: Array) -> Array:
        values = values.squeeze(1 if values.shape[1] == 1 else 3) if values.ndim == 4 else values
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
