"""The sections of the weight health page."""

import math
from collections.abc import Sequence
from typing import Any

import streamlit as st

from tensorlib.health import layers, measures
from tensorlib.health.layers import Layer
from tensorlib.health.thresholds import Thresholds
from tensorlib.model import Role, Skipped
from tensorlib.reduce import stored
from tensorlib.tensors import Tensor
from tensorlib.text import listing, non_finite_line, plural, shape_text
from tensorlib.ui import cached, charts, params, tables
from tensorlib.ui.text import sentence
from tensorlib.ui.view import View, choose_tensor, correct_guesses, describe, link, pick_tensor, toolbar
from tensorlib.ui.views.overview import step_map

_LIMITS = Thresholds()
_TRENDS = {
    "Gradient norm": (Role.GRADIENT, "norm"),
    "Weight norm": (Role.WEIGHT, "norm"),
    "Update ratio": (Role.WEIGHT, "update ratio"),
}
_COLUMNS = {
    "layer": st.column_config.TextColumn(),
    "type": "type",
    "shape": "shape",
    "parameters": tables.count(),
    "problem": tables.Badges("not finite", "red"),
    "dead": tables.Badges("dead channels", "orange"),
    **{key: tables.figure() for key in ("weight min", "weight max", "bias min", "bias max", "norm")},
    "zeros": st.column_config.NumberColumn(format="%.1f%%"),
    "layout": st.column_config.TextColumn(help="From the source, or guessed. Choose a row to change it."),
}


def _row(name: str, parameters: int, layer: Layer | None) -> dict[str, Any]:
    if layer is None:
        return {"layer": name, "parameters": parameters}
    weight, bias = layer.weight, layer.bias
    return {
        "layer": name,
        "type": "depthwise" if layer.depthwise else layer.module,
        "shape": shape_text(layer.shape),
        "parameters": parameters,
        "problem": [non_finite_line(own) for own in (weight, bias) if own and own.non_finite] or None,
        "dead": [listing(layer.dead)] if layer.dead else None,
        "weight min": weight.min,
        "weight max": weight.max,
        "bias min": bias and bias.min,
        "bias max": bias and bias.max,
        "norm": weight.norm,
        "zeros": 100 * weight.zeros / weight.count if weight.count and weight.counted else None,
        "layout": layer.layout,
    }


