"""ONNX initializers and constants. The library would parse the whole file into memory."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tensorlib.core.data import Array, Data, numpy_dtype
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import NoNumbersError, SourceError
from tensorlib.core.roles_and_axes import AxisKind, Layout, Role
from tensorlib.semantics.names import layer_of
from tensorlib.sources.formats.file_format import Format, Recogniser
from tensorlib.sources.formats.onnx_graph import graph_in
from tensorlib.sources.io import limits
from tensorlib.sources.io.arrays import InMemory, Raw, Rebuilt, checked_shape, item_size, nibbles
from tensorlib.sources.io.blobs import parsing
from tensorlib.sources.io.protobuf import Message
from tensorlib.sources.io.sparse import Sparse
from tensorlib.sources.io.trees import File
from tensorlib.sources.quantised import nodes
from tensorlib.sources.quantised.nodes import Node

_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16",
    11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 24: "float8_e8m0fnu",
}  # fmt: skip
_TEXT = 8
_FOUR_BITS = {21: "uint4", 22: "int4", 23: "float4_e2m1fn"}
_RECURRENT = ("LSTM", "GRU", "RNN")  # Their matrices are (directions, gates, inputs).
_INPUT_ROLES = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "LayerNormalization"], (None, Role.WEIGHT, Role.BIAS)),
    **dict.fromkeys(["MatMul", "MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"], (None, Role.WEIGHT)),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], (None, None, None, Role.WEIGHT)),
    **dict.fromkeys(["InstanceNormalization", "GroupNormalization"], (None, Role.WEIGHT, Role.BIAS)),
    **dict.fromkeys(_RECURRENT, (None, Role.WEIGHT, Role.WEIGHT, Role.BIAS)),
    "BatchNormalization": (None, Role.WEIGHT, Role.BIAS, Role.BUFFER, Role.BUFFER),
}
_LAYOUTS = {
    **dict.fromkeys(["Conv", "ConvInteger", "QLinearConv"], Layout.OUT_IN),
    **dict.fromkeys(["ConvTranspose", "Gemm", "QGemm"], Layout.IN_OUT),
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul", "DynamicQuantizeMatMul"], Layout.LAST_IN_OUT),
}
_PARAMETERS = (".weight", ".bias", ".running_mean", ".running_var")
_MIN_ATTRIBUTE_VALUES = 8  # An operator's shorter list of floats is taken for settings.


_Constant = tuple[str, Callable[[], Data]]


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
        model = Message(window, 0, file.blob.size)
        graph = cache(partial(graph_in, file))
        for item in _graph(file, model.message(7), 0):
            if isinstance(item, Entry):
                item.graph = graph
            yield item
        for training in model.messages(20):
            yield from (item for field in (1, 2) for item in _graph(file, training.message(field), 0))
        for function in model.messages(25):
            defaults = [
                constant
                for attribute in function.messages(11)
                for constant in _attribute_constants(file, attribute.text(1), attribute)
            ]
            for item in _body(file, defaults, function.messages(7), 0):
                if isinstance(item, Entry):
                    item.name = f"{function.text(1)}/{item.name}"
                yield item


def _graph(file: File, graph: Message, depth: int) -> Iterator[Entry | Skipped]:
    dense = [(tensor.text(8), partial(_data, file, tensor)) for tensor in graph.messages(5)]
    sparse = [(tensor.message(1).text(8), partial(_sparse, file, tensor)) for tensor in graph.messages(15)]
    return _body(file, [*dense, *sparse], graph.messages(1), depth)


def _body(
    file: File, constants: list[_Constant], node_messages: list[Message], depth: int
) -> Iterator[Entry | Skipped]:
    limits.check(file.name, "nesting", depth, limits.NESTING)
    subgraphs, computation = [], []
    for message in node_messages:
        attributes = {attribute.text(1): attribute for attribute in message.messages(5)}
        node = Node(
            message.text(4),
            message.texts(1),
            message.texts(2),
            {key: attribute.number(3) for key, attribute in attributes.items()},
        )
        computation.append(node)
        for key, attribute in attributes.items():
            is_constant = node.operation == "Constant"
            name = message.text(2) if is_constant else f"{message.text(3) or message.text(2)}@{key}"
            constants += _attribute_constants(file, name, attribute, is_constant)
            subgraphs += [*attribute.messages(6), *attribute.messages(11)]
    # PyTorch's exporter stores equal parameters once, and gives the others their names with Identity nodes.
    stored = dict(constants)
    for node in computation:
        if node.operation == "Identity" and node.inputs[0] in stored and node.outputs[0].endswith(_PARAMETERS):
            constants.append((node.outputs[0], stored[node.inputs[0]]))
    uses, labels = _uses(computation), dict(_labels(node_messages, computation))
    first_uses = {name: index for index, node in reversed(list(enumerate(computation))) for name in node.inputs}
    items: list[Entry | Skipped] = []
    for name, data in constants:
        # A constant goes by the name of its node's output, which would pass for an activation's.
        role, layout, operation, layer, position = uses.get(name, _Use(Role.BUFFER if "_output" in name else None))
        stem, ending = _split_generated_name(name)
        label = labels[stem] + ending if stem in labels else ""
        layer = layer_of(labels[stem]) if label else layer
        position = first_uses.get(name) if position is None else position
        try:
            with parsing(file.name):
                entry = Entry(name or "unnamed", data(), role, layout, label, operation, layer=layer, position=position)
                items.append(_with_operator_layout(entry))
        except SourceError as error:
            items.append(file.without(name, error))
    by_name = {item.name: item for item in items if isinstance(item, Entry)}
    for node in computation:
        nodes.mark(node, by_name)
    yield from items
    for subgraph in subgraphs:
        yield from _graph(file, subgraph, depth + 1)


def _with_operator_layout(entry: Entry) -> Entry:
    shape = entry.content.shape or ()
    if entry.module in _RECURRENT and len(shape) == 3:
        entry.axes = AxisKind.OTHER, AxisKind.OUTPUT, AxisKind.INPUT
    elif entry.module == "ConvTranspose" and shape[1:2] != (1,):  # Only a depthwise one has its outputs first.
        entry.layout = Layout.IN_OUT
    elif entry.module == "Gather" and len(shape) == 2 and "float" in (entry.content.dtype or ""):
        entry.role, entry.module, entry.layout = Role.WEIGHT, "Embedding", Layout.OUT_IN
    return entry


def _uses(computation: list[Node]) -> dict[str, _Use]:
    uses: dict[str, _Use] = {}
    stored: dict[str, str] = {}  # What each value is a mere conversion of.
    transposed: set[str] = set()
    for position, node in enumerate(computation):
        if (
            node.operation in ("QuantizeLinear", "DequantizeLinear", "Cast", "Transpose")
            and node.inputs
            and node.outputs
        ):
            stored[node.outputs[0]] = stored.get(node.inputs[0], node.inputs[0])
            transposed.update(node.outputs[: (node.operation == "Transpose") != (node.inputs[0] in transposed)])
        elif node.operation == "Gather" and node.inputs and not node.numbers.get("axis"):
            uses.setdefault(stored.get(node.inputs[0], node.inputs[0]), _Use(operation="Gather", position=position))
        is_grouped = node.operation == "ConvTranspose" and node.numbers.get("group", 1) > 1
        is_transposed = bool(node.numbers.get("transB")) != (not transposed.isdisjoint(node.inputs[1:2]))
        layout = Layout.OUT_IN if is_transposed or is_grouped else _LAYOUTS.get(node.operation)
        roles = _INPUT_ROLES.get(node.operation, ())
        parameters = [(stored.get(name, name), role) for name, role in zip(node.inputs, roles, strict=False) if role]
        for name, role in parameters:
            # An exporter may number a node's parameters, so the node's weight names the layer of them all.
            uses[name] = _Use(
                role, layout, node.operation, layer_of(parameters[0][0].removesuffix("_quantized")), position
            )
    return uses


def _split_generated_name(name: str) -> tuple[str, str]:
    """Splits a name into the one that PyTorch's exporter generated, and the suffix that a quantiser added."""
    match = re.match(r"onnx::[A-Za-z]+_[0-9]+", name)
    return (match[0], name[match.end() :]) if match else ("", "")


