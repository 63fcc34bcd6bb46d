"""Detects targets that there is nothing to learn from."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from tensorlib.core.data import Array, is_integer
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import evenly_spaced
from tensorlib.core.selection import Threshold
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.loss_curve import STANDARD_ERRORS
from tensorlib.health.measurement import Measurement, first_fault, share_of
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.data import lost_labels, pairing
from tensorlib.health.rules.data.boxes import faulty_boxes
from tensorlib.health.rules.data.scanned import labels_out_of_range
from tensorlib.health.saved_batches import is_readable, values_of
from tensorlib.health.tensor_statistics import LEAST_SAVES, MissingData

_LEAST_SAMPLES, _MOST_SAMPLES, _MOST_BATCHES = 64, 1024, 16
_NEAR_CHANCE = 0.95
_LEAST_MATCHES = 2  # Where chance gives fewer, related labels may give none either.
FAULTY_LABEL_SHARE = Threshold("faulty_label_share", 0.05)
TARGETS = "targets, and the loss that they give"


@rule(
    "bad-labels",
    RuleKind.CAUSE,
    "the labels are faulty",
    signal="faulty_share",
    proof=proofs.Shown("samples", proofs.by("histogram")),
    thresholds=(FAULTY_LABEL_SHARE,),
)
def bad_labels(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the samples or batches whose targets are lost, impossible or another sample's.

    Labels are ignored, all alike or out of range; only prompts are trained; files are paired in two orders; a mask,
    points or boxes don't fit their picture; or the model does no better than chance, and similar inputs share a label
    no more often than chance. Lost or mispaired labels are a note under the threshold. It needs saved inputs, targets
    and loss.
    """
    limit = evidence.limits[FAULTY_LABEL_SHARE]
    if (of_boxes := faulty_boxes(evidence)) is not None:
        yield from first_fault(of_boxes, limit)
        return
    of_samples = (measure(evidence) for measure in (labels_out_of_range, *lost_labels.MEASURES, *pairing.MEASURES))
    of_all = (measure(evidence) for measure in (_of_the_wrong_values, _unrelated_to_the_inputs))
    faults = first_fault(chain(first_fault(of_samples, limit), of_all))
    if not (faults or evidence.targets):
        raise MissingData(TARGETS)
    yield from faults


def _are_the_only_aim(evidence: Evidence) -> bool:
    """An adversary's or an agent's targets, or those of one term among several, may be anything."""
    has_other_aims = evidence.training.is_adversarial or evidence.training.is_weighted_by_rewards
    return bool(evidence.targets) and not has_other_aims and all(batch.terms <= 1 for _, batch in evidence.batches)


def _finding(evidence: Evidence, step: int | None, message: str, advice: str, /, **details: Any) -> Finding:
    name = next((series[0].name for series in evidence.series(Role.TARGET)), "target")
    return warning(name, step, message, advice, **details)


def _of_the_wrong_values(evidence: Evidence) -> Measurement | None:
    if not _are_the_only_aim(evidence):
        return None
    targets = evidence.targets
    step, first = targets[0]
    low, high = min(target.min for _, target in targets), max(target.max for _, target in targets)
    means = {labels.mean for _, labels in evidence.label_statistics}
    count = sum(target.count for _, target in targets)
    if (
        low == high
        and len(means) <= 1
        and count >= _LEAST_SAMPLES
        and len(targets) >= LEAST_SAVES
        and (first.kind in ("classes", "binary") or low == 0)
    ):
        message = (
            f"Every target is {number(low)}, in all {count:,} that were looked at. The loss falls, and nothing is "
            "learnt."
        )
        advice = (
            "Check how the labels are made: a cast that rounds them down, a wrong column, or a comparison that is "
            "never true."
        )
        numbers = {"target": low, "targets": count}
        return Measurement(1, _finding(evidence, step, message, advice, basis=EXACT, evidence=numbers))
    message = f"The targets run from {number(low)} to {number(high)}, and a binary cross-entropy wants 0 to 1."
    finding = _finding(evidence, step, message, "Map them to 0 and 1.", basis=EXACT, evidence={"min": low, "max": high})
    outside = (first.kind == "binary" and (target.min < 0 or target.max > 1) for _, target in targets)
    return Measurement(share_of(outside), finding)


