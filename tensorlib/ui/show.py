"""Puts any figure on a page, with its remarks and the ways to save it."""

from collections.abc import Callable, Sequence
from typing import Any

import streamlit as st

from tensorlib.export.report import Added
from tensorlib.figures import colours
from tensorlib.figures.kinds import (
    Cards,
    Column,
    Figure,
    HeatMap,
    Histogram,
    Lines,
    NamedValues,
    Passages,
    Scatter,
    Table,
    TileGrid,
    Title,
    remarks_of,
)
from tensorlib.figures.render import pictures, plain_text
from tensorlib.ui import canvases, controls, params
from tensorlib.ui.canvases import OnPick
from tensorlib.ui.markdown import sentence
from tensorlib.ui.view import current_view

MOST_ROWS = 2000
MOST_IN_REPORT = 20


def figure(
    shown: Figure,
    key: str,
    *,
    on_pick: OnPick = None,
    selected: object = None,
    size: int = 0,
    heading: str = "",
    hint: str = "",
    small: bool = False,
) -> None:
    """`on_pick` is given what the user picks, and `selected` is the same kind of thing.

    That is a range in a histogram, a name or a channel in a gallery, a name among named values, [row, column] in a
    heat map, a channel in a grid, and a position in cards, a scatter or a table.
    `size` is a height, or the side of a tile or a picture. A small figure leaves its remarks to the caller.
    """
    with st.container(key=f"{'small' if small else 'figure'}_{key}", gap="xxsmall"):
        remarks = draw(shown, key, on_pick, selected, size, heading)
        if small:
            save_menu(key, shown.title, lambda: shown)
            return
        with st.container(horizontal=True, wrap=False, horizontal_alignment="right"):
            if said := " ".join(filter(None, [*map(sentence, remarks), hint])):
                st.caption(said, width="stretch")
            save_menu(key, shown.title, lambda: shown)


def draw(
    shown: Figure, key: str, on_pick: OnPick = None, selected: object = None, size: int = 0, heading: str = ""
) -> Sequence[str]:
    """Gives the remarks that belong beside it."""
    match shown:
        case Histogram(style="gallery"):
            canvases.gallery(key, shown, selected, on_pick, large=bool(size))
        case Histogram(style="single") if not shown.parts[0].summary.counts.any():
            st.info(sentence(shown.remarks[0]))
            return shown.remarks[1:]
        case Histogram() | Lines() | NamedValues():
            return _chart(key, shown, selected, on_pick, size, heading)
        case HeatMap():
            canvases.heat_map(key, shown, on_pick, size)
        case TileGrid():
            canvases.tile_grid(key, shown, selected, on_pick, size)
        case Cards():
            canvases.cards(key, shown, selected, on_pick, size)
        case Passages():
            canvases.passages(key, shown, selected, on_pick)
        case Scatter():
            canvases.scatter(key, shown, on_pick)
        case Table():
            _table(key, shown, selected, on_pick, size or 560)
            return remarks_of(*shown.remarks, _rows_remark(shown))
    return shown.remarks


def save_menu(key: str, title: Title, build: Callable[[], Figure], label: str = "Save") -> None:
    """Nothing is built or drawn until the user asks for it."""
    with st.popover(label, type="tertiary", icon=":material/download:", key=f"save_{key}"), st.container(gap=None):
        how: dict[str, Any] = {"on_click": "ignore", "type": "tertiary"}
        picture, rows = f"{title.file_stem}.png", f"{title.file_stem}.csv"
        st.download_button(
            "Picture (PNG)",
            lambda: pictures.png_of(build()),
            picture,
            "image/png",
            f"png_{key}",
            icon=":material/image:",
            **how,
        )
        st.download_button(
            "Rows (CSV)",
            lambda: plain_text.as_csv(build().placed_rows()),
            rows,
            "text/csv",
            f"csv_{key}",
            icon=":material/table:",
            **how,
        )
        # One title may stand for several figures, such as two pages of channels.
        chosen, identity = in_report(), f"{title} {sorted(params.everything().items())}"
        is_in, selection = identity in chosen, current_view().selection

        def toggle() -> None:
            if chosen.pop(identity, None) is None:
                chosen[identity] = Added(build(), selection.run.corrections, selection.thresholds)

        st.button(
            "Take out of the report" if is_in else "Add to the report",
            f"report_{key}",
            help=f"The report is on Overview, and takes up to {MOST_IN_REPORT} figures.",
            on_click=toggle,
            disabled=not is_in and len(chosen) >= MOST_IN_REPORT,
            type="tertiary",
            icon=":material/description:",
        )


