"""Detects layer outputs that are dead, saturated or zero."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tensorlib.core.data import Array, is_integer
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import NotJudged, RuleKind, merged, rule, since, tensor_finding
from tensorlib.health.tensor_statistics import Series, lasting
from tensorlib.reduce import reductions
from tensorlib.semantics import names
from tensorlib.semantics.axes import channel_axis

ACTIVE_SHARE = Threshold("active_share", 0.01)
DEAD_UNITS_SHARE = Threshold("dead_units_share", 0.5)
SATURATION_MARGIN = Threshold("saturation_margin", 0.01)
SATURATED_SHARE = Threshold("saturated_share", 0.5)

# In a few samples a healthy unit can be silent by chance, so steps are pooled to reach this many values of each.
_ENOUGH_VALUES, _LEAST_VALUES = 32, 12
_VALUES_PER_ZERO = 10  # A ReLU's output has at least one zero in this many values.
_NEAR_ONE = 0.9  # A tanh or sigmoid is recognised by values this close to its bounds.
_NEAR_ZERO = 0.1
_SOFTMAX_TOLERANCE = 1e-3


def _function_of(evidence: Evidence, series: Series) -> str:
    """Guess the activation function from the layer's type, else its name, else its values."""
    tensor, summary = series[-1], evidence[series[-1]]
    if named := names.activation_function_of(tensor):
        return "" if is_integer(tensor.dtype) else named
    if is_integer(tensor.dtype) or summary.min is None or summary.max is None:
        return ""
    if summary.min == 0 and summary.zeros > summary.count / _VALUES_PER_ZERO:
        return "relu" if any(evidence[tensor].max not in (0, 1) for tensor in series) else ""
    if -1 <= summary.min < -_NEAR_ONE and _NEAR_ONE < summary.max <= 1:
        return "tanh"
    sums_to_one = any(math.isclose((summary.mean or 0) * size, 1, rel_tol=_SOFTMAX_TOLERANCE) for size in tensor.shape)
    return "sigmoid" if 0 <= summary.min < _NEAR_ZERO and _NEAR_ONE < summary.max <= 1 and not sums_to_one else ""


def _outputs_of(evidence: Evidence, *functions: str) -> list[Series]:
    kept = (
        [tensor for tensor in series if tensor.has_values and tensor.data.size and tensor.shape]
        for series in evidence.series(Role.ACTIVATION)
    )
    return [series for series in kept if series and _function_of(evidence, series) in functions]


@rule(
    "dead-units",
    RuleKind.MECHANISM,
    "most units of a layer are dead",
    signal="dead_share",
    advice="Their inputs are always negative. Look at the layer's bias and at the size of its inputs; "
    "normalisation or a leaky activation keeps them alive.",
    proof=proofs.by_silent_channels,
    thresholds=(DEAD_UNITS_SHARE, ACTIVE_SHARE),
)
def dead_units(evidence: Evidence) -> Iterator[Measurement | NotJudged]:
    """Measure the share of a ReLU's channels that are almost never active.

    Most of a ReLU's channels are hardly ever active at the end. If one save has fewer than 32 values for each channel,
    the last few saves are taken together. It needs layer outputs.
    """
    limits = evidence.limits
    for series in evidence.needs(_outputs_of(evidence, "relu"), "the outputs of a ReLU"):
        last = series[-1]
        channels = last.shape[channel_axis(last)]
        series = [tensor for tensor in series if tensor.shape[channel_axis(tensor)] == channels]
        per_channel = last.data.size // channels
        pooled = series[-math.ceil(_ENOUGH_VALUES / per_channel) :]
        if per_channel * len(pooled) < _LEAST_VALUES:
            yield NotJudged(f"Dead units of {last.label} (too few samples)")
            continue
        dead = _silent(pooled, limits[ACTIVE_SHARE])
        if dead.mean() > limits[DEAD_UNITS_SHARE]:
            tail = lasting(
                series, lambda tensor: _silent([tensor], limits[ACTIVE_SHARE]).mean() > limits[DEAD_UNITS_SHARE]
            )
            first = (tail or [last])[0]
            message = (
                f"{dead.sum():,} of {channels:,} channels of {last.label} are active on under "
                f"{limits[ACTIVE_SHARE]:.0%} "
                f"of samples and positions{since(first)} (limit {limits[DEAD_UNITS_SHARE]:.0%} of channels)."
            )
            finding = tensor_finding("warning", first, message, np.flatnonzero(dead).tolist())
            yield Measurement(dead.mean(), finding)