def _unrelated_to_the_inputs(evidence: Evidence) -> Measurement | None:
    """Similar inputs have similar labels, unless the two were shuffled apart."""
    loss, held_out = evidence.loss, evidence.evaluation_loss
    if not (_are_the_only_aim(evidence) and loss and loss.chance) or evidence.learning.is_inert:
        return None
    # A model can memorise wrong labels, and is then no better than chance on others.
    is_memorised = (
        held_out is not None and len(held_out.values) > 2 and held_out.values.min() > _NEAR_CHANCE * loss.chance
    )
    samples = _labelled_samples(evidence) if evidence.learning.has_stalled or is_memorised else None
    if samples is None:
        return None
    step, inputs, labels = samples
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + np.finfo(np.float32).tiny)
    squares = np.sum(inputs**2, 1)
    distances = squares[:, None] + squares - 2 * inputs @ inputs.T
    np.fill_diagonal(distances, np.inf)
    agreement, chance = np.mean(labels[distances.argmin(1)] == labels), np.mean(labels[:, None] == labels)
    if chance * len(labels) < _LEAST_MATCHES or agreement > chance + STANDARD_ERRORS * math.sqrt(
        chance * (1 - chance) / len(labels)
    ):
        return None
    finding = _finding(
        evidence,
        step,
        f"The labels seem unrelated to the inputs. Of {len(labels):,} samples, {agreement:.0%} have the label of "
        f"the most similar other one, where chance gives {chance:.0%}, and the model does no better than chance.",
        "Look at a few samples beside their labels. Check that both are shuffled, sorted and split together.",
        evidence={"neighbour_agreement": float(agreement), "chance_agreement": float(chance), "samples": len(labels)},
    )
    return Measurement(1, finding)


def _labelled_samples(evidence: Evidence) -> tuple[int | None, Array, Array] | None:
    """Return the first step, distinct inputs of shape (samples, features), and their labels of shape (samples,)."""
    table = evidence.samples.training if evidence.samples.has_training else None
    # The table has far more samples than the saves do, but only a few values of a picture.
    if (
        table
        and table.info.target_kind == "class"
        and len(table.random.get("labels", ())) == len(table.values) >= _LEAST_SAMPLES
    ):
        inputs, first = np.unique(table.values[:, 0].astype(np.float64), axis=0, return_index=True)
        if len(inputs) >= _LEAST_SAMPLES and np.isfinite(inputs).all():
            return int(table.samples["first_step"].min()), inputs, table.random["labels"][first]
    targets = {tensor.step: tensor for series in evidence.series(Role.TARGET)[:1] for tensor in series}
    pairs = [
        (tensor, target)
        for series in evidence.series(Role.INPUT)[:1]
        for tensor in evenly_spaced(series, _MOST_BATCHES)
        if (target := targets.get(tensor.step)) and is_readable(tensor) and is_readable(target)
        if tensor.shape[1:] == series[0].shape[1:]
        and target.data.size == tensor.shape[0]
        and not is_integer(tensor.dtype)
    ]
    if not pairs:
        return None
    inputs = np.concatenate([values_of(tensor).reshape(tensor.shape[0], -1) for tensor, _ in pairs])[:_MOST_SAMPLES]
    labels = np.concatenate([values_of(target).ravel() for _, target in pairs])
    inputs, first = np.unique(inputs, axis=0, return_index=True)
    is_enough = len(inputs) >= _LEAST_SAMPLES and np.isfinite(inputs).all() and np.all(labels % 1 == 0)
    return (pairs[0][0].step, inputs, labels[first]) if is_enough else None
