"""A tensor of any rank as a page of tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorlib.core.data import Array, Data, Shape
from tensorlib.core.errors import TensorlibError
from tensorlib.core.roles_and_axes import AxisKind, Role
from tensorlib.core.tensor import Tensor
from tensorlib.reduce.engine import parallel
from tensorlib.reduce.passes import PIECE, as_float
from tensorlib.semantics.axes import Basis, axes_of, is_a_spectrogram
from tensorlib.sources.io.arrays import InMemory

MOST_CELLS = 120_000  # On a page; each costs about ten bytes to send.
MOST_SIDE = 512
_MAX_MEAN_VALUES = 2**27
_WRAP = 64
_COMMON_FREQUENCY_BINS = (40, 64, 80, 128, 201, 257, 513, 1025)
ORDERS = {"energy": "root mean square", "variance": "std", "sparsity": "share of zeros"}


@dataclass(frozen=True)
class Arrangement:
    """What each axis is drawn as. The remaining axes are sliced."""

    batch: int | None = None
    channel: int | None = None
    rows: int | None = None
    columns: int | None = None
    colour: int | None = None

    def others(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in vars(self).values()]


def arrangement_of(tensor: Tensor, as_colour: bool | None = None) -> Arrangement:
    """Arranges axes by their kinds. By default, only a kernel with three input channels is in colour."""
    axes, rank = axes_of(tensor), len(tensor.shape)
    if rank <= 1:
        return Arrangement(columns=0 if rank else None)
    if is_a_spectrogram(tensor) and axes.basis is Basis.GUESS:
        is_time_first = tensor.shape[-1] in _COMMON_FREQUENCY_BINS and tensor.shape[-2] not in _COMMON_FREQUENCY_BINS
        frequency, time = (rank - 1, rank - 2) if is_time_first else (rank - 2, rank - 1)
        return Arrangement(0 if rank > 2 else None, None, frequency, time)
    rows = axes.find(AxisKind.HEIGHT, AxisKind.QUERY, AxisKind.TOKEN)
    columns = axes.find(AxisKind.WIDTH, AxisKind.KEY)
    batch, channel, head = axes.find(AxisKind.BATCH, AxisKind.INPUT), axes.named_channel, axes.find(AxisKind.HEAD)
    is_kernel = AxisKind.INPUT in axes.kinds and AxisKind.OUTPUT in axes.kinds
    if is_kernel and math.prod(size for axis, size in enumerate(tensor.shape) if axis not in (batch, channel)) == 1:
        return Arrangement(rows=channel, columns=batch)
    if rows is not None and columns is not None:
        plain = Arrangement(batch, channel, rows, columns)
        in_colour = is_kernel and tensor.role is Role.WEIGHT if as_colour is None else as_colour
        return (_in_colour(plain, tensor.shape, is_kernel) if in_colour else None) or plain
    if is_kernel:
        return Arrangement(channel=channel, rows=batch, columns=rows if columns is None else columns)
    if rows is not None:
        return Arrangement(batch, None if head == channel else head, rows, channel)
    if columns is not None:
        return Arrangement(batch, None, channel, columns)
    if tensor.role is Role.ACTIVATION and batch is not None and channel is not None:
        return Arrangement(batch, channel)
    return Arrangement(rows=rank - 2, columns=rank - 1)


def _in_colour(plain: Arrangement, shape: Shape, is_kernel: bool) -> Arrangement | None:
    axis = plain.batch if is_kernel else plain.channel
    if axis is None or shape[axis] != 3:
        return None
    return replace(plain, batch=None, colour=axis) if is_kernel else replace(plain, channel=None, colour=axis)


def tiles_per_page(shape: Shape, arrangement: Arrangement) -> int:
    cells = math.prod(shape[axis] for axis in (arrangement.rows, arrangement.columns) if axis is not None)
    if cells == 1:
        return 2048
    if cells <= 64:
        return 128
    return 64 if cells <= 64 * 64 else 24


@dataclass(frozen=True, eq=False)
class Tiles:
    values: Array  # (tile, row, column), and then colour where there is that.
    channels: list[int]
    pool: tuple[int, int]  # How many rows and columns one cell stands for.
    wrapped: int = 0  # The number of cells of a long vector that is broken into rows.

    @property
    def pooled(self) -> bool:
        return self.pool != (1, 1)


def cut(
    data: Data,
    arrangement: Arrangement,
    sample: int | None,
    slice_indices: Mapping[int, int],
    channels: Sequence[int],
    most_cells: int = MOST_CELLS,
) -> Tiles:
    """Cuts tiles, of the batch mean if `sample` is None. Pooling keeps NaN, or else the largest magnitude."""
    if not data.size:
        return Tiles(np.zeros((0, 1, 1)), [], (1, 1))
    picks = {axis: np.array([slice_indices.get(axis, 0)]) for axis in arrangement.others(len(data.shape))}
    if arrangement.batch is not None:
        data = _mean(data, arrangement.batch) if sample is None else data
        picks[arrangement.batch] = np.array([sample or 0])
    if arrangement.channel is not None:
        picks[arrangement.channel] = np.asarray(channels)
    count = len(channels) if arrangement.channel is not None else 1
    height, width = (1 if axis is None else data.shape[axis] for axis in (arrangement.rows, arrangement.columns))
    pool = _pool_sizes(height, width, most_cells // count // (1 if arrangement.colour is None else 3))
    values = _gather(
        data,
        picks,
        {
            axis: size
            for axis, size in zip((arrangement.rows, arrangement.columns), pool, strict=True)
            if axis is not None
        },
    )
    order = [
        axis
        for axis in (arrangement.channel, arrangement.rows, arrangement.columns, arrangement.colour)
        if axis is not None
    ]
    shape = (count, -(-height // pool[0]), -(-width // pool[1]), *(() if arrangement.colour is None else (3,)))
    values = np.moveaxis(values, order, range(len(order))).reshape(shape)
    shown = list(channels) if arrangement.channel is not None else []
    if shape[:2] != (1, 1) or shape[2] <= _WRAP or arrangement.colour is not None:
        return Tiles(values, shown, pool)
    row = max(_WRAP, 2 ** math.ceil(math.log2(2 * shape[2]) / 2))
    return Tiles(np.pad(values.ravel(), (0, -shape[2] % row)).reshape(1, -1, row), shown, pool, shape[2])


def _pool_sizes(height: int, width: int, cells: int) -> tuple[int, int]:
    if height == 1:
        return 1, -(-width // cells)
    rows, columns = -(-height // MOST_SIDE), -(-width // (2 * MOST_SIDE))
    while -(-height // rows) * -(-width // columns) > cells:
        if height / rows > width / columns:
            rows += max(rows // 8, 1)
        else:
            columns += max(columns // 8, 1)
    return rows, columns


def _boxes(shape: Shape) -> Iterator[tuple[int, tuple[range, ...]]]:
    """Yields the flat offset and the index ranges of each contiguous block of bounded size."""
    split = next((axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= PIECE), 0)
    row = math.prod(shape[split + 1 :])
    length = shape[split] if shape else 1
    for count, leading in enumerate(itertools.product(*map(range, shape[:split]))):
        for start in range(0, length, PIECE // row):
            spans = (*(range(i, i + 1) for i in leading), range(start, min(start + PIECE // row, length)))
            yield (count * length + start) * row, (*spans, *map(range, shape[split + 1 :]))[: len(shape)]


def _mean(data: Data, axis: int) -> Data:
    if data.size // data.shape[axis] > _MAX_MEAN_VALUES:
        raise TensorlibError(f"One sample has over {_MAX_MEAN_VALUES:,} values, too many to average. Choose a sample.")
    total = np.zeros([1 if dim == axis else size for dim, size in enumerate(data.shape)])
    with data.open() as read, np.errstate(all="ignore"):
        for start, spans in _boxes(data.shape):
            sizes = tuple(map(len, spans))
            block = as_float(read(start, start + math.prod(sizes))).reshape(sizes)
            where = tuple(
                slice(None) if dim == axis else slice(span.start, span.stop) for dim, span in enumerate(spans)
            )
            total[where] += block.sum(axis, np.float64, keepdims=True)
    return InMemory(total / data.shape[axis])


def _gather(data: Data, picks: Mapping[int, Array], pools: Mapping[int, int]) -> Array:
    """Indexes the axes in `picks` and pools those in `pools`, reading only the blocks that are needed."""
    source, stored_axes = data.as_stored()
    picks = {stored_axes[axis]: pick for axis, pick in picks.items()}
    pools = {stored_axes[axis]: size for axis, size in pools.items()}
    shape = [
        len(picks[axis]) if axis in picks else -(-size // pools.get(axis, 1)) for axis, size in enumerate(source.shape)
    ]
    highest, lowest = np.full(shape, -np.inf), np.full(shape, np.inf)

    def add(box: tuple[int, tuple[range, ...]]) -> None:
        start, spans = box
        inside = {
            axis: np.flatnonzero((pick >= spans[axis].start) & (pick < spans[axis].stop))
            for axis, pick in picks.items()
        }
        if not all(indices.size for indices in inside.values()):
            return
        sizes = tuple(map(len, spans))
        block = read(start, start + math.prod(sizes)).reshape(sizes)
        for axis, selected in inside.items():
            block = block.take(picks[axis][selected] - spans[axis].start, axis)
        high = low = as_float(block)
        for axis in (axis for axis in range(len(spans)) if axis not in picks):
            span, size = spans[axis], pools.get(axis, 1)
            inside[axis] = np.arange(span.start // size, (span.stop - 1) // size + 1)
            if size > 1:
                starts = np.maximum(inside[axis] * size - span.start, 0)
                high, low = np.maximum.reduceat(high, starts, axis), np.minimum.reduceat(low, starts, axis)
        where = np.ix_(*(inside[axis] for axis in range(len(spans))))
        highest[where], lowest[where] = np.maximum(highest[where], high), np.minimum(lowest[where], low)

    with source.open() as read, np.errstate(invalid="ignore"):
        parallel(add, list(_boxes(source.shape)), threads=1)
    return np.where(-lowest > highest, lowest, highest).transpose(stored_axes)