def _labels(node_messages: list[Message], computation: list[Node]) -> Iterator[tuple[str, str]]:
    """The exporter names a node by its module's path, even where it numbers the node's parameters."""
    seen = set()
    for message, node in zip(node_messages, computation, strict=True):
        path = message.text(3).split("/")[1:-1]
        # Within a list of modules, the path has the list's name twice: layer1/layer1.0.
        module = ".".join(
            part for part, inner in zip(path, [*path[1:], ""], strict=False) if not inner.startswith(f"{part}.")
        )
        for name, role in zip(node.inputs, _INPUT_ROLES.get(node.operation, ())[:3], strict=False):
            if module and role and (stem := _split_generated_name(name)[0]) and (module, role) not in seen:
                seen.add((module, role))
                yield stem, f"{module}.{role.value}"


def _attribute_constants(file: File, name: str, attribute: Message, is_constant: bool = False) -> list[_Constant]:
    """Lists the tensors in a node's attribute. A plain list counts only if it is long or holds NaN."""
    constants: list[_Constant] = [
        *((name, partial(_sparse, file, tensor)) for field in (22, 23) for tensor in attribute.messages(field)),
        *((name, partial(_data, file, tensor)) for tensor in attribute.messages(10)),
    ]
    if 5 in attribute and (is_constant or attribute.text(1) != "value"):  # That one only fills a ConstantOfShape.
        constants.append((name, partial(_data, file, attribute.message(5))))
    lists: dict[int, Callable[[], Array]] = {
        2: lambda: np.array(attribute.real(2), np.float32),
        7: lambda: attribute.reals(7, "float32"),
    }
    if is_constant:
        lists |= {3: lambda: np.array(attribute.number(3)), 8: lambda: attribute.numbers(8)}
    for values in (read() for field, read in lists.items() if field in attribute):
        if is_constant or values.size >= _MIN_ATTRIBUTE_VALUES or (values.ndim and np.isnan(values).any()):
            constants.append((name, partial(InMemory, values, (file.blob,))))
    return constants


