"""Detects integers that are too narrow for the values that they were to hold."""

import re
from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.quantisation import integers
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import Area, RuleKind, merged, rule, tensor_finding
from tensorlib.health.tensor_statistics import MissingData
from tensorlib.semantics.axes import axes_of

OVERFLOW_SHARE = Threshold("overflow_share", 0.01)
_LEAST_OVERFLOWS = 8
_BOUNDED = re.compile("tanh|sigmoid|softmax|relu6")  # Their own bounds are made the type's.


@rule(
    "clipped-values",
    RuleKind.CAUSE,
    "fixed-point values overflow",
    signal="overflow_share",
    advice="Give it a larger scale, or fewer fractional bits. `tensorloupe ranges` on its float values finds the best.",
    proof=proofs.by("histogram"),
    thresholds=(OVERFLOW_SHARE,),
    area=Area.MODEL,
)
def clipped_values(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of a tensor's integers that lie on its type's limits, or have wrapped round them.

    A share of a fixed-point tensor's values lies on its type's limits, or has wrapped round them. Masks, labels and
    pictures aren't judged. It needs integer tensors.
    """
    judged = [series for series in evidence.series(*Role) if integers.is_fixed_point(series[-1])]
    if not judged:
        raise MissingData("activations or weights in fixed point")
    found = (next(filter(None, (_overflow(tensor, evidence) for tensor in series)), None) for series in judged)
    yield from merged(list(filter(None, found)), "tensor")


def _overflow(tensor: Tensor, evidence: Evidence) -> Measurement | None:
    if not integers.has_integer_type(tensor):
        return None
    use, count = integers.integer_use(tensor), evidence[tensor].count
    is_bounded = _BOUNDED.search(f"{tensor.label} {tensor.entry.module}".lower()) is not None
    saturated, wrapped = float(use.saturated[0]) * (use.is_piled_up and not is_bounded), float(use.wrapped[0])
    axis = axes_of(tensor).named_channel if tensor.is_matrix else None
    # A weight that is scaled by its largest value has one at the limit in each channel.
    by_design = 2 * max(tensor.shape[0], tensor.shape[-1]) if tensor.role is Role.WEIGHT and tensor.is_matrix else 0
    share = max(saturated, wrapped)
    if share < evidence.limits[OVERFLOW_SHARE] or share * count < _LEAST_OVERFLOWS + by_design:
        return None
    channels: list[int] = []
    if axis is not None:
        by_channel = integers.integer_use(tensor, axis)
        shares = by_channel.saturated + by_channel.wrapped
        channels = [int(channel) for channel in np.argsort(-shares, kind="stable") if shares[channel] > share]
    low, high = use.limits
    what = (
        f"lie on the limits of {low} and {high}"
        if saturated >= wrapped
        else f"have wrapped round between {high} and {low}"
    )
    where = f", most in channel {listing(channels[:3])}" if channels else ""
    finding = tensor_finding(
        "warning",
        tensor,
        f"{number(100 * share, 2)}% of the values of {tensor.label} {what}{where}.",
        channels,
        basis=EXACT if saturated >= wrapped else LIKELY,
        evidence={"saturated": saturated, "wrapped": wrapped},
    )
    return Measurement(share, finding)
