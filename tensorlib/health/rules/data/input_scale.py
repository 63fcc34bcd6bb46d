"""Detects inputs that are badly scaled."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from tensorlib.core.data import is_integer
from tensorlib.core.facts import InputStats, Moments
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import LEAST_BATCH_SIZE, Outcome
from tensorlib.health.rule import RuleKind, high_start_text, rule, warning
from tensorlib.health.tensor_statistics import MissingData
from tensorlib.semantics.name_hints import is_mask_input

INPUT_SCALE_HIGH = Threshold("input_scale_high", 20)
INPUT_SCALE_LOW = Threshold("input_scale_low", 1e-3)
_LEAST_NORMALISED_STD = 0.05
_MOST_NORMALISED_STD = 5
_NORMALISED_MARGIN = 4  # A normalised input stays under the upper threshold by this factor.
_HURT_RUN_LENIENCY = 25  # A run that learns badly is flagged at this multiple of the lower threshold.
_TARGET_LENIENCY = 5  # Targets may be this many times as large as inputs.
_LEAST_ROWS, _UNEVEN_RATIO = 32, 100
_RAW_TOLERANCE = 0.5  # A first layer whose input is this near the model's in size is given it as it is.
_LEAST_PIXEL_PEAK = 100
_UINT8_MAX = 255


def input_statistics(evidence: Evidence, tensor: Tensor) -> InputStats:
    """Build input statistics from a tensor's summary, without reading its values."""
    summary, stats = evidence[tensor], InputStats(tensor.name, list(tensor.shape), not is_integer(tensor.dtype))
    known = {"min": summary.min, "max": summary.max, "mean": summary.mean, "std": summary.std}
    return stats if None in known.values() else replace(stats, **known)


def float_inputs(evidence: Evidence) -> list[tuple[int | None, InputStats]]:
    inputs = [(step, stats) for step, stats in evidence.inputs if stats.is_float and stats.is_measured]
    for series in [] if inputs else evidence.series(Role.INPUT)[:1]:
        saved = [(tensor.step, input_statistics(evidence, tensor)) for tensor in series if tensor.shape]
        inputs = [
            (step, stats)
            for step, stats in saved
            if stats.is_float and stats.is_measured and not is_mask_input(stats.name)
        ]
    if not inputs:
        raise MissingData("floating-point inputs")
    return inputs


def _rms(stats: InputStats | Moments) -> float:
    return math.hypot(stats.mean, stats.std)


