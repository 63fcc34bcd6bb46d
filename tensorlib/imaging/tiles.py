"""A tensor of any rank as a page of tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorlib.imaging.colours import Scale, marked
from tensorlib.model import Array, Data, Layout, Role, Shape, TensorlibError
from tensorlib.reduce import stored
from tensorlib.reduce.distribution import Distribution
from tensorlib.reduce.engine import parallel
from tensorlib.reduce.passes import PIECE, as_float
from tensorlib.sources.arrays import Held
from tensorlib.tensors import Tensor

MOST_CELLS = 120_000  # On a page; each costs about ten bytes to send.
MOST_SIDE = 512
_MOST_MEAN_VALUES = 2**27
_WRAP = 64
ORDERS = {"energy": "rms", "variance": "std", "sparsity": "sparsity"}


@dataclass(frozen=True)
class Axes:
    """What each axis is drawn as. Those with no part are sliced."""

    batch: int | None = None
    channel: int | None = None
    rows: int | None = None
    columns: int | None = None
    colour: int | None = None

    def others(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in vars(self).values()]


def guess_axes(tensor: Tensor) -> Axes:
    shape, rank = tensor.shape, len(tensor.shape)
    batched = tensor.role in (Role.ACTIVATION, Role.INPUT, Role.TARGET, Role.PREDICTION)
    if rank <= 1:
        return Axes(columns=0 if rank else None)
    if rank == 2:
        return Axes(batch=0, channel=1) if tensor.role is Role.ACTIVATION else Axes(rows=0, columns=1)
    if tensor.is_parameter_shaped:
        return _filter_axes(tensor)
    if rank == 3:
        if not batched and (shape[1] == shape[2] or shape[0] == shape[1]):
            return Axes(channel=0, rows=1, columns=2) if shape[1] == shape[2] else Axes(channel=2, rows=0, columns=1)
        return Axes(batch=0, rows=1, columns=2)
    channel = tensor.channel_axis
    rows, columns = [axis for axis in range(1, rank) if axis != channel][-2:]
    return Axes(0, channel, rows, columns)


def _filter_axes(tensor: Tensor) -> Axes:
    shape, out, rank = tensor.shape, tensor.channel_axis, len(tensor.shape)
    pair = (0, 1) if tensor.layout in (Layout.OUT_IN, Layout.IN_OUT) else (rank - 2, rank - 1)
    into = pair[0] + pair[1] - out
    window = [axis for axis in range(rank) if axis not in pair]
    if math.prod(shape[axis] for axis in window) == 1:
        return Axes(rows=out, columns=into)
    if rank == 3:
        return Axes(channel=out, rows=into, columns=window[0])
    if shape[into] == 3 and tensor.role is Role.WEIGHT:
        return Axes(channel=out, rows=window[-2], columns=window[-1], colour=into)
    return Axes(batch=into, channel=out, rows=window[-2], columns=window[-1])


def tiles_per_page(shape: Shape, axes: Axes) -> int:
    cells = math.prod(shape[axis] for axis in (axes.rows, axes.columns) if axis is not None)
    return 2048 if cells == 1 else 128 if cells <= 64 else 64 if cells <= 64 * 64 else 24


def channel_order(tensor: Tensor, axis: int, by: str) -> list[int]:
    """The highest first, and those with NaN or infinity before all."""
    if by not in ORDERS:
        return list(range(tensor.shape[axis]))
    figures = stored.channels(tensor, axis)
    keys = np.where(figures.non_finite > 0, np.inf, getattr(figures, ORDERS[by]))
    return [int(channel) for channel in np.argsort(-keys, kind="stable")]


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
    axes: Axes,
    sample: int | None,
    at: Mapping[int, int],
    channels: Sequence[int],
    most_cells: int = MOST_CELLS,
) -> Tiles:
    """A sample of None is the batch mean. Pooling keeps each block's NaN, or else its largest magnitude."""
    used = [axis for axis in vars(axes).values() if axis is not None]
    if len(set(used)) < len(used):
        raise TensorlibError("One axis has two parts to play. Give each part an axis of its own.")
    if not data.size:
        return Tiles(np.zeros((0, 1, 1)), [], (1, 1))
    picks = {axis: np.array([at.get(axis, 0)]) for axis in axes.others(len(data.shape))}
    if axes.batch is not None:
        data = _mean(data, axes.batch) if sample is None else data
        picks[axes.batch] = np.array([sample or 0])
    if axes.channel is not None:
        picks[axes.channel] = np.asarray(channels)
    count = len(channels) if axes.channel is not None else 1
    height, width = (1 if axis is None else data.shape[axis] for axis in (axes.rows, axes.columns))
    pool = _pool_sizes(height, width, most_cells // count // (1 if axes.colour is None else 3))
    values = _gather(
        data,
        picks,
        {axis: size for axis, size in zip((axes.rows, axes.columns), pool, strict=True) if axis is not None},
    )
    order = [axis for axis in (axes.channel, axes.rows, axes.columns, axes.colour) if axis is not None]
    shape = (count, -(-height // pool[0]), -(-width // pool[1]), *(() if axes.colour is None else (3,)))
    values = np.moveaxis(values, order, range(len(order))).reshape(shape)
    shown = list(channels) if axes.channel is not None else []
    if shape[:2] != (1, 1) or shape[2] <= _WRAP or axes.colour is not None:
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
    """Stretches of a tensor that are contiguous, bounded in size, and blocks in its axes; each with its start."""
    split = next((axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= PIECE), 0)
    row = math.prod(shape[split + 1 :])
    length = shape[split] if shape else 1
    for count, leading in enumerate(itertools.product(*map(range, shape[:split]))):
        for start in range(0, length, PIECE // row):
            spans = (*(range(i, i + 1) for i in leading), range(start, min(start + PIECE // row, length)))
            yield (count * length + start) * row, (*spans, *map(range, shape[split + 1 :]))[: len(shape)]


def _mean(data: Data, axis: int) -> Data:
    if data.size // data.shape[axis] > _MOST_MEAN_VALUES:
        raise TensorlibError(f"One sample has over {_MOST_MEAN_VALUES:,} values, too many to average. Choose a sample.")
    total = np.zeros([1 if at == axis else size for at, size in enumerate(data.shape)])
    with data.open() as read, np.errstate(all="ignore"):
        for start, spans in _boxes(data.shape):
            sizes = tuple(map(len, spans))
            block = as_float(read(start, start + math.prod(sizes))).reshape(sizes)
            where = tuple(slice(None) if at == axis else slice(span.start, span.stop) for at, span in enumerate(spans))
            total[where] += block.sum(axis, np.float64, keepdims=True)
    return Held(total / data.shape[axis])


def _gather(data: Data, picks: Mapping[int, Array], pools: Mapping[int, int]) -> Array:
    """The picked indices of some axes and the pooled others, reading only the stretches that hold them."""
    source, place = data.as_stored()
    picks, pools = (
        {place[axis]: pick for axis, pick in picks.items()},
        {place[axis]: size for axis, size in pools.items()},
    )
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
        if not all(found.size for found in inside.values()):
            return
        sizes = tuple(map(len, spans))
        block = read(start, start + math.prod(sizes)).reshape(sizes)
        for axis, found in inside.items():
            block = block.take(picks[axis][found] - spans[axis].start, axis)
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
    return np.where(-lowest > highest, lowest, highest).transpose(place)


def scale_of(tensors: Sequence[Tensor]) -> Scale:
    """One scale for the bulk of some tensors. A spike takes the last colour rather than all of the range."""
    spans = [found.bulk() for tensor in tensors if (found := Distribution(stored.summary(tensor))).total]
    return Scale.fitting(min(low for low, _ in spans), max(high for _, high in spans)) if spans else Scale(0, 1)


def paint(tiles: Tiles, scale: Scale | None) -> Array:
    """(tile, row, column, RGB). Without a scale, each tile has its own."""
    if scale is None:
        pages = [paint(Tiles(tile[None], [], tiles.pool), Scale.of(tile)) for tile in tiles.values]
        return np.concatenate(pages) if pages else np.zeros((0, 1, 1, 3), np.uint8)
    if tiles.values.ndim == 3:
        return scale.paint(tiles.values)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(np.clip((tiles.values - scale.low) / (scale.high - scale.low), 0, 1))
        return marked(np.rint(shares * 255).astype(np.uint8), tiles.values.sum(3))
