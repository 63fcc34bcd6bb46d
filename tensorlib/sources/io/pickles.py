"""Reads a pickle as a description. Nothing is imported or called, and large byte strings stay in the file."""

from __future__ import annotations

import io
import pickletools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from tensorlib.core.data import Data
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import CutShortError, SourceError
from tensorlib.core.meaning import Role
from tensorlib.sources.io import limits
from tensorlib.sources.io.arrays import Raw, Transposed, checked_shape, item_size
from tensorlib.sources.io.blobs import Blob, MemoryBlob, Part, blaming
from tensorlib.sources.io.trees import File

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LONG_STRINGS = {"BINBYTES": "<I", "BINBYTES8": "<Q", "BYTEARRAY8": "<Q", "BINSTRING": "<I", "BINUNICODE": "<I"}
_LONG_STRINGS |= {"BINUNICODE8": "<Q", "LONG4": "<I", "SHORT_BINBYTES": "<B"}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "STRING", "UNICODE"}
_LITERALS |= {"SHORT_BINSTRING", "SHORT_BINUNICODE", "NONE", *_LONG_STRINGS}
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MODULE_PARTS = {"_parameters": None, "_buffers": Role.BUFFER, "_modules": None}


@dataclass(slots=True, eq=False, repr=False)
class Stub:
    """What the pickle would have built: the name it would have called, and all it would have handed over."""

    name: str
    args: Any = ()
    state: Any = None
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def get(self, key: str) -> Any:
        return next((value for name, value in self.pairs if isinstance(name, str) and name == key), None)


def load(blob: Blob, stream: BinaryIO) -> tuple[Any, int]:
    """The next pickle of the stream, and how many operations it took."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def marked() -> list[Any]:
        start = marks.pop()
        values, stack[start:] = stack[start:], []
        return values

    for count in range(limits.PICKLE_OPERATIONS):
        name, argument = _next_operation(blob, stream)
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[argument])
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack[-int(name[-1]) :] = [tuple(stack[-int(name[-1]) :])]
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                stack.append(Stub("list", items=[] if name.startswith("EMPTY") else marked()))
            case "EMPTY_DICT" | "DICT":
                stack.append(Stub("dict", pairs=_paired(marked()) if name == "DICT" else []))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if name == "APPEND" else marked()
                stack[-1].items += items
            case "SETITEM" | "SETITEMS":
                items = [stack.pop(-2), stack.pop()] if name == "SETITEM" else marked()
                stack[-1].pairs += _paired(items)
            case "GLOBAL":
                stack.append(Stub(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack[-2:] = [Stub(".".join(stack[-2:]))]
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                called, args = stack[-3:-1] if name == "NEWOBJ_EX" else stack[-2:]
                stack[-3 if name == "NEWOBJ_EX" else -2 :] = [_called(called.name, args)]
            case "INST":
                stack.append(Stub(argument.replace(" ", "."), tuple(marked())))
            case "OBJ":
                called, *args = marked()
                stack.append(Stub(called.name, tuple(args)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(Stub("persistent", stack.pop()))
            case "POP":
                (marks if marks and marks[-1] == len(stack) else stack).pop()
            case "POP_MARK":
                marked()
            case "DUP":
                stack.append(stack[-1])
            case "STOP":
                return stack.pop(), count
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError(f"its pickle uses {name}, which needs the program that wrote it")
    raise SourceError(
        f"{blob.name} is past the limit of {limits.PICKLE_OPERATIONS:,} pickle operations. Save arrays, not lists."
    )


def _next_operation(blob: Blob, stream: BinaryIO) -> tuple[str, Any]:
    code = stream.read(1)
    if not code:
        raise CutShortError(f"{blob.name} is cut short, inside its pickle. Wait until it is written, or copy it again.")
    opcode = _OPCODES[code]
    if opcode.name not in _LONG_STRINGS:
        return opcode.name, opcode.arg.reader(stream) if opcode.arg else None
    prefix = struct.Struct(_LONG_STRINGS[opcode.name])
    (length,) = prefix.unpack(stream.read(prefix.size))
    blob.need(stream.tell(), length)
    if "UNICODE" in opcode.name:
        return opcode.name, stream.read(length).decode("utf-8", "surrogatepass")
    part = Part(blob, blob.name, stream.tell(), length)
    stream.seek(length, io.SEEK_CUR)
    return opcode.name, part


def _paired(flat: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _called(name: str, args: Any) -> Any:
    if name == "_codecs.encode":  # Protocol 2 keeps bytes as latin-1 text.
        return args[0].encode("latin-1")
    if name == "collections.OrderedDict" and args:  # Python 2 passes the items.
        return Stub(name, pairs=[(key, value) for key, value in map(sequence, sequence(args[0]))])
    return Stub(name, args)


def sequence(value: Any) -> list[Any]:
    """The items of a list, a tuple or a torch.Size."""
    return list(value) if isinstance(value, tuple) else value.items or (list(value.args[0]) if value.args else [])


Rebuild = Callable[[Stub], Entry | None]  # Makes a nameless entry of a stub that is a tensor.


def entries(file: File, root: Any, operations: int, rebuild: Rebuild = lambda stub: None) -> Iterator[Entry | Skipped]:
    """The arrays in a loaded pickle. Keys are joined with slashes, and a module's attributes with dots."""
    # Shared objects are visited once for each path to them, which a small file could make endless.
    visits_left = 20 * operations + 1000
    enclosing: set[int] = set()

    def walk(value: Any, name: str, role: Role | None, module: str) -> Iterator[Entry | Skipped]:
        nonlocal visits_left
        visits_left -= 1
        if visits_left < 0:
            raise SourceError(f"{file.name} is past the limit on repeated references. Save a plain dict of arrays.")
        if not isinstance(value, Stub | tuple) or id(value) in enclosing:
            return
        limits.check(file.name, "nesting", len(enclosing), limits.NESTING)
        if isinstance(value, Stub) and value.name not in ("dict", "list"):
            try:
                with blaming(file.name):
                    entry = rebuild(value) or _numpy_entry(file.blob, value)
            except SourceError as error:
                yield file.without(name or "its array", error)
                return
            if entry:
                entry.name, entry.role, entry.module = name, role, module
                yield entry
                return
        enclosing.add(id(value))
        for separator, key, child, child_role, child_module in _children(value):
            yield from walk(child, f"{name}{separator}{key}" if name and key else name or key, child_role, child_module)
        enclosing.discard(id(value))

    return iter(list(walk(root, "", None, "")))  # Whole or not at all, where a limit is passed.


