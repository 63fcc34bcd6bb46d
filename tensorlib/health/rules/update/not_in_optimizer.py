"""Detects parameters that have gradients and that no optimizer holds."""

from collections.abc import Iterator

from tensorlib.core.text import at_line, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, parameters_text, rule, warning
from tensorlib.health.rules.forward.no_gradient import weights_first
from tensorlib.health.rules.update.missing_updates import unmoved_with_gradients


@rule(
    "not-in-optimizer",
    RuleKind.CAUSE,
    "the optimizer doesn't hold some of the parameters",
    signal="left_out",
    proof=proofs.by("updates"),
)
def not_in_optimizer(evidence: Evidence) -> Iterator[Measurement]:
    """Count the parameters or layers that get gradients but belong to no optimizer's parameter groups.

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
        finding = warning(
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
        yield Measurement(len(strays), finding)
        return
    if latest is None or not latest.parameters:
        stuck, moving = unmoved_with_gradients(evidence)
        if stuck and moving:
            names, (first, *_, last) = [series[0].name for series in stuck], stuck[0]
            message = (
                f"{parameters_text(names)}: gradients arrive, but nothing changes from step {first.step:,} to "
                f"{last.step:,}, while other weights do."
            )
            finding = warning(names[0], first.step, message, advice, others=names[1:], basis=LIKELY)
            yield Measurement(len(names), finding)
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
    in_training = {name: stats for name, stats in left_out.items() if not stats.is_in_eval_mode}
    is_all_evaluating = all(stats.is_in_eval_mode for stats in latest.parameters.values())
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
        finding = warning(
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
        yield Measurement(len(names), finding)
