"""Works out how a prediction and its target are meant, says what it assumed, and asks where nothing decides."""

import math
from dataclasses import replace

import numpy as np

from tensorlib.analysis.predictions import class_labels, token_scores
from tensorlib.analysis.predictions.sample_alignment import AlignedFields
from tensorlib.analysis.predictions.sample_reader import SampleReader, field_statistics
from tensorlib.analysis.predictions.scoring_inputs import ScoringInputs, ScoringOptions, with_assumption
from tensorlib.core.data import is_integer
from tensorlib.core.errors import TensorlibError, UndecidedError
from tensorlib.core.roles_and_axes import TASKS
from tensorlib.core.run import Run
from tensorlib.core.text import listing, number
from tensorlib.reduce.passes import as_float
from tensorlib.semantics import prediction_names
from tensorlib.semantics.axis_layouts import FieldStatistics, best_layouts
from tensorlib.semantics.fields import SampleField
from tensorlib.semantics.task import guess_tasks

_EXPECTED = {
    "classification": "scores (N, classes) or ids (N,), and ids or one-hot rows for the same N",
    "segmentation": "scores (N, classes, H, W) or (N, H, W, classes) or ids (N, H, W), and ids of the same N",
    "depth": "two sets of maps (N, H, W), with or without an axis of one channel",
    "image": "two sets of pictures of one size, channels first or last",
    "multilabel": "scores (N, classes), and zeros and ones of the same shape",
    "regression": "two tensors of one shape",
    "tokens": "scores (N, tokens, classes) or ids (N, tokens), and ids (N, tokens)",
}


def settle(run: Run, fields: AlignedFields, options: ScoringOptions) -> ScoringInputs:
    prediction, target, input_field = fields.prediction, fields.target, fields.input
    if options.task not in (None, *TASKS):
        raise TensorlibError(f"There is no task {options.task!r}. Choose from {listing(TASKS)}.")
    prediction_stats, target_stats = field_statistics(prediction), field_statistics(target) if target else None
    tasks = (
        [options.task]
        if options.task
        else guess_tasks(prediction_stats, target_stats, input_field, run.settings.get("task"))
    )
    if len(tasks) > 1:
        raise UndecidedError(
            f"The task of {prediction.name} could be {' or '.join(tasks)}, which are scored differently.",
            "task",
            {task: task for task in tasks},
        )
    layouts = best_layouts(tasks[0], prediction_stats, target_stats)
    if layouts is None:
        against = "no target" if target is None else f"a target of shape {target.shape}"
        hint = (
            " Its target has several classes to a row: that is multilabel."
            if best_layouts("multilabel", prediction_stats, target_stats) and target_stats
            else ""
        )
        raise TensorlibError(
            f"A prediction of shape {prediction.shape} and {against} don't fit {tasks[0]}, which takes "
            f"{_EXPECTED[tasks[0]]}.{hint} Choose other tensors or another task, or correct their axes."
        )
    target_reader = SampleReader(target, layouts[1]) if target and layouts[1] else None
    inputs = ScoringInputs(
        tasks[0], SampleReader(prediction, layouts[0]), target_reader, replace(options, task=tasks[0])
    )
    inputs = replace(inputs, input=input_field, assumptions=fields.remarks, sample_names=fields.sample_names)
    if options.task is None and target_stats:
        _check_continuous(inputs, prediction_stats, target_stats)
    if inputs.task in ("depth", "image", "regression"):
        inputs = with_assumption(inputs, ignore=None)
        if inputs.task == "regression" or target_stats is None:
            return inputs
        return (_with_units if inputs.task == "depth" else _with_pixel_range)(inputs, prediction_stats, target_stats)
    _check_ids(inputs, prediction_stats, target_stats, is_guessed=options.task is None)
    inputs = class_labels.settle(
        run, _with_threshold(inputs, prediction_stats, target_stats), prediction_stats, target_stats
    )
    if layouts[1] and layouts[0].space != layouts[1].space:
        inputs = with_assumption(inputs, "The scores are smaller than the target, and are enlarged bilinearly.")
    return _with_shift(inputs, input_field) if inputs.task == "tokens" and target_stats else inputs


