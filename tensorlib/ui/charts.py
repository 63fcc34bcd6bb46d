"""Vega-Lite charts. They are plain dicts, as importing and validating through Altair would double a first load."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import streamlit as st

from tensorlib.imaging.colours import SERIES
from tensorlib.model import Array
from tensorlib.reduce.distribution import Bars, Range

Spec = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]

BLUE, ALERT, GREY = "#2f86c1", "#d55e00", "#8a8f98"
# The least value above zero, and the greatest.
TYPE_LIMITS = {"float8 e4m3": (2.0**-9, 448.0), "float16": (2.0**-24, 65504.0), "bfloat16": (2.0**-133, 3.39e38)}
_COMPACT = {"axis": {"labelPadding": 5, "titlePadding": 6, "titleFontSize": 12}, "title": {"offset": 10}}
_NUMBER = (
    "datum.value == 0 || (abs(datum.value) >= 1e-3 && abs(datum.value) < 1e7) ? format(datum.value, "
    "',.8~r') : format(datum.value, '.6~e')"
)


def show(spec: Spec, key: str | None = None, on_select: Callable[[Any], None] | None = None) -> None:
    """`on_select` is given the selection named "pick"."""
    spec = {**spec, "config": _COMPACT, "padding": {"top": 6, "bottom": 2, "left": 2, "right": 8}}
    if on_select is None or key is None:
        st.vega_lite_chart(spec=spec, width="stretch")
    else:
        st.vega_lite_chart(
            spec=spec,
            width="stretch",
            key=key,
            on_select=lambda: on_select(st.session_state[key].selection.get("pick")),
        )


def _layer(rows: Rows, mark: Spec, **encoding: Any) -> Spec:
    return {"data": {"values": list(rows)}, "mark": mark, "encoding": encoding}


def _number(field: str, title: str | None = None, **more: Any) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "axis": {"labelExpr": _NUMBER, **more.pop("axis", {})},
        **more,
    }


def _tips(*fields: str) -> list[Spec]:
    return [{"field": field, "type": "nominal"} for field in fields]


def _series(names: Sequence[str], legend: bool = True) -> Spec:
    how = (
        {"orient": "top", "labelLimit": 320, "title": None, "columns": 3, "offset": 2, "padding": 0} if legend else None
    )
    return {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": list(names), "range": [BLUE, *SERIES[1:]]},
        "legend": how,
    }


def _value_axis(field: str, edges: Array, magnitudes: bool, whole: bool = False) -> Spec:
    axis = (
        {"labelExpr": "format(pow(10, datum.value), '.2~e')", "tickMinStep": 1 if np.ptp(edges) > 2 else 0.1}
        if magnitudes
        else {"tickMinStep": 1}
        if whole
        else {}
    )
    scale = {"domain": [float(edges[0]), float(edges[-1])], "nice": False, "zero": False}
    return _number(
        field, "magnitude" if magnitudes else "value", scale=scale, axis={"tickCount": 9, "grid": False, **axis}
    )


def _count_axis(field: str, log: bool, top: float, title: str = "count") -> Spec:
    powers = [10**power for power in range(math.ceil(math.log10(max(top, 1))) + 1)]
    return _number(
        field,
        title,
        stack=None,
        **(
            {"scale": {"type": "symlog", "constant": 0.5}, "axis": {"values": powers}}
            if log
            else {"axis": {"tickMinStep": 1}}
        ),
    )


def _type_limits(edges: Array) -> list[Spec]:
    marks = [
        {"at": math.log10(value), "label": f"{name} {end}"}
        for name, limits in TYPE_LIMITS.items()
        for end, value in zip(("least", "greatest"), limits, strict=True)
        if edges[0] <= math.log10(value) <= edges[-1]
    ]
    x = {"field": "at", "type": "quantitative"}
    label = {"type": "text", "align": "left", "dx": 4, "y": 6, "color": ALERT}
    return [
        _layer(marks, {"type": "rule", "strokeDash": [4, 3], "color": ALERT}, x=x),
        _layer(marks, label, x=x, text={"field": "label"}),
    ]


def histogram(bars: Bars, log: bool, magnitudes: bool, whole: bool, extremes: Sequence[str] = ("", "")) -> Spec:
    edges = bars.edges.tolist()
    shown = [10**edge for edge in edges] if magnitudes else edges
    rows = [
        {
            "left": edges[at],
            "right": edges[at + 1],
            "count": count,
            "zero": 0,
            "values": f"{shown[at]:.6g} to {shown[at + 1]:.6g}",
        }
        for at, count in enumerate(bars.counts.tolist())
        if count
    ]
    top = float(bars.counts.max(initial=1))
    for row in rows:  # A lone value must not vanish.
        row["height"] = row["count"] if log else max(row["count"], top / 150)
    mark = {"type": "rect", "color": BLUE, "x2Offset": -1 if len(edges) < 140 else 0}
    drawn = _layer(
        rows,
        mark,
        x=_value_axis("left", bars.edges, magnitudes, whole),
        x2={"field": "right"},
        y=_count_axis("height", log, top),
        y2={"field": "zero"},
        tooltip=_tips("values", "count"),
    )
    drawn["params"] = [{"name": "pick", "select": {"type": "interval", "encodings": ["x"]}}]
    outside = [
        _layer(
            [{"label": label}],
            {"type": "text", "align": side, "x": x, "y": -8, "color": ALERT},
            text={"field": "label"},
        )
        for label, side, x in zip(extremes, ("left", "right"), (0, "width"), strict=True)
        if label
    ]
    return {"height": 300, "layer": [drawn, *outside, *(_type_limits(bars.edges) if magnitudes else [])]}


def overlay(named: Mapping[str, Bars], log: bool, magnitudes: bool) -> Spec:
    """As shares, so that tensors of any sizes compare."""
    rows: list[dict[str, Any]] = []
    for name, bars in named.items():
        total = max(int(bars.counts.sum()) + bars.below + bars.above, 1)
        counts = [*bars.counts.tolist(), int(bars.counts[-1])]
        rows += [
            {"series": name, "value": edge, "share": count / total, "count": count}
            for edge, count in zip(bars.edges.tolist(), counts, strict=True)
        ]
    edges = np.array([min(bars.edges[0] for bars in named.values()), max(bars.edges[-1] for bars in named.values())])
    least = min((row["share"] for row in rows if row["share"]), default=1)
    y = _number("share", "share of values", stack=None, scale={"type": "symlog", "constant": least} if log else {})
    y["axis"] |= {"values": [10.0**power for power in range(math.floor(math.log10(least)), 1)]} if log else {}
    encoding = {
        "x": _value_axis("value", edges, magnitudes),
        "y": y,
        "color": _series(list(named)),
        "tooltip": _tips("series", "count"),
    }
    area = {"type": "area", "interpolate": "step-after", "fillOpacity": 0.2, "line": {"strokeWidth": 1.5}}
    return {"height": 300, "layer": [_layer(rows, area, **encoding), *(_type_limits(edges) if magnitudes else [])]}


def ridgelines(steps: Sequence[int], bars: Sequence[Bars], marks: Sequence[str], log: bool, magnitudes: bool) -> Spec:
    layers = []
    edges = np.array([min(one.edges[0] for one in bars), max(one.edges[-1] for one in bars)])
    axis = {"values": list(range(0, -len(steps), -1)), "labelExpr": f"{list(steps)}[-datum.value]", "grid": False}
    y = _number("top", "step", axis=axis, stack=None, scale={"domain": [0.5 - len(steps), 2], "nice": False})
    rows: list[dict[str, Any]] = []
    for at, one in enumerate(bars):
        heights = np.log1p(one.counts) if log else one.counts
        # One towering bar, such as a ReLU's zeros, is cut off rather than let flatten the rest.
        peak = max(min(heights.max(), 1.5 * np.sort(heights)[-2:][0] or heights.max()), 1)
        tops = np.minimum(np.append(heights, heights[-1]) / peak, 1) * 1.6 - at
        rows += [
            {"value": x, "top": round(top, 3), "base": -at, "step": steps[at]}
            for x, top in zip(one.edges.tolist(), tops.tolist(), strict=True)
        ]
    area = {
        "type": "area",
        "interpolate": "step-after",
        "fillOpacity": 0.55,
        "fill": BLUE,
        "line": {"strokeWidth": 1, "color": BLUE},
    }
    layers.append(
        _layer(
            rows,
            area,
            x=_value_axis("value", edges, magnitudes),
            y=y,
            y2={"field": "base"},
            detail={"field": "step"},
            tooltip=_tips("step"),
        )
    )
    notes = [{"top": -at, "label": mark} for at, mark in enumerate(marks) if mark]
    layers.append(
        _layer(
            notes,
            {"type": "text", "align": "right", "x": "width", "dy": -7, "color": ALERT},
            y=y,
            text={"field": "label"},
        )
    )
    return {
        "height": max(min(26 * len(steps) + 90, 640), 360),
        "layer": layers + (_type_limits(edges) if magnitudes else []),
    }


def _step_marks(marks: Mapping[int, str]) -> list[Spec]:
    rows = [{"step": step, "values": label} for step, label in marks.items()]
    x = {"field": "step", "type": "quantitative"}
    first = {"type": "text", "align": "right", "dx": -4, "y": 6, "color": ALERT}
    rule = {"type": "rule", "color": ALERT, "strokeDash": [4, 3], "strokeWidth": 1.5}
    return [
        _layer(rows, rule, x=x, tooltip=_tips("step", "values")),
        _layer(rows[:1], first, x=x, text={"field": "values"}),
    ]


def _step_axis(title: str = "step") -> Spec:
    return _number(
        "step", title, scale={"zero": False, "nice": False}, axis={"tickMinStep": 1, "grid": False, "tickCount": 6}
    )


def bands(rows: Rows, span: Range, marks: Mapping[int, str]) -> Spec:
    """Rows have a step, and quantiles named like p50."""
    scale = {"domain": list(span), "nice": False, "zero": False}
    layers = [
        _layer(
            rows,
            {"type": "area", "opacity": 0.22, "color": BLUE, "clip": True},
            x=_step_axis(),
            y=_number(low, "value", scale=scale),
            y2={"field": high},
        )
        for low, high in (("p0", "p100"), ("p1", "p99"), ("p10", "p90"), ("p25", "p75"))
    ]
    tips = [{"field": "step"}, *({"field": f"p{share}", "format": ".4g"} for share in (0, 1, 25, 50, 75, 99, 100))]
    median = {"type": "line", "color": BLUE, "clip": True, "point": {"color": BLUE, "size": 18}}
    return {
        "height": 360,
        "layer": [
            *layers,
            _layer(rows, median, x=_step_axis(), y=_number("p50", "value", scale=scale), tooltip=tips),
            *_step_marks(marks),
        ],
    }


def lines(
    named: Mapping[str, tuple[Sequence[int], Sequence[float | None]]],
    title: str,
    log: bool = False,
    along: str = "step",
    height: int = 240,
) -> Spec:
    """A value that isn't finite breaks its line and is marked."""
    rows, marks = [], {}
    for name, (steps, values) in named.items():
        for step, value in _thinned(steps, values):
            if value is not None and not math.isfinite(value):
                marks[step] = "NaN" if math.isnan(value) else "infinite"
            drawable = value is not None and math.isfinite(value) and (value > 0 or not log)
            rows.append({"series": name, "step": step, "value": value if drawable else None})
    y = _number("value", None, scale={"type": "log"} if log else {"zero": False}, axis={"tickCount": 5})
    mark = {"type": "line", "strokeWidth": 2, "point": {"size": 22 if len(rows) < 200 else 1}}
    tips = [{"field": "series"}, {"field": "step", "title": along}, {"field": "value", "format": ".5g"}]
    line = _layer(rows, mark, x=_step_axis(along), y=y, color=_series(list(named), len(named) > 1), tooltip=tips)
    return {
        "height": height,
        "title": {"text": title, "fontSize": 13},
        "layer": [line, *_step_marks(dict(sorted(marks.items())))],
    }


