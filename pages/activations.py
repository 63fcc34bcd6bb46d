"""A tensor's channels as pictures."""

import streamlit as st

from tensorlib.imaging.tiles import ORDERS
from tensorlib.model import Role
from tensorlib.ui import params
from tensorlib.ui.view import correct_guesses, current, nothing_here, pick_tensor, toolbar
from tensorlib.ui.views import grids

view = current()
tensors = [tensor for tensor in view.tensors if tensor.has_values]
if not tensors:
    nothing_here("No matching tensor was saved with its values.")
    st.stop()
layers = [
    tensor for tensor in tensors if tensor.role is Role.ACTIVATION and tensor.shape and "_input_" not in tensor.name
]
layers = layers or [tensor for tensor in tensors if len(tensor.shape) > 1]

with toolbar():
    chooser, samples = (
        st.container(width="content"),
        st.container(width="content", horizontal=True, vertical_alignment="bottom"),
    )
    network = (
        bool(layers)
        and params.segments("View", "view", ["Tensor", "Whole network"], label_visibility="collapsed") != "Tensor"
    )
    with chooser:
        tensor = layers[0] if network else pick_tensor(tensors, Role.ACTIVATION, Role.WEIGHT)
    with st.popover("Display", icon=":material/tune:"):
        scaling = params.segments("Colour scale", "scale", ["Per tensor", "Per channel", "Fixed over steps"])
        order = params.segments("Channels sorted by", "order", ["index", *ORDERS], clears=["channels_page"])
    if not network:
        with st.popover("Axes", icon=":material/swap_horiz:"):
            axes, at = grids.axes_control(tensor)
            correct_guesses(tensor)
    batch = 0 if network else axes.batch
    with samples:
        sample = grids.sample_control(
            1 if batch is None else tensor.shape[batch], "Input channel" if tensor.is_parameter_shaped else "Sample"
        )
    grids.play_control(view)

if network:
    grids.whole_network(view, layers, sample, order, scaling)
else:
    grids.one_tensor(view, tensor, axes, at, sample, order, scaling)
grids.play_on(view)
