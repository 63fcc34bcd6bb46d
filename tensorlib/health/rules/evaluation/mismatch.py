"""Detects evaluation inputs that are preprocessed differently from training inputs."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.facts import InputStats
from tensorlib.core.samples import Split
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import MORE_THAN_HALF, Measurement, first_fault
from tensorlib.health.outcome import LEAST_BATCH_SIZE
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.data.input_scale import float_inputs, input_statistics
from tensorlib.health.rules.evaluation import preparation
from tensorlib.health.samples import Evaluated
from tensorlib.health.tensor_statistics import MissingData

MISMATCH_RATIO = Threshold("mismatch_ratio", 1.7)
_LEAST_VALUES = 64
_OUTSIDE_SHARE = 0.75
_ANOMALY_EXPONENT = 3  # An autoencoder is often tested on anomalies, so its limit is raised to this power.
_SAME_DOMAIN = 0.1  # Of the distance between the two splits' means and standard deviations.
_RANGE_MARGIN = 1.3  # The standard deviation must lie outside the training batches' range by this factor.
_HARMLESS_LOSS_RATIO = 1.1  # An evaluation loss within this multiple of the training loss shows no harm.


@rule(
    "evaluation-mismatch",
    RuleKind.CAUSE,
    "evaluation inputs are prepared differently from training's",
    signal="differing_share",
    proof=proofs.Shown("both-inputs", proofs.by("histogram")),
    thresholds=(MISMATCH_RATIO,),
)
def evaluation_mismatch(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of a later pass's channels, features, pixels or rows that are prepared unlike training's.

    A later pass's inputs have another scale, order of channels, scaler, size, template or vocabulary than training's,
    and the model does worse on them; or they are augmented at random. It is a note for inputs that the model is then
    adapted to, or an autoencoder's anomalies. It needs inputs of both modes.
    """
    samples = evidence.samples
    if not samples.has_training:
        yield from _by_batches(evidence)
    else:
        tests = samples.require_evaluated(samples.held_out_as_fed)
        if evidence.loss and evidence.loss.has_moving_target:
            tests = [test for test in tests if _is_beyond(samples.training, test.split)]
        ratio = evidence.limits[MISMATCH_RATIO]
        yield from first_fault(
            _excused(evidence, test, fault) for test in tests for fault in preparation.difference(samples, test, ratio)
        )


def _excused(evidence: Evidence, test: Evaluated, fault: Measurement) -> Measurement:
    """Make a note of a difference that the training is about."""
    wider = evidence.limits[MISMATCH_RATIO] ** _ANOMALY_EXPONENT
    if _is_adapted_to(evidence, test):
        return fault.with_finding(
            severity="note", advice="The model is then trained on such inputs, so it may be meant."
        )
    if _reconstructs_its_input(evidence) and not preparation.difference(evidence.samples, test, wider):
        return fault.with_finding(severity="note", advice="That is as it should be if they are anomalies.")
    return fault


def _reconstructs_its_input(evidence: Evidence) -> bool:
    pairs = [(batch.input, batch.target) for _, batch in evidence.batches if batch.input and batch.target]
    return bool(pairs) and all(
        (target.count, target.min, target.max) == (math.prod(stats.shape), stats.min, stats.max)
        for stats, target in pairs
    )


def _is_adapted_to(evidence: Evidence, test: Evaluated) -> bool:
    """Inputs that the model is then trained on without labels are a second domain's."""
    (mean, std), (our_mean, our_std) = review.moments_of(test.split), review.moments_of(evidence.samples.training)
    if mean is None or std is None or our_mean is None or our_std is None:
        return False
    gap = math.dist((mean, std), (our_mean, our_std))
    return any(
        math.dist((mean, std), (batch.input.mean, batch.input.std)) < _SAME_DOMAIN * gap
        for step, batch in evidence.batches
        if (step or 0) > test.rounds[0][0] and batch.target is None and batch.input and batch.input.is_measured
    )


def _is_beyond(training: Split, split: Split) -> bool:
    """A trained agent visits other states than a learning one did, but hardly any outside their whole range."""
    if not split.values.size or split.values.shape[1:] != training.values.shape[1:]:
        return False
    is_outside = (split.values < training.values.min((0, 1))) | (split.values > training.values.max((0, 1)))
    return bool(is_outside.mean((0, 1)).max() > _OUTSIDE_SHARE)


def _by_batches(evidence: Evidence) -> Iterator[Measurement]:
    """Without a table of samples, compare the mean and the standard deviation of single batches."""
    trained = [stats for _, stats in float_inputs(evidence)]
    passes = evidence.training.by_module(lambda facts: facts.evaluations)
    evaluations = [
        (step, evaluation.input, evaluation.source)
        for step, _, evaluation in passes
        if evaluation.input and evaluation.input.is_measured
    ]
    for tensor in evidence.statistics if not evaluations else ():
        if tensor.name == trained[0].name and tensor.frame.mode == "eval":
            evaluations.append((tensor.step or 0, input_statistics(evidence, tensor), None))
    evaluations = [
        (step, stats, line)
        for step, stats, line in evaluations
        if stats.is_measured and stats.module == trained[0].module and len(stats.shape) == len(trained[0].shape)
        if math.prod(stats.shape) >= _LEAST_VALUES and (stats.shape[0] >= LEAST_BATCH_SIZE or len(stats.shape) > 2)
    ]
    if not evaluations:
        raise MissingData("the inputs of an evaluation")
    means, stds = np.array([(stats.mean, stats.std) for stats in trained]).T
    ratio, std = evidence.limits[MISMATCH_RATIO], float(np.median(stds))

    def differs(stats: InputStats) -> bool:
        # Training's own batches may vary much, and the evaluation has to lie outside them all.
        is_rescaled = (
            not min(std / ratio, stds.min() / _RANGE_MARGIN)
            <= stats.std
            <= max(std * ratio, stds.max() * _RANGE_MARGIN)
        )
        return bool(is_rescaled or np.abs(means - stats.mean).min() > (ratio - 1) * std)

    mismatched = [evaluation for evaluation in evaluations if differs(evaluation[1])]
    held_out, loss = evidence.evaluation_loss, evidence.loss
    does_as_well = held_out is not None and loss is not None and held_out.late <= _HARMLESS_LOSS_RATIO * loss.late
    if mismatched and std and not does_as_well and not (loss and loss.has_moving_target):
        step, stats, line = mismatched[0]
        finding = warning(
            trained[0].name,
            step,
            f"Evaluation inputs{at_line(line)} have a mean of {number(stats.mean, 3)} and a standard deviation of "
            f"{number(stats.std, 3)}. Those of training have {number(float(np.median(means)), 3)} and "
            f"{number(std, 3)}.",
            "Scale and normalise the evaluation data in the same way, with the statistics of the training data.",
            source=line,
            evidence={
                "evaluation_mean": stats.mean,
                "evaluation_std": stats.std,
                "training_mean": float(np.median(means)),
                "training_std": std,
            },
        )
        yield Measurement(len(mismatched) / len(evaluations), finding, MORE_THAN_HALF)
