"""How two tensors differ, in bounded pieces."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from tensorlib.core.data import Array, Data, Shape, is_integer
from tensorlib.core.tensor import Tensor
from tensorlib.reduce.engine import THREADS, parallel
from tensorlib.reduce.passes import as_float
from tensorlib.reduce.reductions import cached_on_disk
from tensorlib.sources.io.arrays import Transposed

_PIECE = 2**16  # Small enough for its temporaries to stay in cache.
MOST_TRANSPOSED = 2**26  # Values; a transposition is held whole.
_MOST_ORDERS = 24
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
    """That of the coarser type. Integers have none."""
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
    same_norm: bool = False


@cached_on_disk(Difference)
def difference(a: Tensor, b: Tensor, rtol: float | None, atol: float | None) -> Difference:
    """As they lie, or with B's axes in another order where the shapes need that or it makes the two equal."""
    direct = _measure(a.data, b.data, rtol, atol) if a.shape == b.shape else None
    # The same values in other places keep their norm and lose their direction.
    if direct and (direct.close or not direct.same_norm):
        return direct
    best = direct
    for axes in _orders(a.shape, b.shape) if a.data.size <= MOST_TRANSPOSED else ():
        tried = replace(_measure(a.data, Transposed(b.data, axes), rtol, atol), axes=list(axes))
        if tried.close:
            return tried
        if not direct and (best is None or (tried.cosine or 0) > (best.cosine or 0)):
            best = tried
    return best or Difference(close=False)


def _orders(wanted: Shape, shape: Shape) -> list[Shape]:
    if sorted(wanted) != sorted(shape) or len(shape) > 6:
        return []
    orders = (axes for axes in itertools.permutations(range(len(shape))) if tuple(shape[at] for at in axes) == wanted)
    return [axes for axes in orders if axes != tuple(range(len(shape)))][:_MOST_ORDERS]


@dataclass(frozen=True)
class _Part:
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
    piece = _PIECE * (64 if threads == 1 < THREADS else 1)
    with a.open() as first, b.open() as second:

        def part(start: int) -> _Part:
            stop = min(start + piece, a.size)
            with np.errstate(all="ignore"):
                return _part(first(start, stop), second(start, stop), start, relative)

        parts = parallel(part, range(0, a.size, piece), threads=threads) or [_Part()]
    count, only_a, only_b = sum(p.count for p in parts), sum(p.only_a for p in parts), sum(p.only_b for p in parts)
    if not count:
        return Difference(not (only_a or only_b), non_finite_in_a=only_a, non_finite_in_b=only_b)
    scale = max(part.scale for part in parts) or 1.0
    size, aa, bb, ab, noise = (
        math.fsum(part.sums[at] * (part.scale / scale) ** (2 if at else 1) for part in parts) for at in range(5)
    )
    worst, at = max((part.worst for part in parts), key=lambda found: found[0])
    worst_relative, relative_at = max((part.worst_relative for part in parts), key=lambda found: found[0])
    # Near zero, errors come from the neighbours that were summed, so the allowance follows the tensor's size.
    allowed = relative * size / count * scale + (floor if rtol is None else 0) if atol is None else atol
    return Difference(
        close=max(part.excess for part in parts) <= allowed and not (only_a or only_b),
        max_abs=worst,
        cosine=min(max(ab / math.sqrt(aa) / math.sqrt(bb), -1.0), 1.0) if aa and bb else None if worst else 1.0,
        sqnr_db=10 * (math.log10(aa) - math.log10(noise)) if aa and noise else None,
        max_abs_at=_index(at, a.shape) if worst else None,
        max_rel=worst_relative,
        max_rel_at=_index(relative_at, a.shape) if worst else None,
        non_finite_in_a=only_a,
        non_finite_in_b=only_b,
        same_norm=math.isclose(aa, bb, rel_tol=4 * relative + 1e-9),
    )


def _index(flat: int, shape: Shape) -> list[int]:
    return [int(at) for at in np.unravel_index(flat, shape)] if shape else []


def _part(stored_a: Array, stored_b: Array, start: int, rtol: float) -> _Part:
    complex_values = "c" in (stored_a.dtype.kind, stored_b.dtype.kind)
    a, b = (v.astype(np.complex128) if complex_values else as_float(v).astype(np.float64) for v in (stored_a, stored_b))
    finite_a, finite_b = np.isfinite(a), np.isfinite(b)
    count, only_a, only_b = a.size, 0, 0
    if not (finite_a.all() and finite_b.all()):
        alike = (a == b) | (np.isnan(a) & np.isnan(b))
        only_a, only_b = int(np.sum(~finite_a & ~alike)), int(np.sum(~finite_b & ~alike))
        both = finite_a & finite_b
        a[~both], b[~both], count = 0, 0, int(both.sum())
    size_a = np.abs(a)
    if stored_a.dtype == stored_b.dtype and np.array_equal(stored_a, stored_b) and (scale := float(size_a.max())):
        size_a /= scale
        energy = _dot(size_a, size_a)
        return _Part(count, only_a, only_b, scale, (float(size_a.sum()), energy, energy, energy, 0.0))
    error = np.abs(a - b)
    larger = np.maximum(size_a, np.abs(b))
    scale = float(larger.max())
    if scale >= 2**53 and stored_a.dtype.kind in "iu" and stored_a.dtype == stored_b.dtype:
        error = (np.maximum(stored_a, stored_b) - np.minimum(stored_a, stored_b)).view(np.uint64).astype(np.float64)
    if not scale:
        return _Part(count, only_a, only_b)
    a /= scale
    b /= scale
    scaled_error = error / scale
    sums = (float((size_a / scale).sum()), _dot(a, a), _dot(b, b), _dot(a, b), _dot(scaled_error, scaled_error))
    at = int(error.argmax())
    if not error[at]:
        return _Part(count, only_a, only_b, scale, sums)
    ratios = error / np.maximum(larger, 5e-324)
    relative_at = int(ratios.argmax())
    worst, worst_relative = (float(error[at]), start + at), (float(ratios[relative_at]), start + relative_at)
    return _Part(count, only_a, only_b, scale, sums, worst, worst_relative, float((error - rtol * larger).max()))


def _dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i", a.view(np.float64), b.view(np.float64)))  # Not BLAS, whose threads would fight ours.
