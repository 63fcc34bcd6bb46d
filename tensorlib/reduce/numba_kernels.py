"""The fused kernels. Each is serial and releases the GIL; `engine` spreads pieces over threads.

Values come as (outer, channel, inner), in float32 or float64, and are worked through in blocks that stay in cache.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime.nrt import rtsys

from tensorlib.core.data import Array
from tensorlib.reduce.state import (
    ABOVE,
    ABS_SUM,
    BELOW,
    BINS,
    FINITE,
    HIGH,
    LOW,
    MARK_SIZE,
    MAX,
    MEAN,
    MIN,
    NAN,
    NEGINF,
    POSINF,
    RANK_SHIFT,
    RANKS,
    SKETCH_SHIFT,
    SQUARES,
    STEP,
    UNORDERED,
    ZEROS,
)

BLOCK = 4096
COUNT_BLOCK = 1024  # The counters must stay in cache beside the values.
_COMPARE_BLOCK = 1024
Function = TypeVar("Function", bound=Callable[..., Any])


class _QuickCache(FunctionCache):
    """Before it loads machine code, numba imports all that compiling needs, which takes half a second."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _kernel(**options: Any) -> Callable[[Function], Function]:
    def compile_lazily(function: Function) -> Function:
        kernel = numba.njit(nogil=True, error_model="numpy", **options)(function)
        with suppress(RuntimeError):  # There is nowhere to keep the cache.
            kernel._cache = _QuickCache(function)
        return cast(Function, kernel)

    return compile_lazily


def _prefetching(typing: Any, address: Any) -> Any:
    """Prefetches the memory at an address. It is only a hint, so any address is safe."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, integer = builder.inttoptr(arguments[0], cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, integer, integer, integer])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind),
            [pointer, integer(0), integer(3), integer(1)],
        )

    return numba.void(numba.uintp), build


_prefetch: Any = numba.extending.intrinsic(_prefetching)


@_kernel(fastmath=False)
def _difference(value: Any, shift: Any) -> Any:
    """Subtracts without fastmath, or reassociation could take the shift out of the sums that it protects."""
    return value - shift


@_kernel(fastmath={"reassoc", "nsz", "contract"})
def _sums(block: Array, shift: Any, extremes: Array) -> tuple[float, float, float, int]:
    """Returns the shifted sum and sum of squares, the sum of magnitudes and the count of zeros.

    Min and max go into `extremes`, and are found by their bits, which vectorises.
    """
    bits, integer = block.view(extremes.dtype), extremes.dtype.type
    magnitude = integer(np.iinfo(extremes.dtype).max)
    low, high, zeros = magnitude, integer(-magnitude - 1), integer(0)
    total = squares = abs_sum = 0.0
    for i in range(block.size):
        delta = _difference(np.float64(block[i]), shift)
        total += delta
        squares += delta * delta
        abs_sum += abs(np.float64(block[i]))
        key = integer(bits[i] ^ magnitude) if bits[i] < 0 else bits[i]
        low, high = min(low, key), max(high, key)
        zeros = integer(zeros + integer(integer(bits[i] & magnitude) == 0))
    extremes[0] = low ^ magnitude if low < 0 else low
    extremes[1] = high ^ magnitude if high < 0 else high
    return total, squares, abs_sum, int(zeros)


@_kernel()
def _keep_finite(block: Array, kept: Array, statistics: Array) -> int:
    count = 0
    for value in block:
        if np.isfinite(value):
            kept[count] = value
            count += 1
        else:
            statistics[NAN if np.isnan(value) else POSINF if value > 0 else NEGINF] += 1
    return count


def scan(values: Array, state: Array, sketch: Array) -> None:
    """Adds the values to each channel's running statistics, and to the sketch unless that is empty."""
    _scan(values, state, sketch, np.empty(2, np.int32 if values.itemsize == 4 else np.int64))


