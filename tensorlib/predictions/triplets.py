"""Which tensors are input, target and prediction."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from tensorlib.model import TASKS, Array, Progress, Role, Skipped, TensorlibError, no_progress
from tensorlib.predictions import metrics, tasks
from tensorlib.reduce import stored
from tensorlib.run import Run, evenly
from tensorlib.tensors import Tensor

MOST_VALUES = 2**28
MOST_STEPS = 100


@dataclass(frozen=True)
class Triplet:
    task: str
    prediction: str
    target: str | None = None
    input: str | None = None


def guess(run: Run, tensors: Sequence[Tensor]) -> list[Triplet]:
    """One for each prediction, the likeliest first: fixed samples, then those with a target."""
    whole = [tensor for tensor in tensors if tensor.has_values and tensor.shape and tensor.data.size]
    predictions = [tensor for tensor in whole if tensor.role is Role.PREDICTION]
    triplets = [around(run, prediction, whole) for prediction in predictions]
    return sorted(
        triplets,
        key=lambda t: (not t.prediction.startswith("samples/"), t.target is None, "loss" not in t.prediction.lower()),
    )


def around(run: Run, prediction: Tensor, tensors: Sequence[Tensor], target_name: str | None = None) -> Triplet:
    def nearest(role: Role) -> Tensor | None:
        def likeness(tensor: Tensor) -> tuple[bool, float]:
            fits = _extent(tensor) == _extent(prediction) if role is Role.TARGET else len(tensor.shape) >= 3
            return fits, difflib.SequenceMatcher(None, tensor.name, prediction.name).ratio()

        # A recording's fixed samples and its training batch may be of one size, and are still other samples.
        fixed = prediction.name.startswith("samples/")
        batch = [
            t
            for t in tensors
            if t.role is role and t.shape[:1] == prediction.shape[:1] and t.name.startswith("samples/") == fixed
        ]
        return max(batch, key=likeness, default=None)

    target, given = beside(run, prediction, target_name) or nearest(Role.TARGET), nearest(Role.INPUT)
    task = next((task for task in TASKS if task in prediction.name.lower()), None) or run.settings.get("task")
    if task not in TASKS:
        task = tasks.guess_task(
            prediction.shape, prediction.dtype, target.shape if target else None, target.dtype if target else ""
        )
    return Triplet(task, prediction.name, target.name if target else None, given.name if given else None)


def _extent(tensor: Tensor) -> list[int]:
    """Height and width, wherever the channels are; nothing for what has no such axes."""
    return sorted(tensor.shape[1:])[-2:] if len(tensor.shape) >= 3 else []


def values(tensor: Tensor) -> Array:
    if tensor.data.size > MOST_VALUES:
        raise TensorlibError(
            f"{tensor.name} has {tensor.data.size:,} values, "
            f"over the {MOST_VALUES:,} that are scored. Save fewer samples."
        )
    return tensor.data.read()


def answers(task: str, prediction: Tensor, target: Tensor | None) -> tasks.Answers:
    return tasks.answers(task, values(prediction), values(target) if target else None)


def beside(run: Run, prediction: Tensor, name: str | None) -> Tensor | None:
    """A tensor of the prediction's own step, mode and worker; or one that has no step."""
    frame = prediction.frame
    return run.tensor(name, frame.step, frame.mode, frame.worker) if name else None


def over_steps(
    run: Run,
    triplet: Triplet,
    mode: str | None,
    worker: str | None,
    ignore: int | None,
    progress: Progress = no_progress,
) -> list[tuple[int, dict[str, float | None]]]:
    def scored(prediction: Tensor) -> dict[str, float | None]:
        found = answers(triplet.task, prediction, beside(run, prediction, triplet.target))
        figures = metrics.score(triplet.task, found, ignore=ignore).metrics
        return {key: value for key, value in figures.items() if key not in ("iou", "data_range")}

    history = evenly([t for t in run.history(triplet.prediction, mode, worker) if t.step is not None], MOST_STEPS)
    results = stored.for_each(scored, history, progress)
    return [
        (t.step or 0, result) for t, result in zip(history, results, strict=True) if not isinstance(result, Skipped)
    ]
