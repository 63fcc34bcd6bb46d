"""Any matrix whose rows are items: their labels, their neighbours and maps of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorlib.model import Array, Role, TensorlibError, require
from tensorlib.reduce import stored
from tensorlib.reduce.passes import as_float
from tensorlib.run import Run
from tensorlib.sources import labels as label_files
from tensorlib.sources.labels import Labels
from tensorlib.tensors import Tensor
from tensorlib.text import listing

MOST_VALUES = 2**30
TSNE_ROWS = 5000
_BLOCK_VALUES = 2**22


def candidates(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Every matrix, with the likeliest embedding first."""
    matrices = [t for t in tensors if t.has_values and len(t.shape) == 2 and min(t.shape) >= 2]
    return sorted(matrices, key=lambda t: (t.role not in (Role.WEIGHT, Role.UNKNOWN), not is_named_so(t), -t.shape[0]))


def is_named_so(tensor: Tensor) -> bool:
    return any(
        word in f"{tensor.label} {tensor.entry.module}".lower() for word in ("emb", "wte", "token", "word", "shared")
    )


def vectors(tensor: Tensor) -> Array:
    if len(tensor.shape) != 2 or not 0 < tensor.data.size <= MOST_VALUES:
        raise TensorlibError(
            f"{tensor.name} has the shape {tensor.shape}. Choose a matrix of up to {MOST_VALUES:,} values."
        )
    if tensor.dtype in ("float64", "complex128") and (stored.figures(tensor).max_abs or 0) > 1e140:
        raise TensorlibError(f"{tensor.name} has values above 1e140, whose distances overflow. Choose an earlier step.")
    return as_float(tensor.data.read())


def row_labels(tensor: Tensor, labels: Labels | None) -> Labels:
    """A label for every row. Rows beyond the vocabulary are its out-of-vocabulary buckets."""
    rows = tensor.shape[0]
    if labels is None:
        return Labels("", [str(row) for row in range(rows)])
    extra = rows - len(labels.names)
    if extra < 0:
        raise TensorlibError(
            f"{labels.file} has {len(labels.names):,} labels, but {tensor.name} has only {rows:,} rows. "
            "Choose the vocabulary that it was trained with."
        )
    names = labels.names + [f"<oov bucket {bucket}>" for bucket in range(extra)]
    return Labels(labels.file, names, {key: values + [""] * extra for key, values in labels.columns.items()})


def found_labels(run: Run, tensor: Tensor) -> Labels | None:
    """From a file beside the tensor that accounts for its rows, or for most of an embedding's."""
    rows = tensor.shape[0]
    for path in label_files.beside(run, tensor)[:8]:
        try:
            labels = label_files.of_run(run, path, rows)
        except TensorlibError:
            if path == tensor.entry.labels:
                raise
            continue
        recorded = run.settings.get("vocabulary")
        if isinstance(recorded, dict) and recorded.get("file") == path:
            if rows - len(labels.names) == recorded.get("oov_buckets") or (
                is_named_so(tensor) and rows >= len(labels.names)
            ):
                return labels
        elif path == tensor.entry.labels or rows / 2 <= len(labels.names) <= rows:
            return labels
    return None


def row_of(label: str, labels: Labels) -> int:
    if label in labels.names:
        return labels.names.index(label)
    similar = [repr(name) for name in (labels.names[row] for row in search(label, labels)[:5])]
    hint = f"Did you mean {listing(similar)}?" if similar else "Check its spelling, and the vocabulary."
    raise TensorlibError(f"No row is labelled {label!r} in {labels.file or 'a matrix without a vocabulary'}. {hint}")


def search(text: str, labels: Labels) -> list[int]:
    """Rows whose label holds the text; the closest match first."""
    wanted = text.casefold()
    rows = [row for row, name in enumerate(labels.names) if wanted in name.casefold()]
    return sorted(rows, key=lambda row: (labels.names[row] != text, len(labels.names[row])))


def _blocks(matrix: Array) -> list[Array]:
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
        for block in _blocks(matrix):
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


@dataclass(frozen=True, eq=False)
class Axes:
    centre: Array
    directions: Array  # (width, 2)
    explained: float


def last_finite(history: Sequence[Tensor]) -> int:
    """Where in a tensor's history to take the map's axes from."""
    return next(
        (at for at in reversed(range(len(history))) if not stored.figures(history[at]).non_finite), len(history) - 1
    )


@stored.stored(Axes)
def principal_axes(tensor: Tensor) -> Axes:
    matrix = vectors(tensor)
    sound = np.isfinite(matrix).all(1)
    matrix = matrix if sound.all() else matrix[sound] if sound.any() else np.zeros((1, matrix.shape[1]))
    centre = matrix.mean(0, dtype=np.float64)
    if matrix.shape[1] > len(matrix) >= 2:
        _, singular, turned = np.linalg.svd(matrix - centre, full_matrices=False)
        variances, directions = singular**2, turned[:2].T
    else:
        variances, directions = np.linalg.eigh(
            sum((centred := block - centre).T @ centred for block in _blocks(matrix))
        )
        variances, directions = variances[::-1], directions[:, :-3:-1]
    directions = directions * np.sign(directions[np.abs(directions).argmax(0), [0, 1]])  # A sign that doesn't flip.
    return Axes(centre, directions, float(variances[:2].sum() / variances.sum()) if variances.sum() else 0.0)


@dataclass(frozen=True, eq=False)
class Map:
    rows: Array
    points: Array  # (rows, 2)
    norms: Array
    explained: float = 0.0


def project(tensor: Tensor, axes: Axes) -> Map:
    """Onto axes that may be another step's, so that the map holds still while the rows move."""
    with np.errstate(all="ignore"):
        blocks = _blocks(vectors(tensor))
        points = np.concatenate([(block - axes.centre) @ axes.directions for block in blocks])
        norms = np.concatenate([np.sqrt(np.einsum("ij,ij->i", block, block, dtype=np.float64)) for block in blocks])
    rows = np.flatnonzero(np.isfinite(points).all(1))
    return Map(rows, points[rows], norms[rows], axes.explained)


def tsne(tensor: Tensor) -> Map:
    """Of the first rows, which in a vocabulary are the commonest."""
    manifold = require("sklearn.manifold", "tsne", "A t-SNE map")
    matrix = vectors(tensor)[:TSNE_ROWS]
    rows = np.flatnonzero(np.isfinite(matrix).all(1))
    if len(rows) < 5 or not np.ptp(matrix[rows], axis=0).any():
        raise TensorlibError(f"{tensor.name} has too few distinct finite rows for t-SNE. Use the PCA map.")
    points = manifold.TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, random_state=0).fit_transform(
        matrix[rows]
    )
    return Map(rows, points, np.linalg.norm(matrix[rows], axis=1))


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
