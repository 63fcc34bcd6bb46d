"""A matrix's rows as points, with their labels and neighbours."""

import streamlit as st

from tensorlib import embeddings
from tensorlib.ui import cached, params
from tensorlib.ui.text import code
from tensorlib.ui.view import current, describe, nothing_here, pick_tensor, toolbar
from tensorlib.ui.views import embeddings as sections
from tensorlib.ui.views import labels

view = current()
matrices = embeddings.candidates(view.tensors)
if not matrices:
    nothing_here("There is no matrix here.", "This page shows any tensor of rank 2 whose rows are items.")
    st.stop()

with toolbar():
    tensor = pick_tensor(matrices, label="Matrix")
    query = params.text("Search", "search", clears=["row"], width=200, icon=":material/search:", placeholder="A label")
    method = params.segments("Map", "map", ["PCA", "t-SNE"], label_visibility="collapsed")
    display = st.popover("Labels and colour", icon=":material/tune:")
with display:
    read = labels.choose(
        "Vocabulary",
        "vocabulary",
        view.run,
        tensor,
        tensor.shape[0],
        lambda: cached.get(embeddings.found_labels, view.run, tensor),
    )
names = embeddings.row_labels(tensor, read())
with display:
    colour_by = params.select("Colour by", "colour", ["norm", *names.columns])

describe(tensor, f"labels from {code(names.file)}" if names.file else "no vocabulary, so rows are numbered")
sections.show(view, tensor, names, method, colour_by, query)
