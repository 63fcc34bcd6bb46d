"""Detects batches that repeat, come sorted, or are corrupt."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorlib.core.data import is_integer
from tensorlib.core.facts import Fault, Repetition
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import number, plural
from tensorlib.health import proofs, saved_batches
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.loss_curve import LossCurve
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import LEAST_BATCH_SIZE
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import LEAST_SAVES, MissingData, Series

_LEAST_REPEATS, _LEAST_SLICES, _FEW_SAMPLES = 10, 4, 3
_MEMORISED_GAP = 5  # A memorising model's evaluation loss is this multiple of its training loss.
_UNLEARNT_SHARE = 0.4  # Its evaluation loss also stays above this share of the first value.
_SPIKE_RATIO = 5  # Without a recording, a spike is a loss of this multiple of the median.
_STEPS_BEFORE, _LEAST_STEPS_BEFORE, _STEPS_AFTER = 20, 10, 3  # A spike is compared with these neighbours.
_EXCESS_BEFORE, _EXCESS_AFTER = 0.1, 0.2  # The neighbours of an isolated spike reach under these shares of it.
_OUTLIER_RATIO = 8  # A corrupt sample peaks at this multiple of the usual largest value.
_WORSE_THAN_CHANCE = 1.5
_LEAST_SPIKE_BATCH_SIZE = 16  # An epoch's last batch may be tiny, and its loss can then be anything.
_SORTED_SHARE = 0.5  # In sorted data, over this share of the labels' variance lies between batches.
_SHUFFLED_MARGIN = 3  # That share must also be this multiple of what shuffling leaves.
_CONCLUSIVE_BATCHES = 20


@rule("same-batch", RuleKind.CAUSE, "every step sees the same batch", signal="samples", proof=proofs.Shown("batches"))
def same_batch(evidence: Evidence) -> Iterator[Measurement]:
    """Count the samples of the one batch that the last steps are all trained on.

    Every step has the same input, or the data set has three samples at most. It is a note unless something shows that
    there is more data: the loader, the tensor that the batch is cut from, or an evaluation that is larger or far worse.
    It needs saved inputs.
    """
    fingerprints, least = evidence.training.noted(lambda facts: facts.input_fingerprint), _LEAST_REPEATS
    if not fingerprints:
        saved = next(iter(evidence.needs(evidence.series(Role.INPUT), "inputs", LEAST_SAVES)))
        fingerprints = [(tensor.step or 0, evidence.is_unchanged(tensor, saved[-1])) for tensor in saved]
        least = LEAST_SAVES
    if few := _few_samples(evidence):
        yield few
        return
    repeats = next(
        (count for count, (_, fingerprint) in enumerate(reversed(fingerprints)) if fingerprint != fingerprints[-1][1]),
        len(fingerprints),
    )
    inputs = evidence.inputs
    if repeats < least or not inputs:
        return
    size = inputs[-1][1].shape[0]
    step = fingerprints[-repeats][0]
    loss = evidence.loss
    held_out = evidence.evaluation_loss
    repetition = next(
        (batch.repeated for _, batch in reversed(evidence.batches) if batch.repeated), Repetition(1, None)
    )
    batches = repetition.loader_batches or 0
    is_stuck = batches > 1 or repeats < len(fingerprints) - 1

    is_memorised = bool(
        held_out and loss and held_out.late > max(_MEMORISED_GAP * loss.late, _UNLEARNT_SHARE * held_out.first)
    )
    is_by_design = any(stats.kind == "LBFGS" for audit in evidence.training.audits[:1] for stats in audit.optimizers)
    is_likely = (
        batches != 1
        and not is_by_design
        and (repetition.part_of >= _LEAST_SLICES or is_memorised or _is_evaluated_on_more(evidence))
    )
    loader = f" The loader has {batches:,} batches." if batches > 1 else ""
    finding = warning(
        inputs[-1][1].name,
        step,
        f"The same batch of {plural(size, 'sample')} is used at every step from {step:,} on.{loader}",
        "Unless that is all the data, make the iterator or the random generator once, outside the loop, and draw "
        "from it at each step.",
        "warning" if is_stuck or is_likely else "note",
        basis=EXACT if is_stuck else LIKELY,
        source=evidence.batches[-1][1].source,
        evidence={"loader_batches": batches or None},
    )
    yield Measurement(size, finding)


def _few_samples(evidence: Evidence) -> Measurement | None:
    """A data set whose length counts its columns, its files or its keys gives a loader next to nothing."""
    if not evidence.samples.has_training or len(table := evidence.samples.training) > _FEW_SAMPLES:
        return None
    if table.index_of(0) is None or table.samples["changes"].any() or table.info.batch_size <= _FEW_SAMPLES:
        return None
    finding = evidence.samples.finding(
        table,
        f"The training data set gives only {plural(len(table), 'sample')}, where its loader asks for batches of "
        f"{table.info.batch_size:,}.",
        "Check the data set's __len__, and how its files are split into samples.",
        basis=EXACT,
        exhibit="samples",
    )
    return Measurement(len(table), finding)


def _is_isolated(loss: LossCurve, step: int, usual: float, peak: float) -> bool:
    """Return whether the loss is near its usual level just before a spike and soon after it."""
    before, after = loss.values[loss.steps < step], loss.values[loss.steps > step][:_STEPS_AFTER]
    if len(before) < _LEAST_STEPS_BEFORE or len(after) < _STEPS_AFTER:
        return False
    height = peak - usual
    return bool(before[-1] - usual < _EXCESS_BEFORE * height and after.min() - usual < _EXCESS_AFTER * height)


def _outlying_samples(evidence: Evidence, series: Series, step: int, spikes: list[int]) -> Finding | None:
    """Report the samples at a step whose values are far larger than those of the batches without a spike."""
    batch = next((tensor for tensor in series if tensor.step == step and saved_batches.is_readable(tensor)), None)
    usual = float(np.median([evidence[tensor].max_abs or 0 for tensor in series if tensor.step not in spikes] or [0]))
    if not (batch and usual and (evidence[batch].max_abs or 0) > _OUTLIER_RATIO * usual):
        return None
    peaks = np.abs(saved_batches.values_of(batch)).reshape(batch.shape[0], -1).max(1)
    sample, largest, count = int(peaks.argmax()), float(peaks.max()), int(np.sum(peaks > _OUTLIER_RATIO * usual))
    return warning(
        batch.name,
        step,
        f"Sample {sample} of that batch's {batch.name} reaches {number(largest, 3)}, where batches usually reach "
        f"{number(usual, 3)}; {count:,} of {plural(len(peaks), 'sample')} are like that.",
        "Find those samples in the data, and fix or drop them. Look for a sentinel value, or another unit.",
        basis=EXACT,
        evidence={"sample": sample, "largest": largest, "usual_largest": usual},
    )


def _is_evaluated_on_more(evidence: Evidence) -> bool:
    """Nobody holds out more samples than they train on. A grid of one or two features is made for a plot."""
    size, *features = evidence.inputs[-1][1].shape
    passes = evidence.training.by_module(lambda facts: facts.evaluations)
    shapes = [evaluation.input.shape for _, _, evaluation in passes if evaluation.input and evaluation.input.shape]
    return bool(evidence.targets) and math.prod(features) > 2 and any(shape[0] > size for shape in shapes)


@rule(
    "unshuffled",
    RuleKind.CAUSE,
    "the data comes sorted by class",
    signal="variance_between_batches",
    proof=proofs.Shown("batch-labels"),
)
def unshuffled(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the labels' variance that lies between batches.

    Labels differ much more from batch to batch than within a batch. It needs saved targets and loss.
    """
    labels = evidence.label_statistics
    targets = [target for _, target in evidence.targets if target.kind in ("classes", "binary")]
    if len(labels) < LEAST_SAVES or not targets:
        raise MissingData("the labels of several batches")
    steps, sizes, means, stds = np.array([(step, stats.count, stats.mean, stats.std) for step, stats in labels]).T
    size = int(np.median(sizes))
    between, within = float(means.var()), float(np.mean(stds**2))
    if size < LEAST_BATCH_SIZE or not between or means.min() < 0 or (evidence.loss and evidence.loss.has_moving_target):
        return
    # Among shuffled batches of n samples, 1/n of the labels' variance lies between the batches.
    share = between / (between + within)
    if share > max(_SORTED_SHARE, _SHUFFLED_MARGIN / size):
        pure = float(np.mean(stds == 0))
        finding = warning(
            targets[0].name,
            int(steps[0]),
            f"The batches come sorted by class: {pure:.0%} of them hold a single class, and {share:.0%} of the "
            f"labels' variance lies between batches, where shuffling leaves {1 / size:.0%}.",
            "Shuffle the training data at each epoch, as with shuffle=True in the DataLoader.",
            basis=EXACT if len(steps) >= _CONCLUSIVE_BATCHES else LIKELY,
            evidence={"single_class_batches": pure},
        )
        yield Measurement(share, finding)


