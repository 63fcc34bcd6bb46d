"""HDF5, with what Keras makes of it: .weights.h5, legacy .h5 and .keras."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorlib.core.data import Array, Data, Reader, Shape, numpy_dtype
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import SourceError
from tensorlib.core.meaning import Role
from tensorlib.core.text import natural_key
from tensorlib.semantics.keras import keras_layout, refine_keras_layouts
from tensorlib.sources.formats.record import Format, Recogniser, ZipRecogniser
from tensorlib.sources.io import limits
from tensorlib.sources.io.arrays import Raw, checked_shape, flat_slice
from tensorlib.sources.io.blobs import Blob, blaming
from tensorlib.sources.io.trees import File, Tree

_KERAS_WEIGHTS = "model.weights.h5"
_BATCH_NORM = ("gamma", "beta", "moving_mean", "moving_variance")
# Keras 3 numbers a layer's variables; these are their names, by a word in the layer's class.
_VARIABLES = {
    "normalization": ("gamma", "beta"),
    "embedding": ("embeddings",),
    "separable": ("depthwise_kernel", "pointwise_kernel", "bias"),
    "cell": ("kernel", "recurrent_kernel", "bias"),
    "conv": ("kernel", "bias"),
    "dense": ("kernel", "bias"),
}


def matches(path: str, head: bytes) -> bool:
    return head.startswith((b"\x89HDF", b"MATLAB 7.3"))


def holds(members: Tree) -> bool:
    return _KERAS_WEIGHTS in members.paths and "metadata.json" in members.paths


def read_archive(file: File, members: Tree) -> Iterator[Entry | Skipped]:
    return read(File(members, _KERAS_WEIGHTS))


def read(file: File) -> Iterator[Entry | Skipped]:
    with _opened(file.blob) as root:
        keras = "keras_version" in root.attrs or "layer_names" in root.attrs or "vars" in root
        items = list(_walk(file, root, "", keras, {root.id}))
    refine_keras_layouts([item for item in items if isinstance(item, Entry)])
    return iter(items)


@contextmanager
def _opened(blob: Blob) -> Iterator[Any]:
    import h5py

    with blob.stream() as stream, blaming(blob.name), h5py.File(stream, "r") as root:
        yield root


def _walk(file: File, group: Any, prefix: str, keras: bool, seen: set[Any]) -> Iterator[Entry | Skipped]:
    import h5py

    limits.check(file.name, "nesting", prefix.count("/"), limits.NESTING)
    for key in sorted(group, key=natural_key):
        name, link = prefix + key, group.get(key, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            yield file.without(name, "is a link to another file, which is not followed. Open that file.")
        if not isinstance(link, h5py.HardLink):  # A soft link only repeats what is listed elsewhere.
            continue
        try:
            with blaming(file.name):
                node = group[key]
                if isinstance(node, h5py.Dataset):
                    yield _entry(file, name, node, keras)
                elif isinstance(node, h5py.Group) and node.id not in seen:
                    seen.add(node.id)
                    yield from _walk(file, node, f"{name}/", keras, seen)
        except SourceError as error:
            yield file.without(name, error)


def _entry(file: File, name: str, dataset: Any, keras: bool) -> Entry | Skipped:
    import h5py

    if dataset.is_virtual or dataset.external:
        return file.without(name, "lies in another file, which is not followed. Open that file.")
    opaque = (
        dataset.dtype.kind == "V" and dataset.dtype.itemsize == 2 and _text(dataset.attrs.get("dtype")) == "bfloat16"
    )
    if dataset.shape is None or not (opaque or dataset.dtype.kind in "biufc"):
        return file.without(name, f"holds {dataset.dtype}, not plain numbers, and is left out.")
    dtype, shape = "bfloat16" if opaque else dataset.dtype.name, checked_shape(file.name, dataset.shape)
    offset, stored_type = dataset.id.get_offset(), dataset.id.get_type()
    data: Data
    if (
        offset is not None
        and not dataset.file.userblock_size
        and (opaque or stored_type == h5py.h5t.py_create(dataset.dtype))
    ):
        data = Raw(file.blob, offset, shape, dtype, dataset.dtype.byteorder == ">")
    else:
        limits.check(file.name, "decompressed bytes", dataset.nbytes, limits.DECOMPRESSED_BYTES)
        data = _Dataset(file.blob, name, shape, dtype)
    entry = Entry(name, data)
    if keras:
        _describe_keras(entry, dataset.parent)
    return entry


def _describe_keras(entry: Entry, group: Any) -> None:
    folder, position = posixpath.split(entry.name)
    if entry.name.startswith("optimizer"):
        entry.role = Role.OPTIMIZER
    elif folder.endswith("/vars") and position.isdecimal():
        kind = posixpath.basename(posixpath.dirname(folder))
        names: tuple[str, ...] = next((names for word, names in _VARIABLES.items() if word in kind), ())
        if "batch_norm" in kind:
            names = _BATCH_NORM[-len(group) :]
        if int(position) < len(names):
            layer = _text(group.attrs.get("name")) or kind
            owner = posixpath.dirname(posixpath.dirname(folder)).replace("layers", "").strip("/")
            entry.label, entry.module = posixpath.join(owner, layer, names[int(position)]), kind
    if "embedding" not in (entry.label or entry.name).rpartition("/")[2]:
        entry.layout = keras_layout(f"{entry.name}/{entry.label}")


def _text(attribute: object) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else attribute if isinstance(attribute, str) else ""


class _Dataset(Data):
    """Chunked, compressed or compact: h5py has to read it."""

    __slots__ = ("_blob", "_name")

    def __init__(self, blob: Blob, name: str, shape: Shape, dtype: str) -> None:
        super().__init__(shape, dtype, (blob,))
        self._blob, self._name = blob, name

    @contextmanager
    def open(self) -> Iterator[Reader]:
        dtype = numpy_dtype(self.dtype)
        with _opened(self._blob) as root:
            dataset = root[self._name]

            def values(start: int, stop: int) -> Array:
                flat = flat_slice(dataset, start, stop)
                return flat.view(dtype) if flat.dtype.kind == "V" else np.asarray(flat, dtype)

            yield values


FORMAT = Format(
    as_file=Recogniser(matches, read),
    as_zip=ZipRecogniser(holds, read_archive),
    model_suffixes=(".h5", ".weights.h5", ".keras"),
    other_suffixes=(".hdf5",),
)
