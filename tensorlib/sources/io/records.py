"""Arrays of records, which give one tensor for each numeric field."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorlib.core.data import Array, Data, Shape
from tensorlib.core.entry import Entry, Omission, Skipped
from tensorlib.sources.io.arrays import Decoded, Raw
from tensorlib.sources.io.blobs import Blob
from tensorlib.sources.io.trees import File


def fields_of(
    file: File, blob: Blob, offset: int, record: np.dtype[Any], shape: Shape, ordered: Callable[[Data], Data]
) -> Iterator[Entry | Skipped]:
    records = Raw(blob, offset, (math.prod(shape), record.itemsize), "uint8")
    for name in record.names or ():
        base = record[name].base
        if base.kind not in "biufc" or record.hasobject:
            kind = Omission.HARMLESS if base.kind in "USMm" else Omission.UNREAD
            yield file.without(name, "is a field that holds no plain numbers. Save it as an array of its own.", kind)
            continue

        def column(rows: Array, name: str = name, dtype: str = base.name) -> Array:
            return np.ascontiguousarray(rows.reshape(-1).view(record)[name], dtype)

        yield Entry(name, ordered(Decoded(records, shape + record[name].shape, base.name, column)))
