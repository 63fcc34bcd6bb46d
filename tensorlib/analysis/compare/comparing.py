"""Finds where two runs diverge."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorlib.analysis.compare import difference, error_jumps, fixed_point, local_errors, logits, pairing, verdict_text
from tensorlib.analysis.compare.error_jumps import Error, Judgement, Part
from tensorlib.analysis.compare.pairing import Pairing, Rules, Side
from tensorlib.analysis.compare.result import Comparison, Pair, is_in_another_layout, unpaired
from tensorlib.core.data import Progress, no_progress
from tensorlib.core.errors import TensorlibError
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import shape_text
from tensorlib.reduce import reductions
from tensorlib.reduce.engine import parallel
from tensorlib.semantics.graphs import ModelGraph, traced_graph
from tensorlib.semantics.network import layer_name
from tensorlib.sources.executing.runs import Location, run_both
from tensorlib.sources.opening import as_run

_MEASURES = (
    "max_abs", "cosine", "sqnr_db", "max_abs_at", "max_rel", "max_rel_at", "non_finite_in_a", "non_finite_in_b", "axes",
)  # fmt: skip
_PARTS = {
    **dict.fromkeys([Role.INPUT, Role.TARGET], Part.INPUTS),
    **dict.fromkeys([Role.WEIGHT, Role.BIAS, Role.UNKNOWN], Part.WEIGHTS),
    Role.GRADIENT: Part.GRADIENTS,
}


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None  # None takes the default for the coarser dtype.
    atol: float | None = None
    ignore_layout: bool = False


def compare(
    run_a: Run,
    run_b: Run,
    *,
    match: str | None = None,
    rename: Mapping[str, str] | None = None,
    by_order: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    ignore_layout: bool = False,
    steps: tuple[int | None, int | None] = (None, None),
    workers: tuple[str | None, str | None] = (None, None),
    inputs: Any = None,
) -> Comparison:
    """Pair the tensors of two runs, and measure how each pair differs. docs/commands.md describes the options."""
    if inputs is not None:
        return between_models(run_a, run_b, inputs, match, Tolerance(rtol, atol, ignore_layout))
    sides = Side(as_run(run_a), steps[0], workers[0]), Side(as_run(run_b), steps[1], workers[1])
    return between(*sides, Rules(match, list((rename or {}).items()), by_order), Tolerance(rtol, atol, ignore_layout))


def between_models(
    a: Run | Location,
    b: Run | Location,
    inputs: Any,
    match: str | None = None,
    tolerance: Tolerance | None = None,
    progress: Progress = no_progress,
) -> Comparison:
    """Runs two ONNX models on one input, and compares every value that both compute."""
    first, second = (side.location if isinstance(side, Run) else side for side in (a, b))
    models = run_both(first, second, inputs, progress)
    comparison = between(Side(models.a), Side(models.b), Rules(match), tolerance or Tolerance(), progress)
    return local_errors.judged(comparison, models)


def between(a: Side, b: Side, rules: Rules, tolerance: Tolerance, progress: Progress = no_progress) -> Comparison:
    if not all(value is None or 0 <= value < math.inf for value in (tolerance.rtol, tolerance.atol)):
        raise TensorlibError(f"rtol is {tolerance.rtol} and atol is {tolerance.atol}. Give numbers, zero or more.")
    paired = pairing.pair(a, b, rules)
    if not (paired.pairs or paired.only_in_a or paired.only_in_b):
        raise TensorlibError(
            f"No tensor of {a.run.location} or {b.run.location} matches {rules.match!r}. Widen the pattern."
        )
    fitted = [(*both, fit) for both, fit in zip(paired.pairs, fixed_point.fits_of(paired.pairs), strict=True)]
    measured = parallel(lambda item: _measured(*item, item[0] in paired.outputs, tolerance), fitted, progress, 1)
    pairs = [pair for pair, _ in measured]
    comparison = Comparison(
        next((pair.name for pair in pairs if not pair.close), None),
        pairs,
        list(paired.only_in_a),
        list(paired.only_in_b),
        list(dict.fromkeys(a.run.skipped_so_far() + b.run.skipped_so_far())),
        paired.steps_only_in_a,
        paired.steps_only_in_b,
        order_known=bool(pairs) and "" not in paired.order_bases,
    )
    errors, graph = [error for _, error in measured], traced_graph(a.run) if paired.outputs else None
    if graph:
        errors = [replace(error, node=graph.node_of(t)) for error, (t, _) in zip(errors, paired.pairs, strict=True)]
    return _judged(comparison, errors, paired, tolerance.ignore_layout, graph)


def tensors_of(pair: Pair, a: Side, b: Side, rules: Rules) -> tuple[Tensor, Tensor]:
    """Returns a pair's tensors as they were compared, which may be fused, reordered or scaled."""
    if not pair.is_derived:
        tensor_a = a.run.tensor(pair.name, pair.step, pair.mode, pair.worker)
        return tensor_a, b.run.tensor(pair.other_name, pair.other_step, rules.mode, b.worker)
    pairs = pairing.pair(a, b, rules).pairs
    wanted = pair.name, pair.other_name, pair.other_step
    index = next(index for index, (x, y) in enumerate(pairs) if (x.name, y.name, y.step) == wanted)
    fit = fixed_point.fits_of(pairs)[index] if pair.scale else None
    return fixed_point.in_real_values(*pairs[index], fit.quantiser) if fit else pairs[index]


