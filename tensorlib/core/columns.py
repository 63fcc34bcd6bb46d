"""A scalar at every step of a long log, without an object for each."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from tensorlib.core.data import Array, Data, Origin, Reader

MOST_LANDMARKS = 4000  # Of all a log's scalars together.
_LEAST_EACH, _MOST_BROKEN = 32, 100


class _Point(Data):
    __slots__ = ("_value",)

    def __init__(self, value: Array, origin: Origin) -> None:
        super().__init__((), value.dtype.name, (origin,))
        self._value = value

    def open(self) -> AbstractContextManager[Reader]:
        return nullcontext(lambda start, stop: self._value[start:stop].copy())


@dataclass(frozen=True, eq=False)
class Scalars:
    """Only its landmarks are tensors of a run from the start. The others become so when they are asked for."""

    steps: Array  # Rising.
    values: Array
    origin: Origin

    def at(self, place: int) -> Data:
        return _Point(self.values[place : place + 1], self.origin)

    def place_of(self, step: int) -> int | None:
        place = int(np.searchsorted(self.steps, step))
        return place if place < len(self.steps) and self.steps[place] == step else None

    def landmarks(self, about: int) -> list[int]:
        """Evenly spaced places, with the extremes and those where it stops or starts being finite."""
        count, most = len(self.steps), max(about, _LEAST_EACH)
        if count <= most:
            return list(range(count))
        # With a power of two for a stride, a growing log keeps most of its landmarks.
        places = {*range(0, count, 1 << (count // most).bit_length()), count - 1}
        finite = np.isfinite(self.values)
        turns = np.flatnonzero(finite[1:] != finite[:-1]).tolist()
        places.update(at + side for at in (*turns[:_MOST_BROKEN], *turns[-2:]) for side in (0, 1))
        places.update(int(np.where(finite, sign * self.values, -np.inf).argmax()) for sign in (1, -1))
        return sorted(places)
