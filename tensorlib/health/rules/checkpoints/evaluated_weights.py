"""Traces the weights of a model that is evaluated back to where they came from."""

from tensorlib.core.text import at_line
from tensorlib.health.finding import LIKELY
from tensorlib.health.measurement import Measurement
from tensorlib.health.rules.checkpoints.history import History, count_of, is_initial, is_learnt, lost_at, names_text


def _moving(history: History) -> set[str]:
    """Return the names of trainable parameters that training has left as they were, as far as they are listed."""
    latest = next(
        (event for _, event in reversed(history) if event.is_trained_model and event.use in ("saved", "evaluated")),
        None,
    )
    return {name for group in (latest.groups if latest else ()) if is_initial(group) for name in group.names}


def partly_untrained(history: History, place: int) -> Measurement | None:
    event = history[place][1]
    if event.use != "evaluated" or not place or history[place - 1][1].use != "loaded":
        return None
    unmoved, trained = _moving(history[: place - 1]), [group for group in event.groups if group.is_trained]
    lost = [group for group in trained if not is_learnt(group) and not unmoved.issuperset(group.names)]
    if not any(map(is_learnt, trained)):
        return None
    if not lost:
        return _frozen_part_differs(history, place)
    save = next(
        (earlier for _, earlier in reversed(history[:place]) if earlier.use == "saved" and earlier.left_out), None
    )
    reason = f" The save{at_line(save.source)} lacks them." if save else ""
    message = (
        f"The model that is evaluated{at_line(event.source)} has the trained weights, except for "
        f"{names_text(lost)}.{reason}"
    )
    advice = (
        "Save every parameter that is trained: with PEFT, name its module in modules_to_save."
        if save
        else "Load the whole checkpoint, with strict=True."
    )
    return lost_at(history, place, count_of(lost) / count_of(trained), message, advice)


def _frozen_part_differs(history: History, place: int) -> Measurement | None:
    event = history[place][1]
    frozen = [group for group in event.groups if not (group.is_trained or group.is_constant or group.is_buffer)]
    new = [group for group in frozen if not (is_initial(group) or is_learnt(group))]
    # PEFT keeps the layer that it has replaced, and no longer uses it.
    new = [group for group in new if not all(".original_module." in name for name in group.names)]
    if not new or event.is_trained_model:
        return None
    message = (
        f"The model that is evaluated{at_line(event.source)} has the trained weights, beside other frozen ones than "
        f"they were trained with: {names_text(new)}."
    )
    advice = "Load the same base model. A layer that its checkpoint lacks is random each time, so save that one too."
    # A base model may be quantised or converted on purpose, and then all of it is new.
    share = count_of(new) / count_of(frozen)
    return lost_at(history, place, share, message, advice, basis=LIKELY, severity="warning" if share < 1 else "note")


def adapter_is_applied_twice(history: History, place: int) -> Measurement | None:
    """Frozen weights change only by a merge, so a base that was saved after training already holds the adapter."""
    event = history[place][1]
    learnt = [group for group in event.groups if is_learnt(group) and not (group.is_buffer or group.is_constant)]
    at_the_start = [group.origin for _, other in history if other.use == "trained" for group in other.groups]
    learnt = [group for group in learnt if group.origin not in at_the_start]
    merged = [group for group in learnt if not group.is_trained and any(".base_layer." in name for name in group.names)]
    has_adapter = any(group.is_trained and any(".lora_" in name for name in group.names) for group in learnt)
    if event.use != "evaluated" or event.is_trained_model or not (merged and has_adapter):
        return None
    message = (
        f"The model that is evaluated{at_line(event.source)} has the trained adapter on top of weights that it was "
        f"already merged into: {names_text(merged)}."
    )
    return lost_at(
        history,
        place,
        count_of(merged) / count_of(event.groups),
        message,
        "Load the merged model alone, or the adapter onto the original base.",
    )


def wholly_untrained(history: History, place: int) -> Measurement | None:
    step, event = history[place]
    earlier = [other for _, other in history[:place]]
    saves = [at for at, other in enumerate(earlier) if other.use == "saved"]
    if (
        event.use != "evaluated"
        or not step
        or step < history[-1][0]
        or not (saves or (earlier[-1:] and earlier[-1].use == "loaded"))
    ):
        return None
    # A baseline is evaluated beside the trained model, and a reference model all through training.
    later = [other for _, other in history[saves[-1] + 1 if saves else place :] if other.use == "evaluated"]
    is_usual = any(
        other.use == "evaluated" and other.digest == event.digest and at < step for at, other in history[:place]
    )
    parameters = [group for group in event.groups if not (group.is_buffer or group.is_constant)]
    # What an earlier training of the script has learnt is this one's start.
    start = [group.origin for group in next((other.groups for other in earlier if other.use == "trained"), ())]
    is_a_baseline = any(
        (is_learnt(group) and group.origin not in start) or (other.is_trained_model and other is not event)
        for other in later
        for group in other.groups
    )
    # Nobody takes for a baseline what they have just saved, or ends on a model that has never had any weights.
    folder = (earlier[-1].file or "").rpartition("/")[2]
    is_from_the_save = any(folder in (earlier[at].file or "").split("/") for at in saves if folder)
    is_last_and_blank = place == len(history) - 1 and all(group.origin is None for group in parameters)
    if is_usual or (is_a_baseline and not (is_last_and_blank or (is_from_the_save and earlier[-1].use == "loaded"))):
        return None
    if parameters and all(map(is_initial, parameters)):
        message = f"The model that is evaluated{at_line(event.source)} has the weights from before training."
        return lost_at(
            history, place, 1, message, "Check which checkpoint is loaded, and which model was saved into it."
        )
    is_ours = any(group.is_trained for group in parameters) and not event.is_trained_model
    if (
        saves
        and is_ours
        and all(
            is_initial(group) or group.origin in start or group.origin is None or group.origin.use == "loaded"
            for group in parameters
        )
    ):
        message = (
            f"The model that is evaluated{at_line(event.source)} has none of the trained weights that were "
            f"saved{at_line(earlier[saves[-1]].source)}."
        )
        return lost_at(history, place, 1, message, "Load the checkpoint into it, with strict=True.", basis=LIKELY)
    return None