def _check_continuous(inputs: ScoringInputs, prediction_stats: FieldStatistics, target_stats: FieldStatistics) -> None:
    """Rejects smoothed labels that pass for a regression target, and quantiles that pass for class scores."""
    if inputs.count < 16 or not inputs.target:
        return
    if (
        inputs.task == "regression"
        and target_stats.low > 0
        and math.isclose(target_stats.low + target_stats.high, 1, abs_tol=1e-3)
    ):
        if len(np.unique(inputs.target.read(next(inputs.target.chunks())))) == 2:
            raise TensorlibError(f"{target_stats.field.name} looks like smoothed labels. Save them as 0 and 1.")
    elif (
        inputs.task == "classification"
        and inputs.prediction.axis_layout.width > 2
        and "float" in target_stats.field.first.dtype
    ):
        rows = as_float(inputs.prediction.read(next(inputs.prediction.chunks())))
        if not inputs.target.axis_layout.width and np.all(np.diff(rows) > 0) and np.ptp(rows[:, 0]) > 1:
            raise TensorlibError(
                f"{prediction_stats.field.name} rises along every row, as quantiles do. "
                "Save the median alone, or set the task."
            )


def _check_ids(
    inputs: ScoringInputs, prediction_stats: FieldStatistics, target_stats: FieldStatistics | None, is_guessed: bool
) -> None:
    """Rejects integer predictions that aren't plain class ids, such as top-k ids or RGB masks."""
    axis_layout, name = inputs.prediction.axis_layout, prediction_stats.field.name
    if (
        axis_layout.width
        and prediction_stats.field.first.dtype in ("int32", "int64")
        and prediction_stats.low >= 0
        and not prediction_stats.is_binary
    ):
        raise TensorlibError(
            f"{name} looks like the ids of the top {axis_layout.width} classes. Save the first, or the scores."
        )
    may_be_coloured = (
        len(axis_layout.space) == 3
        and 3 in axis_layout.space[::2]
        and prediction_stats.field.first.dtype == "uint8"
        and prediction_stats.high > 63
    )
    if may_be_coloured and np.ptp(inputs.prediction.read_sample(0), axis=2 if axis_layout.space[2] == 3 else 0).any():
        raise TensorlibError(f"{name} looks like masks drawn in colours. Save class ids, or PNGs with a palette.")
    has_many_ids = (
        not axis_layout.width
        and prediction_stats.are_ids
        and target_stats
        and not target_stats.texts
        and len(target_stats.labels or ()) > 3
    )
    if (
        is_guessed
        and inputs.task == "classification"
        and has_many_ids
        and inputs.target
        and not inputs.target.axis_layout.width
    ):
        predicted, targets = (reader.whole().astype(np.float64) for reader in (inputs.prediction, inputs.target))
        is_near = np.mean((predicted - targets) ** 2) < 0.1 * targets.var() and np.ptp(predicted - targets) > 0
        if is_near and np.mean(predicted == targets) < 0.5:
            question = f"{name} is near its target but seldom equal, so these may be regression values, not classes."
            raise UndecidedError(question, "task", {"regression": "regression", "classification": "classification"})


def _with_pixel_range(
    inputs: ScoringInputs, prediction_stats: FieldStatistics, target_stats: FieldStatistics
) -> ScoringInputs:
    """Rescales the prediction if one side is uint8 and the other lies between 0 and 1."""
    floats = [stats for stats in (prediction_stats, target_stats) if stats.field.first.dtype != "uint8"]
    if len(floats) != 1 or floats[0].high > 2:
        return inputs
    if floats[0].low < -0.5:
        raise TensorlibError(f"{floats[0].field.name} is normalised, and its partner is uint8. Save both on one scale.")
    assumption = f"{floats[0].field.name} is taken to run from 0 to 1, and its partner from 0 to 255."
    return with_assumption(
        replace(inputs, units=(1 / 255 if floats[0] is prediction_stats else 255.0, 1.0)), assumption
    )


