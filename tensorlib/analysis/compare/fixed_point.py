"""Finds the scale and the zero point between a fixed-point tensor and its float reference."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorlib.analysis.compare.difference import MOST_TRANSPOSED, orders
from tensorlib.analysis.quantisation.advice import range_text
from tensorlib.analysis.quantisation.integers import has_integer_type, is_fixed_point
from tensorlib.core.data import Array, Data
from tensorlib.core.errors import TensorlibError
from tensorlib.core.quantiser import Quantiser
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number
from tensorlib.reduce.engine import parallel
from tensorlib.reduce.passes import as_float
from tensorlib.sources.io.arrays import Transposed, item_size
from tensorlib.sources.quantised.arithmetic import Combined

_RUNS, _RUN_LENGTH = 16, 4096
_LEAST_VALUES, _LEAST_CORRELATION = 8, 0.3
_SURE_CORRELATION, _LEAST_OVERFLOW, _LEAST_POWERS = 0.99, 0.002, 3
_OUTLIER_DEVIATIONS = 6  # In median absolute deviations.


class Fit(NamedTuple):
    quantiser: Quantiser
    overflow: str  # What has become of the twin's values that the integers can't hold, if there are many.


def fits_of(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Fit | None]:
    """Fit each pair. Where most scales are powers of two, all are, since a fault would pass for another scale."""
    samples = parallel(lambda pair: _aligned(*pair), pairs, threads=1)
    quantisers = [sample.quantiser for sample in samples if sample]
    powers = [found.scale for found in quantisers if _is_a_power(found)]

    def fit_of(sample: _Sample) -> Fit:
        quantiser, real, codes = sample
        if not _is_a_power(quantiser) and len(powers) >= max(_LEAST_POWERS, len(quantisers) / 2):
            usual = statistics.mode(powers)
            nearest = usual if 1 / 4 < quantiser.scale / usual < 4 else 2.0 ** round(math.log2(quantiser.scale))
            quantiser = Quantiser(nearest, 0, quantiser.dtype)
        return Fit(quantiser, _overflow(quantiser, real, codes))

    return [sample and fit_of(sample) for sample in samples]


def in_real_values(a: Tensor, b: Tensor, quantiser: Quantiser) -> tuple[Tensor, Tensor]:
    """Return a pair with its fixed-point side as the real values that it stands for."""
    codes = _codes_and_twin(a, b)[0]
    zero = f" and a zero point of {quantiser.zero_point}" if quantiser.zero_point else ""
    how = f"fixed point, with a scale of {scale_text(quantiser.scale)}{zero}"
    converted = replace(codes, entry=replace(codes.entry, content=Combined(quantiser.real, codes.data), derived=how))
    return (converted, b) if codes is a else (a, converted)


class _Sample(NamedTuple):
    quantiser: Quantiser
    real: Array
    codes: Array


def _overflow(quantiser: Quantiser, real: Array, codes: Array) -> str:
    (low, high), step = quantiser.range, quantiser.scale
    is_beyond = np.isfinite(real) & ((real < low - step) | (real > high + step))
    if (share := float(is_beyond.mean())) < _LEAST_OVERFLOW:
        return ""
    real, found = real[is_beyond], quantiser.real(codes[is_beyond])
    ways = {"saturate": real.clip(low, high), "have wrapped round": (real - low) % (high - low + step) + low}
    how = next((how for how, expected in ways.items() if np.median(np.abs(found - expected)) < (high - low) / 50), "")
    return how and f"{number(100 * share, 2)}% of its values lie outside {range_text((low, high))}, and {how}"


def _is_a_power(quantiser: Quantiser) -> bool:
    return math.frexp(quantiser.scale)[0] == 0.5 and not quantiser.zero_point


def _codes_and_twin(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Of two integer tensors, the wider stands for the real values."""
    is_first = has_integer_type(a) and not (has_integer_type(b) and item_size(b.dtype) < item_size(a.dtype))
    return (a, b) if is_first else (b, a)


