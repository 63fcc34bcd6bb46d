"""PyTorch checkpoints, zipped or legacy, and plain pickles of arrays. torch is not imported."""

import posixpath
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorlib.core.data import Array, Data, numpy_dtype
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import SourceError
from tensorlib.core.meaning import Layout
from tensorlib.sources.formats.record import Format, Recogniser, ZipRecogniser
from tensorlib.sources.io import pickles
from tensorlib.sources.io.arrays import Rebuilt, checked_shape, item_size, strided
from tensorlib.sources.io.blobs import Blob, Part
from tensorlib.sources.io.pickles import Stub, sequence
from tensorlib.sources.io.trees import File, Tree

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
    "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool", "Untyped": "uint8",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128", "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32",
}  # fmt: skip
_DTYPES = {*_STORAGES.values(), "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"}
_DTYPES |= {"float8_e5m2fnuz", "float8_e8m0fnu"}


def matches(path: str, head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")


def read(file: File) -> Iterator[Entry | Skipped]:
    blob = file.blob
    with blob.stream() as stream:
        root, operations = pickles.load(blob, stream)
        if not (isinstance(root, int) and root == _LEGACY_MAGIC):
            return pickles.entries(file, root, operations)
        _, (system, _), (root, operations), (keys, _) = (pickles.load(blob, stream) for _ in range(4))
        start = stream.tell()
    # A storage's place depends on the widths of all before it, which only the tensors tell.
    widths: dict[str, int] = {}
    for stub in _stubs(root):
        if stub.name == "persistent" and stub.args[0] == "storage":
            widths[str(stub.args[2])] = item_size(_storage_dtype(blob.name, stub))
    places = _legacy_places(blob, start, [str(key) for key in sequence(keys)], widths)

    def storage(key: str) -> Blob:
        return Part(blob, blob.name, *places.get(key, (blob.size, 8)))

    return _entries(file, root, operations, _Tensors(file.name, storage, system.get("little_endian") is False))


def holds(members: Tree) -> bool:
    return any(_is_root_pickle(path) for path in members.paths) and any(
        posixpath.basename(path) == "version" or "/data/" in path for path in members.paths
    )


def read_archive(file: File, members: Tree) -> Iterator[Entry | Skipped]:
    folder = posixpath.dirname(next(filter(_is_root_pickle, members.paths)))
    described = members.blob(f"{folder}/data.pkl")
    with described.stream() as stream:
        root, operations = pickles.load(described, stream)
    big_endian = f"{folder}/byteorder" in members.paths and members.contents(f"{folder}/byteorder") == b"big"
    tensors = _Tensors(file.name, lambda key: members.blob(f"{folder}/data/{key}"), big_endian)
    return _entries(file, root, operations, tensors)


def _is_root_pickle(path: str) -> bool:
    return path.endswith("/data.pkl") and path.count("/") == 1


def _entries(file: File, root: Any, operations: int, tensors: "_Tensors") -> Iterator[Entry | Skipped]:
    for item in pickles.entries(file, root, operations, tensors.entry):
        if isinstance(item, Entry) and item.module.startswith(("Conv", "Linear")) and item.module != "Conv1D":
            item.layout = Layout.IN_OUT if "Transpose" in item.module else Layout.OUT_IN
        yield item


def _stubs(root: Any) -> Iterator[Stub]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, Stub | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Stub):
            yield value
            pending += [value.args, value.state, *value.items, *value.pairs]
        else:
            pending += value


def _legacy_places(blob: Blob, offset: int, keys: list[str], widths: dict[str, int]) -> dict[str, tuple[int, int]]:
    places = {}
    with blob.window() as window:
        for key in keys:
            if offset + 8 > blob.size:
                break
            (count,) = struct.unpack("<Q", window.read(offset, 8))
            places[key] = offset + 8, count * widths[key]
            offset += 8 + count * widths[key]
    return places


def _storage_dtype(file: str, storage: Stub) -> str:
    kind = storage.args[1].short_name.removesuffix("Storage")
    return _known(file, _STORAGES.get(kind, kind))


def _known(file: str, dtype: str) -> str:
    if dtype not in _DTYPES:
        raise SourceError(f"{file} holds a tensor of the unknown type {dtype}. Save it as float32.")
    return dtype


