"""Detects stored values that no training produces."""

from collections.abc import Iterator
from itertools import chain
from statistics import median_low

import numpy as np

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, merged, rule, tensor_finding
from tensorlib.semantics.name_hints import is_running_statistic
from tensorlib.semantics.names import is_a_variance

CORRUPT_RATIO = Threshold("corrupt_ratio", 1e5)
_ORDINARY_WEIGHTS = 0.1, 1e5  # The range within which the largest weight of a model's typical layer is taken to lie.
_ORDINARY_STATISTIC = 1e14  # A norm's running variance is that large for raw inputs such as prices.


@rule(
    "corrupt-weights",
    RuleKind.CAUSE,
    "the weights are corrupt",
    signal="impossible_value",
    advice="Look for a layer that was never initialised or loaded, a conversion between dtypes, or a damaged "
    "copy. Go back to the checkpoint before.",
    proof=proofs.by("histogram", magnitudes=True),
    thresholds=(CORRUPT_RATIO,),
)
def corrupt_weights(evidence: Evidence) -> Iterator[Measurement]:
    """Measure a stored tensor's most extreme value against what such a tensor can hold.

    A weight is vastly larger than the largest of the model's typical layer, or a stored variance is negative. It needs
    weights.
    """
    stored = evidence.needs(evidence.series(Role.WEIGHT, Role.BIAS, Role.BUFFER, Role.OPTIMIZER), "weights")
    parameters = [series for series in stored if series[0].role in (Role.WEIGHT, Role.BIAS)]
    # A training that blows up makes such weights itself.
    rise = evidence.loss.divergence if evidence.loss else None
    if evidence.training.audits or rise:
        parameters = [series[:1] for series in parameters]
    largest: dict[int | None, list[float]] = {}
    for tensor in (tensor for series in parameters for tensor in series if "float" in tensor.dtype):
        largest.setdefault(tensor.step, []).append(evidence[tensor].max_abs or 0)
    typical = {step: float(np.clip(median_low(peaks), *_ORDINARY_WEIGHTS)) for step, peaks in largest.items()}
    huge: Iterator[Measurement | None] = (
        next(filter(None, (_huge(evidence, tensor, typical.get(tensor.step, 0)) for tensor in series)), None)
        for series in parameters
    )
    negative = (
        next(filter(None, (_negative(evidence, tensor) for tensor in series)), None)
        for series in stored
        if is_a_variance(series[0])
    )
    statistics = [series[0] for series in stored if is_running_statistic(series[0].name)]
    huge = chain(huge, (_huge(evidence, tensor, _ORDINARY_STATISTIC) for tensor in statistics))
    yield from merged(list(filter(None, huge)), "tensor")
    yield from merged(list(filter(None, negative)), "variance")


def _huge(evidence: Evidence, tensor: Tensor, typical: float) -> Measurement | None:
    summary = evidence[tensor]
    # A bias far below zero is how a class is ruled out.
    largest = (summary.max if tensor.role is Role.BIAS else summary.max_abs) or 0
    if "float" not in tensor.dtype or largest <= evidence.limits[CORRUPT_RATIO] * typical:
        return None
    message = f"{tensor.label} has values as large as {number(largest, 2)}, which no trained layer has."
    finding = tensor_finding(
        "error", tensor, message, basis=EXACT, evidence={"largest": largest, "typical_largest": typical}
    )
    return Measurement(largest, finding)


def _negative(evidence: Evidence, tensor: Tensor) -> Measurement | None:
    if (least := evidence[tensor].min or 0) >= 0 or "float" not in tensor.dtype:
        return None
    message = f"{tensor.label} is a variance, and has values down to {number(least, 3)}. Its square root is NaN."
    advice = "Look for an average or a difference of checkpoints that took in the buffers, or a damaged copy."
    finding = tensor_finding("error", tensor, message, basis=EXACT, advice=advice, evidence={"least": least})
    return Measurement(least, finding)
