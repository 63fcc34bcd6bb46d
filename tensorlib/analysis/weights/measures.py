"""Reductions that are about weights: dead channels, change, quantisation noise and rank."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorlib.core.data import Array, numpy_dtype
from tensorlib.core.errors import TensorlibError
from tensorlib.core.selection import Threshold, Thresholds
from tensorlib.core.tensor import Tensor
from tensorlib.reduce import reductions
from tensorlib.reduce.engine import parallel
from tensorlib.reduce.passes import PIECE, as_float, take
from tensorlib.reduce.reductions import cached_on_disk
from tensorlib.semantics import names
from tensorlib.semantics.axes import channel_axis

INT4_GROUP = 32
FORMATS = ("int8 per tensor", "int8 per channel", f"int4 in groups of {INT4_GROUP}", "float16", "bfloat16", "float8")
MOST_MATRIX_VALUES = 2**27
DEAD_WEIGHT = Threshold("dead_weight", 1e-40)
DEAD_WEIGHT_RATIO = Threshold("dead_weight_ratio", 1e-3)
OUTLIER_RATIO = Threshold("outlier_ratio", 8)


def dead_limit(largest: Array, limits: Thresholds) -> float:
    """The largest absolute weight at or below which a channel counts as dead."""
    known = largest[np.isfinite(largest)]
    return max(limits[DEAD_WEIGHT], limits[DEAD_WEIGHT_RATIO] * float(np.percentile(known, 90)) if known.size else 0)


def dead_channels(weight: Tensor, limits: Thresholds) -> list[int]:
    channels = reductions.channels(weight, channel_axis(weight))
    dead = (channels.max_abs <= dead_limit(channels.max_abs, limits)) & (channels.non_finite == 0)
    is_padding_row = dead.sum() == 1 and names.is_named_an_embedding(weight)
    return [] if is_padding_row else [int(channel) for channel in np.flatnonzero(dead)]


def outlier_channels(weight: Tensor, limits: Thresholds) -> list[int]:
    """Those that reach far beyond the usual channel, the furthest first."""
    largest = np.nan_to_num(reductions.channels(weight, channel_axis(weight)).max_abs)
    alive = largest[largest > dead_limit(largest, limits)]
    count = int(np.sum(largest >= limits[OUTLIER_RATIO] * statistics.median_low(alive.tolist()))) if alive.size else 0
    return [int(channel) for channel in np.argsort(-largest, kind="stable")[:count]]


@dataclass(frozen=True)
class Change:
    norm: float


@cached_on_disk(Change)
def change(before: Tensor, after: Tensor) -> Change:
    """The norm of the difference of two tensors of one shape."""
    size = before.data.size
    with before.data.open() as old, after.data.open() as new:

        def squares(start: int) -> float:
            stop = min(start + PIECE, size)
            with np.errstate(all="ignore"):
                gap = np.subtract(as_float(new(start, stop)), as_float(old(start, stop)), dtype=np.float64)
                return float(np.einsum("i,i", gap, gap))

        return Change(math.sqrt(sum(parallel(squares, range(0, size, PIECE), threads=1))))


def update_ratio(before: Tensor, after: Tensor) -> float | None:
    """The norm of a weight's change, over its own norm."""
    if not (before.has_values and after.has_values) or before.shape != after.shape:
        return None
    norm = reductions.statistics(before).norm
    ratio = change(before, after).norm / norm if norm else math.nan
    return ratio if math.isfinite(ratio) else None


