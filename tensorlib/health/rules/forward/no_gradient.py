"""Layers that the forward pass detaches from the loss's graph."""

from collections.abc import Iterator, Mapping, Sequence

from tensorlib.core.facts import ParameterStats
from tensorlib.core.text import at_line
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, parameters_text, rule, warning
from tensorlib.health.tensor_statistics import LEAST_SAVES, NotProbed
from tensorlib.health.training import Audit
from tensorlib.semantics.names import is_an_optional_head

_LEAST_SHARE = 0.05  # Of the trainable values.


def weights_first(parameters: Mapping[str, ParameterStats]) -> list[str]:
    return sorted(parameters, key=lambda name: not parameters[name].is_matrix)


@rule(
    "cut-off",
    RuleKind.CAUSE,
    "gradients don't reach some of the layers",
    signal="parameters",
    proof=proofs.by("updates"),
)
def cut_off(evidence: Evidence) -> Iterator[Measurement]:
    """Count the trainable parameters that get no gradient.

    The output depends on a trainable parameter that no gradient reaches, every weight's gradient is exactly 0, or a
    model that does badly never uses some of its layers. A pooler, an auxiliary head or a part in eval mode gets a note.
    It needs a recording.
    """
    audits = evidence.audits()
    cuts = [(step, cut) for step, _, cut in evidence.training.by_module(lambda facts: facts.detached)]
    last, has_optimizer = audits[-1], bool(audits[-1].optimizers)
    for step, cut in sorted(cuts, key=lambda pair: bool(pair[1].obstacle)):
        later = [audit for audit in audits if audit.step >= step]
        lost = {
            name: stats
            for name in cut.parameters
            if (stats := last.parameters.get(name)) and (stats.held_by or not has_optimizer)
            if not any(
                audited.gradient is not None or audited.update
                for audit in later
                if (audited := audit.parameters.get(name))
            )
        }
        if not lost or not later:
            continue
        if cut.obstacle:
            raise NotProbed(f"no gradient reaches {parameters_text(list(lost))}, and {cut.obstacle}")
        names = sorted(weights_first(lost), key=is_an_optional_head)
        is_by_design = all(map(is_an_optional_head, names)) or all(stats.is_in_eval_mode for stats in lost.values())
        reached = [
            audit.step for audit in audits if getattr(audit.parameters.get(names[0]), "gradient", None) is not None
        ]
        advice = "Look for detach(), .data, no_grad, item() or a conversion to NumPy between these layers and the loss"
        if not cut.has_gradients:
            advice = f"They run under no_grad{at_line(cut.source)}. Move them out of that block"
        finding = warning(
            names[0],
            step if reached else audits[0].step,
            f"No gradient reaches {parameters_text(names)}. The model's output depends on that part, and it is meant "
            "to learn, but the loss's graph doesn't lead back to it.",
            f"{advice}. If it is meant to stay as it is, set requires_grad to False.",
            "note" if is_by_design and evidence.outcome is not Outcome.FAILED else "warning",
            others=names[1:],
            basis=EXACT,
            source=cut.source,
            evidence={"values": sum(stats.count for stats in lost.values())},
        )
        yield Measurement(len(names), finding)
        return
    yield from filter(None, [_always_zero(audits) or _unused(evidence, audits)])


def _unused(evidence: Evidence, audits: Sequence[Audit]) -> Measurement | None:
    """A model may keep a part for another task or stage, so this warns only if it does badly without that part."""
    last = audits[-1]
    reached = {name for audit in audits for name, stats in audit.parameters.items() if stats.gradient is not None}
    idle = {
        name: stats
        for name, stats in last.parameters.items()
        if stats.held_by and not (name in reached or stats.moved or is_an_optional_head(name))
    }
    values = sum(stats.count for stats in idle.values())
    if (
        len(audits) < LEAST_SAVES
        or not reached
        or values <= _LEAST_SHARE * sum(stats.count for stats in last.parameters.values())
    ):
        return None
    if not (evidence.learning.underfits or evidence.outcome is Outcome.GOOD):
        return None
    names = weights_first(idle)
    finding = warning(
        names[0],
        audits[0].step,
        f"The optimizer holds {parameters_text(names)}, and the loss never depends on that part of the model.",
        "Check that forward calls those layers, and that it uses their results.",
        "warning" if evidence.learning.underfits else "note",
        others=names[1:],
        evidence={"values": values},
    )
    return Measurement(len(names), finding)


def _always_zero(audits: Sequence[Audit]) -> Measurement | None:
    """A graph may lead back to the weights through a factor of zero, or through two parts that cancel."""
    matrices = {name: stats for name, stats in audits[-1].parameters.items() if stats.is_matrix}
    names = [
        name for name in matrices if all(getattr(audit.parameters.get(name), "gradient", None) == 0 for audit in audits)
    ]
    if len(audits) < LEAST_SAVES or len(names) < len(matrices) or not names:
        return None
    finding = warning(
        names[0],
        audits[0].step,
        f"The gradients of {parameters_text(names)} are exactly 0 from the first step to step {audits[-1].step:,}, "
        "though the loss's graph leads back to them.",
        "Look for a factor of 0 in the loss, for round, sign or argmax, and for terms that cancel, as in the "
        "log_prob of an rsample.",
        others=names[1:],
    )
    return Measurement(len(names), finding)
