"""Measures how two tensors differ, in chunks of bounded size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import numpy as np

from tensorlib.analysis.compare import permutations
from tensorlib.core.data import Array, Data, Shape, is_integer
from tensorlib.core.masks import LEAST_FILL, masked
from tensorlib.core.tensor import Tensor
from tensorlib.reduce.engine import THREADS, kernels, parallel, read_only
from tensorlib.reduce.passes import as_float, as_float32, fits_float32, for_computing, widened
from tensorlib.reduce.reductions import cached_on_disk
from tensorlib.sources.io.arrays import Reshaped, Transposed

_CHUNK_SIZE = 2**16  # Small enough for its temporaries to stay in cache.
MOST_TRANSPOSED = 2**26  # In elements, since a transposed tensor is held in memory whole.
_MAX_PERMUTATIONS = 24
_SAMPLE, _LEAST_QUANTISED = 4096, 64
# Relative tolerance, and the spacing of the type near zero. Narrow types get twice their rounding error, and wide
# ones room for sums taken in another order.
_TOLERANCES = {
    "float64": (1e-10, 0.0),
    "complex128": (1e-10, 0.0),
    "float32": (1e-5, 2.0**-149),
    "complex64": (1e-5, 2.0**-149),
    "float16": (2.0**-10, 2.0**-24),
    "bfloat16": (2.0**-7, 2.0**-133),
    "float8_e4m3fn": (2.0**-3, 2.0**-9),
    "float8_e4m3fnuz": (2.0**-3, 2.0**-10),
}


def tolerance(*dtypes: str) -> tuple[float, float]:
    """Returns the rtol and the smallest subnormal of the coarsest dtype, or zeros for integers."""
    known = [
        _TOLERANCES.get(name, (0.25, 2.0**-16) if "float8" in name or "float4" in name else (1e-10, 0.0))
        for name in dtypes
        if not is_integer(name)
    ]
    return max((relative for relative, _ in known), default=0.0), max((floor for _, floor in known), default=0.0)


@dataclass(frozen=True)
class Difference:
    close: bool
    max_abs: float | None = None
    cosine: float | None = None
    sqnr_db: float | None = None
    max_abs_at: list[int] | None = None
    max_rel: float | None = None
    max_rel_at: list[int] | None = None
    non_finite_in_a: int = 0
    non_finite_in_b: int = 0
    axes: list[int] | None = None
    permuted_axis: int | None = None  # Along which B has A's slices in another order.
    rms: float = 0.0  # Of A.
    largest: float = 0.0  # The largest magnitude on either side.
    norm_gap: float = math.inf  # How far the sums of squares are apart, relative to the larger.
    roundings: Sequence[float] = (0.0, 0.0)  # The relative spacing of each side's numbers.
    level_spacing: float = 0.0  # Where just one side's floats lie on evenly spaced levels, the distance between those.


@cached_on_disk(Difference)
def difference(a: Tensor, b: Tensor, rtol: float | None, atol: float | None) -> Difference:
    """Compares two tensors, permuting B's axes if the shapes require it or it makes them agree."""
    roundings = [rounding_of(a.data), rounding_of(b.data)]
    is_reshaped = len(a.shape) != len(b.shape) and [n for n in a.shape if n != 1] == [n for n in b.shape if n != 1]
    result = _best_layout(a.data, Reshaped(b.data, a.shape) if is_reshaped else b.data, rtol, atol, max(roundings))
    if is_reshaped and result.axes:  # Those axes would not be B's own.
        result = _measure(a.data, Reshaped(b.data, a.shape), rtol, atol)
    spacings = [] if result.close else list(filter(None, map(_level_spacing, (a.data, b.data))))
    return replace(result, roundings=roundings, level_spacing=spacings[0] if len(spacings) == 1 else 0.0)


def _level_spacing(data: Data) -> float:
    """Returns the scale of a tensor that was quantised to 8 bits or fewer and saved as floats, or else 0."""
    if data.dtype not in ("float32", "float64") or data.size < _LEAST_QUANTISED:
        return 0.0
    with data.open() as read:
        sample = read(0, min(data.size, _SAMPLE))
    levels = np.unique(sample[np.isfinite(sample)]).astype(np.float64)
    if not 2 < len(levels) <= min(256, len(sample) * 0.9):
        return 0.0
    multiples = np.diff(levels) / (spacing := float(np.diff(levels).min()))
    return spacing if multiples.sum() < 256.5 and np.abs(multiples - np.rint(multiples)).max() < 1e-2 else 0.0


