"""Detects attention and expert routing that have collapsed onto a few choices."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import LEAST_SAVES, RECORDING, MissingData
from tensorlib.reduce import reductions
from tensorlib.semantics.name_hints import is_expert_parameter
from tensorlib.semantics.names import expert_of, parameter_of

ATTENTION_LOGIT = Threshold("attention_logit", 150)
IDLE_EXPERTS = Threshold("idle_experts", 0.5)

_FRESH_START_DIVISOR = 12  # A new model is flagged if its logits start above the threshold divided by this,
_FRESH_PEAK_DIVISOR = 5  # and peak above the threshold divided by this.
_LEAST_LOGIT_GROWTH = 5
_STACKED_EXPERTS_NDIM = 3  # Stacked experts have the shape (experts, rows, columns).
_IDLE_RATIO = 1e-3  # An idle expert's gradient norm is under this share of the busiest one's.
_LEAST_IDLE_STEPS = 20


@rule(
    "attention-collapse",
    RuleKind.CAUSE,
    "attention logits are far too large",
    signal="largest_logit",
    proof=proofs.by("grid"),
    thresholds=(ATTENTION_LOGIT,),
)
def attention_collapse(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the largest attention logit.

    The largest attention logit grows fivefold and passes the threshold. With random weights, it also fires if that
    logit starts above a twelfth of the threshold. It needs a recording.
    """
    saves = [
        (step, logits)
        for step, logits in evidence.training.noted(lambda facts: facts.largest_logits)
        if step <= evidence.non_finite.first_step
    ]
    peaks = [
        (step, *max(finite.items(), key=lambda pair: pair[1]))
        for step, logits in saves
        if (finite := {name: logit for name, logit in logits.items() if np.isfinite(logit)})
    ]
    if not peaks:
        raise MissingData(f"{RECORDING} with attention")
    limit, start = evidence.limits[ATTENTION_LOGIT], peaks[0][2]
    step, name, peak = max(peaks, key=lambda peak: peak[2])
    # Scaled logits of random weights stay under 5. Some pretrained models have huge ones, and work well with them.
    began_high = (
        evidence.is_randomly_initialised and start > limit / _FRESH_START_DIVISOR and peak > limit / _FRESH_PEAK_DIVISOR
    )
    if not began_high and (peak < limit or peak < _LEAST_LOGIT_GROWTH * start):
        return
    finding = warning(
        name,
        peaks[0][0] if began_high else next(step for step, _, value in peaks if value >= limit),
        f"The largest logit of {name} is {number(peak, 3)} at step {step:,}. It began at {number(start, 3)}, where "
        "that of a new model is usually under 5. Each query then sees one key only, and little gradient passes.",
        "Divide the scores by sqrt(head_dim), and check the size of what goes in."
        if began_high
        else "Check that the scores are divided by sqrt(head_dim), or normalise queries and keys.",
        evidence={"first_largest_logit": start},
    )
    yield Measurement(peak, finding)


def _gradients_of_experts(evidence: Evidence) -> dict[str, dict[int, dict[int, float]]]:
    """Return the gradient norms by layer, then step, then expert."""
    sizes = [
        (audit.step, name, stats.gradient or 0.0)
        for audit in evidence.training.audits
        for name, stats in audit.parameters.items()
    ]
    norms: dict[str, dict[int, dict[int, float]]] = {}
    for series in evidence.series(Role.GRADIENT):
        name = parameter_of(series[0].name)
        if is_expert_parameter(name) and not expert_of(name) and len(series[0].shape) == _STACKED_EXPERTS_NDIM:
            for tensor in (tensor for tensor in series if tensor.has_values):
                norms.setdefault(name, {})[tensor.step or 0] = dict(
                    enumerate(reductions.channels(tensor, 0).rms.tolist())
                )
        elif not evidence.training.audits:
            sizes += [(tensor.step or 0, name, evidence[tensor].norm or 0.0) for tensor in series]
    if not evidence.training.audits:  # An expert that got no token has no gradient to save.
        sizes += (
            [(tensor.step or 0, tensor.name, 0.0) for series in evidence.series(Role.WEIGHT) for tensor in series]
            if sizes
            else []
        )
    for step, name, size in sizes:
        if expert := expert_of(name):
            by_expert = norms.setdefault(expert[0], {}).setdefault(step, {})
            by_expert[expert[1]] = max(by_expert.get(expert[1], 0.0), size)
    return norms


@rule(
    "router-collapse",
    RuleKind.CAUSE,
    "a few experts get every token",
    signal="idle_experts",
    proof=proofs.by("updates"),
    thresholds=(IDLE_EXPERTS,),
)
def router_collapse(evidence: Evidence) -> Iterator[Measurement]:
    """Count a layer's experts that get no gradient.

    A large share of the experts gets no gradient in the second half of the run. It needs gradients of layers named
    `expert`.
    """
    layers = _gradients_of_experts(evidence)
    if not layers:
        raise MissingData("the gradients of experts")
    for layer, by_step in layers.items():
        steps = sorted(by_step)
        idle_at = {
            step: {
                expert
                for expert, size in by_expert.items()
                if size <= _IDLE_RATIO * max(by_expert.values()) and max(by_expert.values())
            }
            for step, by_expert in by_step.items()
        }
        late = [step for step in steps if step >= (steps[0] + steps[-1]) / 2]
        late = steps[-max(len(late), LEAST_SAVES) :]
        idle, count = set.intersection(*(idle_at[step] for step in late)), len(by_step[steps[-1]])
        if (
            len(late) >= 2
            and late[-1] - late[0] >= _LEAST_IDLE_STEPS
            and count > 2
            and len(idle) >= evidence.limits[IDLE_EXPERTS] * count
        ):
            first = next(step for step in steps if all(idle <= idle_at[later] for later in steps if later >= step))
            names = [
                series[0].name
                for series in evidence.series(Role.WEIGHT)
                if expert_of(series[0].name) in [(layer, expert) for expert in idle]
            ]
            finding = warning(
                (names or [layer])[0],
                first,
                f"{len(idle)} of the {count} experts of {layer} get no gradient from step {first:,} on: "
                f"{listing(sorted(idle))}.",
                "Add a load-balancing term to the loss that backward is called on, or noise to the router.",
                others=names[1:],
                evidence={"experts": count},
            )
            yield Measurement(len(idle), finding)
            return
