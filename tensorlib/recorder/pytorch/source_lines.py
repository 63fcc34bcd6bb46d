"""Finds the line of the user's code that an operation comes from."""

import ast
import dis
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from types import CodeType, FrameType

import torch

OURS = f"{Path(__file__).parents[2]}{os.sep}"
_MACHINERY = (OURS, f"{Path(torch.__file__).parent}{os.sep}", "<frozen")
_LIBRARIES = tuple({f"{sysconfig.get_path(kind)}{os.sep}" for kind in ("stdlib", "purelib", "platlib")})
_NOT_TENSORS = ("self", "math", "np", "numpy", "wandb", "logger", "logging", "accelerator", "run")
_LENGTH_LIMIT = re.compile(r"max_?(\w+_)?len(gth)?|cutoff_len|block_size", re.IGNORECASE)

Line = tuple[str, int]  # A file and a line's number.

# The user's lines that have been named as sources, or None where two files of one name share that.
cited: dict[str, Line | None] = {}


def stack(until: int | None = None) -> Iterator[Line]:
    """Yield the running lines outside torch and this package, innermost first, up to the frame with id `until`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != until:
        if not frame.f_code.co_filename.startswith(_MACHINERY):
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def columns(most: int) -> tuple[int | None, ...]:
    """Return where in the user's running lines each call begins, which tells two calls on one line apart."""
    found: list[int | None] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(found) < most:
        if is_the_users(frame.f_code.co_filename):
            found.append(_column(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


@lru_cache(maxsize=256)
def _column(code: CodeType, offset: int) -> int | None:
    return next(islice(code.co_positions(), offset // 2, None))[2]


def caller_drops_the_result() -> bool:
    """Return whether the user's line that called torch is a bare statement. A container may be run for its hooks."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_MACHINERY):
        if frame.f_code.co_filename.endswith(("container.py", "transformer.py")):
            return False
        frame = frame.f_back
    if frame is None or not is_the_users(frame.f_code.co_filename):
        return False
    return frame.f_lasti in _bare_calls(frame.f_code)


@lru_cache(maxsize=256)
def _bare_calls(code: CodeType) -> frozenset[int]:
    pairs = pairwise(dis.get_instructions(code))
    calls = ((call, after) for call, after in pairs if call.opname.startswith("CALL") and after.opname == "POP_TOP")
    return frozenset(offset for call, after in calls for offset in range(call.offset, after.offset))


def is_torch_or_ours(file: str) -> bool:
    return file.startswith(_MACHINERY)


@lru_cache(maxsize=4096)
def is_the_users(file: str) -> bool:
    return not file.startswith((*_MACHINERY, *_LIBRARIES)) and "-packages" not in file


def chosen_source(lines: Iterable[Line]) -> str | None:
    """Return the innermost line of user code, or else of a library."""
    innermost = None
    for line in lines:
        if is_the_users(line[0]):
            return _as_source(line)
        innermost = innermost or line
    return _as_source(innermost) if innermost else None


def calling_line() -> str | None:
    return chosen_source(stack())


def _as_source(line: Line) -> str:
    source = f"{os.path.basename(line[0])}:{line[1]}"  # noqa: PTH119 (it is called for every traced operation)
    if is_the_users(line[0]) and cited.setdefault(source, line) != line:
        cited[source] = None
    return source


def only_call_of(function: str, files: Iterable[str]) -> str | None:
    """Return the line that calls a function of this name, if the files have exactly one."""
    lines = {
        (file, node.func.end_lineno or 0)
        for file, node in _syntax_of(files)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == function
        if ast.unparse(node.func.value) not in _NOT_TENSORS
    }
    return _as_source(lines.pop()) if len(lines) == 1 else None


def length_limits(files: Iterable[str]) -> dict[int, str]:
    """Return the lines that set something like `max_length`, by its value. One that isn't written out has 0."""
    limits: dict[int, Line] = {}
    for file, node in _syntax_of(files):
        match node:
            case ast.keyword(arg=str(name), value=value) | ast.Assign(targets=[ast.Name(id=name)], value=value):
                if _LENGTH_LIMIT.fullmatch(name):
                    length = value.value if isinstance(value, ast.Constant) else 0
                    limits.setdefault(length if isinstance(length, int) else 0, (file, node.lineno))
    return {length: _as_source(line) for length, line in limits.items()}


def _syntax_of(files: Iterable[str]) -> Iterator[tuple[str, ast.AST]]:
    for file in sorted(set(filter(is_the_users, files))):
        with suppress(OSError, SyntaxError, ValueError):
            yield from ((file, node) for node in ast.walk(ast.parse(Path(file).read_bytes())))
