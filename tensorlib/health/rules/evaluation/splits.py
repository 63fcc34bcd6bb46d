"""Compares an evaluation's samples and labels with training's."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import from_files, review
from tensorlib.core.samples import AS_LOADED
from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, at_line, rule
from tensorlib.health.rules.data.visits import is_continuous
from tensorlib.health.samples import EVALUATION, HELD_OUT, Evaluated, Samples
from tensorlib.health.tensor_statistics import MissingData

LEAKED_SHARE = Threshold("leaked_share", 0.02)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])|\.eval\(", re.IGNORECASE)
_LEAST_EPOCHS = 1.5
_WHOLE, _ROUNDING = 0.98, 0.006
_LEAST_LEAKED, _LEAST_SAMPLES = 3, 20
_CHANCE_MARGIN = 1.5  # Copies are a leak if there are so many times what training's own copies would lead to.
_OTHER_SCALE = 3
_RENAMING_GAIN = 0.25  # Renaming the classes must gain this much accuracy.
_NEAR_TRAINING = 0.75  # It must also reach this share of training's accuracy.


@rule(
    "split-leak",
    RuleKind.CAUSE,
    "the model is evaluated on samples that it was trained on",
    proof=proofs.Shown("copies"),
    thresholds=(LEAKED_SHARE,),
)
def split_leak(evidence: Evidence) -> Iterator[Finding]:
    """Count the evaluated samples that the same weights had been trained on before.

    Evaluated samples had been trained on by the same weights. It is a note for a few, for copies that a small discrete
    space must have, and for a training set that is scored on purpose, and not printed as a test. Near copies aren't
    found. It needs a recording, or a data set's own folders or arrays.
    """
    samples = evidence.samples
    if not samples.has_training:
        yield from _leaks_among_files(samples)
        return
    tests = samples.require_evaluated(samples.scanned)
    tests = [test for test in tests if not (test.last.is_generation or test.last.is_unrolled)]
    if not tests:
        raise MissingData(EVALUATION)
    if (evidence.loss and evidence.loss.has_moving_target) or _is_transductive(evidence):
        raise MissingData("a fixed training set that leaves out the evaluated inputs, unlike an agent's or a graph's")
    findings = filter(None, (_leak(samples, test) for test in tests))
    yield from sorted(findings, key=lambda finding: finding.severity == "note")[:1]


def _is_transductive(evidence: Evidence) -> bool:
    """A graph's nodes all go through the model at each step, and the loss takes only those of training."""
    table = evidence.samples.training
    return any(
        batch.input.shape[:1] == [len(table)] and batch.target.count < len(table)
        for _, batch in evidence.batches
        if batch.input and batch.target
    )


def _leak(samples: Samples, test: Evaluated) -> Finding | None:
    training, split = samples.training_like(test.split), test.split
    copies, is_ahead = review.copies_across(split, training), training.info.scanned_at is not None
    was_trained = is_ahead | (
        training.samples["first_step"][copies.other_rows] <= split.samples["last_step"][copies.rows]
    )
    rows, originals = copies.rows[was_trained], copies.other_rows[was_trained]
    share = len(rows) / len(split)
    line = samples.evidence.training.line_at(test.last.source)
    is_named_held_out = bool(HELD_OUT.search(split.name) or (HELD_OUT.search(line) and not _TRAINING.search(line)))
    is_named_held_out |= _is_printed_as_held_out(samples, test)
    # Scripts also score their training set, on purpose.
    if not len(rows) or (share >= _WHOLE and not is_named_held_out and not _is_the_only_test(samples, test)):
        return None
    is_same_sample = (
        np.mean(split.samples["origin"][rows] == training.samples["origin"][originals]) > 1 / 2
        and split.samples["origin"].any()
    )
    # In a small discrete space, any two draws have samples in common.
    within_training = review.copies_within(training)
    by_chance = (
        len(np.union1d(within_training.rows, within_training.other_rows)) / len(training)
        if (training.samples["index"] >= 0).all()
        else 1
    )
    is_chance = not (is_same_sample or is_continuous(training)) and share <= _CHANCE_MARGIN * by_chance + 3 / np.sqrt(
        len(split)
    ) * np.sqrt(by_chance)
    is_serious = (
        share >= samples.evidence.limits[LEAKED_SHARE] and len(rows) >= _LEAST_LEAKED and len(split) >= _LEAST_SAMPLES
    )
    # A model that has been scored elsewhere may go on to predict for anything, as a recommender does for all items.
    is_in_use = not test.last.targets and any(other.last.targets for other in samples.evaluated)
    is_meant = (share >= _WHOLE or not test.last.passes or is_in_use) and not is_named_held_out
    how = "are the very same entries of one data set as" if is_same_sample else "have exactly the inputs of"
    how, example = ("are copies of", text) if (text := _example_text(copies)) else (how, "")
    return samples.finding(
        split,
        f"{len(rows):,} of the {plural(len(split), 'sample')} of {split.name.removesuffix(AS_LOADED)}"
        f"{at_line(test.last.source)} {how} samples that the model {'is' if is_ahead else 'had been'} trained on"
        f"{at_line(training.info.source)}.{example}",
        "Split first, and oversample or augment only then. In cross-validation, make a new model for each fold.",
        rows,
        severity="warning" if is_serious and not (is_chance or is_meant) else "note",
        basis=EXACT,
        evidence={"leaked": len(rows), "samples": len(split)},
    )


