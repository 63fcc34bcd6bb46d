"""Choosing a file of labels: one beside the run, or one dropped in."""

from collections.abc import Callable

import streamlit as st

from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.sources import labels
from tensorlib.sources.labels import Labels
from tensorlib.ui import cached, controls


def choose(
    title: str, key: str, run: Run, tensor: Tensor | None, rows: int | None, found: Callable[[], Labels | None]
) -> Callable[[], Labels | None]:
    """Draws the controls. The result reads the labels, so that an error shows where they are used."""
    choice = controls.select(title, key, ["automatic", "none", *cached.get(labels.beside, run, tensor)])
    dropped = st.file_uploader(
        "Or drop one: a label on each line, TSV, or JSON", key=f"dropped_{key}", max_upload_size=labels.MOST_BYTES >> 20
    )

    def read() -> Labels | None:
        if dropped:
            return labels.parse(dropped.name, dropped.getvalue(), rows)
        if choice == "none":
            return None
        return found() if choice == "automatic" else cached.get(labels.of_run, run, choice, rows)

    return read
