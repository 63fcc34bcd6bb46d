"""Detects parameters that have gradients and are never updated."""

import math
from collections.abc import Iterator
from itertools import pairwise, takewhile

from tensorlib.core.facts import Counts
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.loss_curve import is_falling
from tensorlib.health.rule import RuleKind, at_line, parameters_text, rule, warning
from tensorlib.health.rules.forward.no_gradient import weights_first
from tensorlib.health.tensor_statistics import RECORDING, MissingData, Series
from tensorlib.semantics.names import parameter_of

_LEAST_BACKWARDS, _LEAST_ACCUMULATED = 4, 32
_LEAST_SKIPPED_STEPS = 20
_SKIPPED_SHARE = 0.9  # A stuck GradScaler skips this share of the steps in the second half of the run.


def _unmoved_with_gradients(evidence: Evidence) -> tuple[list[Series], int]:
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


@rule(
    "no-update",
    RuleKind.CAUSE,
    "the weights are never updated",
    proof=proofs.Shown("counts"),
)
def no_update(evidence: Evidence) -> Iterator[Finding]:
    """Check whether any weight changes after backward has produced gradients.

    There is no `step`, no `backward` or no trainable weight, the step runs on cleared gradients, or the scaler skips
    nearly every one. It needs a recording, or saved weights and gradients.
    """
    training = evidence.training
    latest = training.latest
    totals = training.last(lambda facts: facts.final_counts) or Counts()
    if totals.updates >= _LEAST_BACKWARDS and not totals.backwards and not training.curve("gradient_norm"):
        message = f"The optimizer took {plural(totals.updates, 'step')} without any gradient: backward is never called."
        yield warning("loss", 0, message, "Call loss.backward() before optimizer.step().", basis=EXACT)
        return
    if finding := _nothing_is_trainable(evidence):
        yield finding
        return
    if latest is None or not latest.parameters:
        stuck, moving = _unmoved_with_gradients(evidence)
        if stuck and not moving:
            first, last = stuck[0][0], stuck[0][-1]
            yield warning(
                first.name,
                first.step,
                f"No weight changes from step {first.step:,} to {last.step:,}, though {len(stuck):,} have gradients.",
                "Check that optimizer.step() is called before zero_grad(), on an optimizer of this model's parameters.",
                others=[series[0].name for series in stuck[1:]],
            )
        return
    backwards, updates = latest.counts.backwards, latest.counts.updates
    with_gradients = {name for audit in training.audits for name, stats in audit.parameters.items() if stats.gradient}
    calls = [
        (audit.step, optimizer)
        for audit in training.audits
        for optimizer in audit.optimizers
        if optimizer.norm is not None
    ]
    on_cleared = [(step, optimizer) for step, optimizer in calls if optimizer.norm and optimizer.norm_at_update == 0]
    if len(on_cleared) >= 2 and len(on_cleared) == sum(step >= on_cleared[0][0] for step, _ in calls):
        step, call = on_cleared[0]
        yield warning(
            "loss",
            step,
            f"The optimizer steps on cleared gradients: their norm is {number(call.norm, 3)} after backward, and 0 "
            f"at the update{at_line(call.source)}.",
            "Move zero_grad() to before backward(), or to after step().",
            basis=EXACT,
            source=call.source,
            evidence={"norm_after_backward": call.norm or 0, "norm_at_update": 0},
        )
    elif skipped := _skipped_by_the_scaler(evidence):
        yield skipped
    elif with_gradients and not updates and not any(stats.moved for stats in latest.parameters.values()):
        # Few backward passes whose gradients are kept may be the start of one accumulated batch.
        were_cleared = latest.counts.steps > 1 and latest.optimizers
        if backwards >= (_LEAST_BACKWARDS if were_cleared else _LEAST_ACCUMULATED):
            line = next((batch.source for _, batch in training.noted(lambda facts: facts.batch)), None)
            yield warning(
                "loss",
                training.audits[0].step,
                f"No weight has changed after {plural(backwards, 'backward call')}, though "
                f"{plural(len(with_gradients), 'parameter')} have gradients. No optimizer took a step.",
                "Call optimizer.step() after backward(). If you update by hand, do it in place, as with p -= rate * "
                "p.grad.",
                basis=EXACT,
                source=line,
                evidence={"backward_calls": backwards, "updates": 0},
            )


