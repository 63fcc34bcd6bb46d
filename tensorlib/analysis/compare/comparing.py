"""Finds where two runs part."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from tensorlib.analysis.compare import difference, pairing
from tensorlib.analysis.compare.pairing import Rules, Side
from tensorlib.core.data import Progress, no_progress
from tensorlib.core.entry import Skipped
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import plural, shape_text
from tensorlib.reduce import reductions
from tensorlib.reduce.engine import parallel
from tensorlib.sources.opening import as_run


@dataclass(frozen=True, slots=True)
class Pair:
    """How two tensors differ. The numbers cover the places where both are finite."""

    name: str
    other_name: str
    step: int | None
    close: bool
    max_abs: float | None = None
    cosine: float | None = None
    sqnr_db: float | None = None  # None where there is no error at all, or no signal.
    max_abs_at: list[int] | None = None
    max_rel: float | None = None
    max_rel_at: list[int] | None = None
    non_finite_in_a: int = 0  # NaN or infinity that the other side doesn't have in the same place.
    non_finite_in_b: int = 0
    axes: list[int] | None = None  # The transposition of B under which it was compared.
    note: str = ""
    other_step: int | None = None
    mode: str | None = None
    worker: str | None = None


@dataclass(frozen=True, slots=True)
class Comparison:
    """Where two runs part. Pairs are in order of step, and then of computation."""

    first_divergence: str | None
    pairs: list[Pair]
    only_in_a: list[str]
    only_in_b: list[str]
    skipped: list[Skipped] = field(default_factory=list)
    steps_only_in_a: list[int] = field(default_factory=list)
    steps_only_in_b: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None  # None suits it to the coarser dtype.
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
) -> Comparison:
    """Pair the tensors of two runs, and measure how each pair differs. docs/commands.md describes the options."""
    sides = Side(as_run(run_a), steps[0], workers[0]), Side(as_run(run_b), steps[1], workers[1])
    return between(*sides, Rules(match, list((rename or {}).items()), by_order), Tolerance(rtol, atol, ignore_layout))


def between(a: Side, b: Side, rules: Rules, tolerance: Tolerance, progress: Progress = no_progress) -> Comparison:
    if not all(value is None or 0 <= value < math.inf for value in (tolerance.rtol, tolerance.atol)):
        raise TensorlibError(f"rtol is {tolerance.rtol} and atol is {tolerance.atol}. Give numbers, zero or more.")
    paired = pairing.pair(a, b, rules)
    if not (paired.pairs or paired.only_in_a or paired.only_in_b):
        raise TensorlibError(
            f"No tensor of {a.run.location} or {b.run.location} matches {rules.match!r}. Widen the pattern."
        )
    pairs = parallel(lambda both: _pair(*both, tolerance), paired.pairs, progress, threads=1)
    return Comparison(
        next((pair.name for pair in pairs if not pair.close), None),
        pairs,
        list(paired.only_in_a),
        list(paired.only_in_b),
        list(dict.fromkeys(a.run.skipped_so_far() + b.run.skipped_so_far())),
        paired.steps_only_in_a,
        paired.steps_only_in_b,
    )


def verdict(comparison: Comparison) -> str:
    differing = [pair for pair in comparison.pairs if not pair.close]
    if not differing:
        return (
            f"Equal within tolerance: {plural(len(comparison.pairs), 'pair')}."
            if comparison.pairs
            else "No tensors could be paired."
        )
    first = differing[0]
    when = "" if first.step is None or first.other_step not in (None, first.step) else f" at step {first.step:,},"
    text = (
        f"They first part{when} in {first.name}. {len(differing):,} of {plural(len(comparison.pairs), 'pair')} differ"
    )
    ratios = {pair.name: pair.sqnr_db for pair in differing if pair.step == first.step and pair.sqnr_db is not None}
    if len(ratios) < 2:
        return f"{text}."
    worst = min(ratios, key=ratios.__getitem__)
    return f"{text}; {'there, ' if when else ''}{worst} is furthest off, at {ratios[worst]:.1f} dB."


def unpaired(comparison: Comparison) -> dict[str, Sequence[object]]:
    lists: dict[str, Sequence[object]] = {"Only in A": comparison.only_in_a, "Only in B": comparison.only_in_b}
    lists |= {"Steps only in A": comparison.steps_only_in_a, "Steps only in B": comparison.steps_only_in_b}
    return {title: items for title, items in lists.items() if items}


def differs(comparison: Comparison) -> bool:
    return (
        comparison.first_divergence is not None
        or bool(unpaired(comparison))
        or any(item.is_a_gap for item in comparison.skipped)
    )


def _pair(a: Tensor, b: Tensor, tolerance: Tolerance) -> Pair:
    note = ""
    try:
        if a.has_values and b.has_values:
            measured = difference.difference(a, b, tolerance.rtol, tolerance.atol)
        else:
            measured, note = _by_statistics(a, b, tolerance)
    except TensorlibError as error:
        measured, note = difference.Difference(close=False), str(error)
    statistics = asdict(measured)
    del statistics["same_norm"]
    if measured.axes is not None:
        note = f"{'Differs only in layout' if measured.close else 'Compared'}: B transposed by {tuple(measured.axes)}."
        statistics["close"] = measured.close and tolerance.ignore_layout
    elif a.shape != b.shape and not note:
        note = f"The shapes differ: {shape_text(a.shape)} and {shape_text(b.shape)}."
    packings = [
        f"{side} is dequantised from {one.entry.packing}." for side, one in (("A", a), ("B", b)) if one.entry.packing
    ]
    note = " ".join(filter(None, [note, *packings]))
    step = b.step if a.step is None else a.step
    return Pair(
        a.name, b.name, step, **statistics, note=note, other_step=b.step, mode=a.frame.mode, worker=a.frame.worker
    )


def _by_statistics(a: Tensor, b: Tensor, tolerance: Tolerance) -> tuple[difference.Difference, str]:
    ours, theirs = reductions.statistics(a), reductions.statistics(b)
    both = [(getattr(ours, key), getattr(theirs, key)) for key in ("min", "max", "mean", "std", "norm")]
    known = [(x, y) for x, y in both if x is not None and y is not None]
    rtol = (
        difference.tolerance(a.dtype or "float32", b.dtype or "float32")[0]
        if tolerance.rtol is None
        else tolerance.rtol
    )
    atol = rtol * (ours.std or 0) if tolerance.atol is None else tolerance.atol
    close = (
        all(math.isclose(x, y, rel_tol=rtol, abs_tol=atol) for x, y in known) and ours.non_finite == theirs.non_finite
    )
    close &= None in (a.entry.content.shape, b.entry.content.shape) or a.shape == b.shape
    return difference.Difference(
        close
    ), f"Compared by {'saved statistics' if known else 'shape'} alone: the values weren't kept."