@_kernel()
def _scan(values: Array, state: Array, sketch: Array, extremes: Array) -> None:
    outer, channels, inner = values.shape
    kept = np.empty(BLOCK, values.dtype)
    min_max = extremes.view(values.dtype)
    wide = np.empty(BLOCK, np.float64)
    bits = wide.view(np.uint64)
    for row in range(outer * channels):
        statistics = state[row % channels]
        for start in range(0, inner, BLOCK):
            block = values[row // channels, row % channels, start : start + BLOCK]
            shift = np.float64(block[0])
            total, squares, abs_sum, zeros = _sums(block, shift, extremes)
            if not (np.isfinite(min_max[0]) and np.isfinite(min_max[1])):  # NaN sorts outermost too.
                block = kept[: _keep_finite(block, kept, statistics)]
                if block.size == 0:
                    continue
                shift = np.float64(block[0])
                total, squares, abs_sum, zeros = _sums(block, shift, extremes)
            share = block.size / (statistics[FINITE] + block.size)
            delta = shift + total / block.size - statistics[MEAN]
            statistics[SQUARES] += (
                max(squares - total * total / block.size, 0.0) + delta * delta * statistics[FINITE] * share
            )
            statistics[MEAN] += delta * share
            statistics[FINITE] += block.size
            statistics[ABS_SUM] += abs_sum
            statistics[ZEROS] += zeros
            statistics[MIN] = min(statistics[MIN], min_max[0])
            statistics[MAX] = max(statistics[MAX], min_max[1])
            if sketch.size:
                for i in range(block.size):
                    wide[i] = block[i]
                for i in range(block.size):
                    sketch[bits[i] >> np.uint64(SKETCH_SHIFT)] += 1


@_kernel(fastmath={"contract"})
def _locate_in_float32(block: Array, plan: Array, indices: Array) -> bool:
    """Finds bins twice as fast, and returns False if rounding may have put a value across an edge."""
    step = plan[STEP]
    tolerance = np.float32(max(abs(plan[LOW]), abs(plan[HIGH])) / step * 2.0**-21)  # In bins; more than four roundings.
    if not (tolerance < 1e-3 and 1e-30 < step < 1e30):
        return False
    scale, offset = np.float32(1 / step), np.float32(-plan[LOW] / step)
    least, most, near_edge = np.float32(0.5), np.float32(plan[BINS] - 0.5), np.int32(0)
    for i in range(block.size):
        position = np.float32(block[i]) * scale + offset
        position = position if position > least else least
        position = position if position < most else most
        near_edge = np.int32(near_edge | np.int32(abs(position - np.rint(position)) <= tolerance))
        indices[i] = np.int32(position)
    return not near_edge


@_kernel()
def _locate(block: Array, plan: Array, indices: Array) -> None:
    """Finds each value's bin. A value outside the plan gets an arbitrary valid bin."""
    if block.itemsize == 4 and _locate_in_float32(block, plan, indices):
        return
    low, step = plan[LOW], plan[STEP]
    scale, top = 1.0 / step, np.uint32(plan[BINS] - 1)
    for i in range(block.size):
        value = np.float64(block[i])
        # The nearest edge, and then which side of it: so the counts agree with the edges to the last bit.
        edge = np.rint((value - low) * scale)
        indices[i] = min(np.uint32(np.int32(edge) - np.int32(value < edge * step + low)), top)


@_kernel()
def _mark_out_of_range(block: Array, plan: Array, slots: int, indices: Array) -> None:
    low, high = plan[LOW], plan[HIGH]
    for i in range(block.size):
        value = block[i]
        if not low <= value <= high:
            indices[i] = slots + (BELOW if value < low else ABOVE if value > high else UNORDERED)


@_kernel(inline="always")
def _count(block: Array, indices: Array, first: Array, second: Array, third: Array, fourth: Array) -> None:
    following, whole = block.ctypes.data + 2 * block.nbytes, block.size // 16 * 16
    for start in range(0, whole, 16):
        _prefetch(following + start * block.itemsize)  # Memory would idle while we count.
        _prefetch(following + (start + 8) * block.itemsize)
        for i in range(4):
            index = np.uintp(start + 4 * i)
            first[indices[index]] += 1
            second[indices[index + np.uintp(1)]] += 1
            third[indices[index + np.uintp(2)]] += 1
            fourth[indices[index + np.uintp(3)]] += 1
    for i in range(whole, block.size):
        first[indices[i]] += 1


@_kernel()
def count_bins(values: Array, plans: Array, counts: Array, strays: bool) -> None:
    """Adds the values to each channel's bins. Without `strays`, all must be finite and inside their plan."""
    outer, channels, inner = values.shape
    slots = counts.shape[1]
    indices = np.empty(COUNT_BLOCK, np.uint32)
    # Four tables, so that a run of equal values (a ReLU's zeros) doesn't wait on one counter. They pay in long rows.
    tables = np.zeros((4, slots), np.int64)
    use_tables = outer * inner >= 16 * slots
    for channel in range(channels):
        channel_counts, plan = counts[channel], plans[channel]
        first, second, third, fourth = (
            (tables[0], tables[1], tables[2], tables[3])
            if use_tables
            else (channel_counts, channel_counts, channel_counts, channel_counts)
        )
        for row in range(outer):
            for start in range(0, inner, COUNT_BLOCK):
                block = values[row, channel, start : start + COUNT_BLOCK]
                _locate(block, plan, indices)
                if strays:
                    _mark_out_of_range(block, plan, slots, indices)
                _count(block, indices, first, second, third, fourth)
        if use_tables:
            for slot in range(slots):
                channel_counts[slot] += first[slot] + second[slot] + third[slot] + fourth[slot]
            tables[:] = 0


@_kernel()
def count_patterns(patterns: Array, counts: Array) -> None:
    """Counts each bit pattern of an 8- or 16-bit dtype, in two tables."""
    even, odd = counts[0], counts[1]
    for i in range(patterns.size // 2):
        even[patterns[2 * i]] += 1
        odd[patterns[2 * i + 1]] += 1
    if patterns.size % 2:
        even[patterns[patterns.size - 1]] += 1


@_kernel()
def gather(values: Array, gathered: Array) -> None:
    """Copies (outer, channel, inner) to (channel, outer, inner), in bands that stay in cache."""
    outer, channels, inner = values.shape
    for start in range(0, outer, 16):
        for index in range(inner):
            band, target = values[start : start + 16, :, index], gathered[:, start : start + 16, index]
            for channel in range(channels):
                for row in range(len(band)):
                    target[channel, row] = band[row, channel]


@_kernel()
def widen(halves: Array, floats: Array) -> None:
    """Converts bfloat16 bits to float32, whose upper half they are."""
    bits = floats.view(np.uint32)
    for i in range(halves.size):
        bits[i] = np.uint32(halves[i]) << np.uint32(16)


@_kernel(fastmath={"reassoc", "nsz", "contract"})
def project(rows: Array, buckets: Array, row_signs: Array, column_signs: Array, sums: Array, marks: Array) -> None:
    """Adds each signed row to its bucket's sum, and folds it with the columns' signs into a fingerprint in `marks`."""
    width, lanes = rows.shape[1], np.empty(4 * MARK_SIZE, np.float32)
    for index in range(len(rows)):
        row, total, sign = rows[index], sums[buckets[index]], row_signs[index]
        for i in range(width):
            total[i] += sign * row[i]
        lanes[:] = 0
        for start in range(0, width, lanes.size):
            part, signs = row[start : start + lanes.size], column_signs[start : start + lanes.size]
            for i in range(part.size):
                lanes[i] += part[i] * signs[i]
        for i in range(MARK_SIZE):
            marks[index, i] = lanes[i] + lanes[i + MARK_SIZE] + lanes[i + 2 * MARK_SIZE] + lanes[i + 3 * MARK_SIZE]


def _widening(typing: Any, bits: Any) -> Any:
    """Reads the bits of a float32, or of a bfloat16, which is its upper half."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = builder.zext(arguments[0], cgutils.int32_t) if bits.bitwidth < 32 else arguments[0]
        return builder.bitcast(builder.shl(wide, cgutils.int32_t(32 - bits.bitwidth)), ir.FloatType())

    return numba.float32(bits), build


_float_of: Any = numba.extending.intrinsic(_widening)


@_kernel(fastmath=False)
def _errors(a: Array, b: Array, rtol: float, errors: Array) -> None:
    for i in range(a.size):
        x, y = np.float64(_float_of(a[i])), np.float64(_float_of(b[i]))
        error, larger = abs(x - y), max(abs(x), abs(y))
        errors[0, i], errors[1, i] = error, error / max(larger, 1e-300)
        errors[2, i], errors[3, i] = max(error - rtol * larger, 0.0), larger


@_kernel(fastmath={"reassoc", "nsz", "contract"})
def _products(a: Array, b: Array, totals: Array) -> None:
    abs_sum = aa = bb = ab = squared_error = 0.0
    for i in range(a.size):
        x, y = np.float64(_float_of(a[i])), np.float64(_float_of(b[i]))
        delta = _difference(x, y)
        abs_sum = abs_sum + abs(x)
        aa = aa + x * x
        bb = bb + y * y
        ab = ab + x * y
        squared_error = squared_error + delta * delta
    totals[0] += abs_sum
    totals[1] += aa
    totals[2] += bb
    totals[3] += ab
    totals[4] += squared_error


@_kernel()
def _largest(bits: Array) -> int:
    """Finds the largest bit pattern. Floats of one sign sort as their bits do, and those vectorise."""
    maximum = 0
    for i in range(bits.size):
        maximum = bits[i] if bits[i] > maximum else maximum
    return maximum


@_kernel()
def _may_set_a_record(a: Array, b: Array, rtol: float, largest: Array) -> bool:
    """Tests in float32, with room for its rounding, whether a block may raise any of the four maxima."""
    slack = 1 - 2.0**-20
    error, relative = np.float32(largest[0] * slack), np.float32(largest[1] * slack)
    excess, tolerance, magnitude = np.float32(largest[2] * slack), np.float32(rtol * slack), np.float32(largest[3])
    found = np.int32(0)
    for i in range(a.size):
        x, y = _float_of(a[i]), _float_of(b[i])
        gap, larger = abs(x - y), max(abs(x), abs(y))
        is_near = (gap >= error) | (gap >= relative * larger) | (gap >= excess + tolerance * larger)
        found = np.int32(found | np.int32((is_near & (gap > 0)) | (larger > magnitude)))
    return bool(found)


@_kernel()
def compare(a: Array, b: Array, rtol: float, totals: Array, largest: Array, argmax: Array) -> None:
    """Compares two vectors, which hold the bits of float32 or of bfloat16 values.

    `totals` accumulates |a|, a·a, b·b, a·b and the squared error. `largest` gets the maximum error, relative error,
    excess over the tolerance and magnitude, and `argmax` the indices of the first two.
    """
    errors = np.empty((4, _COMPARE_BLOCK))
    bits, largest_bits = errors.view(np.int64), largest.view(np.int64)
    for start in range(0, a.size, _COMPARE_BLOCK):
        block_a, block_b = a[start : start + _COMPARE_BLOCK], b[start : start + _COMPARE_BLOCK]
        _products(block_a, block_b, totals)
        if not _may_set_a_record(block_a, block_b, rtol, largest):
            continue
        _errors(block_a, block_b, rtol, errors)
        for kind in range(4):
            error_bits = bits[kind, : block_a.size]
            maximum = _largest(error_bits)
            if maximum > largest_bits[kind]:
                largest_bits[kind] = maximum
                if kind < 2:
                    argmax[kind] = start + np.argmax(error_bits)


@_kernel()
def count_cells(values: Array, plan: Array, counts: Array) -> None:
    """Counts finite float32 values by their bin plus the rank of their leading bits.

    Both rise with the value, so the sum identifies both, and one count serves the histogram and the sketch.
    """
    indices, bits = np.empty(COUNT_BLOCK, np.uint32), values.view(np.int32)
    first, second, third, fourth = counts[0], counts[1], counts[2], counts[3]
    for start in range(0, values.size, COUNT_BLOCK):
        block, block_bits = values[start : start + COUNT_BLOCK], bits[start : start + COUNT_BLOCK]
        _locate(block, plan, indices)
        for i in range(block.size):
            leading = np.int32(block_bits[i] >> np.int32(RANK_SHIFT))
            indices[i] += np.uint32(
                np.int32(leading ^ (np.int32(leading >> np.int32(31)) & np.int32(RANKS // 2 - 1)))
                + np.int32(RANKS // 2)
            )
        _count(block, indices, first, second, third, fourth)
