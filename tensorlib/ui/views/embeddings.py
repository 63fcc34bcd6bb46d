"""The sections of the embeddings page."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import streamlit as st

from tensorlib import embeddings
from tensorlib.embeddings import Map, Neighbour
from tensorlib.export import board, files
from tensorlib.imaging import colours
from tensorlib.imaging.colours import Scale
from tensorlib.model import Array
from tensorlib.sources.labels import Labels
from tensorlib.tensors import Tensor
from tensorlib.text import listing, plural, printable
from tensorlib.ui import cached, components, params, tables
from tensorlib.ui.text import code, explaining
from tensorlib.ui.view import View

_MOST_POINTS = 60_000
_MOST_GROUPS = 7
_NEIGHBOURS = 12


def _visible(label: str) -> str:
    return printable(label) if label.strip() == label and label else repr(label)


def _projected(tensor: Tensor, anchor: Tensor) -> Map:
    return embeddings.project(tensor, embeddings.principal_axes(anchor))


def show(view: View, tensor: Tensor, labels: Labels, method: str, colour_by: str, query: str) -> None:
    history = [one for one in view.history(tensor.name) if one.has_values and one.shape == tensor.shape]
    found = embeddings.search(query, labels) if query else []
    row = params.index("row", tensor.shape[0])
    row = found[0] if row is None and found else row
    picture, beside = st.columns([2.3, 1], gap="medium")
    near: list[Neighbour] = []
    with beside:
        if query:
            st.caption(f"{plural(len(found), 'label')} with {code(query)}")
        with explaining():
            near = _neighbours(tensor, labels, row)
    with picture:
        anchor = history[cached.get(embeddings.last_finite, history)]
        if method == "PCA":
            layout, frame = (
                cached.get(_projected, tensor, anchor, doing="Projecting"),
                cached.get(_projected, anchor, anchor),
            )
            steady = f", on the axes of step {anchor.step:,}" if len(history) > 1 else ""
            remark = f"The two directions hold {frame.explained:.0%} of the variance{steady}."
        else:
            layout = frame = cached.get(embeddings.tsne, tensor, doing="Running t-SNE, which takes up to a minute")
            remark = (
                f"t-SNE of {'the first ' * (tensor.shape[0] > embeddings.TSNE_ROWS)}{plural(len(layout.rows), 'row')}."
            )
        marked = [*([] if row is None else [row]), *(neighbour.index for neighbour in near), *found[:20]]
        _scatter(f"{tensor.name}.{method}", layout, frame, labels, colour_by, marked)
        limit = f" The first {_MOST_POINTS:,} rows are drawn." if len(layout.rows) > _MOST_POINTS else ""
        st.caption(f"{remark}{limit} Scroll to zoom, drag to move, double-click to reset.")
    with beside:
        for kind, rows in cached.get(embeddings.odd_rows, tensor, history[0]).items():
            names = [code(_visible(labels.names[at])) for at in rows]
            st.markdown(f":orange-badge[{plural(len(rows), 'row')} {kind}] {listing(names, 6)}")
        st.download_button(
            "For TensorBoard's projector",
            lambda: files.zipped(board.projector([(tensor, labels)])),
            "projector.zip",
            "application/zip",
            on_click="ignore",
            type="tertiary",
            icon=":material/download:",
        )


def _neighbours(tensor: Tensor, labels: Labels, row: int | None) -> list[Neighbour]:
    if row is None:
        st.info("Click a point, or search, to see a row's nearest neighbours.", icon=":material/ads_click:")
        return []
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f"**Nearest to** {code(_visible(labels.names[row]))}", width="stretch")
        metric = params.segments("By", "metric", ["cosine", "distance"], label_visibility="collapsed")
    near = cached.get(embeddings.neighbours, tensor, row, _NEIGHBOURS, metric == "distance")
    rows = [
        {"label": labels.names[one.index], "row": one.index, "cosine": one.cosine, "distance": one.distance}
        for one in near
    ]
    tables.show(
        [row | {"label": _visible(str(row["label"]))} for row in rows],
        {"label": "label", "row": "row", metric: tables.figure()},
    )
    tables.download("neighbours", rows)
    return near


def _scatter(name: str, layout: Map, frame: Map, labels: Labels, colour_by: str, marked: Sequence[int]) -> None:
    rows = layout.rows[:_MOST_POINTS].tolist()
    if not rows:
        st.info("No row is finite at this step.")
        return
    values = (
        layout.norms[:_MOST_POINTS]
        if colour_by == "norm"
        else _as_numbers(column := [labels.columns[colour_by][row] for row in rows])
    )
    legend: Scale | list[tuple[str, Sequence[int]]]
    if values is not None:
        legend = Scale(float(values.min()), float(values.max()), log=bool(0 < 1000 * values.min() < values.max()))
        groups, palette = legend.levels(values), colours.table(legend.map).tolist()
    else:
        common = [value for value, _ in Counter(column).most_common(_MOST_GROUPS)]
        palette = [colours.rgb(colour) for colour in (*colours.SERIES[: len(common)], colours.HOLE)]
        groups = np.array([common.index(value) if value in common else len(common) for value in column])
        legend = list(zip([*(value[:16] for value in common), "other"], palette, strict=True))[: groups.max() + 1]
    place = {row: at for at, row in enumerate(rows)}
    corners = frame.points if len(frame.rows) else layout.points
    components.scatter(
        "embedding",
        name,
        layout.points[:_MOST_POINTS],
        [_visible(labels.names[row])[:40] for row in rows],
        groups,
        palette,
        legend,
        colour_by,
        [place[row] for row in dict.fromkeys(marked) if row in place],
        np.stack([corners.min(0), corners.max(0)]),
        lambda at: params.put(row=rows[at]),
    )


def _as_numbers(column: list[str]) -> Array | None:
    """A column of a few codes is better shown as groups."""
    try:
        values = np.array([float(value or 0) for value in column])
    except ValueError:
        return None
    return values if np.isfinite(values).all() and len(set(column)) > _MOST_GROUPS else None
