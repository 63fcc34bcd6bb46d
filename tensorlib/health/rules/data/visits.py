"""Compares a sample at one visit with itself at the next, and with the samples around it."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.data import Array
from tensorlib.core.samples import Split
from tensorlib.core.selection import Threshold
from tensorlib.core.text import number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import TINY, Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.tensor_statistics import MissingData

DRIFT_RATIO = Threshold("drift_ratio", 1.25)
REPEATED_SHARE = Threshold("repeated_share", 0.3)
_LEAST_SAMPLES = 16
_MOST_SAMPLES = 0.9  # Augmentation goes both ways, while a drift moves this share of the samples in one.
_NEAR_STEPS, _FIRST_STEPS = 8, 100
_LEAST_VALUES, _MOST_COLUMNS = 4, 64
_SPARE_BITS = 4  # A sample holds this multiple of the bits that would just tell all samples apart.
_SEED_THE_WORKERS = "Each worker has a copy of the data set and its generator. Seed or shard it by get_worker_info()."


@rule(
    "data-drift",
    RuleKind.CAUSE,
    "the samples change from one epoch to the next",
    signal="drift_ratio",
    proof=proofs.Shown("visits"),
    thresholds=(DRIFT_RATIO,),
)
def data_drift(evidence: Evidence) -> Iterator[Measurement]:
    """Measure by what factor the samples' statistics have moved from their first visit to their last.

    Nearly every sample's mean, deviation or length moves one way between its visits, or the targets' spread changes
    after the first epoch. It needs a recording with a data loader.
    """
    split, limit = evidence.samples.training, evidence.limits[DRIFT_RATIO]
    rows = np.flatnonzero((split.samples["visits"] > 1) & (split.samples["index"] >= 0))
    if len(rows) < _LEAST_SAMPLES:
        raise MissingData("samples that a data loader gives more than once")
    drifts = chain(_inputs_drift(evidence, rows), _targets_drift(evidence))
    yield from first_fault(drift for drift in drifts if drift.value > limit)


def _inputs_drift(evidence: Evidence, rows: Array) -> Iterator[Measurement]:
    split = evidence.samples.training
    first, last = (split.samples[column][rows].astype(np.float64) for column in ("first_moments", "last_moments"))
    is_text, spread = split.info.input_kind == "tokens", float(np.median(first[:, 1]))
    names = ("length", "count of distinct tokens") if is_text else ("mean", "standard deviation")
    for column, name in enumerate(names):
        before, after = float(np.median(first[:, column])), float(np.median(last[:, column]))
        if np.mean((last[:, column] - first[:, column]) * (after - before) > 0) > _MOST_SAMPLES:
            finding = evidence.samples.finding(
                split,
                f"A sample's {name} is typically {number(before, 3)} at its first visit, and {number(after, 3)} at "
                "its last.",
                "The data set changes what it stores. Copy a sample before normalising, augmenting or masking it in "
                "place.",
                rows,
                basis=EXACT,
                evidence={"first": before, "last": after},
            )
            scale = max(spread if name == "mean" else min(before, after), TINY)
            yield Measurement(1 + abs(after - before) / scale, finding)


def _targets_drift(evidence: Evidence) -> Iterator[Measurement]:
    """Targets that a teacher makes change too, so this judges only a model that runs alone."""
    split, results = evidence.samples.training, evidence.training.by_module(lambda facts: facts.evaluated)
    first_epoch = split.samples["first_step"].max()
    spreads = [
        (step, target.chance**0.5) for step, target in evidence.targets if target.kind == "squares" and target.chance
    ]
    first, later = (
        [spread for step, spread in spreads if (step > first_epoch) == is_later] for is_later in (False, True)
    )
    is_alone = all(result.model == "trained" for _, _, result in results)
    if not (first and is_alone and evidence.loss) or len(later) < 2 or evidence.loss.has_moving_target:
        return
    finding = evidence.samples.finding(
        split,
        f"The targets have a standard deviation of {number(float(np.mean(first)), 3)} in the first epoch, and of "
        f"{number(later[-1], 3)} at step {spreads[-1][0]:,}.",
        "The data set changes what it stores. Copy a target before scaling or moving it in place.",
        evidence={"first": float(np.mean(first)), "last": later[-1]},
    )
    # Single batches are noisier than the median of all samples, so the root of their ratio counts.
    late = float(np.mean(later[-2:]))
    yield Measurement(math.sqrt(max(late / max(first), min(first) / late)), finding)


def is_continuous(split: Split) -> bool:
    """Return whether inputs are so varied that two samples are never equal by chance."""
    values = split.values.reshape(len(split.values), -1) if split.values.size else np.zeros((0, 0))
    if split.info.input_kind == "tokens" or not values.size:
        return False
    levels = np.mean([np.log2(len(np.unique(column))) for column in values.T[:_MOST_COLUMNS]])
    bits = levels * np.prod(split.info.shape)
    return bool(values.shape[1] >= _LEAST_VALUES and levels > 1 and bits > _SPARE_BITS * np.log2(len(split) + 1))


def _repeats(fingerprints: Sequence[object], gap: int) -> int:
    """Count the batches that equal one of the few that end `gap` steps before them."""
    return sum(
        fingerprint in fingerprints[max(end - _NEAR_STEPS, 0) : end]
        for end, fingerprint in enumerate(fingerprints[gap:])
    )


@rule(
    "repeated-data",
    RuleKind.CAUSE,
    "data that should be fresh is repeated",
    signal="repeated_share",
    proof=proofs.Shown("copies"),
    thresholds=(REPEATED_SHARE,),
)
def repeated_data(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the batches that repeat one just before them, or of the samples that repeat another.

    Batches repeat one just before them, or samples of continuous values repeat another index's. It needs a recording.
    """
    split, limit = evidence.samples.training, evidence.limits[REPEATED_SHARE]
    repeated = chain(_repeated_batches(evidence, split), _repeated_samples(evidence, split, limit))
    yield from first_fault(measurement for measurement in repeated if measurement.value > limit)


