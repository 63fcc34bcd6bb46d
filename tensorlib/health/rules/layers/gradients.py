"""Rules about the size of gradients."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.summary import Summary
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, merged, rule, since, tensor_finding
from tensorlib.health.tensor_statistics import LEAST_SAVES, lasting
from tensorlib.semantics.name_hints import is_a_query_or_key

VANISHING_GRADIENT = Threshold("vanishing_gradient", 1e-7)
VANISHING_RATIO = Threshold("vanishing_ratio", 1e-4)
EXPLODING_GROWTH = Threshold("exploding_growth", 1000)
_CONVERGED_SHARE = 0.25  # A converged loss ends under this share of its first value,
_CONVERGED_DRIFT = 0.1  # and moves by under this share of it in the last third.
_PEER_MARGIN = 10  # An exploding gradient exceeds every layer's first norm by this factor.


def _mean_magnitude(summary: Summary) -> float:
    """Return the mean absolute value of the nonzero elements, since an embedding's gradient is mostly zero."""
    if summary.mean_abs is None:  # Only other reductions were saved. The root mean square is never less.
        return math.hypot(summary.mean or 0, summary.std or 0)
    nonzero_share = 1 - summary.zeros / summary.count if summary.count else 1
    return summary.mean_abs / nonzero_share if nonzero_share else 0.0


def _is_measured(summary: Summary) -> bool:
    return summary.mean_abs is not None or None not in (summary.mean, summary.std)


def _has_converged(evidence: Evidence) -> bool:
    curve = evidence.loss
    if curve is None or len(curve.values) < LEAST_SAVES:
        return False
    _, middle, end = (float(np.median(part)) for part in np.array_split(curve.values, 3))
    first = float(curve.values[0])
    return end < _CONVERGED_SHARE * first and abs(middle - end) < _CONVERGED_DRIFT * first


@rule(
    "vanishing-gradient",
    RuleKind.MECHANISM,
    "gradients vanish",
    signal="typical_size",
    advice="The layer hardly learns. Look for saturating activations or small weights after it; "
    "add normalisation or residual connections.",
    proof=proofs.by("over-steps", magnitudes=True),
    thresholds=(VANISHING_GRADIENT, VANISHING_RATIO),
)
def vanishing_gradient(evidence: Evidence) -> Iterator[Measurement]:
    """Measure a weight gradient's mean absolute value, alone and against the largest layer's.

    A weight's mean absolute gradient stays tiny, or tiny beside the largest layer's, and the loss hasn't converged. It
    needs gradients.
    """
    limits = evidence.limits
    measured = [series for series in evidence.weight_gradients if _is_measured(evidence[series[-1]])]
    gradients = evidence.needs(measured, "the gradients of weights")
    if _has_converged(evidence):
        return
    largest: dict[int | None, float] = {}
    for series in gradients:
        for tensor in series:
            largest[tensor.step] = max(largest.get(tensor.step, 0), _mean_magnitude(evidence[tensor]))

    def limit(tensor: Tensor) -> float:
        return max(limits[VANISHING_GRADIENT], limits[VANISHING_RATIO] * largest[tensor.step])

    measurements = []
    for series in gradients:
        tail = lasting(series, lambda tensor: 0 < _mean_magnitude(evidence[tensor]) < limit(tensor))
        if len(tail) >= min(len(series), LEAST_SAVES):
            last = tail[-1]
            message = (
                f"{last.label} stays tiny{since(tail[0])}: its typical size is "
                f"{number(_mean_magnitude(evidence[last]), 2)}, below {number(limit(last), 2)}."
            )
            finding = tensor_finding("warning", tail[0], message)
            measurements.append(Measurement(_mean_magnitude(evidence[last]), finding))
    # The gradients of queries and keys are products of each other, and so start tiny while the rest gets through.
    is_of_scores = all(is_a_query_or_key(measurement.finding.name) for measurement in measurements)
    advice = "That is usual while attention is still uniform. It matters only if the loss stays high."
    for earliest in merged(measurements, "gradient"):
        yield earliest.with_finding(severity="note", advice=advice) if is_of_scores else earliest


@rule(
    "exploding-gradient",
    RuleKind.MECHANISM,
    "gradients explode",
    signal="growth",
    advice="Clip the gradients, and look for an unbounded term in the loss.",
    proof=proofs.by("over-steps", magnitudes=True),
    thresholds=(EXPLODING_GROWTH,),
)
def exploding_gradient(evidence: Evidence) -> Iterator[Measurement]:
    """Measure how much a weight gradient's norm grows from its first value.

    A gradient's norm grows to many times its first value, and to ten times the first value of any layer. It needs
    gradients.
    """
    measured = [series for series in evidence.weight_gradients if evidence[series[0]].norm is not None]
    gradients = evidence.needs(measured, "the gradients of weights", 2)
    # The first two saves count, since a layer behind a zero-initialised one has no gradient at first.
    early = [next((norm for tensor in series[:2] if (norm := evidence[tensor].norm)), 0.0) for series in gradients]
    measurements = []
    for series, level in zip(gradients, early, strict=True):
        # A gradient that only catches up with the other layers' isn't exploding.
        limit = max(evidence.limits[EXPLODING_GROWTH] * level, _PEER_MARGIN * max(early))
        if level and (first := next((tensor for tensor in series if (evidence[tensor].norm or 0) > limit), None)):
            norm = evidence[first].norm or 0
            message = (
                f"The norm of {first.label} grows from {number(level, 2)} to {number(norm, 2)} by step {first.step:,}: "
                f"{number(norm / level, 2)} times (limit {number(evidence.limits[EXPLODING_GROWTH])})."
            )
            finding = tensor_finding("warning", first, message, evidence={"first_norm": level, "norm": norm})
            measurements.append(Measurement(norm / level, finding))
    yield from merged(measurements, "gradient")
