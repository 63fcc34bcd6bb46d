"""Finds a triplet's tensors at one step or at many, and scores them."""

import numpy as np

from tensorlib.analysis.predictions import metrics, settling
from tensorlib.analysis.predictions.forms import Answers, Asked
from tensorlib.core.data import Progress, no_progress
from tensorlib.core.entry import Skipped
from tensorlib.core.errors import TensorlibError, UndecidedError
from tensorlib.core.run import Run, evenly
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, plural
from tensorlib.reduce import reductions
from tensorlib.semantics.ends import End, Triplet, ends_beside

MOST_STEPS = 100


def ends_of(run: Run, triplet: Triplet, at: Tensor) -> tuple[End, End | None, End | None]:
    """The prediction, the target and the input of the step, mode and worker that a tensor is of."""
    ends = ends_beside(run, at)
    for name in triplet.prediction, triplet.target:
        if name and name not in ends:
            run.tensor(name, at.step, at.frame.mode, at.frame.worker).data  # noqa: B018 (it raises with the cause)
            raise TensorlibError(f"{name} is empty, or is a parameter. Choose another, or correct its role.")
    prediction, target = ends[triplet.prediction], ends.get(triplet.target or "")
    if target and (rivals := [name for name in triplet.rivals if name in ends and not _are_equal(ends[name], target)]):
        names = [target.name, *rivals]
        question = f"{listing(names)} could each be the target of {prediction.name}."
        raise UndecidedError(question, "target", {name: name for name in names[:6]})
    return prediction, target, ends.get(triplet.input or "")


def _are_equal(a: End, b: End) -> bool:
    pairs = zip(a.tensors, b.tensors, strict=False)
    return a.shape == b.shape and all(np.array_equal(x.data.read(), y.data.read()) for x, y in pairs)


def answers(run: Run, triplet: Triplet, at: Tensor, asked: Asked) -> Answers:
    return settling.settle(run, *ends_of(run, triplet, at), asked)


def described(answers: Answers) -> list[str]:
    """What a score is of, and all that was assumed."""
    against = f" against {answers.target.end.name}" if answers.target else ""
    ignored = "no label is ignored" if answers.ignore is None else f"the label {answers.ignore} is ignored"
    has_labels = answers.task in ("classification", "segmentation", "tokens") and answers.target
    what = f"{answers.prediction.end.name}{against}, as {answers.task}: {plural(answers.count, 'sample')}"
    broken = sum(reductions.statistics(t).nan for t in answers.prediction.end.tensors if "float" in t.dtype)
    nan = [f"The prediction has {broken:,} NaN, which count as mistakes."] if broken else []
    if answers.task in ("multilabel", "regression") and answers.target:
        missing = sum(reductions.statistics(t).nan for t in answers.target.end.tensors if "float" in t.dtype)
        nan += [f"The target has {missing:,} NaN, which are left out."] if missing else []
    return [f"{what}; {ignored}." if has_labels else f"{what}.", *answers.assumptions, *nan]


def over_steps(
    run: Run, triplet: Triplet, saves: list[Tensor], asked: Asked, progress: Progress = no_progress
) -> list[tuple[int, dict[str, float | None]]]:
    def scored(at: Tensor) -> dict[str, float | None]:
        statistics = metrics.score(answers(run, triplet, at, asked)).metrics
        return {key: value for key, value in statistics.items() if key not in ("iou", "data_range", "perplexity")}

    shown = evenly(saves, MOST_STEPS)
    results = reductions.for_each(scored, shown, progress)
    return [(t.step or 0, result) for t, result in zip(shown, results, strict=True) if not isinstance(result, Skipped)]
