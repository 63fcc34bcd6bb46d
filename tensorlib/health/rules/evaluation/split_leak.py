"""Detects evaluated samples that the model was trained on, as they are or nearly so."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorlib.analysis.samples import from_files, review
from tensorlib.core.samples import AS_LOADED
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.loss_curve import STANDARD_ERRORS
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.data.visits import is_continuous
from tensorlib.health.samples import EVALUATION, HELD_OUT, Evaluated, Samples
from tensorlib.health.tensor_statistics import MissingData

LEAKED_SHARE = Threshold("leaked_share", 0.02)
NEAR_COPY_SHARE = Threshold("near_copy_share", 0.1)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])|\.eval\(", re.IGNORECASE)
_WHOLE, _ROUNDING = 0.98, 0.006
_LEAST_LEAKED, _LEAST_SAMPLES = 3, 20
_CHANCE_MARGIN = 1.5  # Copies are a leak if there are so many times what training's own copies would lead to.
_NEAR_FOR_EACH_EXACT = 10  # A small discrete space has up to so many near copies for each exact one.


@rule(
    "split-leak",
    RuleKind.CAUSE,
    "the model is evaluated on samples that it was trained on",
    signal="leaked_share",
    proof=proofs.Shown("copies"),
    thresholds=(LEAKED_SHARE, NEAR_COPY_SHARE),
)
def split_leak(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of evaluated samples that the same weights had been trained on, as they are or nearly so.

    Evaluated samples are copies or near copies of training's. It is a note for a few copies, for those that a small
    discrete space must have, for near copies with other targets, and for a training set that is scored on purpose, and
    not printed as a test. It needs a recording; or, for exact copies, a data set's own folders or arrays.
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
    yield from first_fault(measure(samples, test) for measure in (_leak, _near_leak) for test in tests)


def _is_transductive(evidence: Evidence) -> bool:
    """A graph's nodes all go through the model at each step, and the loss takes only those of training."""
    table = evidence.samples.training
    return any(
        batch.input.shape[:1] == [len(table)] and batch.target.count < len(table)
        for _, batch in evidence.batches
        if batch.input and batch.target
    )


def _trained_before(copies: review.Copies) -> review.Copies:
    """Keep the copies that were trained on by the time of their evaluation, or that a scan says will be."""
    training, split = copies.other, copies.split
    is_before = training.samples["first_step"][copies.other_rows] <= split.samples["last_step"][copies.rows]
    is_before |= training.info.scanned_at is not None
    return replace(copies, rows=copies.rows[is_before], other_rows=copies.other_rows[is_before])


def _is_named_held_out(samples: Samples, test: Evaluated) -> bool:
    line = samples.evidence.training.line_at(test.last.source)
    is_named = HELD_OUT.search(test.split.name) or (HELD_OUT.search(line) and not _TRAINING.search(line))
    return bool(is_named) or _is_printed_as_held_out(samples, test)


def _is_no_test(samples: Samples, test: Evaluated) -> bool:
    """A model that has been scored elsewhere may go on to predict for anything, as a recommender does for all items."""
    is_in_use = not test.last.targets and any(other.last.targets for other in samples.evaluated)
    return (is_in_use or not test.last.passes) and not _is_named_held_out(samples, test)


def _leak(samples: Samples, test: Evaluated) -> Measurement | None:
    training, split = samples.training_like(test.split), test.split
    copies, is_ahead = _trained_before(review.copies_across(split, training)), training.info.scanned_at is not None
    rows, originals, share = copies.rows, copies.other_rows, len(copies.rows) / len(split)
    # Scripts also score their training set, on purpose.
    is_training_set = share >= _WHOLE and not _is_named_held_out(samples, test)
    if not len(rows) or (is_training_set and not _is_the_only_test(samples, test)):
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
    most_by_chance = _CHANCE_MARGIN * by_chance + STANDARD_ERRORS * np.sqrt(by_chance / len(split))
    is_chance = not (is_same_sample or is_continuous(training)) and share <= most_by_chance
    is_serious = (
        share >= samples.evidence.limits[LEAKED_SHARE] and len(rows) >= _LEAST_LEAKED and len(split) >= _LEAST_SAMPLES
    )
    is_meant = is_training_set or _is_no_test(samples, test)
    how = "are the very same entries of one data set as" if is_same_sample else "have exactly the inputs of"
    how, example = ("are copies of", text) if (text := _example_text(copies)) else (how, "")
    finding = samples.finding(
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
    return Measurement(share, finding)


def _near_leak(samples: Samples, test: Evaluated) -> Measurement | None:
    training, split = samples.training_like(test.split), test.split
    copies = _trained_before(review.near_copies(split, training))
    count = len(copies.rows)
    if copies.compared < _LEAST_SAMPLES or count < samples.evidence.limits[NEAR_COPY_SHARE] * copies.compared:
        return None
    exact_share = len(review.copies_across(split, training).rows) / len(split)
    is_chance = not is_continuous(training) and _NEAR_FOR_EACH_EXACT * exact_share > count / copies.compared
    # A teacher is given no targets, and a recommender is asked for the next item of a history that it was trained on.
    kind = split.info.target_kind
    has_other_answers = kind != training.info.target_kind or (
        kind == "class" and copies.have_other_labels.mean() > 1 / 2
    )
    finding = samples.finding(
        split,
        f"{count:,} of the {plural(copies.compared, 'sample')}{' compared' * bool(copies.skipped)} of "
        f"{split.name.removesuffix(AS_LOADED)}{at_line(test.last.source)} are near copies of training's"
        f"{at_line(training.info.source)}: each is far more like one of those than like the others."
        f"{_example_text(copies)}",
        "Split first, and augment, oversample or cut windows only then. Keep the samples of one source, such as a "
        "video or a document, on one side.",
        copies.rows,
        severity="note" if is_chance or has_other_answers or not test.last.targets else "warning",
        exhibit="near-copies",
        evidence={"leaked": count, "samples": copies.compared},
    )
    return Measurement(count / copies.compared, finding)


def _example_text(copies: review.Copies) -> str:
    copy, original = copies.split.path_of(copies.rows[0]), copies.other.path_of(copies.other_rows[0])
    is_named = copy and original and copy != original
    return f" For example, {copy} is {'like ' * copies.is_near}{original}." if is_named else ""


def _leaks_among_files(samples: Samples) -> Iterator[Measurement]:
    """Compare a data set's own folders or arrays, which no model has been given yet."""
    run = samples.evidence.run
    if run.listed_steps() or (has_copies := from_files.has_copies_of_training(run)) is None:
        raise MissingData(EVALUATION)
    splits = review.splits_of(run) if has_copies else []
    for copies in (review.copies_across(split, splits[0]) for split in splits[1:]):
        if count := len(copies.rows):
            is_serious = count >= max(_LEAST_LEAKED, samples.evidence.limits[LEAKED_SHARE] * len(copies.split))
            finding = samples.finding(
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
            yield Measurement(count / len(copies.split), finding)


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