def _best_layout(a: Data, b: Data, rtol: float | None, atol: float | None, rounding: float) -> Difference:
    direct = _measure(a, b, rtol, atol) if a.shape == b.shape else None
    if a.size > MOST_TRANSPOSED or (direct and not _may_be_rearranged(direct, rounding, a.size)):
        return direct or Difference(close=False)
    best = direct
    for axes in orders(a.shape, b.shape):
        tried = replace(_measure(a, Transposed(b, axes), rtol, atol), axes=list(axes))
        if tried.close or (direct and (direct.cosine or 0) < 0.9 and (tried.cosine or 0) > 0.99):
            return tried
        if not direct and (best is None or (tried.cosine or 0) > (best.cosine or 0)):
            best = tried
    for axis, reordered in permutations.candidates(a, b) if direct else ():
        tried = _measure(a, reordered, rtol, atol)
        if direct and (tried.close or (tried.sqnr_db or 0) > -20 * math.log10(rounding or 1e-300)):
            return replace(direct, permuted_axis=axis)
    return best or Difference(close=False)


def _may_be_rearranged(direct: Difference, rounding: float, size: int) -> bool:
    """Tests for a permutation, which keeps the norm but lowers the cosine similarity."""
    if direct.close or direct.sqnr_db is None or direct.sqnr_db > -20 * math.log10(8 * rounding or 1e-300):
        return False
    # Rounding to the nearest number averages out, so a small difference needs norms that agree far better.
    allowed = max(8 * rounding, 1e-3) if (direct.cosine or 0) < 0.9 else 6 * rounding / math.sqrt(size) + rounding**2
    return direct.norm_gap <= allowed + 1e-9


