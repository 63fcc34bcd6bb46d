"""The steps that dequantising is made of. Each gives values that are worked out only as they are read."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from tensorlib.core.data import Array, Data, Reader, Shape
from tensorlib.sources.io.arrays import Decoded, Reshaped, Transposed, item_size
from tensorlib.sources.io.blobs import blaming

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Combined(Data):
    """A function of the values in the same place of tensors of one shape."""

    __slots__ = ("_combine", "_operands")

    def __init__(self, combine: Callable[..., Array], *operands: Data) -> None:
        super().__init__(operands[0].shape, "float32", tuple(dict.fromkeys(f for one in operands for f in one.files)))
        self._combine, self._operands = combine, operands

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with ExitStack() as stack:
            readers = [stack.enter_context(operand.open()) for operand in self._operands]

            def values(start: int, stop: int) -> Array:
                if stop <= start:
                    return np.empty(0, np.float32)
                with blaming(self.files[0].name), np.errstate(all="ignore"):
                    return np.asarray(self._combine(*(read(start, stop) for read in readers)), np.float32)

            yield values


class Spread(Data):
    """One value for each block of a larger tensor, repeated over that block.

    `groups` gives the block of each column, where the columns of a block aren't neighbours.
    """

    __slots__ = ("_blocks", "_groups", "_small")

    def __init__(self, small: Data, shape: Shape, blocks: Shape, groups: Data | None = None) -> None:
        super().__init__(shape, "float32", (*small.files, *(groups.files if groups else ())))
        if small.size != math.prod(counts := [-(-size // block) for size, block in zip(shape, blocks, strict=True)]):
            raise ValueError("the scales don't fit the weight")
        self._small, self._blocks, self._groups = Reshaped(small, tuple(counts)), blocks, groups

    @contextmanager
    def open(self) -> Iterator[Reader]:
        groups = self._groups.read() if self._groups else None
        with self._small.open() as small:
            if self._small.size == 1:
                yield lambda start, stop: np.broadcast_to(small(0, 1).astype(np.float32), (stop - start,))
            elif len(self.shape) == 1:
                yield lambda start, stop: self._of_a_vector(small, start, stop)
            else:
                yield lambda start, stop: self._of_rows(small, groups, start, stop)

    def _of_a_vector(self, small: Reader, start: int, stop: int) -> Array:
        (block,) = self._blocks
        spread = np.repeat(small(start // block, -(-stop // block)).astype(np.float32), block)
        return spread[start % block :][: stop - start]

    def _of_rows(self, small: Reader, groups: Array | None, start: int, stop: int) -> Array:
        width, across = self.shape[-1], self._small.shape[-1]
        first, last = start // width, -(-stop // width)
        index = np.unravel_index(np.arange(first, last), self.shape[:-1])
        rows = np.ravel_multi_index(
            [at // block for at, block in zip(index, self._blocks, strict=False)], self._small.shape[:-1]
        )
        low, high = int(rows.min()), int(rows.max()) + 1
        table = small(low * across, high * across).astype(np.float32).reshape(-1, across)[rows - low]
        # An order that was never set is saved as -1.
        is_plain = groups is None or groups.min() < 0
        spread = np.repeat(table, min(self._blocks[-1], width), axis=1)[:, :width] if is_plain else table[:, groups]
        return spread.reshape(-1)[start - first * width : stop - first * width]


def _first(fitting: Iterator[int]) -> int:
    for found in fitting:
        return found
    raise ValueError("the scales don't fit the weight")


def blocks_for(shape: Shape, counts: Shape, likely: Sequence[int] = ()) -> Shape:
    """How long the blocks are along each axis, from how many there are. The last along an axis may be shorter."""

    def along(size: int, count: int) -> int:
        if count in (1, size):
            return size // count
        candidates = [*likely, *([] if size % count else [size // count]), *(2**power for power in range(1, 20))]
        return _first(block for block in candidates if -(-size // block) == count)

    return tuple(along(size, count) for size, count in zip(shape, counts, strict=True))


def spread_over(shape: Shape, small: Data, axis: int, likely: Sequence[int] = (), groups: Data | None = None) -> Data:
    """One value for all, a vector along the axis or else the last, or a grid of blocks."""
    counts = small.shape
    if small.size == 1:
        counts = (1,) * len(shape)
    elif len(counts) == 1 and len(shape) > 1:
        along = _first(at % len(shape) for at in (axis, -1, 0) if shape[at] == small.size)
        counts = tuple(size if at == along else 1 for at, size in enumerate(shape))
    elif len(counts) == len(shape) + 1 and counts[-1] == 1:
        counts = counts[:-1]
    return Spread(small, shape, blocks_for(shape, counts, likely), groups)


def affine(codes: Data, scale: Data, zero: Data | None = None) -> Data:
    """(codes − zero) × scale, all of one shape."""
    if zero is None:
        return Combined(lambda code, factor: code.astype(np.float32) * factor, codes, scale)
    return Combined(lambda code, factor, origin: (code.astype(np.float32) - origin) * factor, codes, scale, zero)


def unpacked(words: Data, bits: int, count: int, order: Sequence[int] = ()) -> Data:
    """The first so many numbers of a few bits each along the last axis, the lowest bits first.

    `order` says where each number of a word lies in it, if they are shuffled.
    """
    width = words.shape[-1]
    if not 1 <= bits <= 8 or count * bits > 8 * width * item_size(words.dtype):
        raise ValueError("the packed numbers don't fit the weight")

    def decode(rows: Array) -> Array:
        octets = np.ascontiguousarray(rows).view(np.uint8)
        if 8 % bits:
            stream = np.unpackbits(octets, axis=1, bitorder="little")[:, : count * bits]
            return np.packbits(stream.reshape(len(rows), count, bits), axis=2, bitorder="little")[..., 0]
        numbers = np.stack([(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=2)
        if order:
            numbers = numbers.reshape(len(rows), -1, len(order))[..., order]
        return numbers.reshape(len(rows), -1)[:, :count]

    return Decoded(Reshaped(words, (words.size // width, width)), (*words.shape[:-1], count), "uint8", decode)


def four_bit_floats(octets: Data) -> Data:
    return Combined(_E2M1.__getitem__, unpacked(octets, 4, 2 * octets.shape[-1]))


def powers_of_two(exponents: Data) -> Data:
    """The E8M0 type, whose last code is NaN."""
    return Combined(lambda code: np.where(code == 255, np.nan, np.exp2(code.astype(np.float64) - 127)), exponents)


def turned(matrix: Data) -> Data:
    return Transposed(matrix, (1, 0))