def _nothing_is_trainable(evidence: Evidence) -> Finding | None:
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
    return warning(
        loss.name,
        step,
        f"From step {step:,} on, none of the model's weights requires a gradient, so nothing is learnt.",
        "Unfreeze what is to be trained. A PEFT adapter is loaded frozen unless you pass is_trainable=True.",
        basis=EXACT,
    )


def _skipped_by_the_scaler(evidence: Evidence) -> Finding | None:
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
    return warning(
        "loss",
        min(skipped),
        f"The scaler has skipped {len(skipped):,} of {plural(len(scales), 'update')}, since their gradients aren't "
        f"finite. Its scale went from {number(first)} to {number(last)}.",
        advice,
        "error",
        basis=EXACT,
        evidence={"skipped": len(skipped), "steps": len(scales), "last_scale": last},
    )


@rule(
    "not-in-optimizer",
    RuleKind.CAUSE,
    "the optimizer doesn't hold some of the parameters",
    proof=proofs.by("updates"),
)
def not_in_optimizer(evidence: Evidence) -> Iterator[Finding]:
    """Find parameters that get gradients but belong to no optimizer's parameter groups.

    A parameter gets gradients, no optimizer holds it, and it never moves; or the model calls a layer that it hasn't
    registered. It is a note for layers kept in eval mode. It needs a recording, or saved weights and gradients.
    """
    advice = (
        "Build the optimizer after the model's last change, from all its parameters, or call add_param_group. "
        "If they are meant to stay as they are, set requires_grad to False."
    )
    latest, passes = evidence.training.latest, evidence.training.by_module(lambda facts: facts.operations)
    if strays := [(step, layer) for step, _, operations in passes for layer in operations.strays]:
        step, stray = strays[0]
        yield warning(
            "loss",
            step,
            f"The model calls {plural(len(strays), 'layer')} that it hasn't registered and no optimizer holds, first "
            f"a {stray.kind}{at_line(stray.source)}. Such a layer is never trained or saved.",
            "Make each layer in __init__, and keep several in an nn.ModuleList or nn.ModuleDict.",
            basis=EXACT,
            source=stray.source,
            evidence={"layers": len(strays)},
            exhibit="strays",
        )
        return
    if latest is None or not latest.parameters:
        stuck, moving = _unmoved_with_gradients(evidence)
        if stuck and moving:
            names, (first, *_, last) = [series[0].name for series in stuck], stuck[0]
            message = (
                f"{parameters_text(names)}: gradients arrive, but nothing changes from step {first.step:,} to "
                f"{last.step:,}, while other weights do."
            )
            yield warning(names[0], first.step, message, advice, others=names[1:], basis=LIKELY)
        return
    if not latest.counts.updates:
        return
    first_gradient_step = {
        name: audit.step
        for audit in evidence.training.audits[::-1]
        for name, stats in audit.parameters.items()
        if stats.gradient
    }
    left_out = {
        name: stats
        for name, stats in latest.parameters.items()
        if not stats.moved and not stats.held_by and name in first_gradient_step
    }
    # What is kept in eval mode, as a teacher or a backbone is, isn't meant to learn.
    in_training = {name: stats for name, stats in left_out.items() if not stats.is_evaluating}
    is_all_evaluating = all(stats.is_evaluating for stats in latest.parameters.values())
    if chosen := in_training or left_out:
        names = weights_first(chosen)
        line = next(
            (
                optimizer.source
                for audit in evidence.training.audits
                for optimizer in audit.optimizers
                if optimizer.source
            ),
            None,
        )
        yield warning(
            names[0],
            min(first_gradient_step[name] for name in names),
            f"No optimizer holds {parameters_text(names)}. Gradients arrive there, and nothing has changed by step "
            f"{latest.step:,}.",
            advice,
            "warning" if in_training or is_all_evaluating else "note",
            others=names[1:],
            basis=EXACT,
            source=line,
            evidence={"parameters": len(names), "values": sum(stats.count for stats in chosen.values())},
        )
