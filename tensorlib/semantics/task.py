"""Which tensors are input, target and prediction, and of what task."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from tensorlib.core.data import Shape, is_integer
from tensorlib.core.meaning import TASKS, AxisKind, Role, Subrole
from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.semantics.axes import Basis, axes_of


@dataclass(frozen=True)
class Triplet:
    task: str
    prediction: str
    target: str | None = None
    input: str | None = None


def triplets_among(run: Run, tensors: Sequence[Tensor]) -> list[Triplet]:
    """One for each prediction, the likeliest first: fixed samples, then those with a target."""
    readable = [tensor for tensor in tensors if tensor.has_values and tensor.shape and tensor.data.size]
    triplets = {tensor: triplet_around(run, tensor, readable) for tensor in readable if tensor.role is Role.PREDICTION}

    def unlikeliness(prediction: Tensor) -> tuple[bool, ...]:
        is_fixed, is_given_to_loss = prediction.subrole is Subrole.FIXED_SAMPLE, "loss" in prediction.name.lower()
        return not is_fixed, triplets[prediction].target is None, not is_given_to_loss

    return [triplets[prediction] for prediction in sorted(triplets, key=unlikeliness)]


def are_of_one_batch(a: Tensor, b: Tensor) -> bool:
    """A recording's fixed samples and its training batch may be of one size, and are still other samples."""
    return (a.subrole is Subrole.FIXED_SAMPLE) == (b.subrole is Subrole.FIXED_SAMPLE)


def sample_count(tensor: Tensor) -> int:
    axes = axes_of(tensor)
    batch = axes.find(AxisKind.BATCH) if axes.basis is Basis.USER else 0
    return 1 if batch is None or not tensor.shape else tensor.shape[batch]


def triplet_around(run: Run, prediction: Tensor, tensors: Sequence[Tensor], target_name: str | None = None) -> Triplet:
    def nearest(role: Role) -> Tensor | None:
        def likeness(tensor: Tensor) -> tuple[bool, float]:
            fits = _extent(tensor) == _extent(prediction) if role is Role.TARGET else len(tensor.shape) >= 3
            return fits, difflib.SequenceMatcher(None, tensor.name, prediction.name).ratio()

        alike = [t for t in tensors if t.role is role and t.shape and are_of_one_batch(t, prediction)]
        batch = [tensor for tensor in alike if sample_count(tensor) == sample_count(prediction)]
        return max(batch, key=likeness, default=None)

    target, given = saved_with(run, prediction, target_name) or nearest(Role.TARGET), nearest(Role.INPUT)
    task = next((task for task in TASKS if task in prediction.name.lower()), None) or run.settings.get("task")
    if task not in TASKS:
        task = guess_task(
            prediction.shape, prediction.dtype, target.shape if target else None, target.dtype if target else ""
        )
    return Triplet(task, prediction.name, target.name if target else None, given.name if given else None)


def _extent(tensor: Tensor) -> list[int]:
    """Height and width, wherever the channels are; nothing for what has no such axes."""
    return sorted(tensor.shape[1:])[-2:] if len(tensor.shape) >= 3 else []


def saved_with(run: Run, prediction: Tensor, name: str | None) -> Tensor | None:
    """A tensor of the prediction's own step, mode and worker; or one that has no step."""
    frame = prediction.frame
    return run.tensor(name, frame.step, frame.mode, frame.worker) if name else None


def guess_task(prediction: Shape, prediction_dtype: str, target: Shape | None, target_dtype: str) -> str:
    if len([size for size in prediction[1:] if size > 1]) < 2:
        return "classification"
    if is_integer(prediction_dtype) and not (len(prediction) == 4 and 3 in (prediction[1], prediction[3])):
        return "segmentation"
    if (
        target is not None
        and is_integer(target_dtype)
        and (target != prediction or len(target) == 3 or 1 in target[1:])
    ):
        return "segmentation"
    channels = 1 if len(prediction) == 3 else min(prediction[1], prediction[-1])
    return "depth" if channels == 1 else "image" if channels == 3 else "segmentation"
