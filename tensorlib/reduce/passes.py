"""Passes over a tensor's values, in bounded pieces."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from tensorlib.core.data import Array, Data, Reader
from tensorlib.reduce import numpy_kernels, state
from tensorlib.reduce.engine import THREADS, kernels, parallel, read_only
from tensorlib.sources.io.arrays import InMemory, item_size

Result = TypeVar("Result")

PIECE = 2**20  # Values.
SMALL = 2**16  # Below this many values the time goes to Python, and threads only fight over the GIL.
_MAX_CACHED_VALUES = 2**23  # Up to here, a second pass doesn't read the file again.
_SHORT_ROW = 64  # Shorter runs of one channel are gathered first, or the kernels couldn't vectorise.
_NO_SKETCH = np.zeros(0, np.int64)
# Once glibc has freed a block this large, it keeps smaller ones for reuse rather than fault their pages in each time.
np.empty(2**24, np.uint8)


class Piece(NamedTuple):
    start: int
    shape: tuple[int, int, int]  # Outer, channel, inner.
    first_channel: int

    @property
    def channels(self) -> slice:
        return slice(self.first_channel, self.first_channel + self.shape[1])


def as_float(values: Array) -> Array:
    """Converts to the narrower of float32 and float64 that holds the dtype. Complex values give their magnitudes."""
    if values.dtype == np.float32 or values.dtype == np.float64:
        return values
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c":
            return np.abs(values.astype(np.complex128, copy=False))
        return values.astype(np.float32 if values.itemsize <= 2 else np.float64)


def read_float64(data: Data) -> Array:
    return np.asarray(as_float(data.read()), np.float64)


class _Widened(Data):
    __slots__ = ("_bits",)

    def __init__(self, bits: Data) -> None:
        super().__init__(bits.shape, "float32", bits.files)
        self._bits = bits

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with self._bits.open() as bits:
            yield lambda start, stop: widened(bits(start, stop))


def widened(halves: Array) -> Array:
    """Converts the bits of bfloat16 values to float32."""
    floats = np.empty(halves.size, np.float32)
    (kernels.get(0) if halves.size > SMALL else numpy_kernels).widen(_for_kernel(halves), floats)
    return floats


def for_computing(data: Data) -> Data:
    """Returns the same values in whichever dtype is quickest to read."""
    bits = data.as_bits()
    return _Widened(bits) if bits else data


def as_float32(values: Array) -> Array:
    """Converts to contiguous, read-only float32, as the kernels expect."""
    return _for_kernel(values.astype(np.float32, copy=False))


def fits_float32(dtype: str) -> bool:
    return dtype == "float32" or ("float" in dtype and item_size(dtype) <= 2)


def split(outer: int, channels: int, inner: int, most: int = PIECE) -> list[Piece]:
    slab = channels * inner
    if outer * slab == 0:
        return []
    if slab <= most:
        rows = most // slab
        return [
            Piece(offset * slab, (min(rows, outer - offset), channels, inner), 0) for offset in range(0, outer, rows)
        ]
    width = max(most // inner, 1)
    return [
        Piece(
            row * slab + channel * inner + offset,
            (1, min(width, channels - channel), min(most, inner - offset)),
            channel,
        )
        for row in range(outer)
        for channel in range(0, channels, width)
        for offset in range(0, inner, most)
    ]


@contextmanager
def over(data: Data, axis: int | None = None) -> Iterator[Passes]:
    """Opens a tensor for passes by channel along an axis, or as one channel."""
    source, axes = for_computing(data).as_stored()
    sizes = (1, 1, source.size)
    if axis is not None:
        stored_axis = axes[axis]
        sizes = (
            math.prod(source.shape[:stored_axis]),
            source.shape[stored_axis],
            math.prod(source.shape[stored_axis + 1 :]),
        )
    with source.open() as reader:
        slow = any(file.slow for file in data.files)
        # From a file, a piece should still be in cache when it has been read. In memory, fewer pieces cost less.
        most = (
            4 * PIECE
            if slow
            else min(max(source.size // 8, PIECE), 3 * PIECE)
            if isinstance(source, InMemory)
            else PIECE
        )
        yield Passes(reader, sizes, most, 1 if slow else THREADS)


def scan_small(data: Data) -> list[float] | None:
    """Scans a small tensor directly, since planning pieces and threads would take longer. Others give None."""
    size = data.size
    if not 0 < size <= SMALL:
        return None
    with for_computing(data).open() as reader:
        values = _for_kernel(as_float(reader(0, size)).reshape(1, 1, size))
    if size == 1 and math.isfinite(value := values.item()):  # A log of scalars then needs no kernel loaded.
        return [1, value, 0, abs(value), value, value, value == 0, 0, 0, 0]
    statistics = state.empty(1)
    kernels.get(size).scan(values, statistics, _NO_SKETCH)
    return list(statistics[0].tolist())


def _for_kernel(values: Array) -> Array:
    flags = values.flags
    return read_only(values if flags.aligned and flags.c_contiguous else values.copy())


class Passes:
    def __init__(self, reader: Reader, sizes: tuple[int, int, int], most: int, threads: int) -> None:
        self._reader, self._size, self.channels = reader, math.prod(sizes), sizes[1]
        self.convert: Callable[[Array], Array] = as_float
        self._threads = threads
        self._pieces = split(*sizes, most=most)
        self._cached: dict[int, Array] | None = {} if self._size <= _MAX_CACHED_VALUES else None

    def each(self, work: Callable[[Piece, Array], Result]) -> list[Result]:
        """Maps `work` over each piece and its values, in the stored dtype."""
        if len(self._pieces) == 1:
            return [work(self._pieces[0], self._read(self._pieces[0]))]
        return parallel(lambda piece: work(piece, self._read(piece)), self._pieces, threads=self._threads)

    def scan(self, sketch: bool = False) -> tuple[Array, Array]:
        """Returns the running statistics, of shape (channels, 10), and the sketch of all values if asked for."""
        kernel = kernels.get(self._size).scan
        sketches = _PerThread((state.SKETCH_SIZE if sketch else 0,))

        def scanned(piece: Piece, values: Array) -> Array:
            statistics = state.empty(piece.shape[1])
            kernel(self._floats(values), statistics, sketches.local() if sketch else _NO_SKETCH)
            return statistics

        parts = self.each(scanned)
        if len(parts) == 1:
            return parts[0], sketches.total()
        total = state.empty(self.channels)
        for piece, statistics in zip(self._pieces, parts, strict=True):  # In order, so threads don't change the result.
            state.merge(total[piece.channels], statistics)
        return total, sketches.total()

    def count_bins(self, plans: Array, bins: int, strays: bool = True) -> Array:
        """Returns counts of shape (channels, bins + 3), ending with those below, above and NaN.

        `strays=False` promises that there are none such, which is faster.
        """
        kernel = kernels.get(self._size).count_bins
        counts = _PerThread((self.channels, bins + 3))
        self.each(
            lambda piece, values: kernel(
                self._floats(values), plans[piece.channels], counts.local()[piece.channels], strays
            )
        )
        return counts.total()

    def count_cells(self, plan: Array) -> Array | None:
        """Counts finite float32 values by bin plus rank. It returns None while the kernels aren't compiled."""
        if (compiled := kernels.compiled(self._size)) is None:
            return None
        counts = _PerThread((4, state.RANKS + int(plan[state.BINS])))
        self.each(lambda _, values: compiled.count_cells(_for_kernel(values).reshape(-1), plan, counts.local()))
        return np.asarray(counts.total().sum(0))

    def count_patterns(self, item_size: int) -> Array:
        kernel = kernels.get(self._size).count_patterns
        counts = _PerThread((2, 256**item_size))
        self.each(lambda _, values: kernel(read_only(values.reshape(-1).view(f"u{item_size}")), counts.local()))
        return np.asarray(counts.total().sum(0))

    def _read(self, piece: Piece) -> Array:
        values = self._cached.get(piece.start) if self._cached else None
        if values is None:
            values = self._reader(piece.start, piece.start + math.prod(piece.shape)).reshape(piece.shape)
            if self._cached is not None:
                self._cached[piece.start] = values
        return values

    def _floats(self, values: Array) -> Array:
        outer, channels, inner = values.shape
        values = _for_kernel(self.convert(values))
        if inner >= _SHORT_ROW or outer == 1:
            return values
        gathered = np.empty((channels, outer, inner), values.dtype)
        kernels.get(0).gather(values, gathered)
        return read_only(gathered.reshape(1, channels, -1))


