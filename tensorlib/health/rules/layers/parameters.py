"""Rules about whether weights are alive, and whether they move."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tensorlib.analysis.weights import measures
from tensorlib.core.data import Array
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, merged, rule, since, tensor_finding
from tensorlib.health.tensor_statistics import Series
from tensorlib.reduce import reductions
from tensorlib.semantics.axes import channel_axis
from tensorlib.semantics.network import output_of, variance_after

DEAD_LAYER_SHARE = Threshold("dead_layer_share", 0.25)
DEAD_VARIANCE = Threshold("dead_variance", 1e-5)
FROZEN_STEPS = Threshold("frozen_steps", 3)
UPDATE_RATIO_HIGH = Threshold("update_ratio_high", 10)
UPDATE_RATIO_LOW = Threshold("update_ratio_low", 1e-8)
_DEAD_OUTPUT_MARGIN = 10  # A dead channel's output may vary by this multiple of the limit for weights.


@rule(
    "dead-channels",
    RuleKind.MECHANISM,
    "channels have died",
    signal="dead_channels",
    advice="Weight decay before a batch norm removes channels that the model doesn't use, and a few are harmless. "
    "If there are many, check the weight decay, the initialisation and any pruning mask.",
    proof=proofs.by_silent_channels,
    thresholds=(
        measures.DEAD_WEIGHT,
        measures.DEAD_WEIGHT_RATIO,
        measures.DEAD_PEER_RATIO,
        DEAD_VARIANCE,
        DEAD_LAYER_SHARE,
    ),
)
def dead_channels(evidence: Evidence) -> Iterator[Measurement]:
    """Count the output channels whose weights are all near zero.

    An output channel's largest weight is tiny, in itself, beside the layer's larger channels (their 90th percentile),
    or beside other layers. The finding says whether batch norm and the layer's output confirm it. It is only a note
    unless the dead channels grow in number or make up a large share of the layer. An embedding's padding row doesn't
    count. It needs weights.
    """
    limits = evidence.limits
    for series in evidence.needs(evidence.matrices, "weights of rank 2 or more, saved in full"):
        last = series[-1]
        dead = measures.dead_channels(last, limits) if measures.may_be_dead(evidence.bounds_of(last), limits) else []
        if not dead or (last.step == 0 and evidence[last].max_abs == 0):  # Some layers are meant to start at zero.
            continue
        total = last.shape[channel_axis(last)]
        counts = [*(len(measures.dead_channels(tensor, limits)) for tensor in series[:-1]), len(dead)]
        grown = len(dead) > counts[0]
        first = next(tensor for tensor, count in zip(series, counts, strict=True) if count > counts[0] or not grown)
        large = len(dead) >= limits[DEAD_LAYER_SHARE] * total
        limit = measures.dead_limit(reductions.channels(last, channel_axis(last)).max_abs, limits, last)
        message = (
            f"{len(dead):,} of {total:,} output channels of {last.label} {'is' if len(dead) == 1 else 'are'} dead"
            f"{since(first) if grown else ''}: {listing(dead)}. No weight in them is above {number(limit, 2)}."
        )
        finding = tensor_finding(
            "warning" if grown or large else "note",
            first,
            message + _corroboration(evidence, last, dead),
            dead,
            evidence={"channels": total},
        )
        yield Measurement(len(dead), finding)


def _corroboration(evidence: Evidence, weight: Tensor, dead: list[int]) -> str:
    """Say whether the layer's batch norm and its output show the same dead channels."""
    count = weight.shape[channel_axis(weight)]
    variance, output = variance_after(weight, count), output_of(weight)
    verdicts = ""
    if variance and variance.has_values:
        verdicts += _agreement_text("Batch norm", variance.data.read()[dead] < evidence.limits[DEAD_VARIANCE])
    if output and output.is_matrix and output.shape[channel_axis(output)] == count:
        channels = reductions.channels(output, channel_axis(output))
        if channels.each > 1:
            verdicts += _agreement_text(
                "Its output",
                channels.std[dead] <= _DEAD_OUTPUT_MARGIN * measures.dead_limit(channels.std, evidence.limits),
            )
    return verdicts


def _agreement_text(subject: str, agrees: Array) -> str:
    count = int(np.sum(agrees))
    return f" {subject} agrees." if count == len(agrees) else f" {subject} agrees on {count} of {len(agrees)}."


