"""Detects a classifier that scores well only because one class is so common."""

from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.selection import Threshold
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.tensor_statistics import MissingData

COMMONEST_SHARE = Threshold("commonest_share", 0.8)
_LEAST_RARE, _LEAST_RECALL = 5, 0.1


@rule(
    "class-imbalance",
    RuleKind.CAUSE,
    "the model answers with the commonest class",
    signal="missed_share",
    proof=proofs.Shown("confusion"),
    thresholds=(COMMONEST_SHARE,),
)
def class_imbalance(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the other classes' samples that an evaluation takes for the commonest class.

    One class makes up most of training, and the model takes nine in ten of an evaluation's other samples for it. It
    needs a recording.
    """
    samples = evidence.samples
    tests = [test for test in samples.require_evaluated() if test.split.info.target_kind == "class"]
    if not tests or samples.training.info.target_kind != "class":
        raise MissingData("a recording in which a classifier is evaluated")
    classes, counts = np.unique(samples.training.samples["label"], return_counts=True)
    commonest, share, test = classes[counts.argmax()], counts.max() / counts.sum(), tests[-1]
    labels = test.split.samples["label"]
    rare = np.flatnonzero(np.isfinite(labels) & (labels != commonest))
    missed = int(np.sum(review.usual_predictions(test.split)[rare] == commonest))
    is_long = evidence.loss is not None and evidence.loss.is_long
    if (
        is_long
        and evidence.limits[COMMONEST_SHARE] <= share < 1
        and missed >= max(_LEAST_RARE, (1 - _LEAST_RECALL) * len(rare))
    ):
        finding = samples.finding(
            test.split,
            f"{share:.0%} of training's samples are of the class {test.split.label_text(commonest)}, and the model "
            f"takes {missed:,} of the {len(rare):,} others in {test.where} for that "
            "class too.",
            "Weight the loss by class, sample the rare classes more often, or move the threshold. Accuracy hides this.",
            rare,
            evidence={"share": share, "missed": missed, "rare": len(rare)},
        )
        yield Measurement(missed / len(rare), finding)
