"""Tensors as .npy files, in their own type or another."""

from typing import IO, Any

import numpy as np

from tensorlib.core.data import Array, numpy_dtype
from tensorlib.core.errors import TensorlibError
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number
from tensorlib.reduce.passes import PIECE, as_float

EXPORT_DTYPES = (
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
)


def write(tensor: Tensor, dtype: str | None, scale: float, clip: bool, warnings: list[str], file: IO[bytes]) -> None:
    """Integers are rounded to the nearest. Values that don't fit stop the tensor, unless `clip` saturates them."""
    data = tensor.data
    # The format has no name for bfloat16 or float8, and float32 holds them exactly.
    target = np.dtype(dtype or (data.dtype if numpy_dtype(data.dtype).isbuiltin == 1 else "float32"))
    if dtype and data.dtype.startswith("complex"):
        raise TensorlibError(f"{tensor.name} is complex, which {dtype} can't hold. Export it without --dtype.")
    misfits = 0
    with data.open() as read:
        np.lib.format.write_array_header_1_0(file, {"descr": target.str, "fortran_order": False, "shape": data.shape})
        for start in range(0, data.size, PIECE):
            values = read(start, min(start + PIECE, data.size))
            values, count = _converted(values, target, scale) if dtype else (values.astype(target, copy=False), 0)
            misfits += count
            file.write(values.tobytes())
    if misfits:
        low, high = _limits(target)
        problem = (
            f"{misfits:,} of {data.size:,} values of {tensor.name} don't fit {target} ({number(low)} to {number(high)})"
        )
        if not clip:
            raise TensorlibError(f"{problem}, so it wasn't written. Use a wider type, a smaller --scale, or --clip.")
        warnings.append(f"{problem}. They were clipped, and NaN made 0.")


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _converted(values: Array, target: np.dtype[Any], scale: float) -> tuple[Array, int]:
    low, high = _limits(target)
    with np.errstate(all="ignore"):
        if values.dtype.kind not in "iu" or scale != 1 or target.kind == "f":  # Otherwise int64 stays exact.
            values = as_float(values).astype(np.float64) * scale
            values = values if target.kind == "f" else np.rint(values)
        converted = values.astype(target)
        if target.kind == "f":
            lost = np.isinf(converted) & np.isfinite(values)
            cases = [(lost & (values < 0), low), (lost & (values > 0), high)]
        else:
            cases = [(values < low, low), (values >= high + 1, high), (np.isnan(values), 0)]
    for where, replacement in cases:
        converted[where] = replacement
    return converted, sum(int(where.sum()) for where, _ in cases)
