"""Exports fuse a batch norm into the layer before it. Doing the same lets the original be compared with them."""

import re
from dataclasses import dataclass, replace

import numpy as np

from tensorlib.analysis.compare.aligning import sample_of, sampled_indices
from tensorlib.analysis.compare.difference import orders
from tensorlib.core.data import Array, Data
from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import Role
from tensorlib.core.tensor import Tensor
from tensorlib.reduce.passes import as_float
from tensorlib.semantics.axes import channel_axis
from tensorlib.semantics.network import bias_of, network_of, variance_after
from tensorlib.sources.io.arrays import Held
from tensorlib.sources.quantised.arithmetic import affine, spread_over

_EPSILONS = (1e-5, 1e-3, 1e-4, 2e-5, 1.001e-5, 1e-6)  # A state dict doesn't keep it. These are the usual ones.


@dataclass(frozen=True)
class Folded:
    weight: Tensor
    bias: Tensor
    used: set[str]  # The names of the tensors that went into the two.


def folded(weight: Tensor, partner: Tensor) -> Folded | None:
    """None unless a batch norm follows the weight, and fusing it brings the weight nearer to its partner."""
    if not (weight.role is Role.WEIGHT and weight.is_matrix and partner.is_matrix):
        return None
    axis = channel_axis(weight)
    variance = variance_after(weight, weight.shape[axis])
    if variance is None or sorted(weight.shape) != sorted(partner.shape):
        return None
    network = network_of(weight)
    norm = network.layer_of(variance.name)
    mean_name = re.sub(r"var(iance)?(?!.*var)", "mean", variance.name)
    parts = [variance, *map(weight.beside, (mean_name, next(iter(norm.weights), None), norm.bias)), bias_of(weight)]
    if parts[1] is None or any(part and part.shape != variance.shape for part in parts):
        return None
    try:
        spread, mean, gamma, beta, bias = (
            as_float(part.data.read()).astype(np.float64) if part else np.full(variance.shape, missing)
            for part, missing in zip(parts, (1.0, 0.0, 1.0, 0.0, 0.0), strict=True)
        )
    except TensorlibError:
        return None
    with np.errstate(all="ignore"):
        scales = [np.ones_like(gamma), *(gamma / np.sqrt(spread + epsilon) for epsilon in _EPSILONS)]
        best = int(np.argmin(_distances(weight, partner, axis, scales)))
        shift = beta + (bias - mean) * scales[best]
    if not best:
        return None
    files = tuple(dict.fromkeys(file for part in (weight, *parts) if part for file in part.files))
    how = f"fused with {norm.name} at epsilon {_EPSILONS[best - 1]:g}"
    fused = affine(weight.data, spread_over(weight.shape, Held(scales[best], files), axis))
    counter = re.sub("running_var$", "num_batches_tracked", variance.name)
    return Folded(
        _with(weight, fused, how),
        _with(parts[3] or parts[1], Held(shift.astype(np.float32), files), f"the bias of {weight.name} {how}"),
        {counter, *(part.name for part in parts if part)},
    )


def _with(tensor: Tensor, content: Data, how: str) -> Tensor:
    return replace(tensor, entry=replace(tensor.entry, content=content, derived=how))


def _distances(weight: Tensor, partner: Tensor, axis: int, scales: list[Array]) -> list[float]:
    ours, theirs, indices = sample_of(weight), sample_of(partner), sampled_indices(weight)[axis]
    layouts = [theirs] if weight.shape == partner.shape else []
    layouts += [theirs.transpose(axes) for axes in orders(weight.shape, partner.shape)]
    along = [-1 if at == axis else 1 for at in range(ours.ndim)]
    return [
        min(
            float(np.nan_to_num(np.linalg.norm(ours * scale[indices].reshape(along) - one), nan=np.inf))
            for one in layouts
        )
        for scale in scales
    ]
