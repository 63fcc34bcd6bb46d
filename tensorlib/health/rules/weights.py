"""Rules about whether weights are alive, and whether they move."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tensorlib.health import measures
from tensorlib.health.evidence import Evidence, Series, found, rule, since
from tensorlib.model import Array, Finding, Role
from tensorlib.reduce import stored
from tensorlib.tensors import Tensor
from tensorlib.text import listing, number


@rule(
    "dead-channels",
    "Weight decay before a batch norm removes channels that the model doesn't use, and a few are harmless. "
    "If there are many, lower the weight decay or the learning rate, "
    "and check the initialisation and any pruning mask.",
)
def dead_channels(evidence: Evidence) -> Iterator[Finding]:
    limits = evidence.limits
    for series in evidence.needs(evidence.matrices, "weights of rank 2 or more, saved in full"):
        last = series[-1]
        dead = measures.dead_channels(last, limits)
        if not dead or (last.step == 0 and evidence[last].max_abs == 0):  # Some layers are meant to start at zero.
            continue
        total = last.shape[last.channel_axis]
        counts = [len(measures.dead_channels(tensor, limits)) for tensor in series]
        grown = len(dead) > counts[0]
        first = next(tensor for tensor, count in zip(series, counts, strict=True) if count > counts[0] or not grown)
        large = len(dead) >= limits.dead_layer_share * total
        limit = measures.dead_limit(stored.channels(last, last.channel_axis).max_abs, limits)
        message = (
            f"{len(dead):,} of {total:,} output channels of {last.label} {'is' if len(dead) == 1 else 'are'} dead"
            f"{since(first) if grown else ''}: {listing(dead)}. No weight in them is above {number(limit, 2)}."
        )
        yield found("warning" if grown or large else "note", first, message + _witnesses(evidence, last, dead), dead)


def _witnesses(evidence: Evidence, weight: Tensor, dead: list[int]) -> str:
    """Whether the layer's batch norm and its output tell the same story."""
    beside = evidence.run.of(weight.frame)
    channels = weight.shape[weight.channel_axis]
    verdicts = ""
    if variance := _batch_norm_variance(weight, beside, channels):
        verdicts += _verdict("Batch norm", variance.data.read()[dead] < evidence.limits.dead_variance)
    outputs = (t for t in beside if t.role is Role.ACTIVATION and t.layer == weight.layer and t.has_values and t.shape)
    if output := next((t for t in outputs if t.shape[t.channel_axis] == channels), None):
        figures = stored.channels(output, output.channel_axis)
        if figures.each > 1:
            verdicts += _verdict(
                "Its output", figures.std[dead] <= 10 * measures.dead_limit(figures.std, evidence.limits)
            )
    return verdicts


def _verdict(witness: str, agrees: Array) -> str:
    count = int(np.sum(agrees))
    return f" {witness} agrees." if count == len(agrees) else f" {witness} agrees on {count} of {len(agrees)}."


def _batch_norm_variance(weight: Tensor, beside: list[Tensor], channels: int) -> Tensor | None:
    variances = {
        tensor.layer: tensor
        for tensor in beside
        if re.search(r"(running|moving)_var", tensor.label) and tensor.shape == (channels,) and tensor.has_values
    }
    following = re.sub(r"(?<=\.)[0-9]+$|^[0-9]+$", lambda index: str(int(index[0]) + 1), weight.layer)
    named = [
        re.sub(r"conv(olution|2d)?(?!.*conv)", word, weight.layer)
        for word in ("bn", "norm", "normalization", "batch_normalization")
    ]
    if match := next((variances[layer] for layer in (*named, following) if layer in variances), None):
        return match
    if not weight.entry.module:  # Only a source that knows its modules is sure to list them in order.
        return None
    after = beside[[tensor.name for tensor in beside].index(weight.name) + 1 :]
    stop = next((t for t in after if t in variances.values() or (t.role is Role.WEIGHT and len(t.shape) > 1)), None)
    return stop if stop in variances.values() else None


@rule(
    "frozen",
    "If that isn't meant, check requires_grad, that the optimizer was given this parameter, and any detach() after it.",
)
def frozen(evidence: Evidence) -> Iterator[Finding]:
    steps = max(int(evidence.limits.frozen_steps), 2)
    weights = evidence.needs(evidence.series(Role.WEIGHT), "weights", steps)
    still = [[_is_unchanged(evidence, *pair) for pair in pairwise(series)] for series in weights]
    moved_at = {
        tensor.step
        for series, flags in zip(weights, still, strict=True)
        for tensor, flag in zip(series[1:], flags, strict=True)
        if not flag
    }
    for series, flags in zip(weights, still, strict=True):
        for start in range(len(series) - steps + 1):
            if all(flags[start : start + steps - 1]) and all(
                t.step in moved_at for t in series[start + 1 : start + steps]
            ):
                end = start + [*flags[start:], False].index(False)
                span = f"from step {series[start].step:,} to {series[end].step:,} ({end - start + 1} saves)"
                yield found(
                    "warning", series[start], f"{series[0].label} doesn't change {span}, while other weights do."
                )
                break


def _is_unchanged(evidence: Evidence, before: Tensor, after: Tensor) -> bool:
    old, new = ((s.min, s.max, s.mean, s.std, s.norm) for s in (evidence[before], evidence[after]))
    if before.shape != after.shape or all(figure is None for figure in old):
        return False
    if not (before.has_values and after.has_values):
        return old == new
    return old[:2] == new[:2] and measures.change(before, after).norm == 0


@rule("update-ratio", "This layer's learning rate doesn't suit the size of its weights. Check both, and any schedule.")
def update_ratio(evidence: Evidence) -> Iterator[Finding]:
    limits = evidence.limits
    whole: list[Series] = [series for series in evidence.series(Role.WEIGHT) if series[0].has_values]
    for series in evidence.needs(whole, "weights saved in full", 2):
        if not evidence[series[0]].norm:
            continue
        ratios = [
            (after, ratio) for before, after in pairwise(series) if (ratio := measures.update_ratio(before, after))
        ]
        large = [(tensor, ratio) for tensor, ratio in ratios if ratio > limits.update_ratio_high]
        # A schedule that ends at zero makes the last updates tiny, so it takes all of them.
        small = ratios if all(ratio < limits.update_ratio_low for _, ratio in ratios) else []
        for tensor, ratio in (large or small)[:1]:
            limit = f"above {number(limits.update_ratio_high)}" if large else f"below {number(limits.update_ratio_low)}"
            message = (
                f"{tensor.label} changes by {number(ratio, 2)} times its own norm between saves, "
                f"at step {tensor.step:,}"
            )
            yield found("warning", tensor, f"{message}; that is {limit}.")
