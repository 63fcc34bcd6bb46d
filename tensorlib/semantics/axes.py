"""What each axis of a tensor is. Pages, rules and exports all ask here, so one correction reaches them all."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from tensorlib.core.roles_and_axes import AxisKind, Layout, Role
from tensorlib.core.tensor import Tensor
from tensorlib.semantics import activation_axes, kernel_axes
from tensorlib.semantics.names import words_of
from tensorlib.semantics.network import Network, layer_name, network_of

_SPACE = kernel_axes.spatial(3)
_PROJECTION = re.compile(r"[qkv](_proj|_lin)?|query|key|value|c_attn|qkv(_proj)?")


class Basis(StrEnum):
    USER = "as you set them"
    FILE = "stated by the file"
    GUESS = "guessed"


@dataclass(frozen=True)
class Axes:
    kinds: tuple[AxisKind, ...]
    basis: Basis

    def find(self, *kinds: AxisKind) -> int | None:
        """Returns the axis of the first of these kinds that is present."""
        return next((self.kinds.index(kind) for kind in kinds if kind in self.kinds), None)

    @property
    def named_channel(self) -> int | None:
        return self.find(AxisKind.OUTPUT, AxisKind.CHANNEL, AxisKind.CLASS, AxisKind.HEAD)

    @property
    def channel(self) -> int:
        """Returns the channel axis, or the last axis if there is none."""
        return max(len(self.kinds) - 1, 0) if self.named_channel is None else self.named_channel

    def with_kind(self, axis: int, kind: AxisKind) -> tuple[AxisKind, ...]:
        """Returns the kinds with one axis changed, swapping if another had that kind. Spatial axes keep their order."""
        kinds = list(self.kinds)
        if kind in kinds and kind is not AxisKind.OTHER:
            kinds[kinds.index(kind)] = kinds[axis]
        kinds[axis] = kind
        space = [axis_kind for axis_kind in self.kinds if axis_kind in _SPACE]
        positions = [index for index, axis_kind in enumerate(kinds) if axis_kind in _SPACE]
        for position, spatial_kind in (
            zip(positions, space, strict=True) if kind not in _SPACE and len(positions) == len(space) else ()
        ):
            kinds[position] = spatial_kind
        return tuple(kinds)

    def __str__(self) -> str:
        return f"{', '.join(self.kinds)} ({self.basis})" if self.kinds else ""


def axes_of(tensor: Tensor) -> Axes:
    """Returns a tensor's axes as set by the user, else as stated by the source, else as guessed."""
    return _all_axes(network_of(tensor))[tensor.name]


def channel_axis(tensor: Tensor) -> int:
    return axes_of(tensor).channel


def fan_out_and_in(weight: Tensor) -> tuple[int, int]:
    channels = weight.shape[channel_axis(weight)]
    return channels, math.prod(weight.shape) // channels


def is_depthwise(weight: Tensor) -> bool:
    if len(weight.shape) < 3:
        return False
    if weight.entry.layout is Layout.LAST_DEPTHWISE:
        return True
    has_one_input = axes_of(weight).kinds[:2] == (AxisKind.OUTPUT, AxisKind.INPUT) and weight.shape[1] == 1
    return has_one_input and weight.name not in _greyscale_input_convolutions(network_of(weight))


@lru_cache(maxsize=16)
def _greyscale_input_convolutions(network: Network) -> set[str | None]:
    """The first convolution on pictures of one channel has the shape of a depthwise one."""
    headers = network.headers.values()
    ranks = {len(header.shape) for header in headers if header.role is Role.INPUT and header.shape[1:2] == (1,)}
    return {next((h.name for h in headers if h.role is Role.WEIGHT and len(h.shape) == rank), None) for rank in ranks}


@lru_cache(maxsize=16)
def _all_axes(network: Network) -> dict[str, Axes]:
    layouts = kernel_axes.guess_layouts(network)
    known: dict[str, Axes] = {}
    for name, header in network.headers.items():
        if header.corrected_axes:
            known[name] = Axes(header.corrected_axes, Basis.USER)
        elif header.stated_axes and len(header.stated_axes) == len(header.shape):
            known[name] = Axes(header.stated_axes, Basis.FILE)
        elif name in layouts:
            basis = Basis.FILE if header.layout else Basis.GUESS
            known[name] = Axes(kernel_axes.kinds_in(layouts[name], len(header.shape)), basis)
        elif kinds := activation_axes.stated_by_module(header):
            known[name] = Axes(kinds, Basis.FILE)
    guessed = activation_axes.guess(network, {name: axes.kinds for name, axes in known.items()})
    return {name: Axes(kinds, Basis.GUESS) for name, kinds in guessed.items()} | known


def is_a_spectrogram(tensor: Tensor) -> bool:
    is_named = re.search(
        r"\b(mels?|logmel|spec|spectrograms?|melspec|fbanks?|stft|input features)\b", words_of(tensor.label)
    )
    return bool(is_named) and not tensor.role.is_parameter_shaped and 2 <= len(tensor.shape) <= 4


def head_size(tensor: Tensor) -> int:
    """Returns the head size of a query, key or value projection, and 0 for any other layer."""
    network, layer = network_of(tensor), layer_name(tensor)
    parent, _, leaf = layer.rpartition(".")
    if not _PROJECTION.fullmatch(leaf):
        return 0
    weights = (network.headers.get(f"attention/{name}") for name in (parent, layer))
    heads = next((header.shape[1] for header in weights if header and len(header.shape) == 4), network.facts.heads)
    queries = (network.layers.get(f"{parent}.{name}") for name in ("q_proj", "query", "q_lin", "q"))
    output = next((query.output for query in queries if query and query.output), None)
    width = network.headers[output].shape[-1] if output else network.facts.width or tensor.shape[-1] // 3
    size = width // heads if heads and width % heads == 0 else 0
    return size if size and tensor.shape[-1] % size == 0 else 0