def _with_threshold(
    inputs: ScoringInputs, prediction_stats: FieldStatistics, target_stats: FieldStatistics | None
) -> ScoringInputs:
    """Sets the decision threshold for binary and multilabel scores, which are logits or probabilities."""
    if inputs.prediction.axis_layout.width and inputs.task != "multilabel":
        return inputs
    name, words, kind = prediction_stats.field.name, set(prediction_stats.field.words), inputs.options.scores
    is_a_soft_mask = bool(
        target_stats and target_stats.is_binary and prediction_stats.labels and len(prediction_stats.labels) > 16
    )
    if is_a_soft_mask and prediction_stats.field.first.dtype == "uint8" and prediction_stats.high > 127:
        return with_assumption(replace(inputs, threshold=127.5), f"{name} is treated as probabilities times 255.")
    if prediction_stats.are_ids and not (
        kind == "logits"
        or (
            prediction_names.suggest_logits(words)
            and "float" in prediction_stats.field.first.dtype
            and prediction_stats.high > 1
        )
    ):
        return replace(inputs, threshold=0.5) if inputs.task == "multilabel" else inputs
    reason = ""
    size = math.prod(prediction_stats.shape)
    spans = prediction_stats.low < 0.5 < prediction_stats.high and prediction_stats.high - prediction_stats.low > 0.5
    if other_scale := _other_scale(prediction_stats):
        scale, threshold = other_scale
        is_named = prediction_names.suggest_rescaled_probabilities(words)
        if kind == "probabilities" or (kind is None and is_named):
            return with_assumption(
                replace(inputs, threshold=threshold), f"{name} is treated as {scale}.", scores="probabilities"
            )
        if (
            kind is None
            and size >= 16
            and not prediction_names.suggest_logits(words)
            and target_stats
            and target_stats.low < target_stats.high
        ):
            raise UndecidedError(
                f"As logits, all of {name} would give the same answer, so it may hold {scale}.",
                "scores",
                {"logits": "logits", "probabilities": scale},
            )
    if kind is None and (prediction_stats.low < 0 or prediction_stats.high > 1):
        kind = "logits"
    elif kind is None and prediction_names.suggest_logits(words):
        # Many logits that all lie between 0 and 1, and reach both, are unlikely ones.
        kind, reason = None if spans and size >= 100 and prediction_stats.low < 0.05 else "logits", "by its name"
    elif kind is None and prediction_names.suggest_probabilities(words):
        kind = "probabilities"
    elif kind is None and ((spans and size >= 16) or prediction_stats.low > 0.5):
        kind, reason = "probabilities", "since all of it lies between 0 and 1"
    if kind is None:
        raise UndecidedError(
            f"All of {name} lies between 0 and 1. Logits are positive above 0, and probabilities above 0.5.",
            "scores",
            {"logits": "logits", "probabilities": "probabilities"},
        )
    assumption = f"{name} is treated as {kind}, {reason}." if reason else ""
    return with_assumption(replace(inputs, threshold=0.0 if kind == "logits" else 0.5), assumption, scores=kind)


def _other_scale(scores: FieldStatistics) -> tuple[str, float] | None:
    """Returns what scores of one sign may be other than logits, and the value that stands for probability 0.5."""
    if math.log(0.5) < scores.high <= 0 and scores.low < 0:
        return "the logarithms of probabilities", math.log(0.5)
    return ("percentages", 50.0) if scores.low >= 0 and 2 < scores.high <= 100 else None


def _with_units(
    inputs: ScoringInputs, prediction_stats: FieldStatistics, target_stats: FieldStatistics
) -> ScoringInputs:
    """Sets the depth scale, since sensors save integer millimetres and models predict metres."""
    is_whole = [is_integer(stats.field.first.dtype) for stats in (prediction_stats, target_stats)]
    scale = inputs.options.depth_scale
    predicted, targets = inputs.maps(next(inputs.prediction.chunks()))
    assert targets is not None
    known = (predicted > 0) & (targets > 0) & np.isfinite(predicted) & np.isfinite(targets)
    ratio = float(np.median(targets[known] / predicted[known])) if known.any() else 1.0
    side = is_whole.index(True) if sum(is_whole) == 1 else int(ratio >= 1)
    ratio, name = ratio if side else 1 / ratio, (prediction_stats, target_stats)[side].field.name
    if scale is None and ratio < (20 if is_whole[side] else 500):
        return inputs
    if scale is None and not (is_whole[side] and 600 < ratio < 1600):
        raise UndecidedError(
            f"{name} is about {number(ratio, 2)} times the other, so it may be in other units.",
            "depth_scale",
            {"1000": "millimetres", "256": "1/256 of a metre", "5000": "1/5000 of a metre", "1": "the same units"},
        )
    assumption = (
        ""
        if scale == 1
        else f"{name} is divided by {number(scale)}."
        if scale
        else f"{name} is treated as millimetres."
    )
    units = (1.0, scale or 1000.0) if side else (scale or 1000.0, 1.0)
    return with_assumption(replace(inputs, units=units), assumption, depth_scale=scale or 1000.0)


def _with_shift(inputs: ScoringInputs, input_field: SampleField | None) -> ScoringInputs:
    with np.errstate(all="ignore"):
        shift, reason = (
            token_scores.shift_of(inputs, input_field) if inputs.options.shift is None else (inputs.options.shift, "")
        )
    if shift is None:
        raise UndecidedError(
            "Nothing says whether the labels are to be shifted, as a causal language model shifts its own.",
            "shift",
            {"1": "each position predicts the next label", "0": "each position predicts its own label"},
        )
    assumption = "Labels are shifted, so that each position predicts the next" if shift else "Labels are not shifted"
    mask = token_scores.mask_of(inputs)
    inputs = with_assumption(inputs, f"Where {mask.name} is 0, labels are left out." if mask else "")
    return with_assumption(inputs, f"{assumption} ({reason})." if reason else f"{assumption}.", shift=shift)
