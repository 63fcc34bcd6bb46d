"""Detects a training that can't even fit one batch."""

from collections.abc import Iterator

from tensorlib.core.text import number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import NEAR_CHANCE, Outcome
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import DRY_RUN, MissingData

_LEAST_STEPS = 15
_LEAST_FALL = 0.02


@rule(
    "unfitted-batch", RuleKind.OUTCOME, "the model can't fit a single batch", signal="fall", proof=proofs.Shown("fit")
)
def unfitted_batch(evidence: Evidence) -> Iterator[Measurement]:
    """Measure how far the loss of one repeated batch falls, beside where it began and beside chance.

    In a test, the loss of one repeated batch stays where it began, or near chance. It is a warning, or a note after
    under 15 repeats.
    """
    fit, loss = evidence.training.dry_run.fit, evidence.loss
    if fit is None or loss is None or loss.has_moving_target:
        raise MissingData(f"{DRY_RUN} in which a batch could be repeated")
    first, best = fit.losses[0], min(fit.losses)
    is_stuck = first - best <= _LEAST_FALL * abs(first) and not loss.has_learnt and loss.is_flat
    is_at_chance = loss.chance is not None and NEAR_CHANCE * loss.chance < best > NEAR_CHANCE * first
    if (is_stuck or (is_at_chance and not evidence.learning.is_mostly_frozen)) and evidence.outcome is not Outcome.GOOD:
        level = f", where chance is {number(loss.chance, 3)}" if loss.chance else ""
        finding = warning(
            loss.name,
            int(loss.steps[-1]),
            f"In {plural(len(fit.losses), 'step')} on one batch, at up to {number(fit.rate_factor, 2)} times the rate, "
            f"the loss only goes from {number(first, 3)} to {number(best, 3)}{level}.",
            "Any model should overfit one batch. Follow the input to the loss, and the gradient back.",
            "warning" if len(fit.losses) >= _LEAST_STEPS else "note",
            evidence={"first": first, "best": best},
        )
        yield Measurement(first - best, finding)
