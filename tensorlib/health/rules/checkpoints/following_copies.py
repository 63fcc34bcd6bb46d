"""Detects an average or a target network that doesn't follow the trained model."""

from tensorlib.core.text import at_line, number
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import LIKELY
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import warning
from tensorlib.health.rules.checkpoints.history import History, count_of, is_initial, lost_at, names_text

_LEAST_TARGET_USES, _LEAST_STALE_STEPS = 8, 1000
_LAGGING = 0.75  # An average that has this share of the way still to come is mostly the first weights.


def average_lags(evidence: Evidence, history: History) -> Measurement | None:
    progress = dict(evidence.training.noted(lambda facts: facts.copy_progress)).get(history[-1][0])
    last_uses = [event for step, event in history if step == history[-1][0] and event.use == "evaluated"]
    is_at_the_end = history[-1][0] == evidence.run.settings.get("last_step")
    if (
        progress is None
        or not is_at_the_end
        or progress.share <= 0
        or any(event.is_trained_model for event in last_uses)
    ):
        return None
    message = (
        f"The copy that is used{at_line(progress.source)} has come only {number(100 * progress.share, 2)}% of the way "
        "from the first weights to the trained ones."
    )
    advice = "If it is a moving average, update it at every step, with a decay that fits the length of the training."
    finding = warning("loss", history[-1][0], message, advice, basis=LIKELY, source=progress.source)
    return Measurement(1 - progress.share, finding, _LAGGING)


def stale_target_network(evidence: Evidence, history: History) -> Measurement | None:
    copies = [
        place
        for place, (_, event) in enumerate(history)
        if event.use == "evaluated" and not event.is_trained_model and any(group.is_trained for group in event.groups)
    ]
    if (
        not evidence.training.fits_action_values
        or len(copies) < _LEAST_TARGET_USES
        or len({history[place][1].digest for place in copies}) > 1
    ):
        return None
    if history[copies[-1]][0] < _LEAST_STALE_STEPS or not all(map(is_initial, history[copies[-1]][1].groups)):
        return None
    message = (
        f"The target network{at_line(history[copies[0]][1].source)} still has the weights from before training at "
        f"step {history[copies[-1]][0]:,}."
    )
    return lost_at(
        history, copies[0], 1, message, "Copy or average the trained weights into it every so often.", basis=LIKELY
    )


def without_statistics(history: History, place: int) -> Measurement | None:
    step, event = history[place]
    fresh = [
        group
        for group in event.groups
        if group.is_buffer and group.is_constant and any("running_" in name for name in group.names)
    ]
    has_statistics = any(
        group.is_buffer and not group.is_constant and any("running_" in name for name in group.names)
        for group in event.groups
    )
    has_learnt = any(not (group.is_buffer or group.is_constant or is_initial(group)) for group in event.groups)
    if (
        event.use != "evaluated"
        or event.is_trained_model
        or step < history[-1][0]
        or not fresh
        or has_statistics
        or not has_learnt
    ):
        return None
    message = (
        f"The copy that is evaluated{at_line(event.source)} has trained weights, and batch norm's statistics from "
        f"before training: {names_text(fresh)}."
    )
    return lost_at(
        history,
        place,
        count_of(fresh) / count_of(event.groups),
        message,
        "Copy or average the buffers too, or recompute them with update_bn.",
    )
