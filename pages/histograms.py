"""How a tensor's values are spread."""

import streamlit as st

from tensorlib.model import Role
from tensorlib.reduce.series import Axis
from tensorlib.ui import params
from tensorlib.ui.text import explaining
from tensorlib.ui.view import correct_guesses, current, describe, nothing_here, pick_tensor, toolbar
from tensorlib.ui.views import channels, histograms

view = current()
if not view.tensors:
    nothing_here("No tensor matches.")
    st.stop()

with toolbar():
    tensor = pick_tensor(view.tensors, Role.WEIGHT, Role.ACTIVATION)
    views = ["Values", "Over steps", "Channels", "Channels over steps", "Together"]
    shown = params.segments("View", "view", views, clears=["range", "channels_page"], label_visibility="collapsed")
    with st.popover("Display", icon=":material/tune:"):
        bins = params.slider("Bins", "bins", [16, 32, 50, 64, 128, 256, 512], 64)
        log = params.toggle("Log counts", "log")
        magnitudes = params.toggle(
            "Log magnitude axis",
            "magnitudes",
            clears=["range"],
            help="Marks the limits of float16, bfloat16 and float8.",
        )
        axis = Axis(bins, magnitudes, params.toggle("Include outliers in the range", "full", clears=["range"]))
        correct_guesses(tensor)
describe(tensor)

if shown == "Values":
    with st.container(), explaining():
        histograms.detail(tensor, axis, log)
    histograms.gallery(view, tensor, axis, log)
elif shown == "Over steps":
    histograms.over_steps(view, tensor, axis, log)
elif shown == "Channels":
    channels.by_channel(tensor, axis, log)
elif shown == "Channels over steps":
    channels.over_steps(view, tensor)
else:
    histograms.together(view, tensor, axis, log)
