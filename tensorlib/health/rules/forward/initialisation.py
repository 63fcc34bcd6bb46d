"""Detects weights that don't start as they should."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import at_line, listing, number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, share_of
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, high_start_text, parameters_text, rule, tensor_finding, warning
from tensorlib.health.tensor_statistics import Series
from tensorlib.semantics import names
from tensorlib.semantics.axes import fan_out_and_in

_GAIN_HIGH, _GAIN_LOW = 3.5, 0.04
_ZERO_INIT_STEPS = 8  # A weight that starts at zero by design has moved after this many steps.
_FINE_TUNING_RATE = 1e-4


@rule(
    "initialisation",
    RuleKind.CAUSE,
    "the weights don't start as they should",
    signal="faulty_share",
    proof=proofs.by("histogram"),
)
def initialisation(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the weights that start empty, unloaded, constant or with a wrong gain.

    Weights start as one constant, far too large or small, or as zeros that get no gradient. It also fires for empty
    weights, as ZeRO-3 saves them, when a checkpoint's keys didn't match on loading, and when a fine-tune has a
    checkpoint's configuration without its weights. A LoRA factor or a last layer of zeros is fine. It needs weights.
    """
    weights = evidence.needs(evidence.series(Role.WEIGHT), "weights")
    matrices = [
        series
        for series in weights
        if len(series[0].shape) > 1 and evidence[series[0]].std is not None and evidence[series[0]].count
    ]
    yield from _empty(evidence, weights)
    fault = _not_loaded(evidence) or _only_configured(evidence) or _constant(evidence, matrices)
    yield from filter(None, [fault or _badly_scaled(evidence, matrices)])


def _empty(evidence: Evidence, weights: list[Series]) -> Iterator[Measurement]:
    empty = [series[-1] for series in weights if 0 in series[-1].shape and not series[-1].name.startswith("shards/")]
    if empty:
        others = [tensor.name for tensor in empty[1:]]
        finding = tensor_finding(
            "warning",
            empty[0],
            f"{len(empty):,} of {plural(len(weights), 'weight')} hold no values: "
            f"{listing([tensor.name for tensor in empty], 3)}.",
            advice="ZeRO-3 and FSDP leave such placeholders. Gather the weights before saving, and save again.",
            basis=EXACT,
            others=others,
            evidence={"empty_weights": len(empty)},
        )
        yield Measurement(len(empty) / len(weights), finding)


def _not_loaded(evidence: Evidence) -> Measurement | None:
    load = evidence.training.last(lambda facts: facts.failed_load)
    if load is None or not evidence.training.audits:
        return None
    matching = (series[0].name for series in evidence.series(Role.WEIGHT) if series[0].name.endswith(load.missing_key))
    finding = warning(
        next(matching, "loss"),
        evidence.training.audits[0].step,
        f"load_state_dict{at_line(load.source)} skipped {load.unexpected:,} of the checkpoint's "
        f"{plural(load.given, 'tensor')}, and left {load.missing:,} of the model's as they were. The checkpoint "
        f"has {load.unexpected_key}, where the model has {load.missing_key}.",
        "Rename the checkpoint's keys to fit, and load with strict=True.",
        basis=EXACT,
        source=load.source,
        evidence={"given": load.given, "missing": load.missing, "unexpected": load.unexpected},
    )
    return Measurement(load.unexpected / load.given, finding)


def _only_configured(evidence: Evidence) -> Measurement | None:
    """Pretraining also starts from a checkpoint's configuration, but trains the whole model at a high rate."""
    step, start = next(iter(evidence.training.weights_history), (0, None))
    if start is None or not start.configured_from or not evidence.training.audits:
        return None
    if any(group.origin and group.origin.use == "loaded" and not group.is_constant for group in start.groups):
        return None
    rate = max(evidence.training.curve("learning_rate").values(), default=math.inf)
    is_frozen = sum(group.values * (-1 if group.is_trained else 1) for group in start.groups) > 0
    is_fine_tuning = rate < _FINE_TUNING_RATE or is_frozen or not re.search("LM|Generation|PreTraining", start.model)
    finding = warning(
        "loss",
        step,
        f"The {start.model} that is trained{at_line(start.source)} has the configuration of {start.configured_from}, "
        "and none of its weights: it starts at random.",
        "To fine-tune it, make it with from_pretrained. from_config and the class itself load no weights.",
        "warning" if is_fine_tuning else "note",
        basis=EXACT,
        source=start.source,
    )
    return Measurement(1, finding)


