"""Rules about what the number types can hold."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from tensorlib.health.evidence import Evidence, found, rule
from tensorlib.model import Finding, Role, Summary, is_whole
from tensorlib.reduce import stored
from tensorlib.tensors import Tensor, in_computation_order
from tensorlib.text import listing, number, plural

FLOAT16_MAX = 65504
FLOAT16_FLUSH = 2.0**-25  # Anything smaller rounds to zero.


@rule(
    "non-finite",
    "Look at the operation that makes this tensor: a log or root of zero or less, a division by zero, or an overflow. "
    "If it is an input, look at the data; if a weight, at the learning rate and the step before.",
)
def non_finite(evidence: Evidence) -> Iterator[Finding]:
    everything = evidence.everything
    once_finite = {tensor.name for tensor in everything if not evidence[tensor].non_finite}
    broken = [t for t in everything if evidence[t].non_finite and not _is_mask(t, evidence[t], t.name in once_finite)]
    if all(tensor.role is Role.TARGET for tensor in broken):  # Holes in a depth map, which the loss passes over.
        return
    # Targets that always have holes explain nothing.
    broken = [t for t in broken if t.role is not Role.TARGET or t.name in once_finite]
    steps = [list(group) for _, group in groupby(broken, key=lambda tensor: tensor.step)]
    recovered = _recovered_steps(evidence, steps)
    if recovered:
        first = in_computation_order(recovered[0])[0]
        at = listing([group[0].step for group in recovered], 5)
        message = f"Only gradients overflow, at step {at}, and the run recovers. That is normal under loss scaling."
        yield found("note", first, message)
    rest = [group for group in steps if not any(group is other for other in recovered)]
    if rest:
        first = in_computation_order(rest[0])[0]
        others = len({tensor.name for group in rest for tensor in group} - {first.name})
        evidence.silent_from = np.inf if first.step is None else first.step
        yield found("error", first, _first_appears(first, evidence[first], others), _channels(first))


def _is_mask(tensor: Tensor, figures: Summary, once_finite: bool) -> bool:
    if figures.nan or figures.posinf:
        return False
    if "mask" in tensor.label.lower():
        return True
    if not figures.finite or once_finite:
        return False
    # A mask itself, or attention scores that one was added to.
    scores = len(tensor.shape) >= 2 and tensor.role is Role.ACTIVATION and figures.neginf >= figures.count / 8
    return scores or (figures.min == figures.max and tensor.role not in (Role.LOSS, Role.GRADIENT))


def _recovered_steps(evidence: Evidence, steps: list[list[Tensor]]) -> list[list[Tensor]]:
    bad = {group[0].step for group in steps}
    last_good = max(
        (t.step or 0 for t in evidence.everything if t.step not in bad and t.role is Role.GRADIENT), default=-1
    )
    overflows = [g for g in steps if g[0].step is not None and all(tensor.role is Role.GRADIENT for tensor in g)]
    recovered = [group for group in overflows if (group[0].step or 0) < last_good]
    # A run that has recovered before is given the benefit of the doubt at its last step.
    return overflows if recovered and len(steps) == len(overflows) <= len(recovered) + 1 else recovered


def _first_appears(tensor: Tensor, figures: Summary, others: int) -> str:
    what = "NaN" if figures.nan else "Infinity"
    when = "appears" if tensor.step is None else f"first appears at step {tensor.step:,},"
    is_output = tensor.role is Role.ACTIVATION and tensor.name.startswith("activations/")
    where = f"the output of {tensor.layer}" if is_output else tensor.label
    amount = f" ({figures.non_finite:,} of {plural(figures.count, 'value')})" if figures.counted else ""
    follow = f"; {plural(others, 'tensor')} follow{'s' if others == 1 else ''}" if others else ""
    return f"{what} {when} in {where}{amount}{follow}."


def _channels(tensor: Tensor) -> list[int]:
    if not tensor.has_values or len(tensor.shape) < 2:
        return []
    return [int(channel) for channel in np.flatnonzero(stored.channels(tensor, tensor.channel_axis).non_finite)]


@rule("precision", "This matters only in float16. Use bfloat16, keep these tensors in float32, or scale the loss.")
def precision(evidence: Evidence) -> Iterator[Finding]:
    roles = (Role.INPUT, Role.WEIGHT, Role.BIAS, Role.ACTIVATION, Role.PREDICTION, Role.GRADIENT, Role.UNKNOWN)
    too_large = []
    for series in evidence.needs(evidence.series(*roles), "weights, activations or gradients"):
        # Masks hold the lowest float on purpose.
        reaching = (t for t in series if not is_whole(t.dtype) and not t.is_scalar and (evidence[t].min or 0) > -1e38)
        too_large += [t for t in reaching if (evidence[t].max_abs or 0) > FLOAT16_MAX][:1]
    if too_large:
        first = min(too_large, key=lambda tensor: tensor.step or 0)
        reach = f"{first.label} reaches {number(evidence[first].max_abs)}, beyond float16's {FLOAT16_MAX}"
        yield found("note", first, reach + _likewise(too_large))
    shares = {series[-1]: _flushed_share(series[-1], evidence[series[-1]]) for series in evidence.weight_gradients}
    if flushed := [tensor for tensor, share in shares.items() if share > evidence.limits.flushed_share]:
        worst = max(flushed, key=shares.__getitem__)
        message = (
            f"{shares[worst]:.0%} of {worst.label} would flush to zero in float16 (limit "
            f"{evidence.limits.flushed_share:.0%})"
        )
        yield found("note", worst, message + _likewise(flushed))


def _flushed_share(gradient: Tensor, figures: Summary) -> float:
    if not gradient.has_values or figures.zeros == figures.count:
        return 0.0
    tiny = int(stored.bars(gradient, (-FLOAT16_FLUSH, FLOAT16_FLUSH), 1).counts.sum())
    return (tiny - figures.zeros) / (figures.count - figures.zeros)


def _likewise(tensors: list[Tensor]) -> str:
    return f"; likewise {plural(len(tensors) - 1, 'other tensor')}." if len(tensors) > 1 else "."
