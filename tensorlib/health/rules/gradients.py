"""Rules about the size of gradients."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.health.evidence import Evidence, found, lasting, rule, since
from tensorlib.model import Finding, Summary
from tensorlib.tensors import Tensor
from tensorlib.text import number


def _typical(figures: Summary) -> float:
    """The mean absolute value. Zeros are left out, since an embedding's gradient is mostly those."""
    if figures.mean_abs is None:  # Only other reductions were saved. The root mean square is never less.
        return math.hypot(figures.mean or 0, figures.std or 0)
    touched = 1 - figures.zeros / figures.count if figures.count else 1
    return figures.mean_abs / touched if touched else 0.0


def _is_measured(figures: Summary) -> bool:
    return figures.mean_abs is not None or None not in (figures.mean, figures.std)


def _has_converged(evidence: Evidence) -> bool:
    curve = evidence.loss()
    if curve is None or len(curve.values) < 3:
        return False
    _, middle, end = (float(np.median(part)) for part in np.array_split(curve.values, 3))
    first = float(curve.values[0])
    return end < 0.25 * first and abs(middle - end) < 0.1 * first


@rule(
    "vanishing-gradient",
    "The layer hardly learns. Look for saturating activations or small weights after it; "
    "add normalisation or residual connections.",
)
def vanishing_gradient(evidence: Evidence) -> Iterator[Finding]:
    limits = evidence.limits
    measured = [series for series in evidence.weight_gradients if _is_measured(evidence[series[-1]])]
    gradients = evidence.needs(measured, "the gradients of weights")
    if _has_converged(evidence):
        return
    largest: dict[int | None, float] = {}
    for series in gradients:
        for tensor in series:
            largest[tensor.step] = max(largest.get(tensor.step, 0), _typical(evidence[tensor]))

    def limit(tensor: Tensor) -> float:
        return max(limits.vanishing_gradient, limits.vanishing_ratio * largest[tensor.step])

    for series in gradients:
        stretch = lasting(series, lambda tensor: 0 < _typical(evidence[tensor]) < limit(tensor))
        if len(stretch) >= min(len(series), 3):
            last = stretch[-1]
            message = (
                f"{last.label} stays tiny{since(stretch[0])}: its typical size is "
                f"{number(_typical(evidence[last]), 2)}, below {number(limit(last), 2)}."
            )
            yield found("warning", stretch[0], message)


@rule("exploding-gradient", "Lower the learning rate, clip the gradients, and look for an unbounded term in the loss.")
def exploding_gradient(evidence: Evidence) -> Iterator[Finding]:
    measured = [series for series in evidence.weight_gradients if evidence[series[0]].norm is not None]
    gradients = evidence.needs(measured, "the gradients of weights", 2)
    # The first two, since a layer behind one that starts at zero has no gradient at first.
    early = [next((norm for t in series[:2] if (norm := evidence[t].norm)), 0.0) for series in gradients]
    for series, level in zip(gradients, early, strict=True):
        # A gradient that only catches up with the other layers' is waking, not exploding.
        limit = max(evidence.limits.exploding_growth * level, 10 * max(early))
        if level and (first := next((t for t in series if (evidence[t].norm or 0) > limit), None)):
            norm = evidence[first].norm or 0
            message = (
                f"The norm of {first.label} grows from {number(level, 2)} to {number(norm, 2)} by step {first.step:,}: "
                f"{number(norm / level, 2)} times (limit {number(evidence.limits.exploding_growth)})."
            )
            yield found("warning", first, message)
