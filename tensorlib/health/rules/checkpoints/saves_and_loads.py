"""Finds a save or a load that leaves weights out, or that comes to nothing."""

from tensorlib.core.text import at_line, plural
from tensorlib.health.finding import LIKELY
from tensorlib.health.measurement import MORE_THAN_HALF, Measurement
from tensorlib.health.rules.checkpoints.history import History, count_of, is_initial, lost_at, names_text

_NEW_HEAD = 0.3  # A new head or a resized embedding is a smaller share of a checkpoint's tensors than this.
_NEW_LAYERS = MORE_THAN_HALF  # A fine-tune initialises less than this share of them again on purpose.


def load_is_idle(history: History, place: int) -> Measurement | None:
    step, event = history[place]
    if not (event.shares_memory and step):
        return None
    message = (
        f"The state dict that is loaded{at_line(event.source)} is the model's own tensors, so the last weights stay "
        "in place."
    )
    return lost_at(history, place, 1, message, "Keep a snapshot with copy.deepcopy(model.state_dict()).")


def load_is_partial(history: History, place: int) -> Measurement | None:
    event = history[place][1]
    total = sum(group.count for group in event.groups if not group.is_constant)
    if event.use != "loaded" or event.left_out is None:
        return None
    # An adapter's or a backbone's checkpoint is loaded into a model whose other weights are already in place.
    message = (
        f"The load{at_line(event.source)} leaves {names_text([event.left_out])} as they were, though the checkpoint "
        "has unused tensors of their sizes."
    )
    return lost_at(
        history,
        place,
        event.left_out.count / max(total, event.left_out.count),
        message,
        "Its keys don't match the model's. Rename them, and load with strict=True.",
        _NEW_HEAD,
    )


def load_is_undone(history: History, place: int) -> Measurement | None:
    event = history[place][1]
    if event.use != "trained" or event.left_out is None or not place:
        return None
    load = history[place - 1][1]
    loaded = sum(group.count for group in load.groups if not (group.is_constant or group.is_buffer))
    share = event.left_out.count / max(loaded, event.left_out.count)
    message = (
        f"{event.left_out.count:,} of the {plural(loaded, 'weight')} loaded{at_line(load.source)} have other values "
        f"by the first step{at_line(event.source)}."
    )
    return lost_at(
        history, place - 1, share, message, "Initialise only the new layers, or load after initialising.", _NEW_LAYERS
    )


def saves_the_first_weights(history: History, place: int) -> Measurement | None:
    step, event = history[place]
    learnt = [group for group in event.groups if group.is_trained and not group.is_constant]
    is_last = step > 0 and all(later.use == "evaluated" for _, later in history[place + 1 :])
    if (
        event.use != "saved"
        or not (is_last and learnt and all(map(is_initial, learnt)))
        or history[place - 1][1].use != "loaded"
    ):
        return None
    message = (
        f"The weights that are loaded{at_line(history[place - 1][1].source)} and then saved are those from before "
        "training."
    )
    return lost_at(
        history,
        place - 1,
        1,
        message,
        "Check that the best score starts at the worst value, so that the snapshot is ever replaced.",
    )


def save_is_partial(history: History, place: int) -> Measurement | None:
    step, event = history[place]
    saves = [other for at, other in history if other.use == "saved" and at >= step]
    if event.use != "saved" or event.left_out is None or saves != [event]:
        return None
    # People keep an encoder without its head on purpose, but an adapter is meant to be all that was trained.
    message = f"The save{at_line(event.source)} lacks {names_text([event.left_out])}, which were trained."
    advice = "Save every parameter that is trained: with PEFT, name its module in modules_to_save."
    share = event.left_out.count / (
        event.left_out.count + count_of([group for group in event.groups if group.is_trained])
    )
    severity = "warning" if "Peft" in event.model else "note"
    return lost_at(history, place, share, message, advice, basis=LIKELY, severity=severity)
