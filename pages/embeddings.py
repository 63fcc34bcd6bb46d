"""A matrix's rows as points, with their labels and neighbours."""

import streamlit as st

from tensorlib.analysis.embeddings import matrices, vocabulary
from tensorlib.ui import cached, controls, params
from tensorlib.ui.markdown import code
from tensorlib.ui.view import current_view, describe, nothing_here, pick_tensor, toolbar
from tensorlib.ui.views import embeddings as sections
from tensorlib.ui.views import label_files

view = current_view()
candidates = matrices.candidates(view.tensors)
if not candidates:
    nothing_here("There is no matrix here.", "This page shows any tensor of rank 2 whose rows are items.")
    st.stop()

with toolbar():
    embeddings = [tensor.name for tensor in candidates if matrices.is_an_embedding(tensor)]
    passed_over = bool(params.get("carried") and embeddings) and params.get("tensor") not in embeddings
    chosen = pick_tensor(candidates, label="Matrix", passed_over=passed_over)
    tensor = matrices.with_items_in_rows(chosen)
    query = controls.text(
        "Search", "search", clears=["row"], width=200, icon=":material/search:", placeholder="A word or a label"
    )
    method = controls.segments("Map", "map", ["PCA", "t-SNE"], clears=["zoom"], label_visibility="collapsed")
    display = st.popover("Labels and colour", icon=":material/tune:")
with display:
    read = label_files.choose(
        "Vocabulary",
        "vocabulary",
        view.run,
        tensor,
        tensor.shape[0],
        lambda: cached.get(vocabulary.found_labels, view.run, tensor),
    )
names = vocabulary.row_labels(tensor, read())
with display:
    colour_by = controls.select("Colour by", "colour", ["norm", *names.columns])

describe(chosen, f"labels from {code(names.file)}" if names.file else "no vocabulary, so rows are numbered")
sections.map_and_neighbours(view, chosen, names, method, colour_by, query)
