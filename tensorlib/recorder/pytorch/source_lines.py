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
from typing import NamedTuple

import torch
from torch import nn

OURS = f"{Path(__file__).parents[2]}{os.sep}"
_MACHINERY = (OURS, f"{Path(torch.__file__).parent}{os.sep}", "<frozen")
_LIBRARIES = tuple({f"{sysconfig.get_path(kind)}{os.sep}" for kind in ("stdlib", "purelib", "platlib")})
_MOST_LINES = 16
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


class Site(NamedTuple):
    """The places in the code that lead to a call."""

    lines: tuple[Line, ...]
    columns: tuple[int | None, ...]  # They tell two calls on one line apart.


def site_of(frame: FrameType | None) -> Site:
    lines: list[Line] = []
    columns: list[int | None] = []
    while frame is not None and len(lines) < _MOST_LINES:
        if not (file := frame.f_code.co_filename).startswith(_MACHINERY):
            lines.append((file, frame.f_lineno))
            columns.append(_column(frame.f_code, frame.f_lasti) if is_the_users(file) else None)
        frame = frame.f_back
    return Site(tuple(lines), tuple(columns))


def direct_forward(part: nn.Module) -> tuple[nn.Module, FrameType] | None:
    """Find the `model.forward(x)` that is calling a part of that model. No hook tells of such a call."""
    found, frame = None, sys._getframe(1)
    while caller := frame.f_back:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            if caller.f_code.co_filename == nn.modules.module.__file__:
                break
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(owner, nn.Module) and owner is not part and any(part is inner for inner in owner.modules()):
                found = owner, caller
        frame = caller
    return found


@lru_cache(maxsize=256)
def _column(code: CodeType, offset: int) -> int | None:
    return next(islice(code.co_positions(), offset // 2, None))[2]


def caller_drops_the_result() -> bool:
    """Return whether the user's line that called torch is a bare statement. A container may be run for its hooks."""
    return _call_is_followed_by("POP_TOP")


def caller_compares_the_result() -> bool:
    """Return whether the user's call of torch is the right side of an equation, as in `a.item() == b.item()`."""
    return _call_is_followed_by("COMPARE_OP", "==")


def _call_is_followed_by(operation: str, argument: str | None = None) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_MACHINERY):
        if frame.f_code.co_filename.endswith(("container.py", "transformer.py")):
            return False
        frame = frame.f_back
    if frame is None or not is_the_users(frame.f_code.co_filename):
        return False
    return frame.f_lasti in _calls_before(frame.f_code, operation, argument)


@lru_cache(maxsize=256)
def _calls_before(code: CodeType, operation: str, argument: str | None) -> frozenset[int]:
    return frozenset(
        offset
        for call, after in pairwise(dis.get_instructions(code))
        if call.opname.startswith("CALL") and (after.opname, after.argval) == (operation, argument)
        for offset in range(call.offset, after.offset)
    )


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
