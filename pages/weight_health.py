"""How each layer's weights are doing."""

import streamlit as st

from tensorlib.health.layers import weights_among
from tensorlib.ui import params
from tensorlib.ui.view import current, nothing_here
from tensorlib.ui.views import weights

view = current()
tensors = weights_among(view.tensors)
if not tensors:
    nothing_here("No tensor here looks like a weight.", "On the overview, tick a tensor's row to say that it is one.")
    st.stop()

shown = params.segments(
    "View", "view", ["Layers", "Over steps", "Low precision", "Singular values"], label_visibility="collapsed"
)
if shown == "Layers":
    weights.tree(tensors)
elif shown == "Over steps":
    weights.trends(view)
elif shown == "Low precision":
    weights.low_precision(tensors)
else:
    weights.singular_values(tensors)
