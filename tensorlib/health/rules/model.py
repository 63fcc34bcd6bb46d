"""Mistakes in how the model is written, which the recorder's probes bring out."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tensorlib.core.meaning import AxisKind, Role
from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.readings import RECORDING, LacksData
from tensorlib.health.rule import STARVED, RuleKind, at_line, rule, warning
from tensorlib.health.saved_batches import is_readable, values_of
from tensorlib.semantics.network import layer_name

DROPOUT_HIGH = Threshold("dropout_high", 0.75)
STALE_GAP = Threshold("stale_gap", 0.5)


def _output_name(evidence: Evidence) -> str:
    return next((series[0].name for series in evidence.series(Role.PREDICTION)), "loss")


@rule(
    "batch-mixing",
    RuleKind.CAUSE,
    "the model mixes the samples of a batch",
    priority=20,
    proof=proofs.by_curve("loss"),
    explains=(*STARVED, "overfit", "learning-rate", "weight-decay", "dead-units"),
    accounts_for=("sees-future",),
)
def batch_mixing(evidence: Evidence) -> Iterator[Finding]:
    probes = [(step, call) for step, call in evidence.training.probed("mixing") if call["mixing"]]
    if not probes:
        raise LacksData(f"{RECORDING} whose model could be probed")
    mixed = [(step, call) for step, call in probes if call["mixing"]["affected"]]
    if mixed and not evidence.training.has_rivals:  # A discriminator may look at its whole batch on purpose.
        call = mixed[0][1]
        mixing, suspect = call["mixing"], call.get("suspect") or {}
        layer = suspect.get("layer")
        advice = "Look for a view where a permute is meant, a missing batch_first, or a softmax or mean over axis 0."
        yield warning(
            f"activations/{layer}" if layer else _output_name(evidence),
            evidence.training.audits[0].step,
            f"The samples of a batch affect each other. In eval mode, replacing {mixing['changed']:,} of them changed "
            f"the outputs of {mixing['affected']:,} of the other {mixing['others']:,}, by up to "
            f"{number(mixing['change'], 2)}.",
            f"Look at {suspect['what']}{at_line(suspect['source'])}." if suspect else advice,
            basis=EXACT,
            source=suspect.get("source") or call["source"],
            evidence={key: mixing[key] for key in ("changed", "affected", "change")},
        )


@rule(
    "sees-future",
    RuleKind.CAUSE,
    "the model sees the tokens that it is to predict",
    priority=21,
    proof=proofs.by_curve("loss"),
    explains=("loss-too-good", "overfit", "attention-collapse"),
)
def sees_future(evidence: Evidence) -> Iterator[Finding]:
    is_shifted = any(facts.get("alignment", {}).get("shift") for _, facts in evidence.batches)
    probes = evidence.training.probed("future")
    if not probes or not is_shifted:
        raise LacksData(f"{RECORDING} of next tokens")
    if leaks := [call for _, call in probes if call["future"]["share"]]:
        future, unmasked = leaks[0]["future"], _attending_ahead(evidence)
        yield warning(
            next(iter(unmasked), _output_name(evidence)),
            evidence.training.audits[0].step,
            "The targets are the next inputs, and the model can see them: replacing the inputs from position "
            f"{future['from']:,} on changed earlier outputs by up to {number(future['change'], 2)}.",
            "Give every attention a causal mask, and check its direction. A convolution must be padded on the left "
            "only, and a recurrent layer run one way.",
            basis=EXACT,
            source=leaks[0]["source"],
            others=unmasked[1:],
            evidence={"change": future["change"]},
        )


def _attending_ahead(evidence: Evidence) -> list[str]:
    firsts = (series[0] for series in evidence.series(Role.ACTIVATION))
    square = [one for one in firsts if AxisKind.QUERY in (one.entry.axes or ()) and one.shape[-1] == one.shape[-2]]
    return [one.name for one in square if is_readable(one) and np.triu(values_of(one), 1).any()]


@rule(
    "dropout",
    RuleKind.CAUSE,
    "dropout removes nearly everything",
    priority=32,
    proof=proofs.by("histogram"),
    thresholds=(DROPOUT_HIGH,),
    explains=(*STARVED, "learning-rate", "dead-units", "weight-decay", "batch-norm", "loss-diverged", "initialisation"),
)
def dropout(evidence: Evidence) -> Iterator[Finding]:
    probes = evidence.training.probed("dropouts")
    found = [(step, one) for step, call in probes for one in call["dropouts"] if one["is_on"]]
    if not probes:
        found = list(_zeroed_shares(evidence))
    limit = evidence.limits[DROPOUT_HIGH] - (0.1 if evidence.learns_less_than(0.3) else 0)
    if high := [(step, one) for step, one in found if one["p"] >= limit]:
        step, worst = max(high, key=lambda pair: pair[1]["p"])
        layers = list(dict.fromkeys(one["layer"] for _, one in high if one["layer"]))
        yield warning(
            f"activations/{worst['layer']}" if worst["layer"] else "loss",
            step,
            f"Dropout zeroes {worst['p']:.0%} of the "
            f"values{f' in {listing(layers, 3)}' if layers else at_line(worst['source'])}.",
            f"In PyTorch, p is the share to drop, not the share to keep. You may have meant {1 - worst['p']:.2g}.",
            basis=EXACT if probes else LIKELY,
            source=worst["source"],
            evidence={"p": worst["p"]},
        )


def _zeroed_shares(evidence: Evidence) -> Iterator[tuple[int, dict[str, Any]]]:
    """From saves alone: a dropout's zeros, beyond those of the layer before it."""
    outputs = [series[0] for series in evidence.series(Role.ACTIVATION)]
    pairs = [
        (a, b) for a, b in pairwise(outputs) if "dropout" in (b.entry.module or b.name).lower() and a.shape == b.shape
    ]
    if not pairs:
        raise LacksData(f"{RECORDING}, or the outputs of a dropout and of the layer before it")
    for before, after in pairs:
        alive, kept = (evidence[one].count - evidence[one].zeros for one in (before, after))
        if alive >= 100:
            yield after.step or 0, {"p": 1 - kept / alive, "layer": layer_name(after), "source": None}


