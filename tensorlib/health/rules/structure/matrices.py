"""Notes on how a weight matrix uses its range and its directions."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from tensorlib.analysis.weights import measures, screening
from tensorlib.core.data import is_integer
from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import Finding
from tensorlib.health.measurement import Measurement
from tensorlib.health.proofs import Proof
from tensorlib.health.rule import NotJudged, RuleKind, rule, tensor_finding
from tensorlib.reduce.engine import THREADS, parallel, stop_if_abandoned, without_blas_threads
from tensorlib.semantics.axes import channel_axis, fan_out_and_in
from tensorlib.semantics.names import other_lora_factor

OUTLIER_LOSS_DB = Threshold("outlier_loss_db", 6)
LOW_RANK_SHARE = Threshold("low_rank_share", 0.25)
DUPLICATE_COSINE = Threshold("duplicate_cosine", 0.999)

MOST_NOTES = 3  # Healthy large models have dozens for each rule, so the last note names the rest.
_SMALL_MATRIX_VALUES = 2**22
_SCREENING_MARGIN = 1.25  # Screening is randomised, so its estimate of the rank needs a margin.
_CHANNELS_PER_OUTLIER = 8  # At most one in this many channels can count as an outlier.
_LEAST_FULL_RANK = 16
_LEAST_FAN_IN = 8  # Shorter channels may be parallel by chance.


def _latest(evidence: Evidence) -> list[Tensor]:
    floats = [
        series for series in evidence.matrices if not is_integer(series[-1].dtype) and evidence[series[-1]].max_abs
    ]
    return [series[-1] for series in evidence.needs(floats, "weights of rank 2 or more, saved in full")]


def _widest_channels(finding: Finding, weight: Tensor) -> Proof:
    return Proof("channels", tuple(finding.channels[: proofs.MOST_LEADING]))


def _copies_beside_originals(finding: Finding, weight: Tensor) -> Proof:
    twins = measures.duplicate_channels(weight, channel_axis(weight), finding.evidence["least_cosine"])
    assert twins
    named = set(finding.channels)
    copies = sorted(named, key=lambda channel: (-twins.cosine[channel], channel))
    pairs = [channel for copy in copies for channel in (int(twins.nearest[copy]), copy) if channel in named]
    return proofs.of_channels(weight, list(dict.fromkeys(pairs)))


def _worst(measurements: list[Measurement], evidence: Evidence, is_low_worse: bool = False) -> Iterator[Measurement]:
    notes = sorted(measurements, key=lambda measurement: measurement.value, reverse=not is_low_worse)
    if notes[MOST_NOTES:]:
        labels = {weight.name: weight.label for weight in _latest(evidence)}
        rest = [labels[note.finding.name] for note in notes[MOST_NOTES:]]
        last = notes[MOST_NOTES - 1]
        notes[MOST_NOTES - 1] = last.with_finding(message=f"{last.finding.message} Less so: {listing(rest, 2)}.")
    return iter(notes[:MOST_NOTES])


@rule(
    "outliers",
    RuleKind.MECHANISM,
    "a few channels stretch a weight's range",
    signal="lost_db",
    advice="This matters when quantising: use a scale for each channel, or keep the layer in higher precision.",
    proof=_widest_channels,
    thresholds=(measures.OUTLIER_RATIO, OUTLIER_LOSS_DB),
)
def outliers(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the int8 signal-to-noise ratio that a weight loses to its outlier channels.

    A few channels have far larger weights than the median channel, so that int8 with one scale for the tensor loses
    much precision. It needs weights. It is always a note, for the three worst tensors.
    """
    measurements, ratio = [], evidence.limits[measures.OUTLIER_RATIO]
    for weight in _latest(evidence):
        if (bounds := evidence.bounds_of(weight)).strongest < ratio * bounds.weakest:
            continue
        channels = measures.outlier_channels(weight, evidence.limits)
        if not 0 < len(channels) <= max(fan_out_and_in(weight)[0] / _CHANNELS_PER_OUTLIER, 1):
            continue
        per_tensor, per_channel, *_ = measures.quantisation_error(weight, channel_axis(weight), 2).snr_db
        if evidence.limits[OUTLIER_LOSS_DB] <= per_channel - per_tensor < np.inf:
            message = (
                f"The range of {weight.label} is stretched by {plural(len(channels), 'channel')} "
                f"({listing(channels, 4)}): "
                f"int8 gives {per_tensor:.1f} dB per tensor, against {per_channel:.1f} dB per channel."
            )
            numbers = {"per_tensor_db": per_tensor, "per_channel_db": per_channel}
            finding = tensor_finding("note", weight, message, sorted(channels), evidence=numbers)
            measurements.append(Measurement(per_channel - per_tensor, finding))
    return _worst(measurements, evidence)


