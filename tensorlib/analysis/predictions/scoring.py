"""Finds a triplet's tensors at one step or at many, and scores them."""

import posixpath
from dataclasses import replace

import numpy as np

from tensorlib.analysis.predictions import interpretation, metrics, sample_alignment
from tensorlib.analysis.predictions.scoring_inputs import ScoringInputs, ScoringOptions
from tensorlib.core.data import Progress, no_progress
from tensorlib.core.entry import Skipped
from tensorlib.core.errors import TensorlibError, UndecidedError
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import Run, evenly_spaced
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, plural
from tensorlib.reduce import reductions
from tensorlib.semantics.fields import Fields, SampleField, field_named, fields_beside
from tensorlib.semantics.triplets import Triplet

MOST_STEPS = 100


def has_scored_evaluation(run: Run) -> bool:
    roles = {tensor.role for tensor in run.as_of(None, "eval") if tensor.frame.mode == "eval"}
    return bool(run.log().worker) and roles >= {Role.PREDICTION, Role.TARGET}


def resolve_inputs(run: Run, triplet: Triplet, anchor: Tensor, options: ScoringOptions) -> ScoringInputs:
    """Reads a triplet at the step, mode and worker of `anchor`, and works out how to score it."""
    fields = fields_beside(run, anchor)

    def required(name: str) -> SampleField:
        if (field := field_named(fields, name)) is None:
            run.tensor(name, anchor.step, anchor.frame.mode, anchor.frame.worker).data  # noqa: B018 (it raises with the cause)
            raise TensorlibError(f"{name} is empty, or is a parameter. Choose another, or correct its role.")
        return field

    prediction, target = required(triplet.prediction), required(triplet.target) if triplet.target else None
    other_targets = [fields[name] for name in triplet.other_targets if name in fields]
    if target and (unequal := [other.name for other in other_targets if not _are_equal(other, target)]):
        names = [target.name, *unequal]
        question = f"{listing(names)} could each be the target of {prediction.name}."
        raise UndecidedError(question, "target", {name: name for name in names[:6]})
    aligned = sample_alignment.aligned(prediction, target, field_named(fields, triplet.input or ""), options)
    remarks = _unused(run, fields, [prediction, *other_targets, *filter(None, [target])]) if prediction.files else []
    return interpretation.settle(run, replace(aligned, remarks=(*aligned.remarks, *remarks)), options)


def _unused(run: Run, fields: Fields, used: list[SampleField]) -> list[str]:
    """Returns sentences that name the unused target files and the unreadable ones."""
    files = {file.name for field in used for file in field.files or field.tensors}
    others = [
        field.name
        for field in fields.values()
        if field.role is Role.TARGET and files.isdisjoint(file.name for file in field.files or field.tensors)
    ]
    unread = [posixpath.basename(skipped.path) for skipped in run.skipped_so_far() if skipped.is_unread]
    sentences = {"Not used as the target": others, "Couldn't be read": unread}
    return [f"{why}: {listing(names, 6)}." for why, names in sentences.items() if names]


def _are_equal(a: SampleField, b: SampleField) -> bool:
    pairs = zip(a.tensors, b.tensors, strict=False)
    return a.shape == b.shape and all(np.array_equal(x.data.read(), y.data.read()) for x, y in pairs)


def described(inputs: ScoringInputs) -> list[str]:
    """Returns sentences that say what was scored and what was assumed."""
    against = f" against {inputs.target.field.name}" if inputs.target else ""
    ignored = "no label is ignored" if inputs.ignore is None else f"the label {inputs.ignore} is ignored"
    has_labels = inputs.task in ("classification", "segmentation", "tokens") and inputs.target
    what = f"{inputs.prediction.field.name}{against}, as {inputs.task}: {plural(inputs.count, 'sample')}"
    first = inputs.prediction.field.first
    covered = [first.entry.note] if first.entry.note and (first.frame.mode == "eval" or not first.has_values) else []
    broken = sum(reductions.statistics(t).nan for t in inputs.prediction.field.tensors if "float" in t.dtype)
    nan = [f"The prediction has {broken:,} NaN, which count as mistakes."] if broken else []
    if inputs.task in ("multilabel", "regression") and inputs.target:
        missing = sum(reductions.statistics(t).nan for t in inputs.target.field.tensors if "float" in t.dtype)
        nan += [f"The target has {missing:,} NaN, which are left out."] if missing else []
    return [f"{what}; {ignored}." if has_labels else f"{what}.", *covered, *inputs.assumptions, *nan]


def over_steps(
    run: Run, triplet: Triplet, saves: list[Tensor], options: ScoringOptions, progress: Progress = no_progress
) -> list[tuple[int, dict[str, float | None]]]:
    def scored(anchor: Tensor) -> dict[str, float | None]:
        statistics = metrics.score(resolve_inputs(run, triplet, anchor, options)).metrics
        return {key: value for key, value in statistics.items() if key not in ("iou", "data_range", "perplexity")}

    shown = evenly_spaced(saves, MOST_STEPS)
    results = reductions.for_each(scored, shown, progress)
    return [(t.step or 0, result) for t, result in zip(shown, results, strict=True) if not isinstance(result, Skipped)]
