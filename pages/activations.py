"""A tensor's channels as pictures."""

from tensorlib.ui.view import current_view, nothing_here
from tensorlib.ui.views import grids

view = current_view()
if tensors := [tensor for tensor in view.tensors if tensor.has_values]:
    grids.toolbar_and_figures(view, tensors)
else:
    nothing_here("No matching tensor was saved with its values.")