def tree(weights: Sequence[Tensor]) -> None:
    page = params.page_of("layers_page", len(weights), tables.MOST_ROWS // 2, "layers")
    results = cached.get(
        layers.layers, weights[page.start : page.stop], _LIMITS, cached.PROGRESS, doing="Reading weights"
    )
    for reason in list({result.reason: None for result in results if isinstance(result, Skipped)})[:3]:
        st.warning(sentence(reason))
    found = [result for result in results if isinstance(result, Layer)]
    depthwise = [layer for layer in found if layer.depthwise]
    with st.container(horizontal=True, gap="large", vertical_alignment="bottom"):
        st.metric("Layers", f"{len(found):,}", width="content")
        st.metric("Parameters", f"{sum(layer.parameters for layer in found):,}", width="content")
        st.metric(
            "Dead channels",
            f"{sum(len(layer.dead or ()) for layer in found if not layer.depthwise):,}",
            width="content",
        )
        if depthwise:
            st.metric(
                "Dead depthwise channels", f"{sum(len(layer.dead or ()) for layer in depthwise):,}", width="content"
            )
        st.space("stretch")
        tables.download(
            "layers",
            [
                _row(one.name, one.parameters, one)
                | {"dead": " ".join(map(str, one.dead or ())), "problem": one.weight.non_finite}
                for one in found
            ],
        )
    rows = layers.module_tree(found)

    def chosen() -> None:
        for at in st.session_state["layer_table"].selection.rows:
            if layer := rows[at][3]:
                choose_tensor(layer.weight_name)

    shown = [_row("\u2003" * depth + name, parameters, layer) for depth, name, parameters, layer in rows]
    tables.show(shown, _COLUMNS, 480, key="layer_table", on_select=chosen, selection_mode="single-row")
    notable = [layer.weight_name for layer in [*(one for one in found if one.dead), *depthwise]]
    if matrices := [weight for weight in weights if layers.is_matrix(weight)]:
        _channels(sorted(matrices, key=lambda weight: notable.index(weight.name) if weight.name in notable[:1] else 1))


def _channels(matrices: Sequence[Tensor]) -> None:
    st.subheader("Channels of one layer")
    with toolbar():
        weight = pick_tensor(matrices, label="Weight")
        with st.popover("Layout", icon=":material/tune:"):
            correct_guesses(weight)
        link("activations", "See its filters", ":material/grid_view:", tensor=weight.name)
    figures, dead = (
        cached.get(stored.channels, weight, weight.channel_axis),
        cached.get(measures.dead_channels, weight, _LIMITS),
    )
    count = len(figures.min)
    describe(weight, f"{len(dead):,} of {plural(count, 'channel')} dead" + (f": {listing(dead, 32)}" if dead else ""))
    chart, table = st.columns([3, 2], gap="medium")
    with chart:
        ends = {"max": (range(count), figures.max.tolist()), "min": (range(count), figures.min.tolist())}
        charts.show(charts.lines(ends, "Each output channel's range", along="channel", height=280))
    is_dead = set(dead)
    rows = [
        {"channel": at, "min": low, "max": high, "dead": at in is_dead}
        for at, (low, high) in enumerate(zip(ends["min"][1], ends["max"][1], strict=True))
    ]
    with table:
        tables.show(
            rows[: tables.MOST_ROWS],
            {"channel": "channel", "min": tables.figure(), "max": tables.figure(), "dead": "dead"},
            250,
        )
        tables.download(f"{weight.name}.channels", rows)


def trends(view: View) -> None:
    if len(view.steps) < 2:
        st.info(
            "This run has one step. Open a folder of checkpoints, a trial or a recording to follow weights over steps."
        )
        return
    has_gradients = any(tensor.role is Role.GRADIENT for tensor in view.tensors)
    step_map(
        view,
        *_TRENDS[params.segments("Figure", "trend", list(_TRENDS)[not has_gradients :], label_visibility="collapsed")],
        matrices=True,
    )


def low_precision(weights: Sequence[Tensor]) -> None:
    found = cached.get(layers.fitness_rows, weights, _LIMITS, cached.PROGRESS, doing="Quantising each layer")
    if not found:
        st.info("No floating-point weight of rank 2 or more was saved in full.")
        return
    by = measures.FORMATS.index(params.select("Worst first in", "format", measures.FORMATS, width=230))
    rows = [
        {
            "weight": name,
            **{
                key: value if math.isfinite(value) else None
                for key, value in zip(measures.FORMATS, ratios, strict=True)
            },
            "outlier channels": listing(outliers, 6),
        }
        for name, ratios, outliers in sorted(found, key=lambda row: row[1][by])
    ]
    bars = {
        key: st.column_config.ProgressColumn(format="%.1f", min_value=0, max_value=80, color=charts.BLUE, width=112)
        for key in measures.FORMATS
    }
    tables.show(
        rows[: tables.MOST_ROWS],
        {"weight": st.column_config.TextColumn(), "outlier channels": "outlier channels", **bars},
    )
    st.caption(
        "Signal to quantisation noise, in dB: higher is better, and blank where nothing is lost. "
        "float8 is e4m3, scaled to the tensor."
    )
    tables.download("low_precision", rows)


def singular_values(weights: Sequence[Tensor]) -> None:
    matrices = [weight for weight in weights if layers.is_matrix(weight)]
    if not matrices:
        st.info("No weight of rank 2 or more was saved in full.")
        return
    weight = pick_tensor(matrices, label="Weight")
    describe(weight, "as a matrix of output channels by the rest")
    spectrum = cached.get(measures.spectrum, weight, weight.channel_axis, doing="Decomposing")
    values = spectrum.singular_values
    with st.container(horizontal=True, gap="large", vertical_alignment="bottom"):
        st.metric("Stable rank", f"{spectrum.stable_rank:.2f}", width="content")
        st.metric("Effective rank", f"{spectrum.effective_rank:.1f}", width="content")
        st.metric("Full rank", f"{len(values):,}", width="content")
        log = params.toggle("Log scale", "log", True)
    charts.show(charts.lines({"σ": (range(1, len(values) + 1), values)}, "Singular values", log, "index", 340))
    tables.download(
        f"{weight.name}.singular_values", [{"index": at + 1, "value": value} for at, value in enumerate(values)]
    )
