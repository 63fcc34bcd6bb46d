"""Histograms of one tensor, of many, and over steps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import streamlit as st

from tensorlib.export import tables as rows_of
from tensorlib.model import Skipped, Summary
from tensorlib.reduce import series, stored
from tensorlib.reduce.distribution import Bars, Distribution, Range
from tensorlib.reduce.series import Axis, Sketched
from tensorlib.run import evenly
from tensorlib.tensors import Tensor
from tensorlib.text import figures_line, non_finite_line, number, plural
from tensorlib.ui import cached, charts, components, params, tables
from tensorlib.ui.text import sentence
from tensorlib.ui.view import View, choose_tensor, toolbar

_GALLERY = 24
_MOST_RIDGES, _MOST_BANDS = 30, 300


def _brushed() -> Range | None:
    span = params.numbers("range")
    return (span[0], span[1]) if len(span) == 2 and span[0] < span[1] else None


def detail(tensor: Tensor, axis: Axis, log: bool, channel: tuple[int, int] | None = None) -> None:
    """Of a tensor, or of one channel along an axis."""
    if channel:
        summary, bars = cached.get(series.of_channels, tensor, channel[0], [channel[1]], axis, _brushed())[0]
    else:
        summary = cached.get(stored.summary, tensor)
        bars = cached.get(
            stored.bars, tensor, _brushed() or axis.span([Distribution(summary)]), axis.bins, axis.magnitudes
        )
    broken = f" :red-badge[{non_finite_line(summary)}]" if summary.non_finite else ""
    st.markdown(figures_line(summary) + broken)
    if not summary.counts.any():
        saved = getattr(tensor.entry.content, "figures", {})
        kept = ", ".join(f"{key} {number(value)}" for key, value in saved.items()) or "only its shape"
        st.info(
            "There are no finite values to draw."
            if tensor.has_values
            else sentence(f"The file keeps no histogram, but {kept}.")
        )
        return

    def brushed(selection: Any) -> None:
        if selection:
            params.put(range=" ".join(map(repr, next(iter(selection.values())))))

    extremes = (
        f"◂ {bars.below:,} below" + ("" if axis.magnitudes else f", down to {number(summary.min)}")
        if bars.below
        else "",
        f"{bars.above:,} above" + ("" if axis.magnitudes else f", up to {number(summary.max)}") + " ▸"
        if bars.above
        else "",
    )
    spec = charts.histogram(bars, log, axis.magnitudes, summary.whole, extremes)
    charts.show(spec, f"histogram_{hash((tensor.ref, channel, params.get('range'))):x}", brushed)
    if axis.magnitudes:
        limits = [f"{name} {number(low, 2)} to {number(high, 3)}" for name, (low, high) in charts.TYPE_LIMITS.items()]
        st.caption(f"Zeros have no magnitude, and are left out. The types hold: {' · '.join(limits)}.")
    _footer(tensor, summary, bars)


def _footer(tensor: Tensor, summary: Summary, bars: Bars) -> None:
    marks = zip(series.PERCENTILES[1:-1], series.percentiles(Distribution(summary))[1:-1], strict=True)
    quantiles = "Approximate quantiles: " + " · ".join(f"{share}% **{number(value, 3)}**" for share, value in marks)
    outside = f"{plural(bars.below + bars.above, 'value')} outside this range. " if bars.below + bars.above else ""
    hint = "Drag across the chart to bin a range exactly." if tensor.has_values else "Drawn from the saved buckets."
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(f"{quantiles}  \n{outside}{hint}", width="stretch")
        if _brushed():
            st.button("Reset the range", on_click=lambda: params.put(range=None), icon=":material/zoom_out:")
        tables.download(f"{tensor.name}.histogram", _bin_rows(bars))


def _bin_rows(bars: Bars) -> list[dict[str, float]]:
    spans = pairwise(bars.edges.tolist())
    return [{"from": low, "to": high, "count": n} for (low, high), n in zip(spans, bars.counts.tolist(), strict=True)]


def _readable(results: Sequence[Sketched | Skipped]) -> list[Sketched]:
    for reason in list(dict.fromkeys(item.reason for item in results if isinstance(item, Skipped)))[:3]:
        st.warning(sentence(reason))
    return [item for item in results if not isinstance(item, Skipped)]


def gallery(view: View, selected: Tensor, axis: Axis, log: bool) -> None:
    tensors = [tensor for tensor in view.tensors if not tensor.is_scalar]
    if len(tensors) < 2:
        return
    with toolbar():
        st.subheader("All matching tensors", width="stretch")
        page = params.page_of("gallery_page", len(tensors), _GALLERY, "tensors")
    shown = {tensor.name: tensor for tensor in tensors[page.start : page.stop]}
    found = _readable(cached.get(series.sketched, list(shown.values()), replace(axis, bins=48), False, cached.PROGRESS))
    items = [(one.name, shown[one.name].label, one.summary, one.bars) for one in found]
    components.gallery("gallery", items, log, selected.name, choose_tensor, axis.magnitudes)
    tables.download("histograms", [{"name": one.name, **row} for one in found for row in _bin_rows(one.bars)])


def over_steps(view: View, tensor: Tensor, axis: Axis, log: bool) -> None:
    history = [one for one in view.history(tensor.name) if one.step is not None]
    if tensor.is_scalar and history:
        found = cached.get(rows_of.curves, view.run, [tensor.name], view.worker)
        charts.show(charts.lines({mode: curve for (_, mode), curve in found.items()}, tensor.label, log, height=380))
        return
    if len(history) < 2:
        st.info("This tensor was saved only once, so there is nothing to follow over steps.")
        return
    every = _readable(cached.get(series.sketched, history, axis, True, cached.PROGRESS, doing="Reading every step"))
    if not every:
        return
    broken = {one.step or 0: non_finite_line(one.summary) for one in every if one.summary.non_finite}
    first_broken = [one for one in every if one.summary.non_finite][:1]
    ridges = sorted({*evenly(every, _MOST_RIDGES), *first_broken}, key=lambda one: one.step or 0)
    outside = [f"{count:,} outside" if (count := one.bars.below + one.bars.above) else "" for one in ridges]
    marks = [
        ", ".join(filter(None, [non_finite_line(one.summary), remark]))
        for one, remark in zip(ridges, outside, strict=True)
    ]
    rows = [
        {
            "step": one.step,
            **{
                f"p{share}": value
                for share, value in zip(series.PERCENTILES, one.percentiles or _ends(one.summary), strict=True)
            },
        }
        for one in every
    ]
    ends = [value for row in rows for value in (row["p0"], row["p100"]) if value is not None] or [0, 1]
    drawn = any(one.percentiles for one in every)
    span = (
        (float(every[0].bars.edges[0]), float(every[0].bars.edges[-1]))
        if drawn and not axis.magnitudes
        else (min(ends), max(ends))
    )
    left, right = st.columns(2, gap="medium") if drawn else (st.empty(), st.container())
    if drawn:
        with left:
            charts.show(
                charts.ridgelines(
                    [one.step or 0 for one in ridges], [one.bars for one in ridges], marks, log, axis.magnitudes
                )
            )
            st.caption(
                f"{len(ridges)} of {plural(len(every), 'step')}, each scaled to its own peak. "
                "Drawn from summaries, so approximate."
            )
    with right:
        charts.show(charts.bands(evenly(rows, _MOST_BANDS), span, dict(evenly(list(broken.items()), _MOST_BANDS))))
        st.caption(
            "The median; 25–75%, 10–90% and 1–99%, approximately; and the whole range."
            if drawn
            else "The saved minimum and maximum."
        )
        tables.download(
            f"{tensor.name}.steps",
            [row | {"not finite": one.summary.non_finite} for row, one in zip(rows, every, strict=True)],
        )


def _ends(summary: Summary) -> list[float | None]:
    return [summary.min, *[None] * (len(series.PERCENTILES) - 2), summary.max]


def together(view: View, tensor: Tensor, axis: Axis, log: bool) -> None:
    others = {one.name: one for one in view.tensors if one.name != tensor.name and not one.is_scalar}
    alike = [name for name, one in others.items() if one.role is tensor.role and len(one.shape) == len(tensor.shape)]
    with toolbar():
        names = params.several("With", "with", list(others), alike[:2], max_selections=6, select_all=False)
        overlaid = params.segments("Shown", "together", ["Overlaid", "Side by side"]) == "Overlaid"
    tensors = [tensor, *(others[name] for name in names)]
    found = cached.get(series.exact, tensors, axis, cached.PROGRESS)
    if overlaid:
        charts.show(
            charts.overlay(
                {one.label: bars for one, (_, bars) in zip(tensors, found, strict=True)}, log, axis.magnitudes
            )
        )
    else:
        items = [(one.name, one.label, summary, bars) for one, (summary, bars) in zip(tensors, found, strict=True)]
        components.gallery("together", items, log, None, None, axis.magnitudes, large=True)
    rows = [
        rows_of.row(one, summary) | {"outside": bars.below + bars.above}
        for one, (summary, bars) in zip(tensors, found, strict=True)
    ]
    columns = {
        "name": "name",
        **{key: tables.figure() for key in rows_of.FIGURES},
        **{key: tables.count() for key in ("count", "nan", "outside")},
    }
    tables.show(rows, columns)
    tables.download("together", rows)
