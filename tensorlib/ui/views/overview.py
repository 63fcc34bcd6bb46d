"""A whole run at a glance: the table, the curves and the map."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import streamlit as st

from tensorlib.export import tables as rows_of
from tensorlib.health import layers
from tensorlib.imaging.colours import Scale
from tensorlib.model import Role, Skipped
from tensorlib.reduce import series
from tensorlib.tensors import Tensor, batches
from tensorlib.text import non_finite_line, shape_text
from tensorlib.ui import cached, charts, components, params, tables
from tensorlib.ui.text import code
from tensorlib.ui.view import View, choose_tensor, correct_guesses, go, link, toolbar

_SMALL = series.Axis(24)
_BATCH_VALUES, _BATCH_TENSORS = 2**27, 400
_MOST_MAP_ROWS = 512


def table(view: View) -> None:
    with toolbar():
        st.subheader("Tensors" if view.step is None else f"Tensors at step {view.step:,}", width="stretch")
        page = params.page_of("table_page", len(view.tensors), tables.MOST_ROWS, "rows")
        download = st.container(width="content")
    tensors = view.tensors[page.start : page.stop]
    slot = st.empty()
    found: list[series.Sketched | Skipped] = []
    for batch in batches(tensors, _BATCH_VALUES, _BATCH_TENSORS):
        # Names and shapes show at once, and the figures fill in.
        if len(batch) < len(tensors) and cached.peek(series.sketched, batch, _SMALL, False, cached.PROGRESS) is None:
            with slot:
                tables.show(_rows(view, tensors, found), _COLUMNS)
        stage = len(found) / len(tensors), (len(found) + len(batch)) / len(tensors)
        found += cached.get(
            series.sketched, batch, _SMALL, False, cached.PROGRESS, doing="Reading tensors", stage=stage
        )

    def chosen() -> None:
        for row in st.session_state["overview_table"].selection.rows:
            choose_tensor(tensors[row].name)

    with slot:
        tables.show(
            _rows(view, tensors, found), _COLUMNS, key="overview_table", on_select=chosen, selection_mode="single-row"
        )
    with download:
        tables.download(
            "tensors",
            [
                rows_of.row(t, one.summary)
                for t, one in zip(tensors, found, strict=True)
                if not isinstance(one, Skipped)
            ],
        )
    _ways_on(next((tensor for tensor in tensors if tensor.name == params.get("tensor")), None))


_COLUMNS = {
    "name": st.column_config.TextColumn(),
    "problem": tables.Badges("not finite", "red"),
    "step": tables.count(),
    "shape": st.column_config.TextColumn(),
    "dtype": st.column_config.TextColumn(),
    "role": st.column_config.TextColumn(help="From the source, or guessed from the name. Choose a row to change it."),
    "histogram": st.column_config.BarChartColumn(y_min=0, y_max=100, width=110, color=charts.BLUE),
    **{key: tables.figure() for key in rows_of.FIGURES},
    "zeros": st.column_config.NumberColumn(format="%.1f%%"),
    "collections": st.column_config.TextColumn(),
}


def _rows(view: View, tensors: Sequence[Tensor], found: Sequence[series.Sketched | Skipped]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {
            "name": tensor.label,
            "step": None if tensor.step == view.step else tensor.step,
            "shape": shape_text(tensor.entry.content.shape),
            "dtype": tensor.dtype if tensor.has_values else f"{tensor.dtype} summary".strip(),
            "role": tensor.role.value,
            "collections": ", ".join(name for name in tensor.entry.collections if name not in ("all", "default")),
        }
        for tensor in tensors
    ]
    for row, one in zip(rows, found, strict=False):
        if isinstance(one, Skipped):
            row["problem"] = ["unreadable"]
            continue
        summary, counts = one.summary, one.bars.counts
        row |= {key: None if getattr(summary, key) is None else float(getattr(summary, key)) for key in rows_of.FIGURES}
        row["problem"] = [non_finite_line(summary)] if summary.non_finite else None
        row["zeros"] = 100 * summary.zeros / summary.count if summary.counted and summary.count else None
        row["histogram"] = (
            np.ceil(100 * counts / counts.max()).astype(int).tolist() if len(counts) > 1 and counts.any() else None
        )
    return rows


def _ways_on(tensor: Tensor | None) -> None:
    if tensor is None:
        st.caption("Tick a row to open its views, or to change its role.")
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(code(tensor.label))
        link("histograms", "Histogram", ":material/bar_chart:")
        link("activations", "Grid", ":material/grid_view:")
        if tensor.role is Role.WEIGHT:
            link("weight-health", "Weight health", ":material/monitor_heart:")
        if len(tensor.shape) == 2:
            link("embeddings", "As an embedding", ":material/scatter_plot:")
        with st.popover("Role", type="tertiary", icon=":material/edit:"):
            correct_guesses(tensor)


def curves(view: View) -> None:
    scalars = [
        t
        for t in view.tensors
        if t.is_scalar
        and t.step is not None
        and t.role not in (Role.BUFFER, Role.BIAS, Role.TARGET, Role.GRADIENT, Role.OPTIMIZER)
    ]
    if not scalars or len(view.run.listed_steps()) < 2:
        return
    scalars.sort(key=lambda tensor: tensor.role is not Role.LOSS)
    with toolbar():
        st.subheader("Curves", width="stretch")
        page = params.page_of("curves_page", len(scalars), 6, "curves")
        log = params.toggle("Log scale", "log_curves")
    names = [tensor.name for tensor in scalars[page.start : page.stop]]
    found = cached.get(rows_of.curves, view.run, names, view.worker, doing="Reading curves")
    columns = st.columns(max(min(len(names), 3), 2))
    for at, name in enumerate(names):
        with columns[at % len(columns)]:
            charts.show(charts.lines({mode: curve for (own, mode), curve in found.items() if own == name}, name, log))


def layer_map(view: View) -> None:
    present = {tensor.role for tensor in view.tensors if tensor.step is not None and not tensor.is_scalar}
    roles = [role.value for role in (Role.ACTIVATION, Role.GRADIENT, Role.WEIGHT, Role.UNKNOWN) if role in present]
    if not roles or len(view.steps) < 2:
        return
    with toolbar():
        st.subheader("Layers over steps", width="stretch")
        role = params.segments("Of", "map_role", roles, label_visibility="collapsed")
        measure = params.select(
            "Figure", "map_figure", list(layers.MEASURES)[:3], label_visibility="collapsed", width=190
        )
    step_map(view, Role(role), measure, matrices=role in (Role.WEIGHT, Role.GRADIENT))


def step_map(view: View, role: Role, measure: str, matrices: bool = False) -> None:
    found = cached.get(
        layers.step_map,
        view.run,
        role,
        measure,
        matrices,
        view.match,
        view.mode,
        view.worker,
        cached.PROGRESS,
        doing="Reading every step",
    )
    if not found.names:
        st.caption(f"No {role.value} tensors were saved over steps.")
        return
    page = params.page_of("map_page", len(found.names), _MOST_MAP_ROWS, "layers")
    names, values, absent = (part[page.start : page.stop] for part in (found.names, found.values, found.absent))
    scale = Scale(0, 1) if measure == "share of zeros" else Scale.of(found.values[~found.absent], log=True)
    labels = {tensor.name: tensor.label for tensor in view.everything}

    def open_it(cell: list[int]) -> None:
        go("histograms", tensor=names[cell[0]], step=found.steps[cell[1]])

    components.heat_map(
        "step_map",
        measure,
        np.asarray(values),
        scale,
        ("", [labels.get(name, name).removeprefix(f"{role.value}s/") for name in map(str, names)]),
        ("step", found.steps),
        np.asarray(absent),
        open_it,
    )
    thinned = (
        f" Showing {len(found.steps)} of {found.of_steps:,} steps, evenly spaced."
        if found.of_steps > len(found.steps)
        else ""
    )
    st.caption(f"Click a cell for that tensor's histogram at that step.{thinned}")
