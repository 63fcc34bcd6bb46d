"""Each task's metrics, over all samples and for each."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorlib.analysis.predictions.forms import MOST_CLASSES, Answers
from tensorlib.core.data import Array
from tensorlib.core.errors import TensorlibError
from tensorlib.reduce.passes import as_float

IGNORE = 255


@dataclass(frozen=True, eq=False)
class Scores:
    metrics: dict[str, Any]
    by_sample: dict[str, Array]
    badness: Array  # Sorts samples, with the worst highest.
    confusion: Array = field(default_factory=lambda: np.zeros((0, 3), np.int64))  # Rows of target, prediction, count.
    classes: int = 0

    @property
    def worst_first(self) -> Array:
        return np.argsort(-np.where(np.isnan(self.badness), np.inf, self.badness), kind="stable")


def score(task: str, answers: Answers, classes: int | None = None, ignore: int | None = IGNORE) -> Scores:
    if answers.wanted is None:
        raise TensorlibError("There is no target to score against. Choose one.")
    with np.errstate(all="ignore"):
        if task == "classification":
            return _classification(answers, answers.wanted, classes)
        if task == "segmentation":
            return _segmentation(answers, answers.wanted, classes, ignore)
        return (_depth if task == "depth" else _image)(answers.predicted, answers.wanted)


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _class_count(answers: Answers, wanted: Array, predicted: Array, given: int | None) -> int:
    highest = int(max(wanted.max(initial=0), predicted.max(initial=0)))
    count = given or answers.classes or highest + 1
    if not highest < count <= MOST_CLASSES:
        raise TensorlibError(
            f"There is a class {highest:,}, "
            f"but {f'only {count:,} classes' if count <= MOST_CLASSES else 'that is too many'}. "
            "Set the number of classes, or the label to ignore."
        )
    return count


def _confusion(wanted: Array, predicted: Array, classes: int) -> Array:
    """Sparse, as a vocabulary's worth of classes would make a matrix of gigabytes."""
    cells = wanted * (classes + 1) + predicted + 1
    if classes <= 2048:
        counts = np.bincount(cells)
        cells, counts = np.flatnonzero(counts), counts[counts > 0]
    else:
        cells, counts = np.unique(cells, return_counts=True)
    return np.stack([cells // (classes + 1), cells % (classes + 1) - 1, counts], axis=1)


def _classification(answers: Answers, wanted: Array, given: int | None) -> Scores:
    known = wanted >= 0  # Negative labels mark samples to leave out.
    classes = _class_count(answers, wanted[known], answers.predicted[known], given)
    right = answers.predicted == wanted
    sure = np.ones(len(wanted)) if answers.probabilities is None else answers.probabilities.max(1)
    return Scores(
        {"accuracy": _finite(right[known].sum() / known.sum())},
        {"accuracy": np.where(known, right, np.nan)},
        np.where(known, np.where(right, -sure, sure), -2),
        _confusion(wanted[known], answers.predicted[known], classes),
        classes,
    )


def _overlaps(confusion: Array, classes: int) -> tuple[Array, float]:
    """IoU for each class, NaN where it is absent from both; and pixel accuracy."""
    wanted, predicted, counts = confusion.T
    hits = np.bincount(wanted, counts * (wanted == predicted), classes)
    union = np.bincount(wanted, counts, classes) + np.bincount(predicted + 1, counts, classes + 1)[1:] - hits
    return hits / union, hits.sum() / counts.sum()


def _mean_present(iou: Array) -> float:
    present = iou[~np.isnan(iou)]
    return float(present.mean()) if present.size else math.nan


def _segmentation(answers: Answers, wanted: Array, given: int | None, ignore: int | None) -> Scores:
    predicted = answers.predicted
    if ignore != IGNORE and is_binary_mask(wanted) and (given or answers.classes or 2) == 2:
        wanted, predicted = (np.where(labels == IGNORE, 1, labels) for labels in (wanted, predicted))
    elif ignore is not None and not ignore < (given or answers.classes):
        predicted = np.where(predicted == ignore, -1, predicted)  # Predicting "ignore" is a miss, not a class.
    counted = (wanted != ignore) & (wanted >= 0)
    classes = _class_count(answers, wanted[counted], predicted[counted], given)
    each = [
        _overlaps(_confusion(w[c], p[c], classes), classes) for w, p, c in zip(wanted, predicted, counted, strict=True)
    ]
    confusion = _confusion(wanted[counted], predicted[counted], classes)
    iou, accuracy = _overlaps(confusion, classes)
    by_sample = {
        "miou": np.array([_mean_present(own) for own, _ in each]),
        "pixel_accuracy": np.array([a for _, a in each]),
    }
    metrics = {
        "miou": _finite(_mean_present(iou)),
        "pixel_accuracy": _finite(accuracy),
        "iou": [_finite(v) for v in iou],
    }
    return Scores(metrics, by_sample, -np.nan_to_num(by_sample["miou"], nan=2), confusion, classes)


def is_binary_mask(labels: Array) -> bool:
    """Whether 255 could as well mean "foreground" as "ignore"."""
    return bool(np.any(labels == IGNORE) and np.all((labels == 0) | (labels == IGNORE)))


def holes(depth: Array) -> Array:
    return np.asarray(~(np.isfinite(depth) & (depth > 0)))


def _depth(predicted: Array, wanted: Array) -> Scores:
    sums = np.zeros((len(wanted), 4))
    for at, (guess, truth) in enumerate(zip(predicted, wanted, strict=True)):
        p, t = (values[~holes(truth)].astype(np.float64) for values in (guess, truth))
        sums[at] = (
            t.size,
            np.sum(np.abs(p - t) / t),
            np.sum((p - t) ** 2),
            np.sum((p > 0) & (np.maximum(p / t, t / p) < 1.25)),
        )

    def of(totals: Array) -> dict[str, Array]:
        count, relative, squared, near = totals.T
        return {"abs_rel": relative / count, "rmse": np.sqrt(squared / count), "delta1": near / count}

    badness = np.where(sums[:, 0] > 0, of(sums)["abs_rel"], -1)
    return Scores({key: _finite(value) for key, value in of(sums.sum(0)).items()}, of(sums), badness)


def data_range(wanted: Array) -> float:
    """What PSNR is relative to: 255, 1 or 2 where the target looks like pixels, else its own range."""
    if wanted.dtype in (np.uint8, np.uint16):
        return float(np.iinfo(wanted.dtype).max)
    finite = as_float(wanted)[np.isfinite(as_float(wanted))]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    if low >= 0 and (high <= 1 or 16 < high <= 255):
        return 1.0 if high <= 1 else 255.0
    return 2.0 if low >= -1 and high <= 1 else high - low


def _image(predicted: Array, wanted: Array) -> Scores:
    gaps = (np.subtract(as_float(p), as_float(w), dtype=np.float64) for p, w in zip(predicted, wanted, strict=True))
    mae, mse = np.array([(np.abs(gap).mean(), np.square(gap).mean()) for gap in gaps]).T
    peak = data_range(wanted)
    metrics = {"psnr": _finite(10 * np.log10(peak**2 / mse.mean())), "mae": _finite(mae.mean()), "data_range": peak}
    return Scores(metrics, {"psnr": 10 * np.log10(peak**2 / mse), "mae": mae}, mse)
