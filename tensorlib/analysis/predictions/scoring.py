"""Reads a prediction and its target, and scores them at one step or over many."""

from tensorlib.analysis.predictions import forms, metrics
from tensorlib.core.data import Array, Progress, no_progress
from tensorlib.core.entry import Skipped
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run, evenly
from tensorlib.core.tensor import Tensor
from tensorlib.reduce import reductions
from tensorlib.semantics.axes import axes_against, axes_of
from tensorlib.semantics.task import Triplet, saved_with

MOST_VALUES = 2**28
MOST_STEPS = 100


def values(tensor: Tensor) -> Array:
    if tensor.data.size > MOST_VALUES:
        raise TensorlibError(
            f"{tensor.name} has {tensor.data.size:,} values, "
            f"over the {MOST_VALUES:,} that are scored. Save fewer samples."
        )
    return tensor.data.read()


def answers(task: str, prediction: Tensor, target: Tensor | None) -> forms.Answers:
    wanted = (values(target), axes_of(target)) if target else None
    return forms.answers(task, values(prediction), axes_against(prediction, target), wanted)


def over_steps(
    run: Run,
    triplet: Triplet,
    mode: str | None,
    worker: str | None,
    ignore: int | None,
    progress: Progress = no_progress,
) -> list[tuple[int, dict[str, float | None]]]:
    def scored(prediction: Tensor) -> dict[str, float | None]:
        found = answers(triplet.task, prediction, saved_with(run, prediction, triplet.target))
        statistics = metrics.score(triplet.task, found, ignore=ignore).metrics
        return {key: value for key, value in statistics.items() if key not in ("iou", "data_range")}

    history = evenly([t for t in run.history(triplet.prediction, mode, worker) if t.step is not None], MOST_STEPS)
    results = reductions.for_each(scored, history, progress)
    return [
        (t.step or 0, result) for t, result in zip(history, results, strict=True) if not isinstance(result, Skipped)
    ]
