"""Input, target and prediction, side by side."""

from tensorlib.ui.view import current_view, nothing_here, toolbar
from tensorlib.ui.views import predictions

view = current_view()
with toolbar():
    chosen = predictions.choose_triplet(view)
    look = predictions.choose_look(view, chosen[0].task) if chosen else None

if chosen and look:
    predictions.scores_and_samples(view, *chosen, look)
else:
    nothing_here(
        "No tensor here looks like a prediction.",
        "Choose one above, or save tensors named `input`, `target` and `prediction`, or give the recorder a `dataset`.",
    )
