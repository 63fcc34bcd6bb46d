"""Finds where NaN and infinity first appear."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorlib.core.facts import NO_FACTS, Culprit
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.summary import Summary
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, number, plural
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.measurement import Measurement
from tensorlib.health.non_finite_steps import NonFiniteSpan
from tensorlib.health.proofs import Proof
from tensorlib.health.rule import RuleKind, merged, rule, tensor_finding, warning
from tensorlib.health.rules.data.scanned import non_finite_samples
from tensorlib.reduce import reductions
from tensorlib.reduce.passes import first_non_finite
from tensorlib.semantics.axes import channel_axis
from tensorlib.semantics.network import in_computation_order, layer_name

_ADVICE_BY_OPERATION = {
    (
        "softmax",
        "attention",
    ): "A row may be masked entirely. Leave each row one key, or mask with a large finite number.",
    ("log1p",): "Clamp its input to above -1.",
    ("log",): "Clamp its input to above zero, or use log_softmax or logsigmoid, which are stable.",
    ("sqrt",): "Clamp the input of sqrt, as with x.clamp(min=1e-8).sqrt().",
    ("pow",): "Clamp its base, as with x.clamp(min=1e-8).pow(p).",
    (
        "norm",
        "std",
        "cdist",
    ): "It takes a square root, which fails at zero. Compute the sum of squares, and add 1e-8 before sqrt.",
    ("div", "reciprocal"): "Keep the divisor away from zero, with a clamp or a small constant.",
    ("acos", "asin", "atanh"): "Clamp its input to just inside -1 and 1.",
    ("exp",): "Clamp its input, or subtract the largest first, as logsumexp does.",
}
_ORDINARY_OPERAND = 1e6  # A larger operand suggests an earlier divergence.


def _first_non_finite_proof(finding: Finding, tensor: Tensor) -> Proof:
    index = first_non_finite(tensor.data) if tensor.has_values else None
    return Proof("grid", index=index or ())


@rule(
    "non-finite",
    RuleKind.CAUSE,
    "values stop being finite",
    signal="non_finite",
    advice="Look at the operation that makes this tensor: a log or square root of zero or less, a division by zero, "
    "or an overflow. If it is a weight, look at the update before.",
    proof=_first_non_finite_proof,
)
def non_finite(evidence: Evidence) -> Iterator[Measurement]:
    """Count the NaN or infinite values of the first tensor or curve that has any, or the samples that hold them.

    NaN or infinity appears, other than in a −∞ mask or as holes in a target. It names the operation and its line, or
    the sample and feature, or else the first tensor. It is a note if only gradients overflow, and the run recovers or
    goes on learning.
    """
    recovered, lasting = evidence.non_finite.recovered, evidence.non_finite.lasting
    yield from _in_the_log(evidence.non_finite.logged)
    if in_the_data := non_finite_samples(evidence):
        yield in_the_data
    if recovered:
        first = in_computation_order(recovered[0])[0]
        steps = listing([group[0].step for group in recovered], 5)
        message = f"Only gradients overflow, at step {steps}, and the run recovers. That is normal under loss scaling."
        yield Measurement(_count(evidence[first]), tensor_finding("note", first, message))
    if lasting:
        first = in_computation_order(lasting[0])[0]
        others = len({tensor.name for group in lasting for tensor in group} - {first.name})
        culprit = (
            evidence.run.facts(first.frame.worker)
            .steps.get((first.frame.mode or "", first.step or 0), NO_FACTS)
            .culprit
        )
        # A broken input or weight comes before any operation.
        if culprit and first.role not in (Role.INPUT, Role.TARGET, Role.WEIGHT, Role.BIAS):
            yield _made_by_an_operation(culprit, first, lasting[0], evidence, others)
            return
        summary = evidence[first]
        finding = tensor_finding(
            "error", first, _first_appears(first, summary, others), _channels(first), evidence=_counts(summary)
        )
        if first.role not in (Role.INPUT, Role.TARGET):
            yield Measurement(_count(summary), finding)
        elif not in_the_data:
            yield Measurement(_count(summary), _in_the_data(finding, first))


def _in_the_log(spans: Sequence[NonFiniteSpan]) -> Iterator[Measurement]:
    by_severity: dict[str, list[Measurement]] = {"error": [], "note": []}
    for span in spans:
        what = "NaN" if math.isnan(span.value) else "infinite"
        message = f"The logged {span.name} is {what} at step {span.step:,}"
        if span.is_fatal:
            message += ", and is never finite again."
            advice = "Look at the batch, the learning rate and the gradient norm just before that step."
        elif span.is_superseded:
            message += ", in steps that a later training has replaced."
            advice = "It doesn't affect the latest training."
        else:
            message += f" ({span.count:,} of {plural(span.total, 'value')})."
            advice = (
                "Look for a batch without any label, or for an overflow in half precision."
                if span.is_loss
                else "An overflow now and then is normal under loss scaling."
                if span.is_norm
                else "A metric is often undefined for a class that has no samples."
            )
        severity = "error" if span.is_fatal or span.is_loss else "note"
        finding = warning(
            span.name, span.step, message, advice, severity, mode=span.mode, evidence={"values": span.total}
        )
        by_severity[severity].append(Measurement(span.count, finding))
    for group in by_severity.values():
        yield from merged(group, "curve")


def _count(summary: Summary) -> float:
    """A saved reduction shows that some values aren't finite, but not how many."""
    return summary.non_finite if summary.counted else math.nan