@rule(
    "frozen",
    RuleKind.MECHANISM,
    "some weights stand still",
    signal="unchanged_saves",
    advice="If that isn't meant, check requires_grad, that the optimizer was given this parameter, "
    "and any detach() after it.",
    proof=proofs.by("updates"),
    thresholds=(FROZEN_STEPS,),
)
def frozen(evidence: Evidence) -> Iterator[Measurement]:
    """Count the consecutive saves over which a weight is unchanged while others change.

    Weights are unchanged over several saves while others move. It is a note if they have never required a
    gradient. It needs saved weights.
    """
    steps = max(int(evidence.limits[FROZEN_STEPS]), 2)
    weights = evidence.needs(evidence.series(Role.WEIGHT), "weights", steps)
    unchanged = [[evidence.is_unchanged(*pair) for pair in pairwise(series)] for series in weights]
    moved_at = {
        tensor.step
        for series, flags in zip(weights, unchanged, strict=True)
        for tensor, flag in zip(series[1:], flags, strict=True)
        if not flag
    }
    measurements = []
    for series, flags in zip(weights, unchanged, strict=True):
        for start in range(len(series) - steps + 1):
            if all(flags[start : start + steps - 1]) and all(
                tensor.step in moved_at for tensor in series[start + 1 : start + steps]
            ):
                end = start + [*flags[start:], False].index(False)
                span = f"from step {series[start].step:,} to {series[end].step:,} ({end - start + 1} saves)"
                message = f"{series[0].label} doesn't change {span}, while other weights do."
                is_meant = _was_never_trainable(evidence, series[end])
                finding = tensor_finding("note" if is_meant else "warning", series[start], message)
                measurements.append(Measurement(end - start + 1, finding))
                break
    # Those that never move are usually a frozen base, and those that stop are another matter.
    first_step = min(series[0].step or 0 for series in weights)
    groups: dict[tuple[str, bool], list[Measurement]] = {}
    for measurement in measurements:
        finding = measurement.finding
        groups.setdefault((finding.severity, finding.step == first_step), []).append(measurement)
    for group in groups.values():
        yield from merged(group, "weight")


def _was_never_trainable(evidence: Evidence, weight: Tensor) -> bool:
    """An audit lists the trainable parameters."""
    audits = [audit for audit in evidence.training.audits if audit.step < (weight.step or 0)]
    return any(audit.parameters for audit in audits) and not any(weight.name in audit.parameters for audit in audits)


@rule(
    "update-ratio",
    RuleKind.MECHANISM,
    "a layer's updates are out of proportion",
    signal="update_ratio",
    advice="This layer's learning rate doesn't suit the size of its weights. Check both, and any schedule.",
    proof=proofs.by("updates"),
    thresholds=(UPDATE_RATIO_HIGH, UPDATE_RATIO_LOW),
)
def update_ratio(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the norm of a weight's change between saves, over the weight's norm.

    A weight's change between saves, relative to its norm, is huge at some point or tiny throughout. It needs saved
    weights.
    """
    limits = evidence.limits
    kept: list[Series] = [series for series in evidence.series(Role.WEIGHT) if series[0].has_values]
    measurements = []
    for series in evidence.needs(kept, "weights saved in full", 2):
        if not evidence[series[0]].norm:
            continue
        ratios = [
            (after, ratio) for before, after in pairwise(series) if (ratio := measures.update_ratio(before, after))
        ]
        large = [(tensor, ratio) for tensor, ratio in ratios if ratio > limits[UPDATE_RATIO_HIGH]]
        # A schedule that ends at zero makes the last updates tiny, so it takes all of them.
        small = ratios if all(ratio < limits[UPDATE_RATIO_LOW] for _, ratio in ratios) else []
        for tensor, ratio in (large or small)[:1]:
            limit = (
                f"above {number(limits[UPDATE_RATIO_HIGH])}" if large else f"below {number(limits[UPDATE_RATIO_LOW])}"
            )
            message = (
                f"{tensor.label} changes by {number(ratio, 2)} times its own norm between saves, "
                f"at step {tensor.step:,}"
            )
            measurements.append(Measurement(ratio, tensor_finding("warning", tensor, f"{message}; that is {limit}.")))
    yield from merged(measurements, "weight")
