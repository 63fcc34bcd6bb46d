"""The labels of a matrix's rows."""

from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing
from tensorlib.semantics.names import may_have_a_vocabulary
from tensorlib.sources import labels as label_files
from tensorlib.sources.labels import Labels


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
                may_have_a_vocabulary(tensor) and rows >= len(labels.names)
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
