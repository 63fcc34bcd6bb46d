"""Figures that the browser draws itself, so that hovering costs no round trip. Their code is in web/."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import streamlit as st

from tensorlib.imaging import colours
from tensorlib.imaging.colours import Scale
from tensorlib.imaging.tiles import Tiles, paint
from tensorlib.model import Array, Summary
from tensorlib.predictions.panels import Card
from tensorlib.reduce.distribution import Bars
from tensorlib.text import file_name, non_finite_line, number

WEB = Path(__file__).parent / "web"
OnPick = Callable[[Any], None] | None


@cache
def _source(name: str) -> str:
    return (WEB / name).read_text("utf-8")


def _mount(kind: str, key: str, data: Mapping[str, Any], on_pick: OnPick) -> None:
    def picked() -> None:
        if on_pick and (pick := st.session_state[key].get("pick")):
            on_pick(pick["value"])

    component = st.components.v2.component(
        f"loupe_{kind}", js=_source("common.js") + _source(f"{kind}.js"), css=_source("figures.css")
    )
    # As bytes, since Streamlit would import pandas to look through a dict.
    content = json.dumps({**data, "pickable": on_pick is not None}, separators=(",", ":")).encode()
    component(key=key, data=content, on_pick_change=picked)


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _floats(values: Array) -> str:
    with np.errstate(over="ignore"):
        return _encoded(values.astype("<f4").tobytes())


def _legend(scale: Scale | None, values: Array) -> dict[str, Any]:
    special = (
        ("NaN", np.isnan(values), colours.NAN),
        ("+inf", values == np.inf, colours.POSITIVE_INFINITY),
        ("−inf", values == -np.inf, colours.NEGATIVE_INFINITY),
    )
    legend: dict[str, Any] = {"special": [(name, colour) for name, where, colour in special if where.any()]}
    if scale:
        finite = values[np.isfinite(values)]
        low = ("≤ " if np.any(finite < scale.low) else "") + number(scale.low, 3)
        high = (
            ("≥ " if np.any(finite > scale.high) else "") + number(scale.high, 3) + (", log scale" if scale.log else "")
        )
        legend |= {"low": low, "high": high, "stops": colours.table(scale.map)[::8].tolist()}
    return legend


def tiles(
    key: str,
    name: str,
    page: Tiles,
    scale: Scale | None,
    dead: Sequence[int] = (),
    selected: int | None = None,
    on_pick: OnPick = None,
    tile_size: int = 0,
) -> None:
    """A click picks a channel."""
    if not page.values.size:
        st.caption("This tensor is empty.")
        return
    pixels = paint(page, scale)
    data = {
        "file": file_name(name),
        "png": _encoded(colours.png(pixels.reshape(-1, *pixels.shape[2:]))),
        "values": _floats(page.values),
        "shape": page.values.shape,
        "channels": page.channels,
        "dead": sorted(set(dead) & set(page.channels)),
        "selected": selected,
        "pool": page.pool,
        "wrapped": page.wrapped,
        "tileSize": tile_size,
        "legend": _legend(scale if page.values.ndim == 3 else None, page.values),
    }
    _mount("tiles", key, data, on_pick)


def heat_map(
    key: str,
    title: str,
    values: Array,
    scale: Scale,
    rows: tuple[str, Sequence[object]],
    columns: tuple[str, Sequence[object]],
    absent: Array | None = None,
    on_pick: OnPick = None,
    write_values: bool = False,
    height: int = 0,
    flagged: Sequence[int] = (),
) -> None:
    """Rows and columns are each a title and labels. A click picks [row, column]."""
    opaque = np.full(values.shape, 255, np.uint8) if absent is None else np.where(absent, 0, 255).astype(np.uint8)
    data = {
        "file": file_name(title),
        "title": title,
        "png": _encoded(colours.png(np.dstack([scale.paint(values), opaque]))),
        "values": _floats(values),
        "rowTitle": rows[0],
        "rows": list(map(str, rows[1])),
        "columnTitle": columns[0],
        "columns": list(map(str, columns[1])),
        "writeValues": write_values,
        "height": height,
        "flagged": list(flagged),
        "legend": _legend(scale, values[opaque > 0]),
    }
    _mount("heatmap", key, data, on_pick)


def gallery(
    key: str,
    items: Sequence[tuple[object, str, Summary, Bars]],
    log: bool,
    selected: object,
    on_pick: OnPick,
    magnitudes: bool = False,
    large: bool = False,
) -> None:
    """Small histograms, each with what a click picks, a title, its summary and its bars."""
    cards = [
        {
            "id": id,
            "title": title,
            "counts": bars.counts.tolist(),
            "ends": [number(float(10**edge if magnitudes else edge), 3) for edge in bars.edges[[0, -1]]]
            if bars.counts.any()
            else ["", ""],
            "outside": [bars.below, bars.above],
            "figures": [[key, number(getattr(summary, key), 3)] for key in ("min", "max", "mean", "std")],
            "alert": non_finite_line(summary),
        }
        for id, title, summary, bars in items
    ]
    _mount("gallery", key, {"cards": cards, "log": log, "large": large, "selected": selected}, on_pick)


def cards(
    key: str,
    items: Sequence[Card],
    titles: Sequence[str],
    side: int,
    selected: int | None = None,
    on_pick: OnPick = None,
    legend: Sequence[tuple[str, Sequence[int]]] = (),
    scale: Scale | None = None,
) -> None:
    """A click picks the card's position."""
    described = [
        {
            "title": title,
            "panels": [(name, _encoded(colours.png(pixels))) for name, pixels in card.panels.items()],
            "caption": card.caption,
            "top": card.top,
            "right": card.right,
        }
        for card, title in zip(items, titles, strict=True)
    ]
    data = {
        "cards": described,
        "side": side,
        "selected": selected,
        "classes": legend,
        "legend": _legend(scale, np.zeros(0)),
    }
    _mount("cards", key, data, on_pick)


def scatter(
    key: str,
    name: str,
    points: Array,
    labels: Sequence[str],
    groups: Array,
    palette: Sequence[Sequence[int]],
    legend: Scale | Sequence[tuple[str, Sequence[int]]],
    coloured_by: str,
    marked: Sequence[int],
    frame: Array,
    on_pick: OnPick,
) -> None:
    """`groups` index the palette, `marked` the points, and `frame` holds the view's corners. A click picks a point."""
    data = {
        "file": file_name(name),
        "points": _floats((points - frame[0]) / np.where(frame[1] > frame[0], frame[1] - frame[0], 1)),
        "labels": labels,
        "groups": _encoded(groups.astype(np.uint8).tobytes()),
        "palette": palette,
        "marked": marked,
        "colouredBy": coloured_by,
        "legend": _legend(legend, np.zeros(0))
        if isinstance(legend, Scale)
        else {"special": [(name, f"rgb{tuple(c)}") for name, c in legend]},
    }
    _mount("scatter", key, data, on_pick)