def _example_text(copies: review.Copies) -> str:
    copy, original = copies.split.path_of(copies.rows[0]), copies.other.path_of(copies.other_rows[0])
    return f" For example, {copy} is {original}." if copy and original and copy != original else ""


def _leaks_among_files(samples: Samples) -> Iterator[Finding]:
    """Compare a data set's own folders or arrays, which no model has been given yet."""
    run = samples.evidence.run
    if run.listed_steps() or (has_copies := from_files.has_copies_of_training(run)) is None:
        raise MissingData(EVALUATION)
    splits = review.splits_of(run) if has_copies else []
    for copies in (review.copies_across(split, splits[0]) for split in splits[1:]):
        if count := len(copies.rows):
            is_serious = count >= max(_LEAST_LEAKED, samples.evidence.limits[LEAKED_SHARE] * len(copies.split))
            yield samples.finding(
                copies.split,
                f"{count:,} of the {plural(len(copies.split), 'sample')} of {copies.split.name} are copies of "
                f"training's.{_example_text(copies)}",
                "Remove them from one of the two. The Data page lists them.",
                copies.rows,
                severity="warning" if is_serious and is_continuous(splits[0]) else "note",
                name=next(tensor.name for tensor in run.tensors() if tensor.shape),
                step=None,
                basis=EXACT,
                exhibit="copies",
                evidence={"leaked": count, "samples": len(copies.split)},
            )


def _is_printed_as_held_out(samples: Samples, test: Evaluated) -> bool:
    """Return whether, at each round, the script prints this accuracy and no other of that step as a test's."""
    matches = [
        [accuracy for accuracy in samples.accuracies_at(step) if printed.distance_to(accuracy) < _ROUNDING]
        == [result.accuracy]
        for step, result in test.rounds
        for printed in result.printed
        if printed.is_named_held_out
    ]
    return bool(matches) and all(matches)


def _is_the_only_test(samples: Samples, test: Evaluated) -> bool:
    return samples.evaluated == [test] and bool(test.last.targets)


@rule("label-mapping", RuleKind.CAUSE, "labels mean something else in evaluation", proof=proofs.Shown("confusion"))
def label_mapping(evidence: Evidence) -> Iterator[Finding]:
    """Measure how much accuracy an evaluation would gain if its labels were renamed one for one.

    Class names differ between splits, many evaluated samples are of classes that training lacks or all have one label,
    renaming the labels would gain much accuracy, or predictions follow their targets on another scale. It needs a
    recording.
    """
    samples = evidence.samples
    tests = [
        test
        for test in samples.require_evaluated(samples.held_out_as_fed)
        if test.split.info.target_kind in ("class", "number") or (test.last.pairs and not samples.writes_text)
    ]
    if not tests:
        raise MissingData("a recording in which a model with one label for each sample is evaluated")
    findings = (
        (_in_other_units if test.split.info.target_kind == "number" else _renamed)(samples, test) for test in tests
    )
    yield from list(filter(None, findings))[:1]


def _never_trained(samples: Samples, test: Evaluated) -> Finding | None:
    training, split = samples.training, test.split
    known, labels = np.unique(training.samples["label"]), split.samples["label"]
    is_new = np.isfinite(labels) & ~np.isin(labels, known)
    # A short run may not have come to every class, and an anomaly detector is trained on one.
    distinct = len(np.unique(training.samples["origin"] ^ training.samples["content"]))
    has_come_round = training.samples["visits"].sum() > _LEAST_EPOCHS * distinct
    has_come_round |= any(scan.is_whole for scan in samples.evidence.training.dry_run.scans[:1])
    is_whole = has_come_round and training.info.class_count == split.info.class_count > 0
    if training.info.target_kind != "class" or not is_whole or len(known) < 2 or is_new.mean() < _RENAMING_GAIN:
        return None
    return samples.finding(
        split,
        f"{is_new.mean():.0%} of the samples of {split.name}{at_line(test.last.source)} are of classes that training "
        f"never has: {listing([split.label_text(label) for label in np.unique(labels[is_new])], 4)}.",
        "Shuffle or stratify the data before you split it.",
        np.flatnonzero(is_new),
        basis=EXACT,
        evidence={"share": is_new.mean()},
    )


def _all_alike(samples: Samples, test: Evaluated) -> Finding | None:
    """A folder without a subfolder for each class, or a test set without labels, gives every sample the same one."""
    split, labels = test.split, np.unique(test.split.samples["label"])
    is_wrong = (test.last.accuracy or 0) < (samples.training_accuracy or 0) - _RENAMING_GAIN
    if len(labels) > 1 or len(np.unique(review.usual_predictions(split))) < 2 or not is_wrong:
        return None
    message = (
        f"All {plural(len(split), 'sample')} of {split.name}{at_line(test.last.source)} have the label "
        f"{split.label_text(labels[0])}, and the model takes them for several classes."
    )
    return samples.finding(split, message, "Check where that split's labels come from. Each class may need a folder.")


def _in_other_units(samples: Samples, test: Evaluated) -> Finding | None:
    """Predictions that follow their targets closely, on another scale, have missed a step of scaling."""
    labels, predictions = test.split.samples["label"], review.usual_predictions(test.split)
    if (
        len(labels) < _LEAST_SAMPLES
        or not np.isfinite(labels + predictions).all()
        or not (labels.std() and predictions.std())
    ):
        return None
    correlation, error = np.corrcoef(labels, predictions)[0, 1], np.mean((labels - predictions) ** 2)
    is_rescaled = not 1 / _OTHER_SCALE < labels.std() / predictions.std() < _OTHER_SCALE
    has_learnt = samples.evidence.outcome is Outcome.GOOD
    if correlation < _NEAR_TRAINING or error < labels.var() / 2 or not (is_rescaled and has_learnt):
        return None
    return samples.finding(
        test.split,
        f"The predictions for {test.split.name}{at_line(test.last.source)} follow their targets (a correlation of "
        f"{correlation:.2f}), but have a standard deviation of {number(predictions.std(), 3)} against "
        f"{number(labels.std(), 3)}.",
        "Undo the scaling of training's targets on the predictions, exactly once.",
        evidence={"correlation": correlation},
    )


def _renamed(samples: Samples, test: Evaluated) -> Finding | None:
    split, advice = test.split, "Build the mapping from names to labels once, and use it for every split."
    ours, theirs = samples.training.info.class_names, split.info.class_names
    if differing := [
        label for label, (left, right) in enumerate(zip(ours, theirs, strict=False)) if left != right and right in ours
    ]:
        label = differing[0]
        message = (
            f"The label {label} means {ours[label]!r} in training, and {theirs[label]!r} in "
            f"{split.name}{at_line(test.last.source)}."
        )
        return samples.finding(split, message, advice, basis=EXACT, evidence={"classes": len(differing)})
    if not test.last.passes:
        return _never_trained(samples, test)
    pairs = review.confusions(split, test.last)
    if (total := sum(count for _, _, count in pairs)) < _LEAST_SAMPLES:
        return None
    is_by_sample = split.info.target_kind == "class"
    if is_by_sample and (finding := _never_trained(samples, test) or _all_alike(samples, test)):
        return finding
    mapping, hits, by_label = dict[int, int](), 0, Counter[int]()
    for label, predicted, count in pairs:
        by_label[label] += count
        if label not in mapping and predicted not in mapping.values():
            mapping[label], hits = predicted, hits + count
    accuracy = sum(count for label, predicted, count in pairs if label == predicted) / total
    if test.last.pairs and test.last.accuracy is not None:  # Only the commonest pairs of tags or pixels are kept.
        accuracy, total = test.last.accuracy, max(total, test.last.targets)
    renamed = hits / total
    commonest = max(by_label.values()) / total
    # Most tags and pixels are background, so a gain counts as a share of the rest, and must mend most errors.
    gain = _RENAMING_GAIN if is_by_sample else max((1 - accuracy) * _NEAR_TRAINING, (1 - commonest) * _RENAMING_GAIN)
    if (
        renamed < max(accuracy + gain, _NEAR_TRAINING * (samples.training_accuracy or 1), commonest + gain / 2)
        or not gain
    ):
        return None
    moves = [f"{label} as {predicted}" for label, predicted in mapping.items() if label != predicted]
    return samples.finding(
        split,
        f"The accuracy on {split.name}{at_line(test.last.source)} is {accuracy:.0%}, and would be {renamed:.0%} with "
        f"its labels renamed: the model reads {listing(moves, 4)}.",
        advice,
        basis=LIKELY,
        evidence={"accuracy": accuracy, "renamed_accuracy": renamed},
    )
