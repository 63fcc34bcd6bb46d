"""One pass over a large matrix that says whether its rank or its rows are worth an exact look.

It may send a valid matrix on to that look. What is reported comes from the exact one alone.
"""

import math
import threading
from dataclasses import dataclass

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.tensor import Tensor
from tensorlib.reduce import reductions, state, summaries
from tensorlib.reduce.engine import THREADS, kernels, parallel
from tensorlib.reduce.passes import PIECE, as_float, as_float32, channel_rows, fits_float32

LEAST_VALUES = 2**16  # A smaller matrix is decomposed faster than it is screened.
LEAST_COSINE = 0.99  # Rows that are less alike than this are not reliably found.
_BUCKETS, _HEAD = 192, 96
_SORTINGS, _KEY_BITS, _NEIGHBOURS, _MAX_FLIPS = 8, 14, 3, 6


@dataclass(frozen=True, eq=False)
class Screen:
    least_rank: float  # About the least that the effective rank can be.
    suspects: Array  # The rows that may have a near copy, with like ones together.


def is_screened(weight: Tensor) -> bool:
    return weight.is_matrix and weight.data.size > LEAST_VALUES and "float" in weight.dtype


@reductions.cached_on_disk(Screen)
def screen(weight: Tensor, axis: int) -> Screen:
    count, rng = weight.shape[axis], np.random.default_rng(0)
    width, is_narrow = weight.data.size // count, fits_float32(weight.dtype)
    buckets = rng.permutation(count) % _BUCKETS
    row_signs, column_signs = (rng.choice(np.array([-1, 1], np.float32), size) for size in (count, width))
    projections, statistics = np.zeros((count, state.MARK_SIZE), np.float32), state.empty(count)
    kernel, unit = kernels.get(weight.data.size), 1.0 if is_narrow else reductions.statistics(weight).max_abs or 1.0
    sums: dict[int, Array] = {}
    with channel_rows(weight.data, axis, PIECE // 4) as (blocks, read):

        def add(rows: range) -> None:
            values = as_float32(read(rows) if is_narrow else as_float(read(rows)) / unit)
            block = slice(rows.start, rows.stop)
            if threading.get_ident() not in sums:
                sums[threading.get_ident()] = np.zeros((_BUCKETS, width), np.float32)
            kernel.scan(values[None], statistics[block], np.zeros(0, np.int64))
            kernel.project(
                values, buckets[block], row_signs[block], column_signs, sums[threading.get_ident()], projections[block]
            )

        parallel(add, blocks, threads=1 if weight.files[0].slow else THREADS)
    if is_narrow:
        reductions.keep(
            weight,
            axis,
            summaries.summary_from_channels(statistics),
            summaries.channels_from(statistics, weight.data, axis),
        )
    energies = statistics[:, state.SQUARES] + statistics[:, state.FINITE] * statistics[:, state.MEAN] ** 2
    with np.errstate(all="ignore"):
        norm = math.sqrt(energies.sum())
        sketch = sum(sums.values(), np.zeros(1, np.float32)) / np.float32(norm)
        if not (np.isfinite(sketch).all() and np.isfinite(projections).all()):
            return Screen(0.0, np.arange(count))
        return Screen(_least_rank(sketch, energies / norm**2), _similar_rows(projections, energies))


def _least_rank(sketch: Array, shares: Array) -> float:
    """Takes the largest directions as they are, and the rest as level. That understates an effective rank.

    Sums of random rows spread over directions as the matrix does. The largest are found in some sums, and measured in
    the others.
    """
    if len(shares) < 2 * _BUCKETS:
        return 0.0
    gram, held = (sketch @ sketch.T).astype(np.float64), _BUCKETS - _HEAD
    values, vectors = np.linalg.eigh(gram[:_HEAD, :_HEAD])
    kept = values > 1e-6 * values[-1]
    along = gram[_HEAD:, :_HEAD] @ (vectors[:, kept] / np.sqrt(values[kept]))
    rest = gram[_HEAD:, _HEAD:] - along @ along.T
    head = np.sqrt(np.abs(np.linalg.eigvalsh(along.T @ along)) * _BUCKETS / held)
    energy = max(float(np.trace(rest)), 0) * _BUCKETS / held
    between = (np.sum(rest**2) - np.sum(np.diag(rest) ** 2)) * _BUCKETS * (_BUCKETS - 1) / (held * (held - 1))
    level_count = energy**2 / (between + energy**2 * np.sum(shares**2)) if energy else 0.0
    level = math.sqrt(energy / level_count) if level_count else 0.0
    total = float(head.sum()) + level * level_count
    parts, weights = np.append(head, level) / total, np.append(np.ones(len(head)), level_count)
    return float(np.exp(-np.sum((weights * parts * np.log(parts))[parts > 0])))


def _similar_rows(projections: Array, energies: Array) -> Array:
    """Returns the rows that may have a near copy, found by locality-sensitive hashing of their projections."""
    rows = np.flatnonzero(energies > 0)
    rows = rows[np.argsort(projections[rows, 0] / np.sqrt(energies[rows]))]
    projections = projections[rows] / np.sqrt(energies[rows, None]).astype(np.float32)
    # What the rows have in common would give them all the same signs.
    signs = np.packbits(projections > projections.mean(0), axis=1).view(np.uint32)[:, 0]
    rng, is_suspect = np.random.default_rng(0), np.zeros(len(rows), bool)
    for _ in range(_SORTINGS):
        mask = np.uint32(np.sum(1 << rng.permutation(state.MARK_SIZE)[:_KEY_BITS]))
        # Sixteen bits of a hash sort in linear time.
        order = np.argsort(((signs & mask) * np.uint32(2654435761) >> 16).astype(np.uint16), kind="stable")
        sorted_signs = signs[order]
        for gap in range(1, _NEIGHBOURS + 1):
            close = np.flatnonzero(np.bitwise_count(sorted_signs[gap:] ^ sorted_signs[:-gap]) <= _MAX_FLIPS)
            first, second = order[close], order[close + gap]
            near = np.square(projections[first] - projections[second]).sum(1) < 4 * (1 - LEAST_COSINE)
            is_suspect[first[near]] = is_suspect[second[near]] = True
    return rows[is_suspect]