def _rows(weight: Tensor, axis: int, most: int = 8 * PIECE) -> Iterator[Array]:
    """A few output channels at a time, each as a row, with non-finite values as zeros."""
    channels = weight.shape[axis]
    count = max(most * channels // max(weight.data.size, 1), 1)
    for start in range(0, channels, count):
        block = np.moveaxis(as_float(take(weight.data, axis, range(start, min(start + count, channels)))), axis, 0)
        yield np.nan_to_num(block.reshape(len(block), -1), copy=False, nan=0, posinf=0, neginf=0)


@dataclass(frozen=True)
class Fitness:
    snr_db: list[float]  # For each of FORMATS; infinite where nothing is lost, and minus that where it has NaN.


@cached_on_disk(Fitness)
def fitness(weight: Tensor, axis: int) -> Fitness:
    """Signal to noise. Integers are symmetric, float8 is e4m3 scaled to the tensor, and floats saturate."""
    summary = reductions.statistics(weight)
    if summary.non_finite:
        return Fitness([-math.inf] * len(FORMATS))
    peak = float(summary.max_abs or 0)
    if not peak:
        return Fitness([math.inf] * len(FORMATS))

    def energies(rows: Array) -> list[float]:
        groups = np.pad(rows, ((0, 0), (0, -rows.shape[1] % INT4_GROUP))).reshape(-1, INT4_GROUP)
        with np.errstate(all="ignore"):
            errors = (
                rows,
                _rounding_error(rows, np.asarray(peak, rows.dtype), 127),
                _rounding_error(rows, np.abs(rows).max(1, keepdims=True), 127),
                _rounding_error(groups, np.abs(groups).max(1, keepdims=True), 7),
                rows - np.clip(rows, -65504, 65504).astype(np.float16),
                rows - np.clip(rows, -3.38e38, 3.38e38).astype(numpy_dtype("bfloat16")).astype(rows.dtype),
                rows - (rows / peak * 448).astype(numpy_dtype("float8_e4m3fn")).astype(rows.dtype) / 448 * peak,
            )
            return [float(np.square(error / peak).sum(dtype=np.float64)) for error in errors]

    totals = np.zeros(1 + len(FORMATS))
    for rows in _rows(weight, axis):
        totals += np.sum(parallel(energies, np.array_split(rows, min(len(rows), -(-rows.size // 2**17)))), axis=0)
    return Fitness([10 * math.log10(totals[0] / noise) if noise else math.inf for noise in totals[1:]])


def _rounding_error(values: Array, peak: Array, levels: int) -> Array:
    scale = np.where(peak / levels > 0, peak / levels, 1)
    return np.asarray(values - np.rint(values / scale) * scale)


def matrix(weight: Tensor, axis: int) -> Array:
    """The weight with a row for each output channel, and all its other axes flattened into columns."""
    if not 0 < weight.data.size <= MOST_MATRIX_VALUES:
        raise TensorlibError(
            f"{weight.name} has {weight.data.size:,} values, and 1 to {MOST_MATRIX_VALUES:,} are needed."
        )
    return next(_rows(weight, axis, MOST_MATRIX_VALUES))


@dataclass(frozen=True, eq=False)
class Spectrum:
    relative: Array  # The singular values, in units of the largest weight.
    unit: float

    @property
    def singular_values(self) -> list[float]:
        return [value * self.unit for value in self.relative.tolist()]

    @property
    def stable_rank(self) -> float:
        return float(np.sum((self.relative / self.relative[0]) ** 2)) if self.relative[0] else 0.0

    @property
    def effective_rank(self) -> float:
        values = self.relative[self.relative > 0]
        shares = values / values.sum()
        return math.exp(-np.sum(shares * np.log(shares))) if values.size else 0.0


@cached_on_disk(Spectrum)
def spectrum(weight: Tensor, axis: int) -> Spectrum:
    rows, peak = matrix(weight, axis), float(reductions.statistics(weight).max_abs or 1)
    if rows.size <= 2**16:
        return Spectrum(np.linalg.svd(rows.astype(np.float64) / peak, compute_uv=False), peak)
    # The Gram matrix is many times faster, and right to about 1e-8 of the largest value.
    tall = rows if len(rows) >= rows.shape[1] else rows.T
    gram = np.zeros((tall.shape[1],) * 2)
    for start in range(0, len(tall), 4096):
        block = tall[start : start + 4096].astype(np.float64) / peak
        gram += block.T @ block
    return Spectrum(np.sqrt(np.maximum(np.linalg.eigvalsh(gram)[::-1], 0)), peak)


@dataclass(frozen=True, eq=False)
class Twins:
    """For each output channel, the most similar earlier one."""

    nearest: Array
    cosine: Array


@cached_on_disk(Twins)
def twins(weight: Tensor, axis: int) -> Twins:
    rows = matrix(weight, axis)
    rows = (rows / np.maximum(np.abs(rows).max(1, keepdims=True), np.finfo(rows.dtype).tiny)).astype(np.float32)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    cosines = np.tril(rows @ rows.T, -1)
    return Twins(cosines.argmax(1), cosines.max(1))