def _children(value: Stub | tuple[Any, ...]) -> Iterator[tuple[str, str, Any, Role | None, str]]:
    if isinstance(value, tuple):
        value = Stub("list", items=list(value))
    if value.short_name == "_reconstruct" and isinstance(value.state, tuple):  # An array of objects.
        items = value.state[-1].items
        value = Stub("dict", pairs=[("", items[0])]) if value.state[1] == () else Stub("list", items=items)
    for key, child in [*value.pairs, *enumerate(value.items or (value.args if isinstance(value.args, tuple) else ()))]:
        yield "/", str(key) if isinstance(key, str | int | float) else "key", child, None, ""
    state = value.state
    if isinstance(state, tuple):
        yield "/", "", state, None, ""
    if not isinstance(state, Stub) or value.name == "collections.OrderedDict":
        return
    if isinstance(state.get("_modules"), Stub):
        for part, role in _MODULE_PARTS.items():
            for key, child in getattr(state.get(part), "pairs", []):
                yield ".", str(key) if isinstance(key, str) else "key", child, role, value.short_name
        return
    scripted = value.name.startswith("__torch__")
    for key, child in state.pairs:
        if isinstance(key, str):
            yield "." if scripted else "/", key, child, None, value.short_name if scripted else ""


def _numpy_entry(blob: Blob, stub: Stub) -> Entry | None:
    if not stub.name.startswith("numpy."):
        return None
    if stub.short_name == "_reconstruct":
        shape, described, fortran, content = stub.state[-4:]
    elif stub.short_name == "_frombuffer":
        content, described, shape, order = stub.args[:4]
        fortran = order == "F"
        if order not in "CF":
            raise SourceError(f"{blob.name} holds an array with shuffled axes. Save np.ascontiguousarray of it.")
    elif stub.short_name == "scalar":
        (described, content), shape, fortran = stub.args, (), False
    else:
        return None
    kind = described.args[0]
    dtype = kind.short_name if isinstance(kind, Stub) else np.dtype(str(kind)[:8]).name  # ml_dtypes gives a class.
    if not dtype.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        return None
    shape = checked_shape(blob.name, shape)
    if not isinstance(content, Blob):
        content = MemoryBlob(blob.name, content.encode("latin-1") if isinstance(content, str) else content, blob.stamp)
        content.durable = blob.durable
    data: Data = Raw(content, 0, shape[::-1] if fortran else shape, dtype, described.state[1] == ">")
    if data.size * item_size(dtype) != content.size:
        raise ValueError("an array's bytes don't fit its shape")
    return Entry("", Transposed(data, tuple(reversed(range(len(shape))))) if fortran else data)