def rounding_of(data: Data) -> float:
    """Returns the relative rounding error, detecting half-precision values saved as float32 by their unused bits."""
    dtype_rounding = tolerance(data.dtype)[0] / (5 if data.dtype in ("float32", "complex64") else 2)
    if data.dtype not in ("float32", "float64") or not data.size:
        return dtype_rounding
    with data.open() as read, np.errstate(all="ignore"):
        start = 0 if any(file.slow for file in data.files) else max(data.size // 2 - _SAMPLE, 0)
        sample = read(start, min(start + _SAMPLE, data.size))
        narrow = sample.astype(np.float32)
    if not np.array_equal(narrow, sample, equal_nan=True):
        return dtype_rounding
    used = int(np.bitwise_or.reduce(narrow[np.isfinite(narrow)].view(np.uint32))) & (2**23 - 1)
    lowest = (used & -used).bit_length() - 1
    narrowest = {16: "bfloat16", 13: "float16"}.get(lowest) if data.size >= 16 else None
    return (
        tolerance(narrowest)[0] / 2
        if narrowest
        else tolerance("float32")[0] / 5
        if 0 <= lowest < 13
        else dtype_rounding
    )


def orders(target_shape: Shape, shape: Shape) -> list[Shape]:
    if sorted(target_shape) != sorted(shape) or len(shape) > 6:
        return []
    orders = (
        axes
        for axes in itertools.permutations(range(len(shape)))
        if tuple(shape[axis] for axis in axes) == target_shape
    )
    return [axes for axes in orders if axes != tuple(range(len(shape)))][:_MAX_PERMUTATIONS]


@dataclass(frozen=True)
class _ChunkStats:
    count: int = 0
    only_a: int = 0
    only_b: int = 0
    scale: float = 0.0
    sums: tuple[float, ...] = (0.0,) * 5  # |a|, a·a, b·b, a·b and the squared error, in units of the scale.
    worst: tuple[float, int] = (0.0, 0)
    worst_relative: tuple[float, int] = (0.0, 0)
    excess: float = 0.0  # The furthest that an error goes beyond the relative tolerance.


def _measure(a: Data, b: Data, rtol: float | None, atol: float | None) -> Difference:
    default_rtol, floor = tolerance(a.dtype, b.dtype)
    relative = default_rtol if rtol is None else rtol
    threads = 1 if any(file.slow for file in (*a.files, *b.files)) else THREADS
    compiled = (
        kernels.compiled(a.size) if a.size > _CHUNK_SIZE and fits_float32(a.dtype) and fits_float32(b.dtype) else None
    )
    chunk_size = _CHUNK_SIZE * (64 if threads == 1 < THREADS else 4 if compiled else 1)
    # The kernel widens bfloat16 as it goes, which saves a copy.
    bits = (a.as_bits(), b.as_bits()) if compiled else (None, None)
    stored_a, stored_b = (bits[0], bits[1]) if bits[0] and bits[1] else (for_computing(a), for_computing(b))
    with stored_a.open() as first, stored_b.open() as second:

        def part(start: int) -> _ChunkStats:
            stop = min(start + chunk_size, a.size)
            chunks = first(start, stop), second(start, stop)
            with np.errstate(all="ignore"):
                if compiled and (fused := _fused_chunk_stats(compiled, *chunks, start, relative)):
                    return fused
                chunk_a, chunk_b = map(widened, chunks) if all(bits) else chunks
                return _chunk_stats(chunk_a, chunk_b, start, relative)

        parts = parallel(part, range(0, a.size, chunk_size), threads=threads) or [_ChunkStats()]
    count, only_a, only_b = sum(p.count for p in parts), sum(p.only_a for p in parts), sum(p.only_b for p in parts)
    if not count:
        return Difference(not (only_a or only_b), non_finite_in_a=only_a, non_finite_in_b=only_b)
    scale = max(part.scale for part in parts) or 1.0
    size, aa, bb, ab, noise = (
        math.fsum(part.sums[term] * (part.scale / scale) ** (2 if term else 1) for part in parts) for term in range(5)
    )
    worst, worst_at = max((part.worst for part in parts), key=lambda peak: peak[0])
    worst_relative, relative_at = max((part.worst_relative for part in parts), key=lambda peak: peak[0])
    # Near zero, errors come from the neighbours that were summed, so the allowance follows the tensor's size.
    allowed = relative * size / count * scale + (floor if rtol is None else 0) if atol is None else atol
    return Difference(
        close=max(part.excess for part in parts) <= allowed and not (only_a or only_b),
        max_abs=worst,
        cosine=min(max(ab / math.sqrt(aa) / math.sqrt(bb), -1.0), 1.0) if aa and bb else None if worst else 1.0,
        sqnr_db=10 * (math.log10(aa) - math.log10(noise)) if aa and noise else None,
        max_abs_at=_index(worst_at, a.shape) if worst else None,
        max_rel=worst_relative,
        max_rel_at=_index(relative_at, a.shape) if worst else None,
        non_finite_in_a=only_a,
        non_finite_in_b=only_b,
        rms=math.sqrt(aa / count) * scale,
        largest=scale,
        norm_gap=abs(aa - bb) / (max(aa, bb) or 1),
    )


def _index(flat: int, shape: Shape) -> list[int]:
    return [int(index) for index in np.unravel_index(flat, shape)] if shape else []


def _fused_chunk_stats(compiled: ModuleType, a: Array, b: Array, start: int, rtol: float) -> _ChunkStats | None:
    """Runs the compiled kernel, or returns None if some values are non-finite or may be a mask's fill value."""
    totals, largest, offsets = np.zeros(5), np.zeros(4), np.zeros(2, np.int64)
    a, b = (read_only(values) if values.dtype == np.uint16 else as_float32(values).view(np.uint32) for values in (a, b))
    compiled.compare(a, b, rtol, totals, largest, offsets)
    worst, worst_relative, excess, scale = largest.tolist()
    if not (np.isfinite(totals).all() and 0 < scale < LEAST_FILL):
        return None
    sums = tuple((totals / [scale, *[scale**2] * 4]).tolist())
    worst_at, relative_at = (start + offsets).tolist()
    return _ChunkStats(a.size, 0, 0, scale, sums, (worst, worst_at), (worst_relative, relative_at), excess)


def _chunk_stats(stored_a: Array, stored_b: Array, start: int, rtol: float) -> _ChunkStats:
    complex_values = "c" in (stored_a.dtype.kind, stored_b.dtype.kind)
    a, b = (v.astype(np.complex128) if complex_values else as_float(v).astype(np.float64) for v in (stored_a, stored_b))
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    count, only_a, only_b = a.size, 0, 0
    if not (finite_a.all() and finite_b.all()):
        alike = (a == b) | (np.isnan(a) & np.isnan(b))
        only_a, only_b = int(np.sum(~finite_a & ~alike)), int(np.sum(~finite_b & ~alike))
        both = finite_a & finite_b
        a[~both], b[~both], count = 0, 0, int(both.sum())
    if (hidden := masked(a) & masked(b)).any():
        a[hidden], b[hidden], count = 0, 0, count - int(hidden.sum())
    size_a = np.abs(a)
    if stored_a.dtype == stored_b.dtype and np.array_equal(stored_a, stored_b) and (scale := float(size_a.max())):
        size_a /= scale
        energy = _dot(size_a, size_a)
        return _ChunkStats(count, only_a, only_b, scale, (float(size_a.sum()), energy, energy, energy, 0.0))
    error = np.abs(a - b)
    larger = np.maximum(size_a, np.abs(b))
    scale = float(larger.max())
    if scale >= 2**53 and stored_a.dtype.kind in "iu" and stored_a.dtype == stored_b.dtype:
        error = (np.maximum(stored_a, stored_b) - np.minimum(stored_a, stored_b)).view(np.uint64).astype(np.float64)
    if not scale:
        return _ChunkStats(count, only_a, only_b)
    a /= scale
    b /= scale
    scaled_error = error / scale
    sums = (float((size_a / scale).sum()), _dot(a, a), _dot(b, b), _dot(a, b), _dot(scaled_error, scaled_error))
    worst_at = int(error.argmax())
    if not error[worst_at]:
        return _ChunkStats(count, only_a, only_b, scale, sums)
    ratios = error / np.maximum(larger, 5e-324)
    relative_at = int(ratios.argmax())
    worst = (float(error[worst_at]), start + worst_at)
    worst_relative = (float(ratios[relative_at]), start + relative_at)
    return _ChunkStats(count, only_a, only_b, scale, sums, worst, worst_relative, float((error - rtol * larger).max()))


def _dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i", a.view(np.float64), b.view(np.float64)))  # BLAS threads would compete with ours.