def in_report() -> dict[str, Added]:
    """The figures that this visitor has added to the open run's report."""
    by_run: dict[str, dict[str, Added]] = st.session_state.setdefault("in_report", {})
    return by_run.setdefault(current_view().location, {})


def _chart(
    key: str, shown: Histogram | Lines | NamedValues, selected: object, on_pick: OnPick, height: int, heading: str
) -> Sequence[str]:
    from tensorlib.figures.render import charts

    spec = charts.spec_of(shown, height)
    if heading:
        spec["title"] = {"text": heading, "fontSize": 13}
    if on_pick is None:
        st.vega_lite_chart(spec=spec, width="stretch")
        return charts.all_remarks(shown)
    widget = controls.widget_key(f"chart_{key}", selected, lambda held: not any(held.selection.values()))

    def picked() -> None:
        if selection := st.session_state[widget].selection.get(charts.PICK):
            on_pick(next(iter(selection.values())) if isinstance(shown, Histogram) else selection[0]["name"])

    st.vega_lite_chart(spec=spec, width="stretch", key=widget, on_select=picked)
    return charts.all_remarks(shown)


def _rows_remark(table: Table) -> str | None:
    return f"Showing the first {MOST_ROWS:,} rows. The CSV has all." if len(table.cells) > MOST_ROWS else None


def _table(key: str, table: Table, selected: object, on_pick: OnPick, most_height: int) -> None:
    cells, columns = table.cells[:MOST_ROWS], table.filled_columns
    data = {column.key: [row.get(column.key) for row in cells] for column in columns}
    how: dict[str, Any] = {}
    if on_pick:
        ticked = [selected] if isinstance(selected, int) and selected < len(cells) else []
        looks = data[columns[0].key] if columns else None
        widget = controls.widget_key(
            f"table_{key}", looks, lambda held: list(held.selection.rows) == ticked and not held.selection.cells
        )
        how = {
            "key": widget,
            "selection_mode": ["single-row", "single-cell"],
            "selection_default": {"selection": {"rows": ticked}},
        }
        how["on_select"] = lambda: on_pick(_picked_row(st.session_state[widget].selection))
    st.dataframe(
        data,
        column_config={column.key: _column_config(column, data[column.key]) for column in columns},
        hide_index=True,
        row_height=30,
        height=min(30 * len(cells) + 37, most_height),
        placeholder="",
        **how,
    )


def _picked_row(selection: Any) -> int | None:
    """A click on any of its cells picks a row, as its tick does."""
    return next(iter([*(cell[0] for cell in selection.cells), *selection.rows]), None)


def _column_config(column: Column, cells: Sequence[Any]) -> Any:
    config, label, hint = st.column_config, column.label or None, column.help or None
    number_formats = {"count": "localized", "number": "%.4g", "precise": "%.6f", "share": "%.3f", "percent": "%.1f%%"}
    match column.kind:
        case "text":
            # Streamlit sizes a column by its first rows, and would cut off a longer text further down.
            longest = max(len(label or column.key), *(len(str(cell or "")) for cell in cells))
            return config.TextColumn(label, help=hint, width=min(round(6.7 * longest) + 22, 520))
        case "flag":
            return config.CheckboxColumn(label)
        case "error" | "warning":
            texts = list(dict.fromkeys(text for cell in cells for text in cell or ()))
            return config.MultiselectColumn(label, options=texts, color="red" if column.kind == "error" else "orange")
        case "sparkline":
            return config.BarChartColumn(label, y_min=0, y_max=100, width=110, color=colours.BLUE)
        case "decibels":
            return config.ProgressColumn(label, format="%.1f", min_value=0, max_value=80, color=colours.BLUE, width=112)
    return config.NumberColumn(label, format=number_formats[column.kind], help=hint)
