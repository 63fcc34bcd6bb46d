"""Detects labels that mean something else in evaluation than in training."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.samples import Evaluated, Samples
from tensorlib.health.tensor_statistics import MissingData

MISREAD_SHARE = Threshold("misread_share", 0.25)
_LEAST_EPOCHS, _LEAST_SAMPLES = 1.5, 20
_OTHER_SCALE = 3
_NEAR_TRAINING = 0.75  # With its labels read rightly, an evaluation must reach this share of training's accuracy.
_ONE_MAPPING = "Build the mapping from names to labels once, and use it for every split."


@rule(
    "label-mapping",
    RuleKind.CAUSE,
    "labels mean something else in evaluation",
    signal="misread_share",
    proof=proofs.Shown("confusion"),
    thresholds=(MISREAD_SHARE,),
)
def label_mapping(evidence: Evidence) -> Iterator[Measurement]:
    """Measure how much accuracy or R² an evaluation loses because its labels mean something else than training's.

    Class names differ between splits, many evaluated samples are of classes that training lacks or all have one label,
    renaming the labels would gain much accuracy, or predictions follow their targets on another scale. It needs a
    recording.
    """
    samples, limit = evidence.samples, evidence.limits[MISREAD_SHARE]
    tests = [
        test
        for test in samples.require_evaluated(samples.held_out_as_fed)
        if test.split.info.target_kind in ("class", "number") or (test.last.pairs and not samples.writes_text)
    ]
    if not tests:
        raise MissingData("a recording in which a model with one label for each sample is evaluated")
    yield from first_fault(measurement for test in tests for measurement in _misread(samples, test, limit))


def _misread(samples: Samples, test: Evaluated, limit: float) -> Iterator[Measurement | None]:
    kind = test.split.info.target_kind
    if kind == "number":
        yield _in_other_units(samples, test, limit)
        return
    yield _named_otherwise(samples, test)
    if not test.last.passes:
        yield _never_trained(samples, test, limit)
        return
    pairs = review.confusions(test.split, test.last)
    if sum(count for _, _, count in pairs) >= _LEAST_SAMPLES:
        if kind == "class":
            yield from (_never_trained(samples, test, limit), _all_alike(samples, test, limit))
        yield _renamed(samples, test, pairs, limit)


def _named_otherwise(samples: Samples, test: Evaluated) -> Measurement | None:
    """Without predictions, each class counts for an equal part of the score."""
    ours, theirs = samples.training.info.class_names, test.split.info.class_names
    pairs = enumerate(zip(ours, theirs, strict=False))
    if not (differing := [label for label, (left, right) in pairs if left != right and right in ours]):
        return None
    label = differing[0]
    message = f"The label {label} means {ours[label]!r} in training, and {theirs[label]!r} in {test.where}."
    finding = samples.finding(test.split, message, _ONE_MAPPING, basis=EXACT, evidence={"classes": len(differing)})
    return Measurement(len(differing) / len(theirs), finding)


def _never_trained(samples: Samples, test: Evaluated, limit: float) -> Measurement | None:
    training, split = samples.training, test.split
    known, labels = np.unique(training.samples["label"]), split.samples["label"]
    is_new = np.isfinite(labels) & ~np.isin(labels, known)
    # A short run may not have come to every class, and an anomaly detector is trained on one.
    distinct = len(np.unique(training.samples["origin"] ^ training.samples["content"]))
    has_come_round = training.samples["visits"].sum() > _LEAST_EPOCHS * distinct
    has_come_round |= any(scan.is_whole for scan in samples.evidence.training.dry_run.scans[:1])
    is_whole = has_come_round and training.info.class_count == split.info.class_count > 0
    if training.info.target_kind != "class" or not is_whole or len(known) < 2 or not is_new.any():
        return None
    finding = samples.finding(
        split,
        f"{is_new.mean():.0%} of the samples of {test.where} are of classes that training never has: "
        f"{listing([split.label_text(label) for label in np.unique(labels[is_new])], 4)}.",
        "Shuffle or stratify the data before you split it.",
        np.flatnonzero(is_new),
        basis=EXACT,
    )
    return Measurement(is_new.mean(), finding, limit)


def _all_alike(samples: Samples, test: Evaluated, limit: float) -> Measurement | None:
    """A folder without a subfolder for each class, or a test set without labels, gives every sample the same one."""
    split, labels = test.split, np.unique(test.split.samples["label"])
    if len(labels) > 1 or len(np.unique(review.usual_predictions(split))) < 2:
        return None
    message = (
        f"All {plural(len(split), 'sample')} of {test.where} have the label {split.label_text(labels[0])}, and the "
        "model takes them for several classes."
    )
    finding = samples.finding(
        split, message, "Check where that split's labels come from. Each class may need a folder."
    )
    return Measurement((samples.training_accuracy or 0) - (test.last.accuracy or 0), finding, limit)


def _in_other_units(samples: Samples, test: Evaluated, limit: float) -> Measurement | None:
    """The score of a regression is the share of the variance that it explains, and a linear map gives the most."""
    labels, predictions = test.split.samples["label"], review.usual_predictions(test.split)
    is_measurable = len(labels) >= _LEAST_SAMPLES and np.isfinite(labels + predictions).all()
    if not (is_measurable and labels.std() and predictions.std()) or samples.evidence.outcome is not Outcome.GOOD:
        return None
    correlation = np.corrcoef(labels, predictions)[0, 1]
    if correlation < _NEAR_TRAINING or 1 / _OTHER_SCALE < labels.std() / predictions.std() < _OTHER_SCALE:
        return None
    finding = samples.finding(
        test.split,
        f"The predictions for {test.where} follow their targets (a correlation of {correlation:.2f}), but have a "
        f"standard deviation of {number(predictions.std(), 3)} against {number(labels.std(), 3)}.",
        "Undo the scaling of training's targets on the predictions, exactly once.",
        evidence={"correlation": correlation},
    )
    explained = max(1 - np.mean((labels - predictions) ** 2) / labels.var(), 0)
    return Measurement(1 - explained / correlation**2, finding, limit)


def _renamed(samples: Samples, test: Evaluated, pairs: list[tuple[int, int, int]], limit: float) -> Measurement | None:
    mapping, hits, by_label = dict[int, int](), 0, Counter[int]()
    for label, predicted, count in pairs:
        by_label[label] += count
        if label not in mapping and predicted not in mapping.values():
            mapping[label], hits = predicted, hits + count
    total = by_label.total()
    accuracy = sum(count for label, predicted, count in pairs if label == predicted) / total
    if test.last.pairs and test.last.accuracy is not None:  # Only the commonest pairs of tags or pixels are kept.
        accuracy, total = test.last.accuracy, max(total, test.last.targets)
    renamed, commonest = hits / total, max(by_label.values()) / total
    # Most tags and pixels are background, so a gain counts as a share of the rest, and must fix most errors.
    if test.split.info.target_kind != "class":
        limit = max((1 - accuracy) * _NEAR_TRAINING, (1 - commonest) * limit)
    if renamed < max(_NEAR_TRAINING * (samples.training_accuracy or 1), commonest + limit / 2):
        return None
    moves = [f"{label} as {predicted}" for label, predicted in mapping.items() if label != predicted]
    finding = samples.finding(
        test.split,
        f"The accuracy on {test.where} is {accuracy:.0%}, and would be {renamed:.0%} with its labels renamed: the "
        f"model reads {listing(moves, 4)}.",
        _ONE_MAPPING,
        evidence={"accuracy": accuracy, "renamed_accuracy": renamed},
    )
    return Measurement(renamed - accuracy, finding, limit)
