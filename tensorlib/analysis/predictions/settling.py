"""Works out how a prediction and its target are meant, says what it assumed, and asks where nothing decides."""

import math
import re
from dataclasses import replace

import numpy as np

from tensorlib.analysis.predictions import class_labels, forms
from tensorlib.analysis.predictions.ends_as_arrays import Samples, traits_of
from tensorlib.analysis.predictions.forms import Answers, Asked, answered
from tensorlib.core.data import is_integer
from tensorlib.core.errors import TensorlibError, UndecidedError
from tensorlib.core.meaning import TASKS
from tensorlib.core.run import Run
from tensorlib.core.text import listing, number
from tensorlib.semantics.arrangements import Traits, fitting
from tensorlib.semantics.ends import End
from tensorlib.semantics.task import guess_tasks

_EXPECTED = {
    "classification": "scores (N, classes) or ids (N,), and ids or one-hot rows for the same N",
    "segmentation": "scores (N, classes, H, W) or (N, H, W, classes) or ids (N, H, W), and ids of the same N",
    "depth": "two sets of maps (N, H, W), with or without an axis of one channel",
    "image": "two sets of pictures of one size, channels first or last",
    "multilabel": "scores (N, classes), and zeros and ones of the same shape",
    "regression": "two tensors of one shape",
    "tokens": "scores (N, tokens, classes) or ids (N, tokens), and ids (N, tokens)",
}
_PROBE = 2**24  # Values.


def settle(run: Run, prediction: End, target: End | None, given: End | None, asked: Asked) -> Answers:
    if asked.task not in (None, *TASKS):
        raise TensorlibError(f"There is no task {asked.task!r}. Choose from {listing(TASKS)}.")
    _check_files(prediction, target)
    ours, theirs = traits_of(prediction), traits_of(target) if target else None
    tasks = [asked.task] if asked.task else guess_tasks(ours, theirs, given, run.settings.get("task"))
    if len(tasks) > 1:
        raise UndecidedError(
            f"The task of {prediction.name} could be {' or '.join(tasks)}, which are scored differently.",
            "task",
            {task: task for task in tasks},
        )
    lies = fitting(tasks[0], ours, theirs)
    if lies is None:
        against = "no target" if target is None else f"a target of shape {target.shape}"
        hint = (
            " Its target has several classes to a row: that is multilabel."
            if fitting("multilabel", ours, theirs) and theirs
            else ""
        )
        raise TensorlibError(
            f"A prediction of shape {prediction.shape} and {against} don't fit {tasks[0]}, which takes "
            f"{_EXPECTED[tasks[0]]}.{hint} Choose other tensors or another task, or correct their axes."
        )
    wanted = Samples(target, lies[1]) if target and lies[1] else None
    answers = Answers(tasks[0], Samples(prediction, lies[0]), wanted, replace(asked, task=tasks[0]))
    if answers.task in ("depth", "image", "regression"):
        answers = answered(answers, ignore=None)
        return _with_units(answers, ours, theirs) if answers.task == "depth" and theirs else answers
    answers = class_labels.settle(run, _with_threshold(answers, ours, theirs), ours, theirs)
    if lies[1] and lies[0].space != lies[1].space:
        answers = answered(answers, "The scores are smaller than the target, and are enlarged bilinearly.")
    return _with_shift(answers, given) if answers.task == "tokens" and theirs else answers


def _check_files(prediction: End, target: End | None) -> None:
    if not (target and prediction.is_a_folder and target.is_a_folder):
        return
    ours, theirs = ({_number_of(t.name): t.name for t in end.tensors} for end in (prediction, target))
    if lone := [
        name for own, other in ((ours, theirs), (theirs, ours)) for key, name in own.items() if key not in other
    ]:
        raise TensorlibError(f"These samples have no partner: {listing(lone, 4)}. Give both folders the same samples.")
    if list(ours) != list(theirs):
        raise TensorlibError(f"{prediction.name} and {target.name} sort differently. Give a sample's files one name.")


def _number_of(name: str) -> tuple[str, ...]:
    return tuple(digits.lstrip("0") for digits in re.findall("[0-9]+", name.rpartition("/")[2]))


