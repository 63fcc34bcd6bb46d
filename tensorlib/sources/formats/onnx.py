"""ONNX initializers and constants. The library would parse the whole file into memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorlib.core.data import Array, Data, numpy_dtype
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import SourceError
from tensorlib.core.meaning import Layout, Role
from tensorlib.semantics.names import layer_of
from tensorlib.sources.formats.record import Format, Recogniser
from tensorlib.sources.io import limits
from tensorlib.sources.io.arrays import Raw, Rebuilt, checked_shape, item_size, nibbles
from tensorlib.sources.io.blobs import blaming
from tensorlib.sources.io.protobuf import Message
from tensorlib.sources.io.trees import File

_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 24: "float8_e8m0fnu",
}  # fmt: skip
_FOUR_BITS = {21: "uint4", 22: "int4", 23: "float4_e2m1fn"}
_INPUT_ROLES = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "LayerNormalization"], (None, Role.WEIGHT, Role.BIAS)),
    "MatMul": (None, Role.WEIGHT),
    "BatchNormalization": (None, Role.WEIGHT, Role.BIAS, Role.BUFFER, Role.BUFFER),
}
_LAYOUTS = {"Conv": Layout.OUT_IN, "ConvTranspose": Layout.IN_OUT, "MatMul": Layout.LAST_IN_OUT, "Gemm": Layout.IN_OUT}


class _Use(NamedTuple):
    """What the node that takes a tensor says about it."""

    role: Role | None = None
    layout: Layout | None = None
    operation: str = ""
    layer: str = ""
    position: int | None = None


def matches(path: str, head: bytes) -> bool:
    # No magic, but a model opens with its IR version and then one of a few fields. A SavedModel opens likewise.
    opens_right = len(head) > 2 and head[0] == 8 and 2 <= head[1] < 32 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42"
    return opens_right or path.lower().endswith(".onnx")


def read(file: File) -> Iterator[Entry | Skipped]:
    with file.blob.window() as window:
        yield from _graph(file, Message(window, 0, file.blob.size).message(7), 0)


def _graph(file: File, graph: Message, depth: int) -> Iterator[Entry | Skipped]:
    limits.check(file.name, "nesting", depth, limits.NESTING)
    tensors = [(tensor.text(8), tensor) for tensor in graph.messages(5)]
    uses: dict[str, _Use] = {}
    subgraphs = []
    for position, node in enumerate(graph.messages(1)):
        operation, attributes = node.text(4), {attribute.text(1): attribute for attribute in node.messages(5)}
        transposed = "transB" in attributes and attributes["transB"].number(3)
        layout = Layout.OUT_IN if transposed else _LAYOUTS.get(operation)
        inputs = node.texts(1)
        for name, role in zip(inputs, _INPUT_ROLES.get(operation, ()), strict=False):
            if role:
                # An exporter may number a node's parameters, so the node's weight names the layer of them all.
                uses[name] = _Use(role, layout, operation, layer_of(inputs[1]), position)
        if operation == "Constant" and "value" in attributes:
            tensors.append((node.text(2), attributes["value"].message(5)))
        subgraphs += [inner for attribute in attributes.values() for inner in attribute.messages(6)]
    for name, tensor in tensors:
        role, layout, operation, layer, place = uses.get(name, _Use())
        try:
            with blaming(file.name):
                data = _data(file, tensor)
                yield Entry(name or "unnamed", data, role, layout, module=operation, layer=layer, position=place)
        except SourceError as error:
            yield file.without(name, error)
    for subgraph in subgraphs:
        yield from _graph(file, subgraph, depth + 1)


def _data(file: File, tensor: Message) -> Data:
    code, shape = tensor.number(2), checked_shape(file.name, tensor.numbers(1).tolist())
    dtype = _DTYPES.get(code) or _FOUR_BITS.get(code)
    if dtype is None:
        raise SourceError(f"{file.name} holds text or a tensor of the unknown type {code}, which is left out.")
    size = -(-math.prod(shape) // 2) if code in _FOUR_BITS else math.prod(shape) * item_size(dtype)
    blob, (offset, length) = file.blob, tensor.span(9)
    if tensor.number(14) == 1:
        where = {pair.text(1): pair.text(2) for pair in tensor.messages(13)}
        blob, offset, length = (
            file.sibling(where["location"]).blob,
            int(where.get("offset", 0)),
            int(where.get("length", size)),
        )
    elif 9 not in tensor and size and code not in _FOUR_BITS:
        return Rebuilt(shape, dtype, (blob,), lambda: _listed_values(file, tensor, dtype))
    if length != size:
        raise ValueError("a tensor's bytes don't fit its shape")
    data = nibbles(blob, offset, shape, dtype) if code in _FOUR_BITS else Raw(blob, offset, shape, dtype)
    data.files = tuple(dict.fromkeys([blob, file.blob]))
    return data


def _listed_values(file: File, listed: Message, dtype: str) -> Array:
    with file.blob.window() as window:
        tensor = listed.through(window)
        if dtype in ("float32", "complex64"):
            return tensor.reals(4, dtype)
        if dtype in ("float64", "complex128"):
            return tensor.reals(10, dtype)
        numbers = tensor.numbers({"int64": 7, "uint32": 11, "uint64": 11}.get(dtype, 5))
    # Small floats lie there as their bit patterns.
    return np.asarray(numbers.astype(f"u{item_size(dtype)}").view(numpy_dtype(dtype)))


FORMAT = Format(as_file=Recogniser(matches, read), model_suffixes=(".onnx",), companion_patterns=(r"\.onnx[._]data",))
