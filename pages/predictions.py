"""Input, target and prediction, side by side."""

from tensorlib.ui.view import current_view, nothing_here, toolbar
from tensorlib.ui.views import predictions

view = current_view()
bar = toolbar()
with bar:
    chosen = predictions.choose_triplet(view)
    asked = predictions.choose_reading(view) if chosen else None

if chosen and asked:
    if found := predictions.scored_or_asked(view, *chosen, asked):
        with bar:
            look = predictions.choose_look(view, found.task)
        predictions.scores_and_samples(view, *chosen, found, look)
else:
    nothing_here(
        "No tensor here looks like a prediction.",
        "Choose one above, or save tensors named `input`, `target` and `prediction`, or give the recorder a `dataset`.",
    )