@rule("bad-batch", RuleKind.CAUSE, "a batch is corrupt", signal="loss_rise", proof=proofs.by("histogram"))
def bad_batch(evidence: Evidence) -> Iterator[Measurement]:
    """Measure how far one step's loss spikes above the steps around it.

    The loss spikes on a batch that has an outlying sample, or it jumps above chance for a single step. It needs a save
    at the spike.
    """
    loss = evidence.loss
    float_series = [
        series
        for series in evidence.series(Role.INPUT, Role.TARGET)
        if len(series) > 1 and not is_integer(series[0].dtype)
    ]
    if loss is None or not (float_series or evidence.training.audits):
        raise MissingData("a loss and the inputs at several steps")
    spikes = [step for step, fault in evidence.training.noted(lambda facts: facts.fault) if fault is Fault.LOSS_SPIKE]
    if not evidence.training.audits:
        spikes = loss.steps[1:][loss.values[1:] > _SPIKE_RATIO * abs(np.median(loss.values))].tolist()
    for step in spikes:
        value, before = loss.value_at(step), loss.values[loss.steps < step][-_STEPS_BEFORE:]
        if value is None or not before.size:
            continue
        usual = float(np.median(before))
        jump = f"The loss jumps from {number(usual, 3)} to {number(value, 3)} at step {step:,}"
        numbers = {"loss": value, "usual_loss": usual}
        outliers = (_outlying_samples(evidence, series, step, spikes) for series in float_series)
        if finding := next(filter(None, outliers), None):
            message, numbers = f"{jump}. {finding.message}", numbers | finding.evidence
            yield Measurement(value - usual, replace(finding, message=message, evidence=numbers))
            return
        tensors = (tensor for series in evidence.series(Role.PREDICTION, Role.INPUT) for tensor in series)
        size = max((tensor.shape[0] for tensor in tensors if tensor.step == step and tensor.shape), default=0)
        is_worse_than_chance = loss.chance and value > _WORSE_THAN_CHANCE * loss.chance and not loss.has_moving_target
        if is_worse_than_chance and size >= _LEAST_SPIKE_BATCH_SIZE and _is_isolated(loss, step, usual, value):
            finding = warning(
                "loss",
                step,
                f"{jump}, which is worse than chance, and comes back at once. That batch's inputs are of the usual "
                "size.",
                "Look at that batch's inputs and targets, which were saved: they may not belong together.",
                evidence=numbers,
            )
            yield Measurement(value - usual, finding)
            return
