"""A model layer by layer: its weights at one step, and how they fare over steps."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tensorlib import roles
from tensorlib.health import measures
from tensorlib.health.thresholds import Thresholds
from tensorlib.model import Array, Progress, Role, Skipped, Summary, is_whole, no_progress
from tensorlib.reduce import stored
from tensorlib.run import Run, evenly
from tensorlib.tensors import Tensor, matching

MOST_STEPS = 200  # Columns of a map. A longer run shows evenly spaced steps, and says so.


@dataclass(frozen=True)
class Layer:
    name: str
    weight_name: str
    module: str
    shape: tuple[int, ...]
    parameters: int
    layout: str
    depthwise: bool
    weight: Summary
    bias: Summary | None
    dead: list[int] | None  # None where the weight has no channels to judge.


def weights_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Where no name says "weight", any unexplained matrix may be one."""
    named = [tensor for tensor in tensors if tensor.role is Role.WEIGHT]
    return named or [tensor for tensor in tensors if tensor.role is Role.UNKNOWN and len(tensor.shape) >= 2]


def is_matrix(weight: Tensor) -> bool:
    return weight.has_values and len(weight.shape) >= 2 and weight.data.size > 0


def dead_along(tensor: Tensor, axis: int | None) -> list[int]:
    """The channels to mark in a picture: a weight's dead ones, or those of any other tensor that are all zeros."""
    if axis is None or not tensor.data.size:
        return []
    if tensor.role is Role.WEIGHT and is_matrix(tensor) and axis == tensor.channel_axis:
        return measures.dead_channels(tensor, Thresholds())
    figures = stored.channels(tensor, axis)
    return [int(channel) for channel in np.flatnonzero((figures.zeros == figures.each) & (figures.each > 1))]


def layers(weights: Sequence[Tensor], limits: Thresholds, progress: Progress = no_progress) -> list[Layer | Skipped]:
    def described(weight: Tensor) -> Layer:
        bias = _bias_of(weight)
        figures, bias_figures = stored.figures(weight), stored.figures(bias) if bias else None
        return Layer(
            weight.layer,
            weight.name,
            weight.entry.module,
            weight.shape,
            figures.count + (bias_figures.count if bias_figures else 0),
            weight.layout.value if len(weight.shape) >= 2 else "",
            roles.is_depthwise(weight.layout, weight.shape) and not _reads_a_grey_input(weight),
            figures,
            bias_figures,
            measures.dead_channels(weight, limits) if is_matrix(weight) else None,
        )

    return stored.for_each(described, weights, progress)


def _reads_a_grey_input(weight: Tensor) -> bool:
    """The first convolution on one-channel pictures has the shape of a depthwise one."""
    alike = [entry for entry in weight.frame.entries.values() if len(entry.content.shape or ()) == len(weight.shape)]
    grey = any(entry.role is Role.INPUT and (entry.content.shape or ())[1] == 1 for entry in alike)
    return grey and next((entry for entry in alike if entry.role is Role.WEIGHT), None) is weight.entry


def _bias_of(weight: Tensor) -> Tensor | None:
    entries = weight.frame.entries
    bias = entries.get(re.sub(r"weights?(?!.*weight)|kernel(?!.*kernel)", "bias", weight.name))
    if bias is None or bias is weight.entry:
        candidates = (e for e in entries.values() if roles.guess_role(e.label or e.name) is Role.BIAS)
        bias = next((e for e in candidates if Tensor(e, weight.frame, Role.BIAS).layer == weight.layer), None)
    return Tensor(bias, weight.frame, Role.BIAS) if bias else None


def module_tree(found: Sequence[Layer]) -> list[tuple[int, str, int, Layer | None]]:
    """Rows of depth, name, parameter count and, for leaves, the layer."""
    totals: dict[tuple[str, ...], int] = {}
    paths = [tuple(re.split(r"[./]", layer.name)) for layer in found]
    for path, layer in zip(paths, found, strict=True):
        for depth in range(1, len(path)):
            totals[path[:depth]] = totals.get(path[:depth], 0) + layer.parameters
    rows: list[tuple[int, str, int, Layer | None]] = []
    previous: tuple[str, ...] = ()
    for path, layer in zip(paths, found, strict=True):
        opened = [depth for depth in range(1, len(path)) if path[:depth] != previous[:depth]]
        rows += [(depth - 1, path[depth - 1], totals[path[:depth]], None) for depth in opened]
        rows.append((len(path) - 1, path[-1], layer.parameters, layer))
        previous = path[:-1]
    return rows


