"""Mistakes in what the model is fed: its inputs, and the order in which they come."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.core.data import is_integer
from tensorlib.core.meaning import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.text import number, plural
from tensorlib.health import proofs, saved_batches
from tensorlib.health.evidence import Batch, Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.readings import LacksData
from tensorlib.health.rule import BLOWN_UP, UPSET, RuleKind, at_line, rule, warning
from tensorlib.health.training import Facts

INPUT_SCALE_HIGH = Threshold("input_scale_high", 20)
INPUT_SCALE_LOW = Threshold("input_scale_low", 1e-3)
MISMATCH_RATIO = Threshold("mismatch_ratio", 1.7)

_LEAST_REPEATS, _LEAST_BATCH = 10, 8


def _inputs(evidence: Evidence) -> list[Batch]:
    return [(step, facts["input"]) for step, facts in evidence.batches if facts.get("input")]


def _float_inputs(evidence: Evidence) -> list[Batch]:
    inputs = [(step, one) for step, one in _inputs(evidence) if one["is_float"] and "mean" in one]
    # Of a tensor that is large or was kept as a summary, the statistics will do.
    for series in [] if inputs else evidence.series(Role.INPUT)[:1]:
        for tensor in (
            series if not is_integer(series[0].dtype) and series[0].shape and "mask" not in series[0].name else ()
        ):
            known = {key: getattr(evidence[tensor], key) for key in ("min", "max", "mean", "std")}
            inputs += (
                []
                if None in known.values()
                else [(tensor.step, known | {"name": tensor.name, "shape": list(tensor.shape)})]
            )
    if not inputs:
        raise LacksData("floating-point inputs")
    return inputs


def _size(facts: Facts) -> float:
    return math.hypot(facts["mean"], facts["std"])


@rule(
    "input-scale",
    RuleKind.CAUSE,
    "the inputs are badly scaled",
    priority=10,
    proof=proofs.by("histogram"),
    thresholds=(INPUT_SCALE_HIGH, INPUT_SCALE_LOW),
    explains=(*UPSET, "initialisation", "depth-growth", "weight-decay", "clipping", "batch-norm"),
    accounts_for=("same-batch",),
)
def input_scale(evidence: Evidence) -> Iterator[Finding]:
    # What the first layer is given shows whether the model normalises its input itself.
    inner = next(
        (call["first_layer"] for _, call in evidence.training.probed("first_layer") if call["first_layer"]), None
    )
    limits, loss = evidence.limits, evidence.loss
    inputs = [(step, one) for step, one in _inputs(evidence) if "mean" in one] if inner else _float_inputs(evidence)
    if not inputs:
        raise LacksData("floating-point inputs")
    step, typical = inputs[0][0], sorted((one for _, one in inputs), key=_size)[len(inputs) // 2]
    size, name = _size(typical), typical["name"]
    span = f"{name} runs from {number(typical['min'])} to {number(typical['max'])}"
    numbers = {key: typical[key] for key in ("min", "max", "mean", "std")}
    if (
        typical["shape"][0] >= 4
        and all(one.get("between_samples") == 0 for _, one in inputs)
        and evidence.learns_less_than(0.3)
    ):
        advice = "Check the preparation of the data: a cast to integers, a mask, or one sample copied to all."
        yield warning(
            name, step, f"Every sample of a batch has the same input. {span}.", advice, basis=EXACT, evidence=numbers
        )
        return
    if (inner and inner["std"] > 0.05 and _size(inner) < limits[INPUT_SCALE_HIGH] / 4) or (
        inner is None and _is_normalised_inside(evidence)
    ):
        return
    is_hurt = loss is None or not loss.is_long or evidence.learns_less_than(0.7)
    starts_high = loss is not None and loss.starts_high
    opening = (
        f" The first loss is {number(loss.first, 3)}, where chance is {number(loss.chance, 3)}."
        if loss and starts_high
        else ""
    )
    if size > limits[INPUT_SCALE_HIGH] and (is_hurt or starts_high):
        is_bytes = typical["min"] >= 0 and 100 < typical["max"] <= 255
        advice = (
            "Divide the pixels by 255"
            if is_bytes
            else "Subtract each feature's mean and divide by its standard deviation"
        )
        message = (
            f"{span}. Its root mean square is {number(size, 3)}, where layers are initialised for about 1.{opening}"
        )
        yield warning(name, step, message, f"{advice}.", evidence=numbers)
    elif (0 < size < limits[INPUT_SCALE_LOW] and is_hurt) or (
        0 < typical["std"] < 25 * limits[INPUT_SCALE_LOW] and evidence.learns_less_than(0.6)
    ):
        message = (
            f"{span}. Its standard deviation is {number(typical['std'], 3)}, where layers are initialised for about 1."
        )
        advice = "It may be normalised twice, as by a division by 255 after ToTensor. Scale it to a deviation near 1."
        yield warning(name, step, message, advice, evidence=numbers)


def _is_normalised_inside(evidence: Evidence) -> bool:
    """Without a probe: the first layer's output is of an ordinary size, and the model learns."""
    first = next((evidence[series[0]] for series in evidence.series(Role.ACTIVATION)), None)
    is_ordinary = first is not None and 0.05 < (first.std or 0) < 5
    return is_ordinary and not evidence.learns_less_than(0.2)


