"""Settings of the optimizer that don't suit the model."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.core.data import numpy_dtype
from tensorlib.core.selection import Threshold
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.readings import RECORDING, LacksData
from tensorlib.health.rule import STARVED, UPSET, RuleKind, at_line, parameters_text, rule, warning

CLIPPED_SHARE = Threshold("clipped_share", 0.02)
LOST_SHARE = Threshold("lost_share", 0.2)

_NARROW = ("float16", "bfloat16")


@rule(
    "weight-decay",
    RuleKind.CAUSE,
    "weight decay outweighs the gradients",
    priority=65,
    proof=proofs.by("over-steps"),
    explains=(
        *STARVED,
        "dead-units",
        "dead-channels",
        "low-rank",
        "duplicate-channels",
        "learning-rate",
        "loss-diverged",
    ),
)
def weight_decay(evidence: Evidence) -> Iterator[Finding]:
    latest = evidence.training.latest
    if latest and latest.parameters:
        kept = {
            one.name: one.size / one.first_size
            for one in latest.parameters.values()
            if one.is_matrix and one.moved > 0 and one.first_size
        }
    else:
        weights = evidence.needs(evidence.matrices, "weights", 2)
        kept = {own[0].name: (evidence[own[-1]].norm or 0) / norm for own in weights if (norm := evidence[own[0]].norm)}
    if not kept or not evidence.learns_less_than(0.6):
        return
    typical, name = float(np.median(list(kept.values()))), min(kept, key=kept.__getitem__)
    first = next((audit for audit in evidence.training.audits if name in audit.parameters), None)
    group = first.group_of(first.parameters[name]) if first else {}
    decay = group.get("weight_decay", 0)
    if typical > (0.6 if decay else 0.3) or (decay and first and _pull(evidence, name) < 0.3):
        return
    setting = (
        f"A weight decay of {number(decay, 3)} outweighs the gradients"
        if decay
        else "Something pulls the weights to zero"
    )
    yield warning(
        name,
        first.step if first else evidence.matrices[0][0].step,
        f"{setting}: the typical weight has shrunk to {number(100 * typical, 2)}% of its first size, and {name} to "
        f"{number(100 * kept[name], 2)}%, while the loss stays high.",
        "Lower the weight decay a hundredfold, or any penalty on the weights in the loss."
        + (
            " Adam adds it to the gradient, where a value meant for AdamW is far too large."
            if group.get("class") == "Adam"
            else ""
        ),
        source=group.get("source"),
        evidence={"weight_decay": decay or None, "size_kept": typical},
    )


def _pull(evidence: Evidence, name: str) -> float:
    """The decay's term against the gradient's, at its largest."""
    pulls = [0.0]
    for audit in evidence.training.audits:
        if (one := audit.parameters.get(name)) and one.gradient and one.update:
            group = audit.group_of(one)
            is_decoupled = group.get("decoupled_weight_decay") or group.get("class", "").endswith("W")
            term = group.get("weight_decay", 0) * one.size
            pulls.append(term * group.get("lr", 0) / one.update if is_decoupled else term / one.gradient)
    return max(pulls)


@rule(
    "clipping",
    RuleKind.CAUSE,
    "clipping leaves too little of the gradients",
    priority=56,
    proof=proofs.by_curve("gradient_norm"),
    thresholds=(CLIPPED_SHARE,),
    explains=(*STARVED, "learning-rate", "weight-decay", "dead-units", "dead-channels", "updates-lost"),
)
def clipping(evidence: Evidence) -> Iterator[Finding]:
    audits = evidence.audits(with_parameters=False)
    updates = [
        (audit, one)
        for audit in audits
        for one in audit.optimizers
        if 0 < one.get("norm", 0) < math.inf and one["norm_at_update"]
    ]
    shares = [one["norm_at_update"] / one["norm"] for _, one in updates]
    if len(shares) < 2 or (share := float(np.median(shares))) > 5 * evidence.limits[CLIPPED_SHARE]:
        return
    audit, update = updates[int(np.argsort(shares)[len(shares) // 2])]
    scale, left = update["loss_scale"], update["norm_at_update"]
    numbers = {"norm_after_backward": update["norm"], "norm_at_update": left, "loss_scale": scale}
    measured = (
        f"The gradients' norm is {number(update['norm'], 3)} after backward and {number(left, 3)} at the "
        f"update{at_line(update['source'])}"
    )
    if scale and scale >= 64 and share < 0.01 and 0.01 < left * scale < 101:
        yield warning(
            "loss",
            updates[0][0].step,
            f"Gradients are clipped while still scaled. {measured}, which is {number(left * scale, 3)} over the loss "
            f"scale of {number(scale, 6)}.",
            "Call scaler.unscale_(optimizer) before clipping.",
            basis=EXACT,
            source=update["source"],
            evidence=numbers,
        )
        return
    group = update["groups"][0]
    count = sum(one.count for one in audit.parameters.values() if one.gradient) or 1
    # Adam divides a constant factor out again, until the gradients are as small as its eps.
    matters = "eps" not in group or left / math.sqrt(count) < 3 * max(np.ravel(group["eps"]))
    is_tight = share < evidence.limits[CLIPPED_SHARE]
    if matters and evidence.learns_less_than(0.8 if is_tight else 0.3) and (evidence.moved or 0) < 0.5:
        yield warning(
            "loss",
            updates[0][0].step,
            f"Clipping leaves {number(100 * share, 2)}% of the gradients, and the model learns slowly. {measured}.",
            f"Raise the bound to about {number(update['norm'], 1)}, so that it cuts only the unusual steps.",
            source=update["source"],
            evidence=numbers,
        )


@rule(
    "optimizer-eps",
    RuleKind.CAUSE,
    "the optimizer's eps is zero in the weights' type",
    priority=62,
    proof=proofs.by_curve("loss"),
    explains=UPSET,
    accounts_for=("non-finite", "updates-lost"),
)
def optimizer_eps(evidence: Evidence) -> Iterator[Finding]:
    for audit in evidence.audits():
        for one in audit.parameters.values():
            group = audit.group_of(one)
            eps = group.get("eps")
            if (
                isinstance(eps, int | float)
                and one.dtype in (*_NARROW, "float32")
                and np.array(eps).astype(numpy_dtype(one.dtype)) == 0
            ):
                yield warning(
                    one.name,
                    audit.step,
                    f"{group['class']}'s eps of {number(float(eps))} is zero in {one.dtype}, the type of {one.name}. "
                    "Wherever a gradient is tiny, the update divides by zero.",
                    "Keep the weights in float32 and use autocast, or use bfloat16, or raise eps to 1e-4."
                    if eps
                    else "Set eps above zero.",
                    basis=EXACT,
                    source=group["source"],
                    evidence={"eps": eps},
                )
                return


@rule(
    "updates-lost",
    RuleKind.CAUSE,
    "16-bit weights round their updates away",
    priority=63,
    proof=proofs.by("updates"),
    thresholds=(LOST_SHARE,),
    explains=(*STARVED, "frozen", "learning-rate"),
)
def updates_lost(evidence: Evidence) -> Iterator[Finding]:
    latest = evidence.training.latest
    if latest is None or not latest.parameters:
        raise LacksData(RECORDING)
    pushed = [
        one for one in latest.parameters.values() if one.stuck is not None and (one.held_by or not latest.optimizers)
    ]
    narrow = [one for one in pushed if one.dtype in _NARROW]
    if not narrow or latest.facts["totals"]["steps"] < 20 or not any(one.moved for one in pushed):
        return
    share = sum(one.count * (one.stuck or 0) for one in narrow) / sum(one.count for one in pushed)
    if share > evidence.limits[LOST_SHARE]:
        names = [one.name for one in sorted(narrow, key=lambda one: -one.count * (one.stuck or 0)) if one.stuck]
        yield warning(
            names[0],
            evidence.training.audits[0].step,
            f"{share:.0%} of the values that have gradients haven't changed by step {latest.step:,}, in "
            f"{parameters_text(names)}. Their updates are smaller than the gaps between {narrow[0].dtype} numbers.",
            "Keep the trained weights in float32, and use autocast for the forward pass.",
            others=names[1:],
            basis=EXACT,
            evidence={"unchanged_share": share},
        )
