"""Rules about inputs and what the layers make of them."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tensorlib.health.evidence import Evidence, Series, found, lasting, rule, since
from tensorlib.model import Array, Finding, Role, is_whole
from tensorlib.reduce import stored
from tensorlib.tensors import Tensor
from tensorlib.text import number

# In a few samples a healthy unit can be silent by chance, so steps are pooled to reach this many values of each.
_ENOUGH_VALUES, _LEAST_VALUES = 32, 12
_OTHER_FUNCTION = re.compile(r"pool|drop|flatten|softmax|prob|attn|attention|mask|norm|_input_|/inputs")


def _function_of(evidence: Evidence, series: Series) -> str:
    """Whether it is a relu, a tanh or a sigmoid: from the layer's type, else its name, else its values."""
    tensor, figures = series[-1], evidence[series[-1]]
    known = (tensor.entry.module or tensor.label).lower()
    if re.search(r"_input_|/inputs|leaky|prelu|logsigmoid|shrink", known) or is_whole(tensor.dtype):
        return ""
    if named := re.search(r"relu|tanh|sigmoid", known):
        return named[0]
    if tensor.entry.module or _OTHER_FUNCTION.search(known) or figures.min is None or figures.max is None:
        return ""
    if figures.min == 0 and figures.zeros > figures.count / 10:
        return "relu" if any(evidence[t].max not in (0, 1) for t in series) else ""
    if -1 <= figures.min < -0.9 and 0.9 < figures.max <= 1:
        return "tanh"
    sums_to_one = any(math.isclose((figures.mean or 0) * size, 1, rel_tol=1e-3) for size in tensor.shape)
    return "sigmoid" if 0 <= figures.min < 0.1 and 0.9 < figures.max <= 1 and not sums_to_one else ""


def _outputs_of(evidence: Evidence, *functions: str) -> list[Series]:
    whole = (
        [t for t in series if t.has_values and t.data.size and t.shape] for series in evidence.series(Role.ACTIVATION)
    )
    return [series for series in whole if series and _function_of(evidence, series) in functions]


@rule(
    "dead-units",
    "A large update or a very negative bias has pushed them below zero for good. "
    "Lower the learning rate, add warm-up or normalisation, or use a leaky activation.",
)
def dead_units(evidence: Evidence) -> Iterator[Finding]:
    limits = evidence.limits
    for series in evidence.needs(_outputs_of(evidence, "relu"), "the outputs of a ReLU"):
        last = series[-1]
        channels = last.shape[last.channel_axis]
        series = [tensor for tensor in series if tensor.shape[tensor.channel_axis] == channels]
        each = last.data.size // channels
        pooled = series[-math.ceil(_ENOUGH_VALUES / each) :]
        if each * len(pooled) < _LEAST_VALUES:
            evidence.left_out.append(f"Dead units of {last.label}, which has too few samples")
            continue
        dead = _silent(pooled, limits.active_share)
        if dead.mean() > limits.dead_units_share:
            stretch = lasting(series, lambda t: _silent([t], limits.active_share).mean() > limits.dead_units_share)
            first = (stretch or [last])[0]
            message = (
                f"{dead.sum():,} of {channels:,} channels of {last.label} are active on under "
                f"{limits.active_share:.0%} "
                f"of samples and positions{since(first)} (limit {limits.dead_units_share:.0%} of channels)."
            )
            yield found("warning", first, message, np.flatnonzero(dead).tolist())


def _silent(tensors: Series, active_share: float) -> Array:
    return np.asarray(
        1 - np.mean([stored.channels(t, t.channel_axis).sparsity for t in tensors], axis=0) < active_share
    )


@rule("saturated", "Its inputs are too large, so little gradient passes. Initialise smaller, or normalise before it.")
def saturated(evidence: Evidence) -> Iterator[Finding]:
    limits = evidence.limits
    # A final sigmoid is meant to be sure of itself.
    answers = {series[-1].shape[1:] for series in evidence.series(Role.PREDICTION)}
    activations = evidence.series(Role.ACTIVATION)
    for series in evidence.needs(_outputs_of(evidence, "tanh", "sigmoid"), "the outputs of a tanh or a sigmoid"):
        if series[-1].name == activations[-1][-1].name and series[-1].shape[1:] in answers:
            continue
        low = -1 if _function_of(evidence, series) == "tanh" else 0
        share = partial(_share_outside, (low + limits.saturation_margin, 1 - limits.saturation_margin))
        if stretch := lasting(series, partial(_exceeds, share, limits.saturated_share)):
            message = (
                f"{share(series[-1]):.0%} of {series[-1].label} is within {limits.saturation_margin:.0%} of its bounds"
                f"{since(stretch[0])} (limit {limits.saturated_share:.0%})."
            )
            yield found("warning", stretch[0], message)


def _exceeds(measure: Callable[[Tensor], float], limit: float, tensor: Tensor) -> bool:
    return measure(tensor) > limit


def _share_outside(span: tuple[float, float], tensor: Tensor) -> float:
    bars = stored.bars(tensor, span, 1)
    return (bars.below + bars.above) / tensor.data.size


@rule("input-scale", "Layers are initialised for inputs near unit scale. Normalise them, as by dividing pixels by 255.")
def input_scale(evidence: Evidence) -> Iterator[Finding]:
    limits = evidence.limits
    floats = [series for series in evidence.series(Role.INPUT) if not is_whole(series[0].dtype)]
    for series in evidence.needs(floats, "floating-point inputs"):
        for tensor in series:
            figures = evidence[tensor]
            size = math.hypot(figures.mean or 0, figures.std or 0)
            if size > limits.input_scale_high or 0 < size < limits.input_scale_low:
                message = (
                    f"{tensor.label} runs from {number(figures.min)} to {number(figures.max)}. Its root mean square is "
                    f"{number(size, 3)}, outside {number(limits.input_scale_low)} to {number(limits.input_scale_high)}."
                )
                yield found("warning", tensor, message)
                break


@rule(
    "all-zero", "Nothing passes here. Look for a mask or a factor of zero, dead units, or a layer that starts at zero."
)
def all_zero(evidence: Evidence) -> Iterator[Finding]:
    candidates = evidence.series(Role.ACTIVATION) + evidence.weight_gradients
    for series in evidence.needs(candidates, "activations or gradients"):
        stretch = lasting(series, lambda t: evidence[t].max_abs == 0 or evidence[t].norm == 0)
        if len(stretch) >= min(len(series), 2):
            yield found("warning", stretch[0], f"{stretch[0].label} is zero throughout{since(stretch[0])}.")