def fitness_rows(
    weights: Sequence[Tensor], limits: Thresholds, progress: Progress
) -> list[tuple[str, list[float], list[int]]]:
    """Each matrix's signal to noise in every format, and its outlier channels; the worst first."""
    matrices = [weight for weight in weights if is_matrix(weight) and not is_whole(weight.dtype)]
    rows = stored.for_each(
        lambda w: (w.name, measures.fitness(w, w.channel_axis).snr_db, measures.outlier_channels(w, limits)),
        matrices,
        progress,
    )
    return sorted((row for row in rows if not isinstance(row, Skipped)), key=lambda row: row[1][0])


@dataclass(frozen=True, eq=False)
class StepMap:
    """A figure for each tensor and step: NaN where it has non-finite values, and absent where there is none."""

    names: list[str]
    steps: list[int]
    values: Array
    absent: Array
    of_steps: int


def _figure(read: Callable[[Summary], float | None]) -> Callable[[Tensor | None, Tensor], float | None]:
    return lambda _, tensor: np.nan if (figures := stored.figures(tensor)).non_finite else read(figures)


MEASURES: dict[str, Callable[[Tensor | None, Tensor], float | None]] = {
    "root mean square": _figure(lambda s: None if s.mean is None or s.std is None else float(np.hypot(s.mean, s.std))),
    "largest magnitude": _figure(lambda s: s.max_abs),
    "share of zeros": _figure(lambda s: s.zeros / s.count if s.count and s.counted else None),
    "norm": _figure(lambda s: s.norm),
    "update ratio": lambda before, after: (
        np.nan if stored.figures(after).non_finite else measures.update_ratio(before, after) if before else None
    ),
}


def step_map(
    run: Run,
    role: Role,
    measure: str,
    matrices: bool,
    match: str,
    mode: str | None,
    worker: str | None,
    progress: Progress = no_progress,
) -> StepMap:
    """With `matrices`, biases and the scales of norm layers are left out."""
    steps = run.listed_steps(mode, worker)
    shown = evenly(steps, MOST_STEPS)
    series: dict[str, dict[int, Tensor]] = {}
    for step in shown:
        for tensor in run.tensors(None, step, mode, worker):
            if (
                tensor.role is role
                and tensor.step is not None
                and not (tensor.is_scalar or (matrices and len(tensor.shape) == 1))
            ):
                series.setdefault(tensor.name, {}).setdefault(step, tensor)
    names = [tensor.name for tensor in matching([next(iter(own.values())) for own in series.values()], match)]
    before = {after: earlier for name in names for earlier, after in pairwise(series[name].values())}
    tensors = [tensor for name in names for tensor in series[name].values()]
    figures = stored.for_each(lambda tensor: MEASURES[measure](before.get(tensor), tensor), tensors, progress)
    used = sorted({tensor.step or 0 for tensor in tensors})
    rows, columns = ({key: at for at, key in enumerate(keys)} for keys in (names, used))
    values, absent = np.zeros((len(names), len(used))), np.ones((len(names), len(used)), bool)
    for tensor, figure in zip(tensors, figures, strict=True):
        if figure is not None and not isinstance(figure, Skipped):
            cell = rows[tensor.name], columns[tensor.step or 0]
            values[cell], absent[cell] = figure, False
    return StepMap(names, used, values, absent, len(steps) if len(steps) > MOST_STEPS else len(used))


def last_sound_step(run: Run, mode: str | None, worker: str | None) -> int:
    """The last step, or the last before the loss broke for good: after that there is little but NaN to look at."""
    steps = run.listed_steps(mode, worker)

    def is_broken(step: int) -> bool:
        losses = [t for t in run.tensors(None, step, mode, worker) if t.role is Role.LOSS and t.is_scalar]
        return any(isinstance(s, Summary) and s.non_finite for s in stored.for_each(stored.figures, losses))

    return steps[bisect_left(steps, True, key=is_broken) - 1] if is_broken(steps[-1]) else steps[-1]
