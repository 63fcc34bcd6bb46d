"""Compares the score of a checkpoint that is loaded with the trained model's."""

import math
from itertools import product
from typing import NamedTuple

from tensorlib.analysis.samples import review
from tensorlib.core.facts import Evaluation
from tensorlib.core.text import at_line, number
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import LIKELY
from tensorlib.health.measurement import Measurement
from tensorlib.health.rules.checkpoints.history import History, is_learnt, lost_at

_LOST_ACCURACY, _EXCESS_LOSS = 0.3, 1 / 3  # These are shares of the higher of two scores.
_LEAST_EVALUATIONS, _STANDARD_ERRORS, _LEAST_GAP = 3, 3, 0.05


class _Gap(NamedTuple):
    share: float
    least: float
    text: str


def scores_around_a_load(evidence: Evidence, history: History) -> tuple[int, Evaluation, Evaluation] | None:
    """Return the place of a load, with the trained model's score and the loaded copy's on the same samples."""
    tests = [test for test in evidence.samples.evaluated if test.last.accuracy is not None]
    for trained, loaded in product(tests, tests):
        step, ours = next((pair for pair in reversed(trained.rounds) if pair[1].model == "trained"), (0, None))
        at, theirs = loaded.rounds[-1]
        places = [place for place, (when, event) in enumerate(history) if event.use == "loaded" and when >= step > 0]
        if ours is None or theirs.model != "copy" or at < step or not places or ours.samples != theirs.samples:
            continue
        if len(review.copies_across(loaded.split, trained.split).rows) == len(loaded.split):
            return places[-1], ours, theirs
    return None


def is_not_the_best(evidence: Evidence, history: History) -> Measurement | None:
    """Compare the checkpoint that is loaded in the end with the others, by the evaluations during training."""
    place = next((place for place in reversed(range(len(history))) if history[place][1].use == "loaded"), 0)
    step, load = history[place]
    origins = {group.origin.step for group in load.groups if group.origin and group.is_trained and is_learnt(group)}
    test = max(evidence.samples.evaluated, key=lambda test: len(test.rounds), default=None)
    if load.use != "loaded" or len(origins) != 1 or test is None or step < history[-1][0]:
        return None
    scores = {at: result for at, result in test.rounds if result.model == "trained" and result.loss}
    (origin,) = origins
    if origin not in scores or len(scores) < _LEAST_EVALUATIONS:
        return None
    # The last checkpoint makes no claim to be the best, unless its file's name or the line that loads it does.
    files = (event.file or "" for at, event in history if at == origin and event.use == "saved")
    is_chosen = (
        origin < max(scores)
        or "best" in evidence.training.line_at(load.source)
        or all("best" in file for file in [*files] or [""])
    )
    if not is_chosen or not (gap := _gap_to_the_best(scores, origin, test.split.name)):
        return None
    message = f"The weights loaded{at_line(load.source)} are those of step {origin:,}, with {gap.text}."
    advice = "Check how the best checkpoint is chosen: the metric, its direction, and that the best score is updated."
    return lost_at(history, place, gap.share, message, advice, gap.least, basis=LIKELY)


def _gap_to_the_best(scores: dict[int, Evaluation], chosen: int, split: str) -> _Gap | None:
    """Measure how far a step's score is from the best. Without accuracy, the loss decides."""
    losses = {at: result.loss or 0 for at, result in scores.items()}
    accuracies = {at: result.accuracy for at, result in scores.items() if result.accuracy is not None}
    if losses[chosen] <= (least := min(losses.values())):
        return None
    if chosen not in accuracies:
        best = min(losses, key=losses.__getitem__)
        gap = f"a loss of {number(losses[chosen], 3)} on {split}. At step {best:,} it was {number(least, 3)}"
        return _Gap(1 - least / losses[chosen], _EXCESS_LOSS, gap) if least > 0 else None
    best = max(accuracies, key=accuracies.__getitem__)
    margin = max(_STANDARD_ERRORS * math.sqrt(0.25 / scores[chosen].targets), _LEAST_GAP)
    gap = f"an accuracy of {accuracies[chosen]:.0%} on {split}. At step {best:,} it was {accuracies[best]:.0%}"
    return _Gap(1 - accuracies[chosen] / accuracies[best], margin / accuracies[best], gap) if accuracies[best] else None


def is_of_an_earlier_training(evidence: Evidence, history: History) -> Measurement | None:
    """A search may go back to an earlier training's weights too, but only after it has scored this one's."""
    place, (step, event) = len(history) - 1, history[-1]
    saves = [other for _, other in history if other.use == "saved" and other.is_trained_model]
    uses = [other for _, other in history if other.use == "evaluated"]
    if not saves or event.use != "evaluated" or history[place - 1][1].use != "loaded" or not step:
        return None
    digests = {other.digest for _, other in history if other.use in ("saved", "trained") or other.is_trained_model}
    groups = [group for group in event.groups if not group.is_constant]
    if any(use.digest in digests for use in uses) or not all(map(is_learnt, groups)):
        return None
    steps = {at for at, other in history if other.use == "saved"}
    trained = [group for group in groups if group.is_trained]
    # A mixture of this training's saves, such as an adapter on its base, has another digest too.
    if not trained or any(group.origin and group.origin.step in steps for group in trained):
        return None
    message = (
        f"The model that is evaluated{at_line(event.source)} has the weights of an earlier training. Those that "
        f"this one saved{at_line(saves[-1].source)} are never evaluated."
    )
    return lost_at(history, place, 1, message, "Check the path of the checkpoint that is loaded.", basis=LIKELY)


def scores_worse(history: History, place: int, ours: Evaluation, theirs: Evaluation) -> Measurement:
    before, after = ours.accuracy or 0, theirs.accuracy or 0
    message = (
        f"On the same samples, the trained model has an accuracy of {before:.0%}{at_line(ours.source)}, and "
        f"the one that is loaded{at_line(history[place][1].source)} has {after:.0%}."
    )
    advice = "Build it with the same configuration, and save whatever it keeps outside its state dict."
    return lost_at(history, place, 1 - after / before if before else 0, message, advice, _LOST_ACCURACY, basis=LIKELY)
