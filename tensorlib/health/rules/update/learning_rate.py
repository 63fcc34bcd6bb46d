"""Detects a learning rate that makes the updates too large or too small."""

from collections.abc import Iterator

from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.update import large_updates, small_updates
from tensorlib.health.tensor_statistics import RECORDING, MissingData


@rule(
    "learning-rate",
    RuleKind.CAUSE,
    "the learning rate doesn't suit the model",
    signal="factor_beyond_limit",
    proof=proofs.Shown("update-ratios"),
    thresholds=(large_updates.STEP_RATIO_HIGH, small_updates.STEP_RATIO_LOW),
)
def learning_rate(evidence: Evidence) -> Iterator[Measurement]:
    """Measure by what factor the updates' size is beyond its limit. That size is a change's norm over its weight's.

    The updates are too large or too small, and the outcome is bad. The limit is lower where the loss jumps or units
    die, and after a jump the layer with the largest counts. Without the size of single updates, it goes by how far the
    weights have moved, or by the rate: a schedule climbs until the loss diverges, or ends early or at 0. It needs a
    recording; or a loss, with its rate or saved weights.
    """
    has_weights, loss = bool(evidence.training.audits) or evidence.moved is not None, evidence.loss
    if loss is None or not (has_weights or evidence.training.curve("learning_rate")):
        raise MissingData(f"{RECORDING}, or a loss and either its rate or weights at several steps")
    measures = (
        *[small_updates.after_the_schedule] * has_weights,
        small_updates.at_a_rate_of_zero,
        *large_updates.MEASURES,
        small_updates.throughout,
    )
    measurements = filter(None, (measure(evidence, loss) for measure in measures))
    yield from first_fault(measurement._replace(least=1) for measurement in measurements)
