"""Detects a training whose steps change no weight."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from tensorlib.core.facts import Counts
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import at_line, number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.loss_curve import is_falling
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import RECORDING, MissingData, Series
from tensorlib.health.training import Audit
from tensorlib.semantics.names import parameter_of

_LEAST_BACKWARDS, _LEAST_ACCUMULATED = 4, 32
_LEAST_SKIPPED_STEPS = 20
_SKIPPED_SHARE = 0.9  # A stuck GradScaler skips this share of the steps in the second half of the run.


def unmoved_with_gradients(evidence: Evidence) -> tuple[list[Series], int]:
    """From saves alone, return the weights that have gradients but never change, and the number that do change."""
    gradients = {parameter_of(series[0].name): series for series in evidence.series(Role.GRADIENT)}
    weights = [
        series
        for series in evidence.series(Role.WEIGHT)
        if len(series) > 1 and parameter_of(series[0].name) in gradients
    ]
    if not weights:
        raise MissingData(f"{RECORDING}, or weights and their gradients at several steps")
    unchanged = [series for series in weights if all(evidence.is_unchanged(*pair) for pair in pairwise(series))]
    stuck = [
        series
        for series in unchanged
        if all(evidence[gradient].norm for gradient in gradients[parameter_of(series[0].name)][-2:])
    ]
    return stuck, len(weights) - len(unchanged)


@rule("no-update", RuleKind.CAUSE, "the weights are never updated", signal="idle_share", proof=proofs.Shown("counts"))
def no_update(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the steps that change no weight.

    There is no `step`, no `backward` or no trainable weight, the step runs on cleared gradients, or the scaler skips
    nearly every one. It needs a recording, or saved weights and gradients.
    """
    latest = evidence.training.latest
    is_audited = latest is not None and bool(latest.parameters)
    later = (_on_cleared_gradients, _skipped_by_the_scaler, _without_a_step) if is_audited else (_between_saves,)
    yield from first_fault(measure(evidence) for measure in (_without_backward, _nothing_is_trainable, *later))


def _without_backward(evidence: Evidence) -> Measurement | None:
    totals = evidence.training.last(lambda facts: facts.final_counts) or Counts()
    if totals.updates < _LEAST_BACKWARDS or totals.backwards or evidence.training.curve("gradient_norm"):
        return None
    message = f"The optimizer took {plural(totals.updates, 'step')} without any gradient: backward is never called."
    return Measurement(1, warning("loss", 0, message, "Call loss.backward() before optimizer.step().", basis=EXACT))


def _between_saves(evidence: Evidence) -> Measurement | None:
    stuck, moving = unmoved_with_gradients(evidence)
    if moving or not stuck:
        return None
    first, last = stuck[0][0], stuck[0][-1]
    finding = warning(
        first.name,
        first.step,
        f"No weight changes from step {first.step:,} to {last.step:,}, though {len(stuck):,} have gradients.",
        "Check that optimizer.step() is called before zero_grad(), on an optimizer of this model's parameters.",
        others=[series[0].name for series in stuck[1:]],
    )
    return Measurement(1, finding)


def _on_cleared_gradients(evidence: Evidence) -> Measurement | None:
    audits = evidence.training.audits
    calls = [(audit.step, call) for audit in audits for call in audit.optimizers if call.norm is not None]
    on_cleared = [(step, call) for step, call in calls if call.norm and call.norm_at_update == 0]
    if len(on_cleared) < 2 or len(on_cleared) < sum(step >= on_cleared[0][0] for step, _ in calls):
        return None
    step, call = on_cleared[0]
    finding = warning(
        "loss",
        step,
        f"The optimizer steps on cleared gradients: their norm is {number(call.norm, 3)} after backward, and 0 at the "
        f"update{at_line(call.source)}.",
        "Move zero_grad() to before backward(), or to after step().",
        basis=EXACT,
        source=call.source,
        evidence={"norm_after_backward": call.norm or 0, "norm_at_update": 0},
    )
    return Measurement(_share_from(step, audits), finding)