def _constant(evidence: Evidence, matrices: list[Series]) -> Measurement | None:
    constant = {series[0].name: series for series in matrices if evidence[series[0]].min == evidence[series[0]].max}
    zero = {name: series for name, series in constant.items() if evidence[series[0]].max == 0}
    trained, is_hurt = _trained_among(evidence, constant), evidence.outcome <= Outcome.MEDIOCRE
    # One layer of zeros is by design, as at the end of a branch. A constant that isn't zero makes all its units alike.
    alike = [name for name in trained if name not in zero and min(fan_out_and_in(constant[name][0])) > 1]
    all_zero = list(zero) if len(zero) == len(matrices) > 1 and is_hurt else []
    if chosen := [name for name in zero if (partner := names.other_lora_factor(name)) in zero and partner != name]:
        message = f"Both LoRA factors are zero in {parameters_text(chosen)}, so neither ever gets a gradient."
        advice = "Start one factor at random, and only the other at zero."
    elif chosen := alike * (len(alike) > 1 or is_hurt):
        message = (
            f"Every value starts as {number(evidence[constant[chosen[0]][0]].max)} in {parameters_text(chosen)}, so "
            "the units of a layer begin alike and learn alike."
        )
        advice = "Start the weights at random, as each layer does by default."
    elif chosen := _stuck_at_zero(evidence, zero) or all_zero:
        message = f"Every value starts as zero in {parameters_text(chosen)}, and no gradient gets through that."
        advice = "Start the weights at random. Only one layer in a row may start at zero."
    else:
        return None
    first, numbers = constant[chosen[0]][0], {"weights": len(chosen)}
    finding = tensor_finding("warning", first, message, advice=advice, basis=EXACT, others=chosen[1:], evidence=numbers)
    return Measurement(len(chosen) / len(matrices), finding)


def _trained_among(evidence: Evidence, weights: Mapping[str, Series]) -> list[str]:
    latest = evidence.training.latest
    if not (latest and latest.parameters):
        return [name for name, series in weights.items() if len(series) > 1]
    return [
        name for name in weights if (stats := latest.parameters.get(name)) and (stats.held_by or not latest.optimizers)
    ]


def _stuck_at_zero(evidence: Evidence, zero: Mapping[str, Series]) -> list[str]:
    audits, latest = evidence.training.audits, evidence.training.latest
    if not (latest and latest.parameters):
        has_failed = evidence.outcome is Outcome.FAILED
        return [
            name
            for name, series in zero.items()
            if len(series) > 2 and evidence[series[-1]].max_abs == 0 and has_failed
        ]
    without_gradient = {name for audit in audits for name, stats in audit.parameters.items() if stats.gradient == 0}
    return [
        name
        for name in _trained_among(evidence, zero)
        if name in without_gradient and not latest.parameters[name].moved and latest.counts.steps > _ZERO_INIT_STEPS
    ]


def _badly_scaled(evidence: Evidence, matrices: list[Series]) -> Measurement | None:
    loss, latest = evidence.loss, evidence.training.latest
    layers = [
        series[0] for series in matrices if not names.may_have_a_vocabulary(series[0]) and evidence[series[0]].std
    ]
    # Weights that are frozen, or that were loaded, have the size that an earlier training gave them.
    layers = [weight for weight in layers if not (latest and latest.parameters) or weight.name in latest.parameters]
    if any(event.use == "loaded" and not step for step, event in evidence.training.weights_history):
        return None
    if loss is None or not layers or layers[0].step != int(loss.steps[0]):
        return None
    gains = {weight: (evidence[weight].std or 0) * math.sqrt(fan_out_and_in(weight)[1]) for weight in layers}
    typical = float(np.median(list(gains.values())))
    is_large = typical > _GAIN_HIGH and (loss.starts_high or evidence.outcome <= Outcome.POOR)
    if not is_large and not (typical < _GAIN_LOW and len(layers) > 2 and evidence.learning.has_stalled):
        return None
    worst = (max if is_large else min)(gains, key=gains.__getitem__)
    finding = tensor_finding(
        "warning",
        worst,
        f"The weights start too {'large' if is_large else 'small'}: the typical layer multiplies its input by "
        f"{number(typical, 2)}, and {worst.label} by {number(gains[worst], 2)}.{high_start_text(loss)}",
        advice="Initialise each weight with a standard deviation near 1 / sqrt(fan_in): "
        f"{number(fan_out_and_in(worst)[1] ** -0.5, 2)} for this one.",
        evidence={"gain": typical},
    )
    return Measurement(
        share_of(gain > _GAIN_HIGH if is_large else gain < _GAIN_LOW for gain in gains.values()), finding
    )
