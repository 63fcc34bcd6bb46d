"""The values that every layer shares. Imports nothing of ours."""

from __future__ import annotations

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Reader: TypeAlias = Callable[[int, int], Array]  # The values from start to stop, flat and in C order.
Progress: TypeAlias = Callable[[int, int], None]  # Told how much is done, and of how much.

TASKS = ("classification", "segmentation", "depth", "image")


class TensorlibError(Exception):
    """Base of every error that a user can cause. Its message is fit to show."""


class SourceError(TensorlibError):
    """A file, or a tensor in it, can't be read."""


class CutShortError(SourceError):
    """A file ends early, perhaps because it is still being written."""


def no_progress(done: int, total: int) -> None:
    """The `Progress` of a caller who doesn't watch."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TensorlibError(
            f"{purpose} needs the package {module.partition('.')[0]}. "
            f"Install it with: pip install 'tensorloupe[{extra}]'"
        ) from error


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype of that name. ml_dtypes is slow to import, so it waits until one of its types is met."""
    if name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def is_whole(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


class Role(StrEnum):
    WEIGHT = "weight"
    BIAS = "bias"
    BUFFER = "buffer"
    GRADIENT = "gradient"
    ACTIVATION = "activation"
    INPUT = "input"
    TARGET = "target"
    PREDICTION = "prediction"
    LOSS = "loss"
    OPTIMIZER = "optimizer state"
    UNKNOWN = "unknown"


class Layout(StrEnum):
    """The order of a kernel's axes."""

    OUT_IN = "out, in, …"  # PyTorch convolutions and linear layers.
    IN_OUT = "in, out, …"  # PyTorch transposed convolutions, GPT-2's Conv1D, ONNX MatMul.
    LAST_IN_OUT = "…, in, out"  # Keras, TensorFlow and Flax.
    LAST_OUT_IN = "…, out, in"  # Keras transposed convolutions.
    LAST_DEPTHWISE = "…, channel, multiplier"  # Keras depthwise convolutions.


class Origin(Protocol):
    """A file as it was when it was listed."""

    name: str
    stamp: str  # Changes whenever the content may have.
    durable: bool  # Whether what is computed from it may be kept on disk.
    slow: bool  # Remote or compressed: best read in order, in large pieces.


class Data(ABC):
    """One tensor's values, not yet read."""

    __slots__ = ("dtype", "files", "shape")

    def __init__(self, shape: Shape, dtype: str, files: tuple[Origin, ...]) -> None:
        self.shape = shape
        self.dtype = dtype
        self.files = files

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def open(self) -> AbstractContextManager[Reader]:
        """A reader that several threads may share."""

    def as_stored(self) -> tuple[Data, Shape]:
        """The same values in the order they lie in, and where each of our axes is in that."""
        return self, tuple(range(len(self.shape)))

    def read(self) -> Array:
        with self.open() as values:
            return values(0, self.size).reshape(self.shape)


@dataclass(frozen=True, slots=True)
class Saved:
    """What a file keeps of a tensor whose values it doesn't keep."""

    origin: Origin
    shape: Shape | None = None
    dtype: str | None = None
    figures: Mapping[str, float] = field(default_factory=dict)  # min, max, mean, std, abs_mean, l2, count, nan…
    edges: tuple[float, ...] = ()
    counts: tuple[float, ...] = ()


@dataclass(slots=True)
class Entry:
    """A tensor as a source lists it, with whatever the source knows about it."""

    name: str  # Empty for a file's lone array.
    content: Data | Saved
    role: Role | None = None
    layout: Layout | None = None
    label: str = ""  # A more readable name.
    module: str = ""  # The type of the layer it belongs to.
    note: str = ""  # What was assumed or converted in reading it.
    step: int | None = None  # Only where a file holds several steps.
    collections: tuple[str, ...] = ()
    owner: str = ""  # The model's class, where the source puts it before the names of parameters.
    labels: str = ""  # The file that labels its rows.


@dataclass(frozen=True, slots=True)
class Skipped:
    """Something that could not be read."""

    path: str
    reason: str
    cut_at: float | None = field(default=None, repr=False)  # When a file that ends early was last written.


@dataclass(frozen=True, slots=True)
class TensorRef:
    """The address of one tensor at one step, as its file was at the time."""

    name: str
    step: int | None
    mode: str | None
    worker: str | None
    stamp: str


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What is known about a tensor without reading its values. None where the source didn't keep it."""

    name: str
    shape: Shape | None
    dtype: str | None
    role: Role


_NO_NUMBERS = np.zeros(0, np.int64)


def _no_numbers() -> Array:
    return _NO_NUMBERS


@dataclass(frozen=True, slots=True, eq=False)
class Summary:
    """Statistics of every value of a tensor. Min, max, mean, std and the histogram cover the finite ones."""

    count: int
    nan: int
    posinf: int
    neginf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    counts: Array = field(default_factory=_no_numbers, repr=False)
    edges: Array = field(default_factory=_no_numbers, repr=False)
    mean_abs: float | None = field(default=None, repr=False)
    norm: float | None = field(default=None, repr=False)
    whole: bool = field(default=False, repr=False)  # Of an integer type.
    counted: bool = field(default=True, repr=False)  # False where a file kept figures but not these counts.
    # How many values share each pattern of 16 leading float64 bits: a histogram on edges that never move.
    sketch_keys: Array = field(default_factory=_no_numbers, repr=False)
    sketch_counts: Array = field(default_factory=_no_numbers, repr=False)

    def bare(self) -> Summary:
        """Without the histograms."""
        nothing = _no_numbers()
        return replace(self, counts=nothing, edges=nothing, sketch_keys=nothing, sketch_counts=nothing)

    @property
    def non_finite(self) -> int:
        return self.nan + self.posinf + self.neginf

    @property
    def finite(self) -> int:
        return self.count - self.non_finite

    @property
    def max_abs(self) -> float | None:
        return None if self.min is None or self.max is None else max(abs(self.min), abs(self.max))


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is wrong, or worth knowing."""

    rule: str
    severity: str  # "error", "warning" or "note".
    name: str
    step: int | None
    channels: list[int]
    message: str
    cause: int | None = None  # The index of the finding that explains this one.
    advice: str = ""
    mode: str | None = None
    worker: str | None = None


@dataclass(frozen=True, slots=True)
class Pair:
    """How two tensors differ. The figures cover the places where both are finite."""

    name: str
    other_name: str
    step: int | None
    close: bool
    max_abs: float | None = None
    cosine: float | None = None
    sqnr_db: float | None = None  # None where there is no error at all, or no signal.
    max_abs_at: list[int] | None = None
    max_rel: float | None = None
    max_rel_at: list[int] | None = None
    non_finite_in_a: int = 0  # NaN or infinity that the other side doesn't have in the same place.
    non_finite_in_b: int = 0
    axes: list[int] | None = None  # The transposition of B under which it was compared.
    note: str = ""
    other_step: int | None = None
    mode: str | None = None
    worker: str | None = None


@dataclass(frozen=True, slots=True)
class Comparison:
    """Where two runs part. Pairs are in order of step, and then of computation."""

    first_divergence: str | None
    pairs: list[Pair]
    only_in_a: list[str]
    only_in_b: list[str]
    skipped: list[Skipped] = field(default_factory=list)
    steps_only_in_a: list[int] = field(default_factory=list)
    steps_only_in_b: list[int] = field(default_factory=list)
