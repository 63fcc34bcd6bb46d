"""Gradients that outlive their update."""

from collections.abc import Iterator

from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import MissingData


@rule(
    "gradients-not-cleared",
    RuleKind.CAUSE,
    "gradients are never cleared",
    signal="norm_before_backward",
    proof=proofs.by_curve("gradient_norm"),
)
def gradients_not_cleared(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the gradient norm before the first backward pass of a step.

    Gradients from one update, or from an opponent's loss, are still there at the next backward pass. It needs a
    recording.
    """
    audits = {audit.step: audit for audit in evidence.audits(with_parameters=False)}
    judged = [
        pair for pair in evidence.training.noted(lambda facts: facts.uncleared_gradient_norm) if pair[0] in audits
    ]
    if not judged:
        raise MissingData("a recording of several updates")
    uncleared = [(step, norm) for step, norm in judged if norm != 0]
    if len(uncleared) >= min(len(judged), 2):
        first, (last_step, last_norm) = audits[uncleared[0][0]], uncleared[-1]
        line = next((optimizer.source for optimizer in first.optimizers if optimizer.source), None)
        clear = "Call optimizer.zero_grad()" if first.optimizers else "Set each parameter's grad to None"
        when = f"once for each update{f', such as after the step at {line}' if line else ''}"
        if evidence.training.is_adversarial:
            when = "just before each optimizer's own backward, as one network's loss leaves gradients in the other"
        finding = warning(
            "loss",
            first.step,
            f"Gradients outlive an update and are added to the next one's, from step {first.step:,} on. Before "
            f"backward, their norm was already {number(last_norm, 3)} at step {last_step:,}.",
            f"{clear} {when}.",
            basis=EXACT,
            source=line,
            evidence={"steps_seen": len(uncleared)},
        )
        yield Measurement(last_norm, finding)