def _judged(
    comparison: Comparison, errors: list[Error], paired: Pairing, ignore_layout: bool, graph: ModelGraph | None
) -> Comparison:
    """Adds the verdict, judged at the first step where the runs differ by more than rounding."""
    by_frame: dict[object, list[int]] = {}
    for index, pair in enumerate(comparison.pairs):
        by_frame.setdefault((pair.step, pair.mode, pair.worker), []).append(index)
    judgement, judged = Judgement(is_rounding=True), list[int]()
    for indices in by_frame.values():
        if not all(comparison.pairs[index].close for index in indices):
            judgement = error_jumps.judge([errors[index] for index in indices], comparison.order_known, graph)
            judged = indices
            if not judgement.is_rounding:
                break
    if paired.has_only_scalars:  # A curve is no layer, and can't be at fault.
        judgement = replace(judgement, jumps=[])
    furthest = max(
        (index for index in judged if errors[index].size > 0), key=lambda index: errors[index].size, default=None
    )
    has_gaps = bool(unpaired(comparison)) or any(skipped.is_unread for skipped in comparison.skipped)
    is_transposed = any(is_in_another_layout(pair) for pair in comparison.pairs) and not ignore_layout
    is_equivalent = judgement.is_rounding and not (has_gaps or is_transposed)
    comparison = replace(
        comparison,
        verdict="differs" if not is_equivalent else "rounding" if comparison.first_divergence else "equal",
        identical=is_equivalent and all(pair.close and not (pair.max_abs or pair.note) for pair in comparison.pairs),
        suspect=judgement.jumps[0].name if judgement.jumps else None,
        furthest=None if furthest is None else errors[furthest].name,
        step=comparison.pairs[judged[0]].step if judged else None,
    )
    return replace(comparison, summary=verdict_text.summary(comparison, judgement, paired))


