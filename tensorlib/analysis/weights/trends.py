"""How the tensors of each layer fare over steps."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tensorlib.analysis.weights import measures
from tensorlib.core.data import Array, Progress, no_progress
from tensorlib.core.entry import Skipped
from tensorlib.core.meaning import Role
from tensorlib.core.run import Run, evenly
from tensorlib.core.selection import Selection
from tensorlib.core.summary import Summary
from tensorlib.core.tensor import Tensor, matching
from tensorlib.reduce import reductions
from tensorlib.semantics.network import layer_name

MOST_STEPS = 200  # Columns of a map. A longer run shows evenly spaced steps, and says so.


@dataclass(frozen=True, eq=False)
class StepMap:
    """A measure for each tensor and step: NaN where it has non-finite values, and absent where there is none."""

    names: list[str]
    steps: list[int]
    values: Array
    absent: Array
    of_steps: int
    layers: list[str]

    def only(self, rows: list[int]) -> "StepMap":
        names, layers = ([own[row] for row in rows] for own in (self.names, self.layers))
        return StepMap(names, self.steps, self.values[rows], self.absent[rows], self.of_steps, layers)


MEASURES = ("root mean square", "largest magnitude", "share of zeros", "norm", "update ratio")


def measured(measure: str, before: Tensor | None, tensor: Tensor) -> float | None:
    """NaN for a tensor with values that aren't finite, and None where the measure can't be taken."""
    summary = reductions.statistics(tensor)
    if summary.non_finite:
        return math.nan
    match measure:
        case "root mean square":
            return None if summary.mean is None or summary.std is None else math.hypot(summary.mean, summary.std)
        case "largest magnitude":
            return summary.max_abs
        case "share of zeros":
            return summary.zeros / summary.count if summary.count and summary.counted else None
        case "norm":
            return summary.norm
    return measures.update_ratio(before, tensor) if before else None


def step_map(selection: Selection, role: Role, measure: str, progress: Progress = no_progress) -> StepMap:
    """Among weights and gradients, biases and the scales of norm layers are left out."""
    steps = selection.steps()
    shown = evenly(steps, MOST_STEPS)
    series: dict[str, dict[int, Tensor]] = {}
    for step in shown:
        for tensor in selection.run.tensors(None, step, selection.mode, selection.worker):
            is_vector_of_parameters = role.is_parameter_shaped and len(tensor.shape) == 1
            if tensor.role is role and tensor.step is not None and not (tensor.is_scalar or is_vector_of_parameters):
                series.setdefault(tensor.name, {}).setdefault(step, tensor)
    names = [tensor.name for tensor in matching([next(iter(own.values())) for own in series.values()], selection.match)]
    before = {after: earlier for name in names for earlier, after in pairwise(series[name].values())}
    tensors = [tensor for name in names for tensor in series[name].values()]
    statistics = reductions.for_each(lambda tensor: measured(measure, before.get(tensor), tensor), tensors, progress)
    used = sorted({tensor.step or 0 for tensor in tensors})
    rows, columns = ({key: at for at, key in enumerate(keys)} for keys in (names, used))
    values, absent = np.zeros((len(names), len(used))), np.ones((len(names), len(used)), bool)
    for tensor, value in zip(tensors, statistics, strict=True):
        if value is not None and not isinstance(value, Skipped):
            cell = rows[tensor.name], columns[tensor.step or 0]
            values[cell], absent[cell] = value, False
    layers = [layer_name(next(iter(series[name].values()))) for name in names]
    return StepMap(names, used, values, absent, len(steps) if len(steps) > MOST_STEPS else len(used), layers)


def last_sound_step(run: Run, mode: str | None, worker: str | None) -> int:
    """The last step, or the last before the loss broke for good: after that there is little but NaN to look at."""
    steps = run.listed_steps(mode, worker)

    def is_broken(step: int) -> bool:
        losses = [t for t in run.tensors(None, step, mode, worker) if t.role is Role.LOSS and t.is_scalar]
        return any(isinstance(s, Summary) and s.non_finite for s in reductions.for_each(reductions.statistics, losses))

    return steps[bisect_left(steps, True, key=is_broken) - 1] if is_broken(steps[-1]) else steps[-1]