def _with_threshold(answers: Answers, ours: Traits, theirs: Traits | None) -> Answers:
    """Where there is one score for each class, rather than several that compete."""
    if answers.prediction.lie.width and answers.task != "multilabel":
        return answers
    name, words, kind = ours.end.name, set(ours.end.words), answers.asked.scores
    is_a_soft_mask = bool(theirs and theirs.is_binary and ours.labels and len(ours.labels) > 16)
    if is_a_soft_mask and ours.end.first.dtype == "uint8" and ours.high > 127:
        return answered(replace(answers, threshold=127.5), f"{name} is taken for probabilities times 255.")
    if ours.are_ids and not (
        kind == "logits" or (words & {"logit", "logits"} and "float" in ours.end.first.dtype and ours.high > 1)
    ):
        return replace(answers, threshold=0.5) if answers.task == "multilabel" else answers
    reason = ""
    size, spans = math.prod(ours.shape), ours.low < 0.5 < ours.high and ours.high - ours.low > 0.5
    if kind is None and (ours.low < 0 or ours.high > 1):
        kind = "logits"
    elif kind is None and words & {"logit", "logits"}:
        # Many logits that all lie between 0 and 1, and reach both, are unlikely ones.
        kind, reason = None if spans and size >= 100 and ours.low < 0.05 else "logits", "by its name"
    elif kind is None and any(word.startswith(("prob", "sigmoid")) for word in words):
        kind = "probabilities"
    elif kind is None and ((spans and size >= 16) or ours.low > 0.5):
        kind, reason = "probabilities", "since all of it lies between 0 and 1"
    if kind is None:
        raise UndecidedError(
            f"All of {name} lies between 0 and 1. Logits mean yes above 0, and probabilities above 0.5.",
            "scores",
            {"logits": "logits", "probabilities": "probabilities"},
        )
    said = f"{name} is taken for {kind}, {reason}." if reason else ""
    return answered(replace(answers, threshold=0.0 if kind == "logits" else 0.5), said, scores=kind)


def _with_units(answers: Answers, ours: Traits, theirs: Traits) -> Answers:
    """Sensors save whole millimetres, and models give metres."""
    is_whole = [is_integer(one.end.first.dtype) for one in (ours, theirs)]
    scale = answers.asked.depth_scale
    predicted, wanted = answers.maps(next(answers.prediction.stretches()))
    assert wanted is not None
    known = (predicted > 0) & (wanted > 0) & np.isfinite(predicted) & np.isfinite(wanted)
    ratio = float(np.median(wanted[known] / predicted[known])) if known.any() else 1.0
    side = is_whole.index(True) if sum(is_whole) == 1 else int(ratio >= 1)
    ratio, name = ratio if side else 1 / ratio, (ours, theirs)[side].end.name
    if scale is None and ratio < (20 if is_whole[side] else 500):
        return answers
    if scale is None and not (is_whole[side] and 600 < ratio < 1600):
        raise UndecidedError(
            f"{name} is about {number(ratio, 2)} times the other, so it may be in other units.",
            "depth_scale",
            {"1000": "millimetres", "256": "1/256 of a metre", "5000": "1/5000 of a metre", "1": "the same units"},
        )
    said = (
        "" if scale == 1 else f"{name} is divided by {number(scale)}." if scale else f"{name} is taken for millimetres."
    )
    units = (1.0, scale or 1000.0) if side else (scale or 1000.0, 1.0)
    return answered(replace(answers, units=units), said, depth_scale=scale or 1000.0)


def _with_shift(answers: Answers, given: End | None) -> Answers:
    shift = answers.asked.shift
    if shift is None:
        found = {_shift_by_input(answers, given), _shift_by_scores(answers)} - {None}
        shift = found.pop() if len(found) == 1 else None
    if shift is None:
        raise UndecidedError(
            "Nothing says whether the labels are to be shifted, as a causal language model shifts its own.",
            "shift",
            {"1": "each place predicts the next label", "0": "each place predicts its own label"},
        )
    said = "Labels are shifted: each place predicts the next." if shift else "Each place predicts its own label."
    return answered(answers, said, shift=shift)


def _shift_by_input(answers: Answers, given: End | None) -> int | None:
    assert answers.target
    if (
        given is None
        or given.is_a_folder
        or given.shape != answers.target.end.shape
        or not is_integer(given.first.dtype)
    ):
        return None
    tokens, labels = Samples(given, answers.target.lie).whole(), answers.wanted_classes(answers.target.whole())
    return int(np.all(tokens[labels >= 0] == labels[labels >= 0]))


def _shift_by_scores(answers: Answers) -> int | None:
    """The one under which the model does clearly better."""
    assert answers.target
    labels = answers.wanted_classes(answers.target.whole())
    options, gains, done = [forms.shifted(labels, shift).ravel() for shift in (0, 1)], [], 0
    for rows in answers.prediction.rows():
        own, next_one = (option[done : done + len(rows)] for option in options)
        if answers.prediction.lie.width:
            chances, places = forms.log_chances(rows).clip(-50), np.arange(len(rows))
            gain = chances[places, next_one] - chances[places, own]
        else:
            predicted = answers.predicted_classes(rows[:, 0])
            gain = 1.0 * (predicted == next_one) - (predicted == own)
        gains.append(gain[(own >= 0) & (next_one >= 0) & np.isfinite(gain)])
        done += len(rows)
        if done * rows.shape[1] > _PROBE and sum(map(len, gains)) > 200:
            break
    gain = np.concatenate(gains)
    if len(gain) < 0.5 * np.sum(options[0][:done] >= 0):  # Scattered labels are those of masked tokens.
        return 0
    is_clear = len(gain) > 1 and abs(gain.mean()) > 4 * gain.std() / math.sqrt(len(gain))
    return int(gain.mean() > 0) if is_clear else None