def _sparse(file: File, tensor: Message) -> Data:
    values, indices = _data(file, tensor.message(1)), _data(file, tensor.message(2))
    shape = checked_shape(file.name, tensor.numbers(3).tolist())
    if len(indices.shape) == 1:
        return Sparse(shape, values, lambda: np.unravel_index(indices.read(), shape))
    return Sparse(shape, values, lambda: tuple(indices.read().T))


def _data(file: File, tensor: Message) -> Data:
    code, shape = tensor.number(2), checked_shape(file.name, tensor.numbers(1).tolist())
    dtype = _DTYPES.get(code) or _FOUR_BITS.get(code)
    if code == _TEXT:
        raise NoNumbersError(f"{file.name} holds a tensor of text, which is left out.")
    if dtype is None:
        raise SourceError(f"{file.name} holds a tensor of the unknown type {code}. Save it as float32.")
    size = -(-math.prod(shape) // 2) if code in _FOUR_BITS else math.prod(shape) * item_size(dtype)
    blob, (offset, length) = file.blob, tensor.span(9)
    if tensor.number(14) == 1:
        where = {pair.text(1): pair.text(2) for pair in tensor.messages(13)}
        blob = file.sibling(where["location"]).blob
        offset = int(where.get("offset", 0))
        length = int(where.get("length", size))
    elif 9 not in tensor and size and code in _FOUR_BITS:  # Each number of the list holds a pair.
        return nibbles(Rebuilt((size,), "uint8", (blob,), lambda: _listed_values(file, tensor, "uint8")), shape, dtype)
    elif 9 not in tensor and size:
        return Rebuilt(shape, dtype, (blob,), lambda: _listed_values(file, tensor, dtype))
    if length != size:
        raise ValueError("a tensor's bytes don't fit its shape")
    data = (
        nibbles(Raw(blob, offset, (size,), "uint8"), shape, dtype)
        if code in _FOUR_BITS
        else Raw(blob, offset, shape, dtype)
    )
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


FORMAT = Format(
    as_file=Recogniser(matches, read), model_suffixes=(".onnx",), companions=((r"\.onnx[._]data$", ".onnx"),)
)