@dataclass
class _Tensors:
    """Does by description what torch's rebuilding functions do."""

    file: str
    storage: Callable[[str], Blob]
    big_endian: bool
    _rebuilders: dict[str, Callable[[Stub], Data]] = field(init=False)

    def __post_init__(self) -> None:
        self._rebuilders = {
            **dict.fromkeys(["_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"], self._dense),
            **dict.fromkeys(["_rebuild_parameter", "_rebuild_parameter_with_state"], lambda s: self._data(s.args[0])),
            "_rebuild_from_type_v2": lambda stub: self._data(Stub(stub.args[0].name, stub.args[2])),
            "_rebuild_qtensor": self._quantised,
            "_rebuild_sparse_tensor": self._sparse,
        }

    def entry(self, stub: Stub) -> Entry | None:
        if not (stub.name.startswith("torch.") and stub.short_name.startswith("_rebuild")):
            return None
        notes = {"_rebuild_qtensor": "Stored quantised.", "_rebuild_sparse_tensor": "Stored sparse."}
        return Entry("", self._data(stub), note=notes.get(stub.short_name, ""))

    def _data(self, stub: Stub) -> Data:
        if stub.short_name in self._rebuilders:
            return self._rebuilders[stub.short_name](stub)
        if "meta_tensor" in stub.name:
            raise SourceError(f"{self.file} holds tensors of the meta device: shapes without values. Save real ones.")
        raise SourceError(f"{self.file} holds a kind of tensor that isn't read ({stub.short_name}). Save a plain one.")

    def _view(self, args: Any, dtype: str = "") -> Data:
        storage, offset, shape, strides = args[:4]
        dtype = dtype or _storage_dtype(self.file, storage)
        if len(storage.args) > 5 and storage.args[5]:  # Early releases had views of storages.
            offset += storage.args[5][1]
        shape, strides = (checked_shape(self.file, sequence(sizes)) for sizes in (shape, strides))
        (offset,) = checked_shape(self.file, [offset])
        blob = self.storage(str(storage.args[2]))
        return strided(blob, offset * item_size(dtype), shape, strides, dtype, self.big_endian)

    def _dense(self, stub: Stub) -> Data:
        typed = stub.short_name.endswith("v3")
        data = self._view(stub.args, _known(self.file, stub.args[6].short_name) if typed else "")
        flags = stub.args[-1] if len(stub.args) > 6 + typed and isinstance(stub.args[-1], Stub) else Stub("dict")
        if not (flags.get("neg") or flags.get("conj")):
            return data

        def build() -> Array:
            values = np.conj(data.read()) if flags.get("conj") else data.read()
            return np.asarray(-values if flags.get("neg") else values)

        return Rebuilt(data.shape, data.dtype, data.files, build)

    def _quantised(self, stub: Stub) -> Data:
        stored = self._view(stub.args)
        _, scale, zero, *axis = stub.args[4]

        def along_axis(value: Any) -> Array:
            if not axis:
                return np.asarray(value)
            values = np.asarray(value.items) if value.name == "list" else self._data(value).read()
            return values.reshape([-1 if at == axis[0] else 1 for at in range(len(stored.shape))])

        def build() -> Array:
            return np.asarray((stored.read().astype(np.float32) - along_axis(zero)) * along_axis(scale))

        return Rebuilt(stored.shape, "float32", stored.files, build)

    def _sparse(self, stub: Stub) -> Data:
        layout, parts = stub.args
        kind = str(layout.args[0] if layout.args else layout.name).rpartition("_")[2]
        if kind not in ("coo", "csr", "csc"):
            raise SourceError(f"{self.file} holds a sparse tensor in blocks ({kind}). Save its dense form.")
        *indices, values = (self._data(part) for part in parts[: 2 if kind == "coo" else 3])
        shape = checked_shape(self.file, sequence(parts[len(indices) + 1]))
        if kind != "coo" and len(indices[0].shape) != 1:
            raise SourceError(f"{self.file} holds a batch of sparse matrices. Save its dense form.")

        def build() -> Array:
            where = tuple(indices[0].read())
            if kind != "coo":
                starts = indices[0].read()
                major = np.searchsorted(starts, np.arange(values.shape[0]), side="right") - 1
                where = (major, indices[1].read())[:: 1 if kind == "csr" else -1]
            dense = np.zeros(shape, numpy_dtype(values.dtype))
            np.add.at(dense, where, values.read())
            return dense

        return Rebuilt(shape, values.dtype, values.files, build)


FORMAT = Format(
    as_file=Recogniser(matches, read),
    as_zip=ZipRecogniser(holds, read_archive),
    model_suffixes=(".pt", ".pth", ".ckpt"),
    other_suffixes=(".pth.tar", ".bin"),
)