@rule(
    "evaluation-mismatch",
    RuleKind.CAUSE,
    "evaluation inputs are prepared differently from training's",
    priority=16,
    proof=proofs.by("histogram"),
    thresholds=(MISMATCH_RATIO,),
    explains=("overfit", "batch-norm"),
)
def evaluation_mismatch(evidence: Evidence) -> Iterator[Finding]:
    trained = [one for _, one in _float_inputs(evidence)]
    looks = [
        (step, look["input"], look["source"])
        for step, look in evidence.training.evaluation_passes
        if "mean" in look["input"]
    ]
    for tensor, summary in evidence.statistics.items() if not looks else ():
        if tensor.name == trained[0]["name"] and tensor.frame.mode == "eval" and summary.std is not None:
            looks.append(
                (tensor.step or 0, {"mean": summary.mean, "std": summary.std, "shape": list(tensor.shape)}, None)
            )
    looks = [
        look
        for look in looks
        if look[1].get("of") == trained[0].get("of") and len(look[1]["shape"]) == len(trained[0]["shape"])
    ]
    looks = [
        look
        for look in looks
        if math.prod(look[1]["shape"]) >= 64 and (look[1]["shape"][0] >= 4 or len(look[1]["shape"]) > 2)
    ]
    if not looks:
        raise LacksData("the inputs of an evaluation")
    means, spreads = (np.array([one[key] for one in trained]) for key in ("mean", "std"))
    ratio, spread = evidence.limits[MISMATCH_RATIO], float(np.median(spreads))

    def differs(given: Facts) -> bool:
        # Training's own batches may vary much, and the evaluation has to lie outside them all.
        is_rescaled = (
            not min(spread / ratio, spreads.min() / 1.3) <= given["std"] <= max(spread * ratio, spreads.max() * 1.3)
        )
        return bool(is_rescaled or np.abs(means - given["mean"]).min() > (ratio - 1) * spread)

    odd = [look for look in looks if differs(look[1])]
    held_out, loss = evidence.evaluation_loss, evidence.loss
    does_as_well = held_out is not None and loss is not None and held_out.late <= 1.1 * loss.late
    if len(odd) > len(looks) / 2 and spread and not does_as_well and not (loss and loss.chases):
        step, given, line = odd[0]
        yield warning(
            trained[0]["name"],
            step,
            f"Evaluation inputs{at_line(line)} have a mean of {number(given['mean'], 3)} and a deviation of "
            f"{number(given['std'], 3)}. Those of training have {number(float(np.median(means)), 3)} and "
            f"{number(spread, 3)}.",
            "Scale and normalise the evaluation data in the same way, with the statistics of the training data.",
            source=line,
            evidence={
                "evaluation_mean": given["mean"],
                "evaluation_std": given["std"],
                "training_mean": float(np.median(means)),
                "training_std": spread,
            },
        )


@rule(
    "same-batch",
    RuleKind.CAUSE,
    "every step sees the same batch",
    priority=11,
    proof=proofs.by_curve("loss"),
    explains=("overfit", "loss-too-good", "vanishing-gradient", "batch-norm", "router-collapse"),
    accounts_for=("bad-labels",),
)
def same_batch(evidence: Evidence) -> Iterator[Finding]:
    prints, least = list(evidence.training.noted("input_fingerprint")), _LEAST_REPEATS
    if not prints:
        saved = next(iter(evidence.needs(evidence.series(Role.INPUT), "inputs", 3)))
        prints, least = [(one.step or 0, evidence.is_unchanged(one, saved[-1])) for one in saved], 3
    repeats = next((count for count, (_, one) in enumerate(reversed(prints)) if one != prints[-1][1]), len(prints))
    inputs = _inputs(evidence)
    if repeats < least or not inputs:
        return
    size, step, loss, held_out = inputs[-1][1]["shape"][0], prints[-repeats][0], evidence.loss, evidence.evaluation_loss
    seen: Facts = next((facts["repeated"] for _, facts in reversed(evidence.batches) if "repeated" in facts), {})
    batches = seen.get("loader_batches") or 0
    is_stuck = batches > 1 or repeats < len(prints) - 1
    is_a_slice = seen.get("part_of", 1) >= 4
    has_gap = bool(held_out and loss and held_out.late > 5 * loss.late and held_out.late > 0.4 * held_out.first)
    is_batch_sized = size >= _LEAST_BATCH and size & (size - 1) == 0 and size <= (256 if has_gap else 64)
    is_likely = batches != 1 and (is_a_slice or is_batch_sized or (has_gap and _LEAST_BATCH <= size <= 64))
    loader = f" The loader has {batches:,} batches." if batches > 1 else ""
    yield warning(
        inputs[-1][1]["name"],
        step,
        f"The same batch of {plural(size, 'sample')} is used at every step from {step:,} on.{loader}",
        "Unless that is all the data, make the iterator or the random generator once, outside the loop, and draw "
        "from it at each step.",
        "warning" if is_stuck or is_likely else "note",
        basis=EXACT if is_stuck else LIKELY,
        source=evidence.batches[-1][1].get("source"),
        evidence={"samples": size, "loader_batches": batches or None},
    )


