"""Many histograms at once: of several tensors, of one tensor's steps, or of its channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorlib.model import Array, Progress, Skipped, Summary, no_progress
from tensorlib.reduce import distribution, stored, summaries
from tensorlib.reduce.distribution import Bars, Distribution, Range
from tensorlib.reduce.engine import parallel
from tensorlib.reduce.passes import take
from tensorlib.sources.arrays import Held
from tensorlib.tensors import Tensor

PERCENTILES = (0, 1, 10, 25, 50, 75, 90, 99, 100)
CHANNEL_FIGURES = {"root mean square": "rms", "mean": "mean", "std": "std", "min": "min", "max": "max"}
CHANNEL_FIGURES |= {"largest magnitude": "max_abs", "share of zeros": "sparsity"}


@dataclass(frozen=True)
class Axis:
    bins: int
    magnitudes: bool = False
    full: bool = False  # With the outliers.

    def span(self, distributions: Sequence[Distribution]) -> Range:
        low, high = distribution.shared_span(distributions, self.magnitudes, self.full)
        return (min(low, 307) - 0.25, min(high + 0.25, 308)) if self.magnitudes else (low, high)


@dataclass(frozen=True, eq=False)
class Sketched:
    name: str
    step: int | None
    summary: Summary  # Without its own histograms.
    bars: Bars
    percentiles: list[float]


def percentiles(found: Distribution) -> list[float]:
    low, high = found.span()
    return [low, *found.quantiles([share / 100 for share in PERCENTILES[1:-1]]).tolist(), high] if found.total else []


def sketched(
    tensors: Sequence[Tensor], axis: Axis, shared: bool, progress: Progress = no_progress
) -> list[Sketched | Skipped]:
    """From summaries alone, so that no tensor is read twice."""
    results = stored.for_each(lambda tensor: Distribution(stored.summary(tensor)), tensors, progress)
    span = axis.span([found for found in results if not isinstance(found, Skipped)]) if shared else None
    return [
        found
        if isinstance(found, Skipped)
        else Sketched(
            t.name,
            t.step,
            found.summary.bare(),
            found.bars(span or axis.span([found]), axis.bins, axis.magnitudes),
            percentiles(found),
        )
        for t, found in zip(tensors, results, strict=True)
    ]


def exact(tensors: Sequence[Tensor], axis: Axis, progress: Progress = no_progress) -> list[tuple[Summary, Bars]]:
    """On one axis that covers them all."""
    found = [stored.summary(tensor) for tensor in tensors]
    spans = [axis.span([Distribution(summary)]) for summary in found if summary.counts.any()] or [(0.0, 1.0)]
    span = min(low for low, _ in spans), max(high for _, high in spans)
    bars = parallel(lambda tensor: stored.bars(tensor, span, axis.bins, axis.magnitudes), tensors, progress)
    return list(zip(map(Summary.bare, found), bars, strict=True))


def of_channels(
    tensor: Tensor, along: int, channels: Sequence[int], axis: Axis, span: Range | None = None
) -> list[tuple[Summary, Bars]]:
    """Exact; each on its own range unless one is given."""
    block = take(tensor.data, along, channels)
    found = []
    for at in range(len(channels)):
        data = Held(np.asarray(block.take(at, along)))
        summary = summaries.of_data(data, stored.BINS, sketch=True)
        own = span or axis.span([Distribution(summary)])
        found.append((summary, distribution.exact_bars(data, own, axis.bins, magnitudes=axis.magnitudes)))
    return found


def channel_figure(tensor: Tensor, along: int, figure: str) -> Array:
    """NaN for a channel that has any value that isn't finite."""
    figures = stored.channels(tensor, along)
    return np.where(figures.non_finite > 0, np.nan, getattr(figures, CHANNEL_FIGURES[figure]))


def channels_by_step(
    history: Sequence[Tensor], along: int, figure: str, channels: range, progress: Progress
) -> tuple[Array, Array]:
    """A column for each step, and where there is none."""
    columns = stored.for_each(
        lambda tensor: channel_figure(tensor, along, figure)[channels.start : channels.stop], history, progress
    )
    values, absent = np.zeros((len(channels), len(history))), np.ones((len(channels), len(history)), bool)
    for at, column in enumerate(columns):
        if not isinstance(column, Skipped):
            values[: len(column), at], absent[: len(column), at] = column, False
    return values, absent


def turning_points(values: Array, absent: Array) -> list[tuple[int, int, str]]:
    """The row, column and kind of each channel's first drastic change, which one pixel among thousands would hide."""
    sizes = np.where(absent, np.nan, np.abs(values))
    usual = float(np.quantile(sizes[np.isfinite(sizes)], 0.5, method="lower")) if np.isfinite(sizes).any() else 0.0
    kinds = {
        "stops being finite": np.isnan(values) & ~absent,
        "goes to zero": sizes == 0,
        "blows up": (sizes > 100 * usual) & (usual > 0),
    }
    found: dict[int, tuple[int, int, str]] = {}
    for what, where in kinds.items():
        for row in np.flatnonzero(where[:, -1] & ~where[:, 0]).tolist():
            found.setdefault(row, (row, int(where[row].argmax()), what))
    return sorted(found.values(), key=lambda point: point[1])