def _counts(summary: Summary) -> dict[str, float]:
    return (
        {"nan": summary.nan, "infinite": summary.posinf + summary.neginf, "values": summary.count}
        if summary.counted
        else {}
    )


def _in_the_data(finding: Finding, tensor: Tensor) -> Finding:
    index = first_non_finite(tensor.data) if tensor.has_values and tensor.shape else None
    position = (
        ""
        if not index
        else f" The first is in sample {index[0]}"
        + (f", feature {', '.join(map(str, index[1:]))}." if index[1:] else ".")
    )
    return replace(
        finding,
        message=finding.message + position,
        advice="It comes with the data. Fill in or drop missing values, and look for a division by a standard "
        "deviation of zero.",
        basis=EXACT,
        evidence=finding.evidence | ({"sample": index[0]} if index else {}),
    )


def _made_by_an_operation(
    culprit: Culprit, first: Tensor, broken: Sequence[Tensor], evidence: Evidence, others: int
) -> Measurement:
    """Report the operation that made the first non-finite value, which may precede the first saved one."""
    module, source, is_forward = culprit.module, culprit.source, culprit.direction == "forward"
    module_outputs = [tensor for tensor in broken if tensor.name == f"activations/{module}"]
    model_outputs = [tensor for tensor in broken if tensor.role in (Role.PREDICTION, Role.LOSS)]
    tensor = next(iter(module_outputs or in_computation_order(model_outputs)), first) if is_forward else first
    where = {None: "outside the model's modules", "": "in the model's own forward"}.get(module, f"in {module}")
    operation = culprit.operation if is_forward else f"the derivative of {culprit.operation}"
    is_log_of_zero = is_forward and operation == "log" and any(operand.min == 0 for operand in culprit.operands)
    has_nan = any(evidence[tensor].nan for tensor in broken)
    ranges = [
        f"{number(operand.min, 3)} to {number(operand.max, 3)} ({operand.dtype})"
        for operand in culprit.operands
        if operand.min is not None
    ]
    sentences = [
        f"{'NaN' if has_nan else 'Infinity'} first appears at step {first.step:,}, "
        f"{'from an infinity ' if has_nan and is_log_of_zero else ''}made by {operation} "
        f"{where}{f', at {source}' if source else ''}.",
        f"It was given values from {' and from '.join(ranges)}." if ranges else "",
        culprit.remark,
        f"It reaches {plural(others + 1, 'saved tensor')}.",
    ]
    largest = max(
        (abs(end) for operand in culprit.operands for end in (operand.min, operand.max) if end is not None), default=0
    )
    advice = next(
        (text for names, text in _ADVICE_BY_OPERATION.items() if any(name in culprit.operation for name in names)), ""
    )
    if not advice and any(operand.dtype == "float16" for operand in culprit.operands):
        advice = (
            "It overflows float16, which ends at 65,504. Do it in float32 or bfloat16, or scale its operands down "
            "first."
        )
    finding = tensor_finding(
        "error",
        tensor,
        " ".join(filter(None, sentences)),
        _channels(tensor),
        source=source,
        advice=advice or "Its operands have grown too large. Look at what made them grow, in the steps before.",
        # An overflow may be the end of a long divergence, while these operations fail on ordinary values.
        basis=EXACT
        if advice and (largest < _ORDINARY_OPERAND or math.isinf(largest)) and "exp" not in culprit.operation
        else LIKELY,
        evidence=_counts(evidence[tensor]),
        exhibit="culprit" if tensor.is_scalar else None,
    )
    return Measurement(_count(evidence[tensor]), finding)


def _first_appears(tensor: Tensor, summary: Summary, others: int) -> str:
    infinite = summary.posinf + summary.neginf
    what, count = ("NaN", summary.nan) if summary.nan else ("Infinity", infinite)
    besides = f", and {infinite:,} more infinite" if summary.nan and infinite else ""
    when = "appears" if tensor.step is None else f"first appears at step {tensor.step:,},"
    is_output = tensor.role is Role.ACTIVATION and tensor.name == f"activations/{layer_name(tensor)}"
    where = f"the output of {layer_name(tensor)}" if is_output else tensor.label
    amount = f" ({count:,} of {plural(summary.count, 'value')}{besides})" if summary.counted else ""
    follow = f"; {plural(others, 'tensor')} follow{'s' if others == 1 else ''}" if others else ""
    return f"{what} {when} in {where}{amount}{follow}."


def _channels(tensor: Tensor) -> list[int]:
    if not tensor.has_values or len(tensor.shape) < 2:
        return []
    return [int(channel) for channel in np.flatnonzero(reductions.channels(tensor, channel_axis(tensor)).non_finite)]
