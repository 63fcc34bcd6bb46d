"""Notes on how a weight matrix uses its range and its directions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorlib.health import measures
from tensorlib.health.evidence import Evidence, found, rule
from tensorlib.model import Finding, is_whole
from tensorlib.reduce.engine import parallel
from tensorlib.tensors import Tensor
from tensorlib.text import listing, plural

MOST_NOTES = 3  # For each rule. Healthy large models have dozens, and the rest are named in the last.
MOST_VALUES = 2**22
MOST_CHANNELS = 4096


def _latest(evidence: Evidence) -> list[Tensor]:
    floats = [series for series in evidence.matrices if not is_whole(series[-1].dtype) and evidence[series[-1]].max_abs]
    return [series[-1] for series in evidence.needs(floats, "weights of rank 2 or more, saved in full")]


def _affordable(evidence: Evidence, purpose: str, least_side: int) -> list[Tensor]:
    weights = [weight for weight in _latest(evidence) if min(_sides(weight)) >= least_side]
    small = [weight for weight in weights if weight.data.size <= MOST_VALUES and _sides(weight)[0] <= MOST_CHANNELS]
    if len(small) < len(weights):
        evidence.left_out.append(f"{purpose} of {plural(len(weights) - len(small), 'very large weight')}")
    return small


def _sides(weight: Tensor) -> tuple[int, int]:
    channels = weight.shape[weight.channel_axis]
    return channels, weight.data.size // channels


def _worst(scored: list[tuple[float, Finding]]) -> Iterator[Finding]:
    notes = [note for _, note in sorted(scored, key=lambda pair: -pair[0])]
    if rest := [note.name for note in notes[MOST_NOTES:]]:
        last = notes[MOST_NOTES - 1]
        notes[MOST_NOTES - 1] = replace(last, message=f"{last.message} Less so: {listing(rest, 2)}.")
    return iter(notes[:MOST_NOTES])


@rule("outliers", "This matters when quantising: use a scale for each channel, or keep the layer in higher precision.")
def outliers(evidence: Evidence) -> Iterator[Finding]:
    scored = []
    for weight in _latest(evidence):
        channels = measures.outlier_channels(weight, evidence.limits)
        if not 0 < len(channels) <= max(_sides(weight)[0] / 8, 1):
            continue
        per_tensor, per_channel, *_ = measures.fitness(weight, weight.channel_axis).snr_db
        if evidence.limits.outlier_loss_db <= per_channel - per_tensor < np.inf:
            message = (
                f"The range of {weight.label} is stretched by {plural(len(channels), 'channel')} "
                f"({listing(channels, 4)}): "
                f"int8 gives {per_tensor:.1f} dB per tensor, against {per_channel:.1f} dB per channel."
            )
            scored.append((per_channel - per_tensor, found("note", weight, message, sorted(channels))))
    return _worst(scored)


@rule(
    "low-rank", "The layer could be smaller or factorised. If that is a surprise, check its initialisation and decay."
)
def low_rank(evidence: Evidence) -> Iterator[Finding]:
    weights = _affordable(evidence, "The rank", 16)
    spectra = parallel(lambda weight: measures.spectrum(weight, weight.channel_axis), weights, threads=1)
    scored = []
    for weight, spectrum in zip(weights, spectra, strict=True):
        share = spectrum.effective_rank / min(_sides(weight))
        if share < evidence.limits.low_rank_share:
            message = (
                f"{weight.label} uses few of its directions: its effective rank is {spectrum.effective_rank:.1f} "
                f"of {min(_sides(weight))}, under {evidence.limits.low_rank_share:.0%}."
            )
            scored.append((-share, found("note", weight, message)))
    return _worst(scored)


@rule("duplicate-channels", "Channels that start equal stay equal. Check that the initialisation is random.")
def duplicate_channels(evidence: Evidence) -> Iterator[Finding]:
    weights = [weight for weight in _affordable(evidence, "Duplicate channels", 2) if _sides(weight)[1] >= 8]
    scored = []
    for weight, twins in zip(
        weights, parallel(lambda w: measures.twins(w, w.channel_axis), weights, threads=1), strict=True
    ):
        dead = set(measures.dead_channels(weight, evidence.limits))
        copies = [int(c) for c in np.flatnonzero(twins.cosine >= evidence.limits.duplicate_cosine) if c not in dead]
        if copies:
            message = (
                f"{weight.label} has near copies of {plural(len(copies), 'channel')}: such as {copies[0]} of "
                f"{twins.nearest[copies[0]]}, with a cosine of {evidence.limits.duplicate_cosine:g} or more."
            )
            channels = sorted({*copies, *twins.nearest[copies].tolist()})
            scored.append((len(copies) / _sides(weight)[0], found("note", weight, message, channels)))
    return _worst(scored)