@rule(
    "low-rank",
    RuleKind.MECHANISM,
    "a weight is of low rank",
    signal="rank_share",
    advice="The layer could be smaller or factorised. If that is a surprise, check its initialisation and decay.",
    proof=proofs.by("singular-values"),
    thresholds=(LOW_RANK_SHARE,),
)
def low_rank(evidence: Evidence) -> Iterator[Measurement | NotJudged]:
    """Measure a weight's effective rank as a share of its full rank.

    A matrix's effective rank is a small share of its full rank. It needs weights. It is always a note, for the three
    worst tensors. Random projections screen every matrix, and the suspects are measured exactly. One whose shorter side
    exceeds 16,384 is skipped, which the verdict says.
    """

    def is_suspect(weight: Tensor) -> bool:
        if (full := min(fan_out_and_in(weight))) < _LEAST_FULL_RANK:
            return False
        limit = evidence.limits[LOW_RANK_SHARE] * full
        if screening.is_screened(weight):
            return screening.screen(weight, channel_axis(weight)).least_rank < _SCREENING_MARGIN * limit
        return evidence.bounds_of(weight).least_rank < limit

    suspects = list(filter(is_suspect, _latest(evidence)))
    weights = [weight for weight in suspects if min(fan_out_and_in(weight)) <= measures.MOST_SHORTER_SIDE]
    not_judged = [
        NotJudged(f"The rank of {weight.label}, which is too large")
        for weight in suspects
        if min(fan_out_and_in(weight)) > measures.MOST_SHORTER_SIDE
    ]
    # BLAS spreads one large matrix over the cores well, while small ones go faster side by side.
    are_small = len(weights) > 1 and all(weight.data.size <= _SMALL_MATRIX_VALUES for weight in weights)
    with without_blas_threads() if are_small else nullcontext():
        spectra = parallel(
            lambda weight: measures.spectrum(weight, channel_axis(weight)), weights, threads=THREADS if are_small else 1
        )
    measurements = []
    for weight, spectrum in zip(weights, spectra, strict=True):
        share = spectrum.effective_rank / min(fan_out_and_in(weight))
        if share < evidence.limits[LOW_RANK_SHARE]:
            message = (
                f"{weight.label} uses few of its directions: its effective rank is {spectrum.effective_rank:.1f} "
                f"of {min(fan_out_and_in(weight))}, under {evidence.limits[LOW_RANK_SHARE]:.0%}."
            )
            finding = tensor_finding("note", weight, message, evidence={"effective_rank": spectrum.effective_rank})
            measurements.append(Measurement(share, finding))
    return itertools.chain(_worst(measurements, evidence, is_low_worse=True), not_judged)


@rule(
    "duplicate-channels",
    RuleKind.MECHANISM,
    "channels are copies of each other",
    signal="copy_share",
    advice="Channels that start equal stay equal. Check that the initialisation is random.",
    proof=_copies_beside_originals,
    thresholds=(DUPLICATE_COSINE,),
)
def duplicate_channels(evidence: Evidence) -> Iterator[Measurement | NotJudged]:
    """Measure the share of the output channels that have a near copy, by their cosine similarity.

    Output channels are near copies. It needs weights. It is always a note, for the three worst tensors. With the
    threshold below 0.99, weights of more than 4,096 channels are skipped, which the verdict says.
    """
    least, measurements, not_judged = evidence.limits[DUPLICATE_COSINE], [], []
    for weight in _latest(evidence):
        stop_if_abandoned()
        if (
            evidence.bounds_of(weight).largest_cosine < least
            or fan_out_and_in(weight)[0] < 2
            or fan_out_and_in(weight)[1] < _LEAST_FAN_IN
            or other_lora_factor(weight.name) != weight.name
        ):
            continue
        twins = measures.duplicate_channels(weight, channel_axis(weight), least)
        if twins is None:
            not_judged.append(NotJudged(f"Copies in {weight.label}, which is too large for so low a cosine"))
            continue
        copies = np.flatnonzero(twins.cosine >= least).tolist()
        copies = sorted(set(copies) - set(measures.dead_channels(weight, evidence.limits))) if copies else []
        if copies:
            message = (
                f"{weight.label} has near copies of {plural(len(copies), 'channel')}: such as {copies[0]} of "
                f"{twins.nearest[copies[0]]}, with a cosine of {evidence.limits[DUPLICATE_COSINE]:g} or more."
            )
            channels = sorted({*copies, *twins.nearest[copies].tolist()})
            numbers = {"copies": len(copies), "least_cosine": least}
            finding = tensor_finding("note", weight, message, channels, evidence=numbers)
            measurements.append(Measurement(len(copies) / fan_out_and_in(weight)[0], finding))
    return itertools.chain(_worst(measurements, evidence), not_judged)
