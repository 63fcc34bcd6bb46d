"""Statistics of one batch's inputs and targets, which the recorder logs and the rules compute from saved tensors."""

import math
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from tensorlib.core.data import Array
from tensorlib.core.facts import Alignment, Batch, ClosestFeature, InputStats, LossKind, TargetStats
from tensorlib.semantics import prediction_names

MOST_VALUES = 2**22
_MIN_ROWS, _MIN_MINORITY, _MAX_COLUMNS = 16, 3, 8


def of_input(name: str, values: Array) -> InputStats:
    stats = InputStats(name, list(values.shape), values.dtype.kind not in "iub")
    rows = np.atleast_1d(values)
    rows = rows[: max(MOST_VALUES * len(rows) // max(rows.size, 1), 2)].astype(np.float64)
    if not rows.size or not np.isfinite(rows).all():
        return stats
    low, high, mean, std = (float(value) for value in (rows.min(), rows.max(), rows.mean(), rows.std()))
    return replace(stats, min=low, max=high, mean=mean, std=std, between_samples=math.sqrt(rows.var(0).mean()))


def of_target(kind: LossKind, target: Array, loss: float, classes: int = 0, ignored: int = -100) -> TargetStats:
    values = target.astype(np.float64)
    kept = values[values != ignored] if kind == "classes" else values
    stats = TargetStats(kind, kept.size, values.size - kept.size, classes, loss)
    if not kept.size or not np.isfinite(kept).all():
        return stats
    return replace(stats, min=float(kept.min()), max=float(kept.max()), chance=_chance(kind, kept, classes))


def _chance(kind: LossKind, targets: Array, classes: int) -> float | None:
    if kind == "classes":
        return _entropy_of_labels(targets, classes)
    if kind == "shares":
        return math.log(classes)
    if kind == "binary":
        columns = targets if targets.ndim == 2 and len(targets) >= _MIN_ROWS else targets.reshape(-1, 1)
        share = np.clip(columns.mean(0), 0.01, 0.99)
        # A batch's own share fits it better than the data's does, by about this much.
        optimism = columns.var(0) / (share * (1 - share)) / (2 * max(len(columns) - 1, 1))
        return float(np.mean(optimism - share * np.log(share) - (1 - share) * np.log1p(-share)))
    if not targets.ndim or len(targets) < 4:
        return None
    if kind == "squares":
        return float(np.mean((targets - targets.mean(0)) ** 2)) * len(targets) / (len(targets) - 1)
    return float(np.mean(np.abs(targets - np.median(targets, 0))))


def _entropy_of_labels(labels: Array, classes: int) -> float:
    counts, uniform = np.unique(labels, return_counts=True)[1], math.log(max(classes, 2))
    if len(counts) == 1 or len(counts) > labels.size / 3:  # So few labels say little about their shares.
        return uniform
    shares = counts / labels.size
    # With Miller and Madow's correction, one batch may read above the uniform level, and their mean is right.
    return float(-np.sum(shares * np.log(shares))) + (len(counts) - 1) / (2 * labels.size)


def with_repeats(
    batch: Batch, inputs: Mapping[str, Array], kind: LossKind, target: Array, ignored: int = -100
) -> Batch:
    """Adds whether the target repeats an input, as a sequence or as one of its features."""
    aligned, leaks = None, []
    for name, values in inputs.items():
        if values.size > MOST_VALUES or prediction_names.is_a_mask_or_target(name):
            continue
        aligned = aligned or alignment(name, values, target, ignored if kind == "classes" else None)
        if (
            values.dtype.kind not in "iub"
            and kind != "shares"
            and (leak := _closest_feature(name, values, kind, target))
        ):
            leaks += [leak] if leak.correlation else []
    return replace(batch, alignment=aligned, leak=max(leaks, key=lambda leak: leak.correlation, default=None))


def alignment(name: str, sequences: Array, target: Array, ignored: int | None) -> Alignment | None:
    if sequences.ndim < 2 or (ignored is None) != (sequences.dtype.kind not in "iub"):
        return None
    for axis, shift in ((1, 0), (1, 1), (0, 1)):
        length = sequences.shape[axis]
        for kept in (length, length - 1):
            if length < 3 or target.size * length != sequences.size * kept:
                continue
            shaped = np.moveaxis(target.reshape(*sequences.shape[:axis], kept, *sequences.shape[axis + 1 :]), axis, 0)
            shifted = np.moveaxis(sequences, axis, 0)[shift:]
            shifted, expected = shifted[: len(shaped)], shaped[: len(shifted)]
            counted = np.ones(expected.shape, bool) if ignored is None else expected != ignored
            if len(np.unique(expected[counted][:4096])) > 2 and np.mean(shifted[counted] == expected[counted]) > 0.99:
                scored = np.flatnonzero(counted.reshape(len(counted), -1).any(1))
                return Alignment(name, shift, axis, int(scored[0]))
    return None


def _closest_feature(name: str, values: Array, kind: LossKind, target: Array) -> ClosestFeature | None:
    if values.size == target.size or values.ndim < 2 or not target.ndim:  # An autoencoder is meant to repeat it.
        return None
    per_position = [axis for axis in (1, -1) if values.ndim > 2 and values.size == target.size * values.shape[axis]]
    if per_position:
        features, columns = np.moveaxis(values, per_position[0], -1).reshape(target.size, -1), target.reshape(-1, 1)
    elif len(target) == len(values) and target.size <= _MAX_COLUMNS * len(target):
        features, columns = values.reshape(len(values), -1), target.reshape(len(target), -1)
    else:
        return None
    features, columns = features[:8192].astype(np.float64), columns[:8192].astype(np.float64)
    if len(features) < _MIN_ROWS or features.shape[1] < 3 or not np.isfinite(features).all():
        return None
    labels, counts = np.unique(columns[:, 0], return_counts=True)
    if len(columns) - counts.max() < _MIN_MINORITY:
        return None
    closeness = _correlations(features, columns).max(1)
    feature = int(closeness.argmax())
    best = float(closeness[feature])
    others = np.delete(closeness, feature)
    # In a smooth series the neighbouring values are nearly as close, and only the very target is a leak.
    if kind in ("squares", "distances") and others.max() > 0.99 and best < 1 - 1e-7:
        return None
    if kind == "classes" and 2 < len(labels) <= len(columns) / 2:
        one_hot = _correlations(features, (columns == labels[np.argsort(-counts)[:_MAX_COLUMNS]]).astype(np.float64))
        if one_hot.max(0).min() > best:
            feature, best = int(one_hot.argmax(0).min()), float(one_hot.max(0).min())
    return ClosestFeature(name, feature, best)


def _correlations(features: Array, columns: Array) -> Array:
    """Returns absolute correlations of shape (features, columns), with 0 for a constant."""
    left, right = features - features.mean(0), columns - columns.mean(0)
    with np.errstate(all="ignore"):
        correlations = np.abs(left.T @ right) / np.outer(np.linalg.norm(left, axis=0), np.linalg.norm(right, axis=0))
    return np.asarray(np.nan_to_num(correlations, nan=0, posinf=0))
