"""The command that prints a prediction's metrics."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tensorlib.analysis.detection import scenes
from tensorlib.analysis.detection.scoring import matched
from tensorlib.analysis.predictions import metrics, scoring
from tensorlib.analysis.predictions.scoring_inputs import ScoringOptions
from tensorlib.cli.output import print_json, progress_bar, say
from tensorlib.cli.selecting import selection_of
from tensorlib.core.errors import TensorlibError
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import Run
from tensorlib.core.selection import Selection
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, number
from tensorlib.semantics.fields import Fields, field_named, fields_among
from tensorlib.semantics.triplets import triplet_around, triplets_among

_SCORING_OPTIONS = ("task", "classes", "ignore", "scores", "first_label", "shift", "depth_scale", "pair_by", "where")


def score(options: Namespace) -> int:
    selection = selection_of(options)
    run = selection.run
    if options.task == "detection" or (options.task is None and _is_a_detector(selection, options.prediction)):
        return _score_boxes(selection, options)
    if selection.mode is None and "train" in run.modes() and _lacks_its_target(selection.latest()):
        selection = replace(selection, mode="train")
    elif selection.mode is None and selection.step is None and scoring.has_scored_evaluation(run):
        selection = replace(selection, mode="eval")
    fields = fields_among(run, selection.latest())
    triplets = triplets_among(fields)
    guesses = [guess.prediction for guess in triplets]
    if options.prediction and not field_named(fields, options.prediction):
        selection.tensor(options.prediction).data  # noqa: B018 (it raises with the cause)
        raise TensorlibError(f"{options.prediction} is empty, or is a parameter. Choose another.")
    if not (options.prediction or guesses):
        raise TensorlibError(f"No tensor of {run.location} looks like a prediction. Name one with --prediction.")
    scoring_options = ScoringOptions(**{key: getattr(options, key) for key in _SCORING_OPTIONS})
    name = options.prediction or _likeliest(run, fields, guesses, options.target, options.task)
    prediction = field_named(fields, name)
    assert prediction
    tensor, triplet = prediction.listed, triplet_around(prediction, fields, options.target)
    answers = scoring.resolve_inputs(
        run, replace(triplet, target=options.target or triplet.target), tensor, scoring_options
    )
    with progress_bar("Scoring") as progress:
        scores = metrics.score(answers, progress).metrics
    notes = scoring.described(answers)
    if tensor.frame.mode == "train" and run.log().worker:
        notes.append("This is one batch of training, and no evaluation.")
    if len(saves := selection.history(tensor.name)) > 1:
        notes.append(
            f"This is step {tensor.step:,} alone, of {len(saves):,} at which it was saved. For another, pass --step."
        )
    others = [other.prediction for other in triplets if other.prediction != name and (other.target or options.target)]
    if others and not options.prediction:
        notes.append(f"For another prediction, pass --prediction: {listing(others, 4)}.")
    if options.json:
        used = {"task": answers.task, "target": triplet.target, "prediction": name, "step": tensor.step}
        print_json({"metrics": scores, **used, "ignore": answers.ignore, "samples": answers.count, "notes": notes})
        return 0
    for note in notes:
        say(note)
    for key, value in scores.items():
        say(
            f"{key:16}{' '.join(number(element) for element in value) if isinstance(value, list) else number(value, 6)}"
        )
    return 0


def _is_a_detector(selection: Selection, prediction: str | None) -> bool:
    fields = scenes.latest_save(selection)[0]
    if fields and (prediction or "").endswith(".json"):
        return True
    stem = (prediction or "").removesuffix(".json").removesuffix("/")
    return any(field.is_predicted and stem in field.name for field in fields)


def _score_boxes(selection: Selection, options: Namespace) -> int:
    found = scenes.scenes_in(selection, scenes.Choice(options.target, options.prediction, options.boxes))
    with progress_bar("Matching") as progress:
        result = matched(found, progress)
    unread = [skipped.reason for skipped in selection.run.skipped_so_far() if skipped.is_unread]
    notes = [*found.described, *found.doubts, *(f"Left out: {reason}" for reason in unread[:5])]
    if options.json:
        used = {"target": result.targets.table.name, "prediction": result.predictions.table.name, "step": found.step}
        counted = {"ignore": None, "samples": len(found.keys), "notes": notes}
        print_json({"metrics": result.metrics, "task": "detection", **used, **counted})
    else:
        for line in (*notes, *(f"{key:16}{number(value, 6)}" for key, value in result.metrics.items())):
            say(line)
    return 0


def _lacks_its_target(tensors: Sequence[Tensor]) -> bool:
    """Return whether the latest prediction is an evaluation's, while only training saved targets."""
    predictions, targets = (
        {tensor.frame.mode for tensor in tensors if tensor.role is role} for role in (Role.PREDICTION, Role.TARGET)
    )
    return targets == {"train"} and "train" not in predictions


def _likeliest(run: Run, fields: Fields, guesses: list[str], target: str | None, task: str | None) -> str:
    """Return the prediction that matches the target or the task that the user has named."""
    for name in guesses if len(guesses) > 1 and (target or task) else ():
        triplet = triplet_around(fields[name], fields)
        with suppress(TensorlibError):
            is_its_target = target in (None, triplet.target, *triplet.other_targets)
            if is_its_target and (
                not task or scoring.resolve_inputs(run, triplet, fields[name].listed, ScoringOptions()).task == task
            ):
                return name
    return guesses[0]