def _silent(tensors: Series, active_share: float) -> Array:
    return np.asarray(
        1 - np.mean([reductions.channels(tensor, channel_axis(tensor)).sparsity for tensor in tensors], axis=0)
        < active_share
    )


@rule(
    "saturated",
    RuleKind.MECHANISM,
    "a layer is saturated",
    signal="saturated_share",
    advice="Its inputs are too large, so little gradient passes. Initialise smaller, or normalise before it.",
    proof=proofs.by("histogram"),
    thresholds=(SATURATED_SHARE, SATURATION_MARGIN),
)
def saturated(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of a tanh's or sigmoid's outputs that lie at its bounds.

    Most outputs of a tanh or sigmoid are at its bounds. A model's final sigmoid doesn't count. It needs layer outputs.
    """
    limits = evidence.limits
    # A final sigmoid is meant to be confident.
    prediction_shapes = {series[-1].shape[1:] for series in evidence.series(Role.PREDICTION)}
    activations = [series[-1].name for series in evidence.series(Role.ACTIVATION)]
    for series in evidence.needs(_outputs_of(evidence, "tanh", "sigmoid"), "the outputs of a tanh or a sigmoid"):
        # Only the blocks that hold the last layer end after it.
        name = series[-1].name
        is_last = all(name.startswith(f"{later}.") for later in activations[activations.index(name) + 1 :])
        if is_last and series[-1].shape[1:] in prediction_shapes:
            continue
        low = -1 if _function_of(evidence, series) == "tanh" else 0
        share = partial(_share_outside, (low + limits[SATURATION_MARGIN], 1 - limits[SATURATION_MARGIN]))
        if tail := lasting(series, partial(_exceeds, share, limits[SATURATED_SHARE])):
            message = (
                f"{share(series[-1]):.0%} of {series[-1].label} is within {limits[SATURATION_MARGIN]:.0%} of its bounds"
                f"{since(tail[0])} (limit {limits[SATURATED_SHARE]:.0%})."
            )
            finding = tensor_finding("warning", tail[0], message)
            yield Measurement(share(series[-1]), finding)


def _exceeds(measure: Callable[[Tensor], float], limit: float, tensor: Tensor) -> bool:
    return measure(tensor) > limit


def _share_outside(span: tuple[float, float], tensor: Tensor) -> float:
    bars = reductions.bars(tensor, span, 1)
    return (bars.below + bars.above) / tensor.data.size


@rule(
    "all-zero",
    RuleKind.MECHANISM,
    "a layer passes nothing on",
    signal="zero_saves",
    advice="Nothing passes here. Look for a mask or a factor of zero, dead units, or a layer that starts at zero.",
    proof=proofs.by("over-steps"),
)
def all_zero(evidence: Evidence) -> Iterator[Measurement]:
    """Count the last saves at which an activation or a gradient is zero throughout.

    An activation or a weight's gradient ends up zero throughout. It needs layer outputs or gradients.
    """
    outputs = [series for series in evidence.series(Role.ACTIVATION) if evidence[series[0]].count]
    evidence.needs(outputs + evidence.weight_gradients, "activations or gradients")
    for noun, candidates in (("output", outputs), ("gradient", evidence.weight_gradients)):
        measurements = []
        for series in candidates:
            tail = lasting(series, lambda tensor: evidence[tensor].max_abs == 0 or evidence[tensor].norm == 0)
            # Behind a layer that starts at zero, there is nothing at first by design.
            is_only_the_start = len(series) == 1 and series[0].step == 0 and evidence.loss is not None
            if len(tail) >= min(len(series), 2) and not is_only_the_start:
                finding = tensor_finding("warning", tail[0], f"{tail[0].label} is zero throughout{since(tail[0])}.")
                measurements.append(Measurement(len(tail), finding))
        yield from merged(measurements, noun)