def _measured(
    a: Tensor, b: Tensor, fit: fixed_point.Fit | None, is_output: bool, tolerance: Tolerance
) -> tuple[Pair, Error]:
    note, quantiser = "", fit.quantiser if fit else None
    as_logits: tuple[float | None, float | None] = None, None
    try:
        if a.has_values and b.has_values:
            original = a
            a, b = fixed_point.in_real_values(a, b, quantiser) if quantiser else (a, b)
            diff = difference.difference(a, b, tolerance.rtol, tolerance.atol)
            if a.shape == b.shape and (axis := logits.class_axis(original)) is not None:
                as_logits = logits.divergence_and_agreement(a.data, b.data, axis)
        else:
            diff, note = _by_statistics(a, b, tolerance)
    except TensorlibError as error:
        diff, note = difference.Difference(close=False), str(error)
    part, size = Part.OUTPUTS if is_output else _PARTS.get(a.role, Part.OTHER), _relative_error(diff)
    if a.role is Role.BUFFER and a.frame.mode != "train":  # In training, a pass has just updated it.
        part = Part.WEIGHTS
    in_another_layout = diff.axes is not None or (a.shape != b.shape and diff.max_abs is not None)
    pair = Pair(
        a.name,
        b.name,
        b.step if a.step is None else a.step,
        close=diff.close and (not in_another_layout or tolerance.ignore_layout),
        **{key: getattr(diff, key) for key in _MEASURES},
        note=" ".join(filter(None, [note or _note_on(diff, a, b), *_origins(a, "A"), *_origins(b, "B")])),
        other_step=b.step,
        mode=a.frame.mode,
        worker=a.frame.worker,
        error=None if math.isnan(size) else size,
        part=part.value,
        label=a.label,
        is_derived=bool(a.entry.derived or b.entry.derived),
        scale=quantiser.scale if quantiser else None,
        zero_point=quantiser.zero_point if quantiser else None,
        cause=fit.overflow if fit else "",
        kl_divergence=as_logits[0],
        top1_agreement=as_logits[1],
    )
    # A transposed square weight loads without a shape error and gives wrong results, so it counts as a fault.
    is_transposed = (
        diff.axes is not None and a.shape == b.shape and part is Part.WEIGHTS and not tolerance.ignore_layout
    )
    peak = (diff.max_abs or 0) / (diff.largest or 1)
    size, is_close = (math.sqrt(2), False) if is_transposed else (size, diff.close)
    step = quantiser.scale if quantiser else diff.level_spacing * (part is not Part.WEIGHTS)
    quantisation = step / 2 / diff.rms if diff.rms else 0.0
    return pair, Error(a.name, layer_name(a), part, size, is_close, diff.roundings, diff.rms, peak, quantisation)


def _relative_error(diff: difference.Difference) -> float:
    if diff.non_finite_in_a or diff.non_finite_in_b:
        return math.inf
    if diff.sqnr_db is not None:
        return float(10 ** (-max(diff.sqnr_db, -6000) / 20))
    return 1.0 if diff.max_abs else 0.0 if diff.close else math.nan  # Where A is all zeros, B's norm is the measure.


def _note_on(diff: difference.Difference, a: Tensor, b: Tensor) -> str:
    if diff.axes is not None:
        return f"{'Differs only in layout' if diff.close else 'Compared'}: B transposed by {tuple(diff.axes)}."
    if diff.permuted_axis is not None:
        things = ("rows", "columns")[diff.permuted_axis] if len(a.shape) == 2 else "slices"
        return f"B has the same {things} (axis {diff.permuted_axis}), merely permuted."
    if a.shape != b.shape and diff.max_abs is not None:
        return f"Compared in one layout: the shapes are {shape_text(a.shape)} and {shape_text(b.shape)}."
    return "" if a.shape == b.shape else f"The shapes differ: {shape_text(a.shape)} and {shape_text(b.shape)}."


def _origins(tensor: Tensor, side: str) -> Iterator[str]:
    if tensor.entry.packing:
        yield f"{side} is dequantised from {tensor.entry.packing}."
    if tensor.entry.derived:
        yield f"{side} is {tensor.entry.derived}."


def _by_statistics(a: Tensor, b: Tensor, tolerance: Tolerance) -> tuple[difference.Difference, str]:
    stats_a, stats_b = reductions.statistics(a), reductions.statistics(b)
    both = [(getattr(stats_a, key), getattr(stats_b, key)) for key in ("min", "max", "mean", "std", "norm")]
    known = [(x, y) for x, y in both if x is not None and y is not None]
    rtol = (
        difference.tolerance(a.dtype or "float32", b.dtype or "float32")[0]
        if tolerance.rtol is None
        else tolerance.rtol
    )
    atol = rtol * (stats_a.std or 0) if tolerance.atol is None else tolerance.atol
    close = (
        all(math.isclose(x, y, rel_tol=rtol, abs_tol=atol) for x, y in known)
        and stats_a.non_finite == stats_b.non_finite
    )
    close &= None in (a.entry.content.shape, b.entry.content.shape) or a.shape == b.shape
    return difference.Difference(
        close
    ), f"Compared by {'saved statistics' if known else 'shape'} alone: the values weren't kept."