class _PerThread:
    """Counters that each thread has its own copy of."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._copies: dict[int, Array] = {}

    def local(self) -> Array:
        thread = threading.get_ident()
        if thread not in self._copies:
            self._copies[thread] = np.zeros(self._shape, np.int64)
        return self._copies[thread]

    def total(self) -> Array:
        first, *others = list(self._copies.values()) or [self.local()]
        for other in others:
            first += other
        return first


def take(data: Data, axis: int, indices: Sequence[int]) -> Array:
    """Does np.take without holding the rest of the tensor in memory."""
    source, axes = data.as_stored()
    stored_axis = axes[axis]
    outer = math.prod(source.shape[:stored_axis])
    channels = source.shape[stored_axis]
    inner = math.prod(source.shape[stored_axis + 1 :])
    wanted = np.asarray(indices, np.intp)
    with source.open() as reader:
        taken = np.empty((outer, len(wanted), inner), reader(0, 0).dtype)
        for piece in split(outer, channels, inner):
            inside = np.flatnonzero((wanted >= piece.channels.start) & (wanted < piece.channels.stop))
            if inside.size:
                values = reader(piece.start, piece.start + math.prod(piece.shape)).reshape(piece.shape)
                row, column = piece.start // (channels * inner), piece.start % inner
                rows, columns = slice(row, row + piece.shape[0]), slice(column, column + piece.shape[2])
                taken[rows, inside, columns] = values[:, wanted[inside] - piece.first_channel]
    return taken.reshape((*source.shape[:stored_axis], len(wanted), *source.shape[stored_axis + 1 :])).transpose(axes)


@contextmanager
def channel_rows(data: Data, axis: int, most: int) -> Iterator[tuple[list[range], Callable[[range], Array]]]:
    """Yields blocks of channels, and a function that reads a block as a matrix with a row for each channel."""
    data = for_computing(data)
    source, axes = data.as_stored()
    count, is_first = data.shape[axis], math.prod(source.shape[: axes[axis]]) == 1
    width = data.size // max(count, 1)
    # Along any other axis, each block costs a reading of the whole tensor.
    block_size = max((most if is_first else 16 * PIECE) // max(width, 1), 1)
    blocks = [range(start, min(start + block_size, count)) for start in range(0, count, block_size)]
    if not is_first or source is not data:
        yield blocks, lambda rows: np.moveaxis(take(data, axis, rows), axis, 0).reshape(len(rows), width)
        return
    with data.open() as read:
        yield blocks, lambda rows: read(rows.start * width, rows.stop * width).reshape(len(rows), width)


def first_non_finite(data: Data) -> tuple[int, ...] | None:
    """Returns the index of the first NaN, or else of the first infinity, in storage order."""
    source, axes = data.as_stored()
    first = None
    with source.open() as read:
        for start in range(0, source.size, PIECE):
            values = as_float(read(start, min(start + PIECE, source.size)))
            if (mask := np.isnan(values)).any():
                first = start + int(mask.argmax())
                break
            if first is None and (mask := np.isinf(values)).any():
                first = start + int(mask.argmax())
    if first is None:
        return None
    index = np.unravel_index(first, source.shape) if source.shape else ()
    return tuple(int(index[axis]) for axis in axes)
