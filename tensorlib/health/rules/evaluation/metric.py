"""Compares the way in which a script scores an evaluation with what the model predicts."""

from collections.abc import Iterator

from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.samples import Evaluated, Samples
from tensorlib.health.tensor_statistics import MissingData

METRIC_GAP = Threshold("metric_gap", 0.15)
_LEAST_TARGETS = 20


@rule(
    "wrong-metric",
    RuleKind.CAUSE,
    "the metric doesn't measure the model's predictions",
    signal="metric_gap",
    proof=proofs.Shown("confusion"),
    thresholds=(METRIC_GAP,),
)
def wrong_metric(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the gap between the script's score and the model's real accuracy. A broadcast counts as 1.

    An evaluation's predictions and targets are broadcast, the script counts far fewer as right than the model's best
    classes are, or the accuracy that it prints is far from the model's. Other metrics aren't checked. It needs a
    recording.
    """
    samples = evidence.samples
    tests = [test for test in samples.require_evaluated() if test.last.targets or test.last.broadcast]
    if not tests:
        raise MissingData("a recording in which an evaluation's output is compared with its targets")
    measures = _broadcast, _other_classes, _other_printed
    yield from first_fault(measure(samples, test) for measure in measures for test in tests)


def _broadcast(samples: Samples, test: Evaluated) -> Measurement | None:
    if test.last.broadcast is None:
        return None
    ours, theirs = ("×".join(map(str, shape)) or "one value" for shape in test.last.broadcast)
    message = (
        f"After the pass{at_line(test.last.source)}, predictions of {ours} are compared with targets of {theirs}. "
        "Broadcasting pairs them with other samples' targets."
    )
    finding = samples.finding(test.split, message, "Give both the same shape before comparing them.", basis=EXACT)
    return Measurement(1, finding)


def _other_classes(samples: Samples, test: Evaluated) -> Measurement:
    counted, likeliest = test.last.accuracy or 0, test.last.likeliest_accuracy or 0
    finding = samples.finding(
        test.split,
        f"After the pass{at_line(test.last.source)}, the script counts {counted:.0%} of the predictions as right. The "
        f"class that the model scores best is the sample's own label for {likeliest:.0%}.",
        "Take the argmax over the classes, of which one output has none, and threshold logits at 0. Take the labels "
        "from the same batches, as a loader may shuffle.",
        basis=EXACT,
        evidence={"accuracy": counted, "likeliest_accuracy": likeliest},
    )
    return Measurement(likeliest - counted, finding, samples.evidence.limits[METRIC_GAP])


def _other_printed(samples: Samples, test: Evaluated) -> Measurement | None:
    """A script prints after its last evaluation of a step, and may print the results of any of that step's."""
    step, last = test.rounds[-1]
    ours, theirs = samples.training.info, test.split.info
    if not last.printed or last.accuracy is None or last.targets < _LEAST_TARGETS:
        return None
    # An embedding may look like class scores, and is classified in the script's own way.
    if (ours.target_kind, theirs.target_kind, ours.class_count) != ("class", "class", theirs.class_count):
        return None
    accuracies = samples.accuracies_at(step)
    gap = min((printed.distance_to(accuracy) for printed in last.printed for accuracy in accuracies), default=0)
    finding = samples.finding(
        test.split,
        f"After the pass{at_line(last.source)}, the script prints an accuracy of {last.printed[-1].value:g}. The "
        f"model is right on {last.accuracy:.0%} of those {last.targets:,} samples.",
        "Check the metric's code: the axis of its argmax, the order of the labels, what it divides by, and that it "
        "starts afresh and covers every batch.",
        basis=EXACT,
        evidence={"printed": last.printed[-1].value, "accuracy": last.accuracy},
    )
    return Measurement(gap, finding, samples.evidence.limits[METRIC_GAP])
