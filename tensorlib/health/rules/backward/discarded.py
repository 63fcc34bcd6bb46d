"""Detects gradients that are computed and never applied."""

from collections.abc import Iterator

from tensorlib.core.text import at_line, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import LEAST_SAVES, RECORDING, MissingData

_CLEARED = (
    "The gradients of the others are cleared first.",
    "Step the optimizer after each batch, or call zero_grad() only right after it has stepped.",
)
_WITHOUT_BACKWARD = (
    "No backward pass goes through the others.",
    "Move backward() and step() into the loop over batches.",
)


@rule(
    "gradients-discarded",
    RuleKind.CAUSE,
    "most batches have no part in the update",
    signal="discarded_batches",
    proof=proofs.Shown("counts"),
)
def gradients_discarded(evidence: Evidence) -> Iterator[Measurement]:
    """Count the batches of a step that have no part in its update.

    The gradients of earlier batches are cleared before any update uses them, or only the last batch has a backward
    pass. It needs a recording.
    """
    if not evidence.training.audits:
        raise MissingData(RECORDING)
    discards = evidence.training.noted(lambda facts: facts.discard)
    if len(discards) >= LEAST_SAVES:
        step, discard = discards[0][0], discards[-1][1]
        reason, advice = _CLEARED if discard.had_backward else _WITHOUT_BACKWARD
        finding = warning(
            "loss",
            step,
            f"Of the {plural(discard.batches + 1, 'batch')} of a step{at_line(discard.source)}, only the last reaches "
            f"the update. {reason}",
            advice,
            basis=EXACT,
            source=discard.source,
        )
        yield Measurement(discard.batches, finding)
