"""Where in the user's code an operation is, and what it was given."""

import ast
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import torch

from tensorlib.recorder.copies import dense, quietly

_OURS = tuple(f"{Path(path).parent}{os.sep}" for path in (torch.__file__, Path(__file__).parent))
_LIBRARIES = tuple({f"{sysconfig.get_path(kind)}{os.sep}" for kind in ("stdlib", "purelib", "platlib")})
_TRACEBACK_LINE = re.compile(r'File "(.+)", line ([0-9]+)')
_NOT_TENSORS = ("self", "math", "np", "numpy", "wandb", "logger", "logging", "accelerator", "run")

Place = tuple[str, int]  # A file and a line.


@dataclass(frozen=True)
class Culprit:
    """The operation that made the first NaN or infinity."""

    operation: str
    direction: Literal["forward", "backward"]
    module: str | None  # None outside all modules, and empty in the model's own forward.
    source: str | None
    operands: list[dict[str, Any]]
    remark: str = ""


def stack_from(frame: FrameType | None, until: FrameType | None = None) -> Iterator[Place]:
    while frame is not None and frame is not until:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def in_traceback(lines: Sequence[str]) -> list[Place]:
    return [(found[1], int(found[2])) for line in reversed(lines) if (found := _TRACEBACK_LINE.search(line))]


def is_the_users(file: str) -> bool:
    return not file.startswith((*_OURS, *_LIBRARIES, "<frozen"))


def chosen_source(places: Iterable[Place]) -> str | None:
    """Of a stack from the inside out: the innermost line of the user's, or else of a library other than torch."""
    outside = [place for place in places if not place[0].startswith((*_OURS, "<frozen"))]
    return next((as_source(place) for place in [*(one for one in outside if is_the_users(one[0])), *outside]), None)


def as_source(place: Place) -> str:
    return f"{Path(place[0]).name}:{place[1]}"


def only_call_of(function: str, files: Iterable[str]) -> str | None:
    """The line that calls a function of this name, if these files have just one."""
    lines = set()
    for file in set(filter(is_the_users, files)):
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.walk(ast.parse(Path(file).read_bytes())):
                called = node.func if isinstance(node, ast.Call) else None
                if isinstance(called, ast.Attribute) and called.attr == function:
                    lines |= set() if ast.unparse(called.value) in _NOT_TENSORS else {(file, called.end_lineno or 0)}
    return as_source(lines.pop()) if len(lines) == 1 else None


def operand(tensor: torch.Tensor) -> dict[str, Any]:
    with quietly():
        values = dense(tensor).double()
        values = values[~values.isnan()]
        ends = {"min": float(values.min()), "max": float(values.max())} if values.numel() else {}
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), **ends}
