"""What one batch's inputs and targets say. The recorder logs this, and the rules work it out of saved tensors."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from tensorlib.core.data import Array

Form = Literal["classes", "shares", "binary", "squares", "distances"]  # What a loss does with its targets.
Facts = dict[str, Any]

MOST_VALUES = 2**22
_LEAST_ROWS, _LEAST_MINORITY, _MOST_COLUMNS = 16, 3, 8


def of_input(values: Array) -> Facts:
    facts: Facts = {"shape": list(values.shape), "is_float": values.dtype.kind not in "iub"}
    rows = np.atleast_1d(values)
    rows = rows[: max(MOST_VALUES * len(rows) // max(rows.size, 1), 2)].astype(np.float64)
    if rows.size and np.isfinite(rows).all():
        facts |= {"min": rows.min(), "max": rows.max(), "mean": rows.mean(), "std": rows.std()}
        facts["between_samples"] = math.sqrt(rows.var(0).mean())
    return facts


def of_target(form: Form, target: Array, classes: int = 0, ignored: int = -100) -> Facts:
    """`chance` is the mean loss of the best guess that doesn't look at the input."""
    values = target.astype(np.float64)
    kept = values[values != ignored] if form == "classes" else values
    facts: Facts = {"form": form, "count": kept.size, "ignored": values.size - kept.size, "classes": classes}
    if not kept.size or not np.isfinite(kept).all():
        return facts
    facts |= {"min": kept.min(), "max": kept.max()}
    if form == "classes":
        facts["chance"] = _entropy_of_labels(kept, classes)
    elif form == "shares":
        facts["chance"] = math.log(classes)
    elif form == "binary":
        share = np.clip(np.atleast_1d(kept).mean(0) if kept.ndim == 2 and len(kept) >= 16 else kept.mean(), 0.01, 0.99)
        facts["chance"] = np.mean(-share * np.log(share) - (1 - share) * np.log1p(-share))
    elif kept.ndim and len(kept) >= 4:
        gaps = kept - kept.mean(0)
        correction = len(kept) / (len(kept) - 1)
        facts["chance"] = (
            np.mean(gaps**2) * correction if form == "squares" else np.mean(np.abs(kept - np.median(kept, 0)))
        )
    return facts


def _entropy_of_labels(labels: Array, classes: int) -> float:
    counts, uniform = np.unique(labels, return_counts=True)[1], math.log(max(classes, 2))
    if len(counts) == 1 or len(counts) > labels.size / 3:  # So few labels say little about their shares.
        return uniform
    shares = counts / labels.size
    return min(float(-np.sum(shares * np.log(shares))) + (len(counts) - 1) / (2 * labels.size), uniform)


def of_pair(inputs: Mapping[str, Array], form: Form, target: Array, ignored: int = -100) -> Facts:
    """Whether the target repeats an input, as a sequence or as one of its features."""
    facts: Facts = {}
    for name, values in inputs.items():
        if values.size > MOST_VALUES or "mask" in name or name.endswith(("labels", "targets", "target")):
            continue
        if aligned := alignment(values, target, ignored if form == "classes" else None):
            facts.setdefault("alignment", aligned | {"input": name})
        leak = _closest_feature(values, form, target) if values.dtype.kind not in "iub" and form != "shares" else None
        if leak and leak["correlation"] > facts.get("leak", {}).get("correlation", 0):
            facts["leak"] = leak | {"input": name}
    return facts


def alignment(sequences: Array, target: Array, ignored: int | None) -> Facts | None:
    """`shift` is 1 where each target is the next input along `axis`, and 0 where it is the same input."""
    if sequences.ndim < 2 or (ignored is None) != (sequences.dtype.kind not in "iub"):
        return None
    for axis, shift in ((1, 0), (1, 1), (0, 1)):
        length = sequences.shape[axis]
        for kept in (length, length - 1):
            if length < 3 or target.size * length != sequences.size * kept:
                continue
            shaped = np.moveaxis(target.reshape(*sequences.shape[:axis], kept, *sequences.shape[axis + 1 :]), axis, 0)
            given = np.moveaxis(sequences, axis, 0)[shift:]
            given, wanted = given[: len(shaped)], shaped[: len(given)]
            counted = np.ones(wanted.shape, bool) if ignored is None else wanted != ignored
            if len(np.unique(wanted[counted][:4096])) > 2 and np.mean(given[counted] == wanted[counted]) > 0.99:
                scored = np.flatnonzero(counted.reshape(len(counted), -1).any(1))
                return {"shift": shift, "axis": axis, "first_scored": int(scored[0])}
    return None


def _closest_feature(values: Array, form: Form, target: Array) -> Facts | None:
    if values.size == target.size or values.ndim < 2 or not target.ndim:  # An autoencoder is meant to repeat it.
        return None
    per_position = [axis for axis in (1, -1) if values.ndim > 2 and values.size == target.size * values.shape[axis]]
    if per_position:
        features, columns = np.moveaxis(values, per_position[0], -1).reshape(target.size, -1), target.reshape(-1, 1)
    elif len(target) == len(values) and target.size <= _MOST_COLUMNS * len(target):
        features, columns = values.reshape(len(values), -1), target.reshape(len(target), -1)
    else:
        return None
    features, columns = features[:8192].astype(np.float64), columns[:8192].astype(np.float64)
    if len(features) < _LEAST_ROWS or features.shape[1] < 3 or not np.isfinite(features).all():
        return None
    labels, counts = np.unique(columns[:, 0], return_counts=True)
    if len(columns) - counts.max() < _LEAST_MINORITY:
        return None
    closeness = _correlations(features, columns).max(1)
    feature = int(closeness.argmax())
    best = float(closeness[feature])
    others = np.delete(closeness, feature)
    # In a smooth series the neighbouring values are nearly as close, and only the very target is a leak.
    if form in ("squares", "distances") and others.max() > 0.99 and best < 1 - 1e-7:
        return None
    if form == "classes" and 2 < len(labels) <= len(columns) / 2:
        one_hot = _correlations(features, (columns == labels[np.argsort(-counts)[:_MOST_COLUMNS]]).astype(np.float64))
        if one_hot.max(0).min() > best:
            feature, best = int(one_hot.argmax(0).min()), float(one_hot.max(0).min())
    return {"feature": feature, "correlation": best}


def _correlations(features: Array, columns: Array) -> Array:
    """Their magnitudes, with a row for each feature. What is constant correlates with nothing."""
    left, right = features - features.mean(0), columns - columns.mean(0)
    with np.errstate(all="ignore"):
        found = np.abs(left.T @ right) / np.outer(np.linalg.norm(left, axis=0), np.linalg.norm(right, axis=0))
    return np.asarray(np.nan_to_num(found, nan=0, posinf=0))