def _share_from(step: int, audits: Sequence[Audit]) -> float:
    return (audits[-1].step - step + 1) / (audits[-1].step - min(audits[0].step, step) + 1)


def _without_a_step(evidence: Evidence) -> Measurement | None:
    audits, latest = evidence.training.audits, evidence.training.latest
    with_gradients = {name for audit in audits for name, stats in audit.parameters.items() if stats.gradient}
    if (
        not (latest and with_gradients)
        or latest.counts.updates
        or any(stats.moved for stats in latest.parameters.values())
    ):
        return None
    # Few backward passes whose gradients are kept may be the start of one accumulated batch.
    backwards, were_cleared = latest.counts.backwards, latest.counts.steps > 1 and latest.optimizers
    if backwards < (_LEAST_BACKWARDS if were_cleared else _LEAST_ACCUMULATED):
        return None
    finding = warning(
        "loss",
        audits[0].step,
        f"No weight has changed after {plural(backwards, 'backward call')}, though "
        f"{plural(len(with_gradients), 'parameter')} have gradients. No optimizer took a step.",
        "Call optimizer.step() after backward(). If you update by hand, do it in place, as with p -= rate * p.grad.",
        basis=EXACT,
        source=next((batch.source for _, batch in evidence.training.noted(lambda facts: facts.batch)), None),
        evidence={"backward_calls": backwards, "updates": 0},
    )
    return Measurement(1, finding)


def _nothing_is_trainable(evidence: Evidence) -> Measurement | None:
    """A model may be frozen while its input is optimised, and then the loss falls."""
    audits, loss = evidence.training.audits, evidence.loss
    idle = list(
        takewhile(lambda audit: all(stats.gradient is None for stats in audit.parameters.values()), audits[::-1])
    )
    # Some engines keep their gradients out of sight from the start, and a detached layer has a rule of its own.
    is_hidden = len(idle) == len(audits) and (any(audit.parameters for audit in idle) or bool(evidence.moved))
    weights = [series[0].name for series in evidence.series(Role.WEIGHT)]
    is_hidden |= not weights or weights[0].startswith("shards/")
    if len(idle) < _LEAST_BACKWARDS or is_hidden or evidence.training.noted(lambda facts: facts.detached):
        return None
    step = max(evidence.training.curve("gradient_norm"), default=audits[0].step - 1) + 1
    if loss is None or loss.has_moving_target or step > idle[-1].step or is_falling(loss.values[loss.steps >= step]):
        return None
    finding = warning(
        loss.name,
        step,
        f"From step {step:,} on, none of the model's weights requires a gradient, so nothing is learnt.",
        "Unfreeze what is to be trained. A PEFT adapter is loaded frozen unless you pass is_trainable=True.",
        basis=EXACT,
    )
    return Measurement(_share_from(step, audits), finding)


def _skipped_by_the_scaler(evidence: Evidence) -> Measurement | None:
    norms, scales, losses = (evidence.training.curve(name) for name in ("gradient_norm", "loss_scale", "loss"))
    skipped = [step for step in scales if not math.isfinite(norms.get(step, 0))]
    recent = sorted(scales)[len(scales) // 2 :]
    if len(skipped) < _LEAST_SKIPPED_STEPS or len(set(skipped) & set(recent)) < _SKIPPED_SHARE * len(recent):
        return None
    if not all(math.isfinite(losses.get(step, 0)) for step in recent):
        return None
    first, last = scales[min(scales)], scales[max(scales)]
    advice = (
        "The scale doesn't come down. Make the GradScaler once, before the loop, and call scaler.update() after each "
        "step."
        if last >= first
        else "No scale helps, so an operation's derivative isn't finite, or overflows in float16. Fix that operation."
    )
    finding = warning(
        "loss",
        min(skipped),
        f"The scaler has skipped {len(skipped):,} of {plural(len(scales), 'update')}, since their gradients aren't "
        f"finite. Its scale went from {number(first)} to {number(last)}.",
        advice,
        "error",
        basis=EXACT,
        evidence={"skipped": len(skipped), "steps": len(scales), "last_scale": last},
    )
    return Measurement(len(skipped) / len(scales), finding)
