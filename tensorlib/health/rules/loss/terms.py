"""Compares the terms of a loss with those that train the model."""

from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

from tensorlib.core.log import Curve
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.loss_curve import LEAST_STEPS
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import NEAR_CHANCE
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import MissingData

COLLAPSED_SHARE = Threshold("collapsed_share", 0.01)
_PEAK_MARGIN = 10  # A term that was always small must also have fallen from its own peak.


@rule(
    "loss-term",
    RuleKind.CAUSE,
    "a term of the loss doesn't train the model as it should",
    signal="term_value",
    proof=proofs.Shown("terms"),
    thresholds=(COLLAPSED_SHARE,),
)
def loss_term(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the size of a term that has no gradient, or that is driven to zero while the fit stays at chance.

    A term of the loss has no gradient, or is driven to zero while the fit stays at chance. It needs a recording.
    """
    terms = evidence.training.last(lambda facts: facts.terms)
    curves = {term: evidence.training.log.curve("train", term.curve) for term in terms or ()}
    if not curves or not all(curves.values()):
        raise MissingData("a recording of a loss that is a sum of terms")
    for term, curve in curves.items():
        # A constant only shifts the loss.
        if not term.has_gradient and len(np.unique(curve.values)) > 2 and not _is_straight_through(curves.values()):
            finding = warning(
                "loss",
                int(curve.steps[0]),
                f"The term {term.curve.removeprefix('term/')} of the loss{at_line(term.source)} has no gradient, so "
                "it changes the "
                "number that is logged and nothing that is learnt.",
                "Keep it a tensor of the graph: look for item(), float(), detach(), numpy(), torch.tensor() or "
                "argmax on its way.",
                basis=EXACT,
                source=term.source,
            )
            yield Measurement(float(np.median(curve.values.astype(float))), finding)
            return
    late = {
        term: abs(float(np.median(curve.values[-len(curve) // 5 :].astype(float)))) for term, curve in curves.items()
    }
    smallest, fits = min(late, key=late.__getitem__), evidence.learning.late_shares_of_chance
    reference = min(_PEAK_MARGIN * np.abs(curves[smallest].values).max(), max(late.values()))
    has_collapsed = late[smallest] < evidence.limits[COLLAPSED_SHARE] * reference
    if has_collapsed and len(curves[smallest]) > 2 * LEAST_STEPS and fits and min(fits) > NEAR_CHANCE:
        finding = warning(
            "loss",
            int(curves[smallest].steps[0]),
            f"The term {smallest.curve.removeprefix('term/')}{at_line(smallest.source)} is driven to "
            f"{number(late[smallest], 2)}, while the "
            "fit stays hardly better than one answer for all samples.",
            "That term outweighs the fit. Reduce both in the same way, by sum or by mean, or give it a smaller weight.",
            source=smallest.source,
        )
        yield Measurement(late[smallest], finding)


def _is_straight_through(curves: Iterable[Curve]) -> bool:
    """Such an estimator adds a term and subtracts a detached copy of it, to get its gradient without its value."""
    values = [curve.values.astype(float) for curve in curves]
    pairs = ((first, second) for first, second in combinations(values, 2) if len(first) == len(second))
    return not all(term.any() for term in values) or any(np.allclose(first, -second) for first, second in pairs)
