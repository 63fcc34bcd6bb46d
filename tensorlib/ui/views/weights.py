"""The sections of the weight health page."""

from collections.abc import Sequence
from dataclasses import replace

import streamlit as st

from tensorlib.analysis.weights import layers, measures
from tensorlib.analysis.weights.layers import LayerHealth
from tensorlib.core.meaning import Role
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, plural
from tensorlib.figures import of_layers
from tensorlib.semantics.axes import channel_axis
from tensorlib.ui import cached, controls, params, show
from tensorlib.ui.view import View, describe, link, pick_tensor, toolbar
from tensorlib.ui.views import overview

_TRENDS = {
    "Gradient norm": (Role.GRADIENT, "norm"),
    "Weight norm": (Role.WEIGHT, "norm"),
    "Update ratio": (Role.WEIGHT, "update ratio"),
}
_ONE_STEP = "This run has one step. Open a folder of checkpoints, a trial or a recording to follow weights over steps."


def tree(view: View, weights: Sequence[Tensor]) -> None:
    page = controls.page_of("layers_page", len(weights), show.MOST_ROWS // 2, "layers")
    shown, limits = weights[page.start : page.stop], view.selection.thresholds
    results = cached.get(layers.layer_health, shown, limits, cached.PROGRESS, doing="Reading weights")
    found = [result for result in results if isinstance(result, LayerHealth)]
    with st.container(horizontal=True, gap="large", vertical_alignment="bottom"):
        for label, total in layers.totals(found).items():
            st.metric(label, f"{total:,}", width="content")
    table = of_layers.layer_table(results, len(weights), view.step)
    names = [row.get("weight") for row in table.cells]

    def tick(row: int | None) -> None:
        # The row of a parent module stands for its first weight.
        params.put(tensor=None if row is None else next(filter(None, names[row:])))

    ticked = names.index(params.get("tensor")) if params.get("tensor") in names else None
    show.figure(table, "layers", size=480, selected=ticked, on_pick=tick)
    notable = [layer for layer in found if layer.dead] or [layer for layer in found if layer.depthwise]
    if matrices := [weight for weight in weights if weight.is_matrix]:
        _channels(view, matrices, notable[0].weight_name if notable else None)


def _channels(view: View, matrices: Sequence[Tensor], most_notable: str | None) -> None:
    st.subheader("Channels of one layer")
    with toolbar():
        weight = pick_tensor(matrices, label="Weight", default=most_notable)
        link("activations", "See its filters", ":material/grid_view:", tensor=weight.name)
    ranges, table = cached.get(of_layers.channel_ranges, weight, view.selection.thresholds)
    dead = [row["channel"] for row in table.cells if row["dead"]]
    which = f": {listing(dead, 32)}" if dead else ""
    describe(weight, f"{len(dead):,} of {plural(len(table.cells), 'channel')} dead{which}")
    left, right = st.columns([3, 2], gap="medium")
    with left:
        show.figure(ranges, "ranges", size=280, heading="Each output channel's range")
    with right:
        show.figure(table, "output_channels", size=280)


def over_steps(view: View, weights: Sequence[Tensor]) -> None:
    if len(view.steps) < 2:
        st.info(_ONE_STEP)
        return
    present = {Role.WEIGHT, *(tensor.role for tensor in view.tensors)}
    offered = [title for title, (role, _) in _TRENDS.items() if role in present]
    trend = controls.segments("Measure", "trend", offered, clears=["map_page"], label_visibility="collapsed")
    overview.step_map(view, *_TRENDS[trend])


def updates(view: View, weights: Sequence[Tensor]) -> None:
    weight = pick_tensor(weights, label="Weight")
    describe(weight)
    history = [tensor for tensor in view.selection.history(weight.name) if tensor.has_values]
    if len(history) < 2:
        st.info(_ONE_STEP if len(view.steps) < 2 else "This weight wasn't saved in full at two steps or more.")
        return
    show.figure(
        cached.get(of_layers.updates, history, cached.PROGRESS, doing="Reading every step"), "updates", size=340
    )


def low_precision(view: View, weights: Sequence[Tensor]) -> None:
    limits = view.selection.thresholds
    found = cached.get(layers.fitness_rows, weights, limits, cached.PROGRESS, doing="Quantising each layer")
    if not found:
        st.info("No floating-point weight of rank 2 or more was saved in full.")
        return
    worst_in = controls.select("Worst first in", "format", measures.FORMATS, width=230)
    show.figure(of_layers.low_precision(found, worst_in, view.step), "low_precision")


def singular_values(view: View, weights: Sequence[Tensor]) -> None:
    matrices = [weight for weight in weights if weight.is_matrix]
    if not matrices:
        st.info("No weight of rank 2 or more was saved in full.")
        return
    weight = pick_tensor(matrices, label="Weight")
    describe(weight, "as a matrix of output channels by the rest")
    spectrum = cached.get(measures.spectrum, weight, channel_axis(weight), doing="Decomposing")
    with st.container(horizontal=True, gap="large", vertical_alignment="bottom"):
        st.metric("Stable rank", f"{spectrum.stable_rank:.2f}", width="content")
        st.metric("Effective rank", f"{spectrum.effective_rank:.1f}", width="content")
        st.metric("Full rank", f"{len(spectrum.relative):,}", width="content")
        log = controls.toggle("Log scale", "log", True)
    show.figure(
        replace(of_layers.singular_values(weight, spectrum), log=log), "spectrum", size=340, heading="Singular values"
    )
