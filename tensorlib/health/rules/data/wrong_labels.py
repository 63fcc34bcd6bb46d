"""Detects single samples whose labels the model keeps disputing."""

from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.data import Array
from tensorlib.core.samples import Split
from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.samples import Samples
from tensorlib.health.tensor_statistics import MissingData

WRONG_LABEL_MARGIN = Threshold("wrong_label_margin", 1)
_LEARNT_ACCURACY, _SURE_ACCURACY = 0.7, 0.85
_LEAST_VISITS = 4


def _disputed(split: Split, margin: float) -> Array:
    """A hard sample is disputed too, but less firmly than the model believes the labels that it has learnt."""
    rows, margins = review.suspects(split), split.samples["suspicion"]
    usual = -np.median(margins[margins < 0]) if (margins < 0).any() else np.inf
    return rows[margins[rows] > max(margin, usual)]


@rule(
    "wrong-labels",
    RuleKind.CAUSE,
    "some labels seem wrong",
    signal="margin",
    proof=proofs.Shown("suspects"),
    thresholds=(WRONG_LABEL_MARGIN,),
)
def wrong_labels(evidence: Evidence) -> Iterator[Measurement]:
    """Measure by how much another class has beaten each sample's label, on average over its visits.

    A model that learns most labels prefers another class for some samples, by this margin in log-probability and by
    as much as it usually prefers the label. It is a note. It needs a recording.
    """
    samples, margin = evidence.samples, evidence.limits[WRONG_LABEL_MARGIN]
    split = samples.training
    if split.info.target_kind != "class":
        raise MissingData("a recording of a classifier")
    if evidence.training.dry_run.is_cut_short or (samples.training_accuracy or 0) <= _LEARNT_ACCURACY:
        return
    rows = _disputed(split, margin)
    # In the first epochs, a hard sample is disputed as much as a wrong one.
    if len(rows := rows[split.samples["visits"][rows] >= _LEAST_VISITS]):
        yield _suspects(samples, split, rows, "The model learns most labels, and keeps preferring another class for")
    for test in samples.evaluated:
        is_classified = test.split.info.target_kind == "class" and (test.last.accuracy or 0) > _SURE_ACCURACY
        if is_classified and not samples.is_mostly_training(test.split) and len(rows := _disputed(test.split, margin)):
            yield _suspects(samples, test.split, rows, f"In {test.split.name}, the model is sure of another class for")


def _suspects(samples: Samples, split: Split, rows: Array, opening: str) -> Measurement:
    names = [name for row in rows[:5].tolist() if (name := split.path_of(row) or split.index_of(row)) is not None]
    finding = samples.finding(
        split,
        f"{opening} {len(rows):,} of {plural(len(split), 'sample')}"
        + (f"{', first of all' if len(rows) > len(names) else ':'} {listing(names, 5)}." if names else "."),
        "Look at them on the Data page, and correct or drop those that are mislabelled. Some may only be hard.",
        rows,
        severity="note",
        source=None,
        evidence={"samples": len(rows)},
    )
    return Measurement(split.samples["suspicion"][rows].min(), finding)