def _thinned(steps: Sequence[int], values: Sequence[float | None], most: int = 600) -> list[tuple[int, float | None]]:
    """Each stretch's extremes, so that no spike is lost; argmin and argmax also find a NaN."""
    if len(steps) <= most:
        return list(zip(steps, values, strict=True))
    numbers = np.array(values, float)
    stretches = np.array_split(np.arange(len(steps)), most // 2)
    kept = {int(part[pick(numbers[part])]) for part in stretches for pick in (np.argmin, np.argmax)}
    return [(steps[at], values[at]) for at in sorted(kept | {0, len(steps) - 1})]


def ranking(rows: Rows, title: str) -> Spec:
    """Bars from 0 to 1, of rows with a name, a value and a colour."""
    y = {"field": "name", "type": "nominal", "sort": None, "title": None}
    bar = _layer(
        rows,
        {"type": "bar"},
        y=y,
        x=_number("value", None, scale={"domain": [0, 1]}),
        color={"field": "colour", "type": "nominal", "scale": None},
        tooltip=[{"field": "name"}, {"field": "value", "format": ".3f"}],
    )
    return {"height": max(220, 18 * len(rows) + 60), "title": {"text": title, "fontSize": 13}, "layer": [bar]}


def along_depth(rows: Rows) -> Spec:
    """Rows have a position, a name, an error and a series: equal or differs."""
    colour = {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": ["equal", "differs"], "range": [GREY, ALERT]},
        "legend": {"orient": "top", "title": None},
    }
    shape = {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": ["equal", "differs"], "range": ["circle", "diamond"]},
        "legend": {"orient": "top", "title": None},
    }
    axis = {
        "labelExpr": "datum.value <= 1e-9 ? 'none' : format(datum.value, '.0e')",
        "values": [10.0**power for power in range(-9, 7, 3)],
    }
    points = _layer(
        rows,
        {"type": "point", "filled": True, "size": 70, "cursor": "pointer"},
        color=colour,
        shape=shape,
        x=_number(
            "position",
            "position in the order of computation",
            axis={"tickMinStep": 1, "grid": False},
            scale={"nice": False, "padding": 10},
        ),
        y=_number(
            "error", "error, relative to the norm", scale={"type": "log", "domainMin": 1e-9, "padding": 10}, axis=axis
        ),
        tooltip=[{"field": "name"}, {"field": "error", "format": ".3g"}],
    )
    points["params"] = [{"name": "pick", "select": {"type": "point", "fields": ["name"]}}]
    return {"height": 260, "layer": [points]}