@rule(
    "input-scale",
    RuleKind.CAUSE,
    "the inputs or targets are badly scaled",
    signal="scale",
    proof=proofs.by("histogram"),
    thresholds=(INPUT_SCALE_HIGH, INPUT_SCALE_LOW),
)
def input_scale(evidence: Evidence) -> Iterator[Measurement]:
    """Measure a size that should be about 1: the inputs' spread, the largest target, or one feature over the rest.

    Inputs are far from unit scale, all alike, or drowned by one feature; or targets are large and the model stays worse
    than their mean. It is silent if the model normalises them, or starts near chance and learns well. It needs inputs.
    """
    # What the first layer is given shows whether the model normalises its input itself.
    passes = evidence.training.by_module(lambda facts: facts.operations)
    inner = next((operations.first_layer_input for _, _, operations in passes if operations.first_layer_input), None)
    limits, loss = evidence.limits, evidence.loss
    beside_ids = [
        (step, batch.numbers) for step, batch in evidence.batches if batch.numbers and batch.numbers.is_measured
    ]
    inputs: Sequence[tuple[int | None, InputStats]] = (
        [(step, stats) for step, stats in evidence.inputs if stats.is_measured]
        if inner
        else beside_ids or float_inputs(evidence)
    )
    if not inputs:
        raise MissingData("floating-point inputs")
    step, typical = inputs[0][0], sorted((stats for _, stats in inputs), key=_rms)[len(inputs) // 2]
    size, name = _rms(typical), typical.name
    span = f"{name} runs from {number(typical.min)} to {number(typical.max)}"
    numbers = {"min": typical.min, "max": typical.max, "mean": typical.mean, "std": typical.std}
    if (
        typical.shape[0] >= LEAST_BATCH_SIZE
        and not beside_ids
        and all(stats.between_samples == 0 for _, stats in inputs)
        and evidence.outcome <= Outcome.POOR
    ):
        advice = "Check the preparation of the data: a cast to integers, a mask, or one sample copied to all."
        finding = warning(
            name, step, f"Every sample of a batch has the same input. {span}.", advice, basis=EXACT, evidence=numbers
        )
        yield Measurement(0, finding)
        return
    if other := _large_targets(evidence) or _uneven_features(evidence, inner, size):
        yield other
        return
    starts_high = loss is not None and loss.starts_high
    # Beside ids, the first layer is an embedding, and only the first loss shows what becomes of the numbers.
    if not starts_high if beside_ids else _is_normalised_inside(evidence, inner):
        return
    is_hurt = loss is None or not loss.is_long or evidence.outcome <= Outcome.MEDIOCRE
    if size > limits[INPUT_SCALE_HIGH] and (is_hurt or starts_high):
        is_bytes = typical.min >= 0 and _LEAST_PIXEL_PEAK < typical.max <= _UINT8_MAX
        advice = (
            "Divide the pixels by 255"
            if is_bytes
            else "Subtract each feature's mean and divide by its standard deviation"
        )
        message = f"{span}. Its root mean square is {number(size, 3)}, where layers are initialised for about 1."
        message += high_start_text(loss)
        finding = warning(name, step, message, f"{advice}.", evidence=numbers)
        yield Measurement(size, finding)
    elif (0 < size < limits[INPUT_SCALE_LOW] and is_hurt) or (
        0 < typical.std < _HURT_RUN_LENIENCY * limits[INPUT_SCALE_LOW] and evidence.outcome <= Outcome.MEDIOCRE
    ):
        message = (
            f"{span}. Its standard deviation is {number(typical.std, 3)}, where layers are initialised for about 1."
        )
        advice = "It may be normalised twice, as by a division by 255 after ToTensor. Scale it to unit variance."
        finding = warning(name, step, message, advice, evidence=numbers)
        yield Measurement(typical.std, finding)


def _large_targets(evidence: Evidence) -> Measurement | None:
    """A model starts with outputs near 0, and takes very long to reach targets that are far from there."""
    step, target = evidence.targets[-1] if evidence.targets else (0, None)
    if (
        target is None
        or target.kind not in ("squares", "distances")
        or not target.chance
        or target.loss < target.chance
    ):
        return None
    if (
        max(-target.min, target.max) < _TARGET_LENIENCY * evidence.limits[INPUT_SCALE_HIGH]
        or not evidence.loss
        or not evidence.loss.is_long
        or (evidence.training.dry_run.is_cut_short and evidence.loss.is_still_falling)
    ):
        return None
    finding = warning(
        next((series[0].name for series in evidence.series(Role.TARGET)), "loss"),
        evidence.targets[0][0],
        f"The targets run from {number(target.min)} to {number(target.max)}, where a model starts with outputs of "
        f"about 1. At step {step:,} it still does worse than their mean would.",
        "Standardise the targets, and undo that on the predictions.",
        evidence={"min": target.min, "max": target.max},
    )
    return Measurement(max(-target.min, target.max), finding)


def _uneven_features(evidence: Evidence, first_layer_input: Moments | None, size: float) -> Measurement | None:
    """One feature may drown the others while the input as a whole has an ordinary size."""
    samples = evidence.samples
    is_given_raw = first_layer_input and math.isclose(_rms(first_layer_input), size, rel_tol=_RAW_TOLERANCE)
    if (
        not (samples.has_training and is_given_raw)
        or size > evidence.limits[INPUT_SCALE_HIGH]
        or evidence.outcome > Outcome.MEDIOCRE
    ):
        return None
    values = samples.training.values
    if values.shape[1] != 1 or len(values) < _LEAST_ROWS or not (stds := values[:, 0].astype(np.float64).std(0)).any():
        return None
    typical, largest = float(np.median(stds[stds > 0])), int(stds.argmax())
    if not stds[largest] > _UNEVEN_RATIO * typical:
        return None
    finding = samples.finding(
        samples.training,
        f"Feature {largest} has a standard deviation of {number(stds[largest], 3)}, and the typical feature "
        f"{number(typical, 3)}, so the model hardly sees the others.",
        "Subtract each feature's mean and divide by its standard deviation.",
        channels=[largest],
    )
    return Measurement(stds[largest] / typical, finding)


def _is_normalised_inside(evidence: Evidence, first_layer_input: Moments | None) -> bool:
    """Judge by the first layer's input or, if that wasn't recorded, by its output and the outcome."""
    if first_layer_input:
        most = evidence.limits[INPUT_SCALE_HIGH] / _NORMALISED_MARGIN
        return first_layer_input.std > _LEAST_NORMALISED_STD and _rms(first_layer_input) < most
    first = next((evidence[series[0]] for series in evidence.series(Role.ACTIVATION)), None)
    is_ordinary = first is not None and _LEAST_NORMALISED_STD < (first.std or 0) < _MOST_NORMALISED_STD
    return is_ordinary and evidence.outcome > Outcome.POOR