def _repeated_batches(evidence: Evidence, split: Split) -> Iterator[Measurement]:
    noted = evidence.training.noted(lambda facts: facts.input_fingerprint)
    prints = [fingerprint for step, fingerprint in noted if step < noted[0][0] + _FIRST_STEPS]
    # Small batches of a few possible texts repeat by chance, and then as often at a distance as close by.
    repeats, by_chance = (_repeats(prints, gap) for gap in (0, _NEAR_STEPS))
    # A short data set comes round again too, but then no new batches follow. A policy reuses its rollouts by design.
    is_a_policy = evidence.training.is_weighted_by_rewards or (evidence.loss and evidence.loss.has_moving_target)
    if len(set(prints[len(prints) // 4 :])) > _NEAR_STEPS and not is_a_policy:
        message = f"{repeats:,} of the first {plural(len(prints), 'batch')} are the same as one just before them."
        numbers = {"repeated": repeats, "batches": len(prints)}
        finding = evidence.samples.finding(split, message, _SEED_THE_WORKERS, basis=EXACT, evidence=numbers)
        yield Measurement((repeats - by_chance) / len(prints), finding)


def _repeated_samples(evidence: Evidence, split: Split, limit: float) -> Iterator[Measurement]:
    copies, steps = review.copies_within(split), split.samples["first_step"]
    if not (len(copies.rows) and is_continuous(split)):
        return
    # The samples that were only read ahead all have one step.
    is_scanned = steps[copies.rows] == split.info.scanned_at
    gaps = np.where(is_scanned, np.inf, np.abs(steps[copies.rows] - steps[copies.other_rows]))
    finding = evidence.samples.finding(
        split,
        f"{len(copies.rows):,} of {plural(len(split), 'training sample')} have exactly the input of another index.",
        f"Unless they were oversampled on purpose, check how they are made. {_SEED_THE_WORKERS}",
        copies.rows,
        severity="warning" if np.median(gaps) <= _NEAR_STEPS / 2 or copies.have_other_labels.mean() > limit else "note",
        evidence={"copies": len(copies.rows), "samples": len(split)},
    )
    yield Measurement(len(copies.rows) / len(split), finding)