@rule(
    "unshuffled",
    RuleKind.CAUSE,
    "the data comes sorted by class",
    priority=12,
    proof=proofs.by_curve("loss"),
    explains=(*UPSET, "bad-labels", "batch-norm", "evaluation-mismatch", "loss-too-good"),
)
def unshuffled(evidence: Evidence) -> Iterator[Finding]:
    labels, targets = (
        evidence.label_statistics,
        [one for _, one in evidence.targets if one["form"] in ("classes", "binary")],
    )
    if len(labels) < 3 or not targets:
        raise LacksData("the labels of several batches")
    steps, sizes, means, spreads = (np.array(column) for column in zip(*labels, strict=True))
    size = int(np.median(sizes))
    between, within = float(means.var()), float(np.mean(spreads**2))
    if size < 4 or not between or means.min() < 0 or (evidence.loss and evidence.loss.chases):
        return
    # Among shuffled batches of n samples, 1/n of the labels' variance lies between the batches.
    share = between / (between + within)
    if share > max(0.5, 3 / size):
        pure = float(np.mean(spreads == 0))
        yield warning(
            targets[0].get("name", "target"),
            int(steps[0]),
            f"The batches come sorted by class: {pure:.0%} of them hold a single class, and {share:.0%} of the "
            f"labels' variance lies between batches, where shuffling leaves {1 / size:.0%}.",
            "Shuffle the training data at each epoch, as with shuffle=True in the DataLoader.",
            basis=EXACT if len(steps) >= 20 else LIKELY,
            evidence={"variance_between_batches": share, "single_class_batches": pure},
        )


@rule(
    "bad-batch",
    RuleKind.CAUSE,
    "a batch is corrupt",
    priority=17,
    proof=proofs.by("histogram"),
    explains=(*BLOWN_UP, "learning-rate", "batch-norm"),
    accounts_for=("non-finite",),
)
def bad_batch(evidence: Evidence) -> Iterator[Finding]:
    loss = evidence.loss
    ends = [
        series
        for series in evidence.series(Role.INPUT, Role.TARGET)
        if len(series) > 1 and not is_integer(series[0].dtype)
    ]
    if loss is None or not (ends or evidence.training.audits):
        raise LacksData("a loss and the inputs at several steps")
    spikes = [step for step, fault in evidence.training.noted("fault") if fault == "loss spike"]
    if not evidence.training.audits:
        spikes = [
            int(step)
            for step, value in zip(loss.steps[1:], loss.values[1:], strict=True)
            if value > 5 * abs(np.median(loss.values))
        ]
    for step in spikes:
        value, before = loss.at(step), loss.values[loss.steps < step][-20:]
        if value is None or not before.size:
            continue
        usual = float(np.median(before))
        jump = f"The loss jumps from {number(usual, 3)} to {number(value, 3)} at step {step:,}"
        for series in ends:
            tensor = next((one for one in series if one.step == step and saved_batches.is_readable(one)), None)
            reach = float(np.median([evidence[one].max_abs or 0 for one in series if one.step not in spikes] or [0]))
            if tensor and reach and (evidence[tensor].max_abs or 0) > 8 * reach:
                peaks = np.abs(saved_batches.values_of(tensor)).reshape(tensor.shape[0], -1).max(1)
                yield warning(
                    tensor.name,
                    step,
                    f"{jump}. Sample {int(peaks.argmax())} of that batch's {tensor.name} reaches "
                    f"{number(float(peaks.max()), 3)}, where batches usually reach {number(reach, 3)}; "
                    f"{int(np.sum(peaks > 8 * reach)):,} of {plural(len(peaks), 'sample')} are like that.",
                    "Find those samples in the data, and mend or drop them. Look for a sentinel value, or another "
                    "unit.",
                    basis=EXACT,
                    evidence={
                        "loss": value,
                        "usual_loss": usual,
                        "sample": int(peaks.argmax()),
                        "largest": float(peaks.max()),
                        "usual_largest": reach,
                    },
                )
                return
        after = loss.values[loss.steps > step][:3]
        is_alone = (
            after.size == 3 and after.min() < usual + (value - usual) / 5 and before[-1] < usual + (value - usual) / 10
        )
        # An epoch's last batch may be of one sample, whose loss can be anything.
        given = (one for own in evidence.series(Role.PREDICTION, Role.INPUT) for one in own if one.step == step)
        size = max((one.shape[0] for one in given if one.shape), default=0)
        if (
            is_alone
            and loss.chance
            and value > 1.5 * loss.chance
            and not loss.chases
            and size >= 16
            and len(before) >= 10
        ):
            yield warning(
                "loss",
                step,
                f"{jump}, which is worse than chance, and comes back at once. That batch's inputs are of the usual "
                "size.",
                "Look at that batch's inputs and targets, which were saved: they may not belong together.",
                evidence={"loss": value, "usual_loss": usual},
            )
            return