@rule(
    "batch-norm",
    RuleKind.CAUSE,
    "batch norm's running statistics are stale",
    priority=33,
    proof=proofs.by("over-steps"),
    thresholds=(STALE_GAP,),
    explains=("overfit",),
)
def batch_norm(evidence: Evidence) -> Iterator[Finding]:
    audits = evidence.training.audits
    measured = [(audit.step, norms) for audit in audits if (norms := audit.facts.get("probes", {}).get("norms"))]
    if not measured:
        raise LacksData(f"{RECORDING} with batch norm, of 32 steps or more")
    step, norms = measured[-1]
    limit, seen = evidence.limits[STALE_GAP], audits[-1].step - audits[0].step
    far = [one for one in norms if one["mean_gap"] > limit or one["spread_ratio"] > 1 + limit]
    # With the usual momentum a gap is the batch's own oddness. It is stale statistics where they can't have caught up.
    slow = [one for one in far if one["training"] and (1 - (one["momentum"] or 0)) ** seen > 0.2]
    frozen = [
        one
        for one in far
        if not one["training"]
        and max(one["mean_gap"], one["spread_ratio"]) > 10 * limit
        and evidence.learns_less_than(0.3)
    ]
    if stale := slow or frozen:
        worst = max(stale, key=lambda one: one["mean_gap"] + np.log(one["spread_ratio"]))
        layers = list(dict.fromkeys(one["layer"] for one in stale))
        advice = (
            f"Its momentum of {number(worst['momentum'])} is the weight of the new batch, and too small for this run. "
            "Use 0.1."
        )
        yield warning(
            f"{worst['layer']}.running_mean",
            audits[0].step,
            f"The running statistics of {listing(layers, 3)} are far from the data's. At step {step:,} the typical "
            f"channel's mean is off by {number(worst['mean_gap'], 2)} deviations, and its deviation by a factor of "
            f"{number(worst['spread_ratio'], 2)}. In eval mode, the model goes by them.",
            advice
            if slow
            else "These norms are frozen on the statistics of other data. Train them, or prepare the inputs alike.",
            source=worst["source"],
            evidence={key: worst[key] for key in ("mean_gap", "spread_ratio", "momentum")},
        )
