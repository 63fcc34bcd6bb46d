"""Any matrix whose rows are items: which tensors are such, the neighbours of a row, and odd rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import AxisKind, Role
from tensorlib.core.tensor import Tensor
from tensorlib.reduce import reductions
from tensorlib.reduce.passes import as_float
from tensorlib.semantics import names
from tensorlib.semantics.axes import Basis, axes_of
from tensorlib.sources.io.arrays import Transposed

MOST_VALUES = 2**30
_BLOCK_VALUES = 2**22


def candidates(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Every matrix, with the likeliest embedding first."""
    matrices = [t for t in tensors if t.has_values and len(t.shape) == 2 and min(t.shape) >= 2]
    return sorted(
        matrices,
        key=lambda t: (t.role not in (Role.WEIGHT, Role.UNKNOWN), not names.may_have_a_vocabulary(t), -t.shape[0]),
    )


def is_an_embedding(tensor: Tensor) -> bool:
    return tensor.role in (Role.WEIGHT, Role.UNKNOWN) and names.may_have_a_vocabulary(tensor)


def with_items_in_rows(tensor: Tensor) -> Tensor:
    """The tensor itself, unless the user has said that its second axis holds the items."""
    axes = axes_of(tensor)
    if axes.basis is not Basis.USER or axes.find(AxisKind.OUTPUT, AxisKind.TOKEN, AxisKind.BATCH) != 1:
        return tensor
    turned = replace(tensor.entry, name=f"{tensor.name} (transposed)", content=Transposed(tensor.data, (1, 0)))
    return replace(tensor, entry=turned)


def vectors(tensor: Tensor) -> Array:
    if len(tensor.shape) != 2 or not 0 < tensor.data.size <= MOST_VALUES:
        raise TensorlibError(
            f"{tensor.name} has the shape {tensor.shape}. Choose a matrix of up to {MOST_VALUES:,} values."
        )
    if tensor.dtype in ("float64", "complex128") and (reductions.statistics(tensor).max_abs or 0) > 1e140:
        raise TensorlibError(f"{tensor.name} has values above 1e140, whose distances overflow. Choose an earlier step.")
    return as_float(tensor.data.read())


def blocks_of(matrix: Array) -> list[Array]:
    return np.array_split(matrix, min(len(matrix), -(-matrix.size // _BLOCK_VALUES)))


@dataclass(frozen=True)
class Neighbour:
    index: int
    cosine: float | None
    distance: float


def neighbours(tensor: Tensor, row: int, count: int, by_distance: bool = False) -> list[Neighbour]:
    """On the full vectors. A row of zeros has no cosine, and one with NaN no place at all."""
    matrix = vectors(tensor)
    query = matrix[row].astype(np.float64)
    if not np.isfinite(query).all() or not (by_distance or query.any()):
        raise TensorlibError(
            f"Row {row} of {tensor.name} is all zeros or not finite, so it has no direction. Choose another."
        )
    cosines, distances = [], []
    with np.errstate(all="ignore"):
        for block in blocks_of(matrix):
            wide = block.astype(np.float64)
            cosines.append(
                np.clip(wide @ query / np.sqrt(np.einsum("ij,ij->i", wide, wide)) / np.linalg.norm(query), -1, 1)
            )
            wide -= query
            distances.append(np.sqrt(np.einsum("ij,ij->i", wide, wide)))
    cosine, distance = np.concatenate(cosines), np.concatenate(distances)
    key = distance if by_distance else -cosine
    nearest = [at for at in np.argsort(key, kind="stable")[: count + 1].tolist() if at != row and np.isfinite(key[at])]
    return [
        Neighbour(at, float(cosine[at]) if np.isfinite(cosine[at]) else None, float(distance[at]))
        for at in nearest[:count]
    ]


def odd_rows(tensor: Tensor, earliest: Tensor | None) -> dict[str, list[int]]:
    """Rows that are zero, not finite, a copy of an earlier row, or the same as at the first step."""
    matrix = vectors(tensor)
    zero, broken = np.count_nonzero(matrix, axis=1) == 0, ~np.isfinite(matrix).all(1)
    first_with: dict[int, int] = {}
    twins = [first_with.setdefault(hash(vector.tobytes()), row) for row, vector in enumerate(matrix)]
    copies = [
        row
        for row, twin in enumerate(twins)
        if twin != row and not zero[row] and np.array_equal(matrix[row], matrix[twin])
    ]
    found = {"zero": np.flatnonzero(zero).tolist(), "not finite": np.flatnonzero(broken).tolist(), "duplicated": copies}
    if earliest and earliest.has_values and earliest.shape == tensor.shape and earliest.step != tensor.step:
        found["never updated"] = np.flatnonzero((vectors(earliest) == matrix).all(1)).tolist()
    return {kind: rows for kind, rows in found.items() if rows}
