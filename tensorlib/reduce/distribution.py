"""Histograms on any axis: exact ones from the values, and close ones from a summary alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorlib.core.data import Array, Data, is_integer
from tensorlib.core.summary import QUANTILES, Summary
from tensorlib.reduce import bins as binning
from tensorlib.reduce import passes, state

Range = tuple[float, float]
_OUTLIER_RANGE_RATIO = 4  # Outliers are set apart once they make the range this many times that of the bulk.
_MAX_DRAWABLE = 1e300


@dataclass(frozen=True, eq=False)
class Bars:
    """Counts between edges, for one tensor or with a row for each channel, and the finite values outside them."""

    edges: Array
    counts: Array
    below: int = 0
    above: int = 0


def exact_bars(data: Data, span: Range, bins: int, axis: int | None = None, magnitudes: bool = False) -> Bars:
    """Bins the values again. With `magnitudes`, the axis is log10 of their absolute values, without the zeros."""
    integer = is_integer(data.dtype) and not magnitudes and math.ceil(span[0]) <= span[1]
    low, high = (
        (math.ceil(span[0]), math.floor(span[1])) if integer else np.clip(span, -_MAX_DRAWABLE, _MAX_DRAWABLE).tolist()
    )
    plan = binning.plan(low, high, bins, integer, resolution=1 / _MAX_DRAWABLE)

    def convert(piece: Array) -> Array:
        values = passes.as_float(piece)
        with np.errstate(all="ignore"):
            values = np.log10(np.abs(values), dtype=np.float64) if magnitudes else values
        infinite = np.isinf(values)
        return np.where(infinite, np.nan, values) if infinite.any() else values

    with passes.over(data, axis) as values:
        values.convert = convert
        counts = values.count_bins(np.array([plan] * values.channels, float).reshape(-1, 4), plan.bins)
    inside = counts[0, : plan.bins] if axis is None else counts[:, : plan.bins]
    return Bars(plan.edges, inside, int(counts[:, state.BELOW].sum()), int(counts[:, state.ABOVE].sum()))


class Distribution:
    """How many values lie below any point, from a summary.

    It is exact at the edges of the summary's equal bins and of its sketch, and linear in between. So it is right to
    1/256 of the range, and to 1/16 of a value's magnitude, whichever is finer.
    """

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.total = int(summary.counts.sum())
        points, below = summary.edges, np.append(0, np.cumsum(summary.counts))
        self.sketch_edges: Array = np.zeros(0)
        if summary.sketch_keys.size:
            keys = summary.sketch_keys.astype(np.uint64)
            bounds = (np.stack([keys, keys + 1]) << state.SKETCH_SHIFT).view(np.float64)
            self.sketch_edges = bounds.ravel().clip(summary.min or 0, summary.max or 0)
            order = np.argsort(bounds.min(0), kind="stable")
            cumulative = np.cumsum(summary.sketch_counts[order])
            points = np.concatenate([points, bounds.min(0)[order], bounds.max(0)[order]])
            below = np.concatenate([below, cumulative - summary.sketch_counts[order], cumulative])
        if summary.quantiles.size:
            points = np.append(points, summary.quantiles)
            below = np.append(below, np.array(QUANTILES) * self.total / 100)
        if not self.total:
            points, below = np.zeros(1), np.zeros(1)
        points = np.clip(points, summary.min, summary.max) if summary.min is not None else points
        order = np.lexsort((below, points))
        self._points, self._below = (
            np.clip(points[order], -_MAX_DRAWABLE, _MAX_DRAWABLE),
            np.maximum.accumulate(below[order]),
        )

    def below(self, points: Array) -> Array:
        """Counts the values that are less than each point."""
        return np.asarray(np.interp(np.nextafter(points, -np.inf), self._points, self._below, 0, self.total))

    def quantiles(self, shares: Sequence[float]) -> Array:
        exact = dict(zip((percent / 100 for percent in QUANTILES), self.summary.quantiles.tolist(), strict=False))
        if all(share in exact for share in shares):
            return np.array([exact[share] for share in shares])
        ranks = np.asarray(shares) * max(self.total - 1, 0) + 0.5
        values: Array = np.interp(ranks, self._below, self._points)
        values[np.abs(values) < 1 / _MAX_DRAWABLE] = 0  # The sketch's first bin.
        return np.asarray(np.floor(values + 1e-9)) if self.summary.integer else values

    def span(self) -> Range:
        return float(self._points[0]), float(self._points[-1])

    def bulk(self) -> Range:
        """Returns the range without the few outliers that would flatten the rest of the histogram."""
        low, high = self.span()
        if self.total < 16:
            return low, high
        # Among the zeros of a sparse tensor, every other value would count as an outlier.
        tail = max(0.002 * (self.total - self.summary.zeros), 1.5) / self.total
        inner_low, inner_high = self.quantiles([tail, 1 - tail]).tolist()
        width = inner_high - inner_low
        if width <= 0 or high - low < _OUTLIER_RANGE_RATIO * width:
            return low, high
        return max(low, inner_low - width / 2), min(high, inner_high + width / 2)

    def magnitude_span(self) -> Range:
        """Returns log10 of the smallest and largest non-zero magnitudes."""
        keys = (self.summary.sketch_keys & 0x7FFF).astype(np.uint64)
        least = (keys[keys > 0] << state.SKETCH_SHIFT).view(np.float64)
        largest = math.log10(self.summary.max_abs or 1.0)
        return math.log10(least.min()) if least.size else largest - 6, largest

    def bars(self, span: Range, bins: int, magnitudes: bool = False) -> Bars:
        integer = self.summary.integer and not magnitudes
        low, high = (math.floor(span[0]), math.ceil(span[1])) if integer else span
        edges = binning.plan(low, high, bins, integer).edges
        if magnitudes:
            sizes = 10 ** np.minimum(np.append(edges[:-1], edges[-1] + 1e-9), 308)
            cumulative = self.below(sizes) - self.below(-sizes) - self.summary.zeros
            total = self.total - self.summary.zeros
        else:
            cumulative, total = self.below(edges), self.total
        cumulative = np.clip(np.rint(cumulative), 0, total).astype(np.int64)
        if not magnitudes and self._points[-1] <= edges[-1]:
            cumulative[-1] = total
        return Bars(edges, np.diff(cumulative), int(cumulative[0]), int(total - cumulative[-1]))


def shared_span(distributions: Sequence[Distribution], magnitudes: bool = False, full: bool = False) -> Range:
    """Returns one range for many tensors. Unless `full`, a tensor that has exploded doesn't flatten the others."""
    spans = [d.magnitude_span() if magnitudes else d.span() if full else d.bulk() for d in distributions if d.total]
    if not spans:
        return 0.0, 1.0
    if not (magnitudes or full) and len(spans) > 2:
        median = np.median([max(-low, high) for low, high in spans])
        spans = [(low, high) for low, high in spans if max(-low, high) <= 20 * median or not median]
    return min(low for low, _ in spans), max(high for _, high in spans)