def _aligned(a: Tensor, b: Tensor) -> _Sample | None:
    codes, twin = _codes_and_twin(a, b)
    is_a_signal = codes.role not in (Role.TARGET, Role.BOOKKEEPING, Role.BUFFER) and codes.subrole is None
    if not (has_integer_type(codes) and is_a_signal and twin.has_values and codes.data.size == twin.data.size):
        return None
    with suppress(TensorlibError):  # The comparison itself says why a tensor can't be read.
        if "float" not in twin.dtype and not (item_size(twin.dtype) > item_size(codes.dtype) and is_fixed_point(twin)):
            return None
        real, best, found = _sample(twin.data), 0.0, None
        others = orders(twin.shape, codes.shape) if codes.data.size <= MOST_TRANSPOSED else []
        for layout in (codes.data, *(Transposed(codes.data, axes) for axes in others)):
            if best < _SURE_CORRELATION and (fit := _fitted(real, values := _sample(layout), codes.dtype)):
                best, found = (fit[0], _Sample(fit[1], real, values)) if fit[0] > best else (best, found)
        return found if found and found.quantiser[:2] != (1, 0) else None
    return None


def scale_text(scale: float) -> str:
    return f"1/{round(1 / scale)}" if scale < 1 and math.frexp(scale)[0] == 0.5 else number(scale, 6)


def _sample(data: Data) -> Array:
    starts = range(0, data.size, max(data.size // _RUNS, _RUN_LENGTH))
    with data.open() as read:
        return np.concatenate([as_float(read(at, min(at + _RUN_LENGTH, data.size))) for at in starts], dtype=np.float64)


def _fitted(real: Array, codes: Array, dtype: str) -> tuple[float, Quantiser] | None:
    """Fit a line to the values that have neither saturated nor wrapped, and return its correlation too."""
    is_usable = np.isfinite(real) & (codes > codes.min()) & (codes < codes.max()) & (real != 0)
    if is_usable.sum() < _LEAST_VALUES:
        return None
    real, codes = real[is_usable], codes[is_usable]
    # The values nearest zero are the last to wrap. Where nothing has, all of them give the closer line.
    lines = [_line(real, codes, np.abs(real) <= limit) for limit in np.quantile(np.abs(real), [1, 0.5, 0.15])]
    if not (ranked := [(line[0] - 1e-3 * index, -index, line) for index, line in enumerate(lines) if line]):
        return None
    correlation, slope, zero, is_kept = max(ranked)[-1]
    residuals = (codes - slope * real - zero)[is_kept]
    # Fixed point mostly has a power of two and no zero point, which are taken wherever they fit as well.
    doubt = 0.02 + 1 - correlation
    power = 2.0 ** round(math.log2(slope))
    is_a_power = (
        abs(slope / power - 1) < doubt and np.std((codes - power * real)[is_kept]) < 1.1 * residuals.std() + 0.01
    )
    slope = power if is_a_power else slope
    zero = float(np.mean((codes - slope * real)[is_kept]))
    is_zero = abs(zero) < max(0.75, 2 * residuals.std() * is_a_power)
    return correlation, Quantiser(1 / slope, 0 if is_zero else round(zero), dtype)


def _line(real: Array, codes: Array, is_kept: Array) -> tuple[float, float, float, Array] | None:
    for _ in range(3):
        if is_kept.sum() < _LEAST_VALUES or not (np.ptp(real[is_kept]) and np.ptp(codes[is_kept])):
            return None
        slope, zero = np.polyfit(real[is_kept], codes[is_kept], 1).tolist()
        distances = np.abs(codes - slope * real - zero)
        is_kept = distances <= _OUTLIER_DEVIATIONS * np.median(distances[is_kept]) + 0.5
    with np.errstate(all="ignore"):
        correlation = float(np.corrcoef(real[is_kept], codes[is_kept])[0, 1])
    return (correlation, slope, zero, is_kept) if correlation > _LEAST_CORRELATION and slope > 0 else None
