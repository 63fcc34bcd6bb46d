"""Tables on a page."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import streamlit as st

from tensorlib.export.tables import as_csv
from tensorlib.text import file_name

MOST_ROWS = 2000


def figure(label: str | None = None, **how: Any) -> Any:
    return st.column_config.NumberColumn(label, format="%.4g", **how)


def count(label: str | None = None, **how: Any) -> Any:
    return st.column_config.NumberColumn(label, format="localized", **how)


class Badges(NamedTuple):
    """A column whose cells are lists of texts that should catch the eye."""

    label: str
    colour: Literal["red", "orange"]

    def column(self, cells: Sequence[Any]) -> Any:
        texts = list(dict.fromkeys(text for cell in cells for text in cell or ()))
        return st.column_config.MultiselectColumn(self.label, options=texts, color=self.colour)


def show(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, Any], most_height: int = 560, **how: Any) -> Any:
    """Columns that are empty throughout are left out."""
    used = [key for key in columns if any(row.get(key) not in (None, "") for row in rows)]
    height = min(30 * len(rows) + 37, most_height)
    data = {key: [row.get(key) for row in rows] for key in used}
    config = {key: own.column(data.get(key, [])) if isinstance(own, Badges) else own for key, own in columns.items()}
    return st.dataframe(
        data, column_config=config, hide_index=True, row_height=30, height=height, placeholder="", **how
    )


def download(
    name: str, rows: Sequence[Mapping[str, Any]] | Callable[[], Iterable[Mapping[str, Any]]], label: str = "CSV"
) -> None:
    """Unlike the table's own button, it keeps a name such as =1+1 from becoming a formula."""
    st.download_button(
        label,
        lambda: as_csv(rows() if callable(rows) else rows),
        f"{file_name(name)}.csv",
        "text/csv",
        key=f"csv_{name}",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )
