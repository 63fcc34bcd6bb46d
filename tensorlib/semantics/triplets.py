"""Which fields are a prediction, its target and its input."""

import re
from dataclasses import dataclass

from tensorlib.core.data import is_integer
from tensorlib.core.roles_and_axes import Role, Subrole
from tensorlib.core.run import LATER_TRAINING
from tensorlib.semantics import gathering
from tensorlib.semantics.fields import Fields, SampleField, are_of_one_batch, field_named
from tensorlib.semantics.sample_roles import PREDICTED, ROLE_WORDS, SCORES, split_of, subjects_of

_MIN_VOCABULARY = 50
_TRAINING = re.compile(f"^{LATER_TRAINING.pattern}/")
_INNER_STATE = re.compile(r"hidden_states?|past_key_values|attentions|pooler_output|router_logits|_embeds")


@dataclass(frozen=True)
class Triplet:
    """The names of a prediction, its target and its input. Names, unlike tensors, hold from step to step."""

    prediction: str
    target: str | None = None
    input: str | None = None
    other_targets: tuple[str, ...] = ()  # Other targets that fit as well.


def triplets_among(fields: Fields) -> list[Triplet]:
    """Lists a triplet for each prediction, the likeliest first: fixed samples, then those with a target."""
    outputs = [field for field in fields.values() if field.role is Role.PREDICTION and field.shape]
    named = [field for field in outputs if not _INNER_STATE.search(field.name)]
    # A folder of outputs may go by its model's name.
    unnamed = [
        field for field in fields.values() if field.role is Role.UNKNOWN and field.files and not field.is_covered
    ]
    predictions = [field for field in named if field.is_sure] or named or unnamed
    triplets = {field.name: triplet_around(field, fields) for field in predictions}

    def unlikeliness(field: SampleField) -> tuple[bool, ...]:
        is_fixed, is_given_to_loss = field.first.subrole is Subrole.FIXED_SAMPLE, "loss" in field.name.lower()
        # A table may have a column of answers beside one of how sure they are.
        is_a_confidence = bool(field.first.entry.table) and not (
            PREDICTED & set(field.words) and SCORES.isdisjoint(field.words)
        )
        has_no_target, is_of_training = triplets[field.name].target is None, split_of(field.name) == "train"
        return (
            not is_fixed,
            has_no_target,
            not is_given_to_loss,
            is_of_training,
            _feeds_another_model(field, fields),
            is_a_confidence and len(field.shape) < 2,
            is_a_confidence,
        )

    ordered = [triplets[field.name] for field in sorted(predictions, key=unlikeliness)]
    return ordered if named else [triplet for triplet in ordered if triplet.target]


def _feeds_another_model(output: SampleField, fields: Fields) -> bool:
    """A recording names tensors by their models, and `output/generator` has the shape of `input/critic`."""
    kind, _, model = output.name.partition("/")
    inputs = (field for name, field in fields.items() if name.startswith("input/") and name != f"input/{model}")
    return kind == "output" and f"input/{model}" in fields and any(field.shape == output.shape for field in inputs)


def triplet_around(prediction: SampleField, fields: Fields, target_name: str | None = None) -> Triplet:
    training = _TRAINING.findall(prediction.name)
    others = [
        field
        for field in fields.values()
        if field.name != prediction.name
        and not field.is_covered
        and _TRAINING.findall(field.name) == training
        and are_of_one_batch(field.first, prediction.first)
        and field.first.step in (prediction.first.step, None)
    ]
    named = field_named(fields, target_name) if target_name else None
    targets = [named] if named else _best_matches(_possible_targets(prediction, others, fields), prediction, prediction)
    if not targets and len(prediction.shape) == 3 and prediction.shape[2] >= _MIN_VOCABULARY:
        # A language model that is given no labels still predicts its own input.
        targets = [field for field in others if field.is_of_tokens and field.shape == prediction.shape[:2]][-1:]
    partner = targets[0] if targets and split_of(prediction.name) is None else prediction
    inputs = _best_matches([field for field in others if field.role is Role.INPUT], prediction, partner, is_input=True)
    inputs = [field for field in inputs if field not in targets[:1] or field.is_of_tokens]
    model_input = min(inputs, key=lambda field: not field.is_of_tokens, default=None)
    other_targets = tuple(field.name for field in targets[1:])
    return Triplet(
        prediction.name, targets[0].name if targets else None, model_input.name if model_input else None, other_targets
    )


def _possible_targets(prediction: SampleField, others: list[SampleField], fields: Fields) -> list[SampleField]:
    """Lists the fields that could be a prediction's target. A mask is never the target of a depth."""
    if not prediction.files and (parent := _field_containing(prediction, fields)):
        # One of the gathered files goes with its partner among the target's.
        target = fields.get(triplet_around(parent, fields).target or "")
        ours, theirs = parent.keys or [], (target.keys if target else None) or []
        partners = (
            [theirs[b] for a, b in gathering.matches(ours, theirs) if ours[a] == prediction.name] if theirs else []
        )
        return [fields[name] for name in partners if name in fields]
    subjects, stem = subjects_of(prediction.name), set(prediction.words) - PREDICTED - SCORES

    def has_same_stem(field: SampleField) -> bool:
        """Tells whether a field relates to the prediction as age does to pred_age, or cat.png to cat_pred.png."""
        has_a_name = stem - {"y"} or (field.files and field.shape == prediction.shape)
        return field.role in (Role.UNKNOWN, Role.INPUT) and bool(has_a_name) and set(field.words) == stem

    targets = [field for field in others if field.role is Role.TARGET]
    targets += [field for field in others if has_same_stem(field) and (field.role is Role.UNKNOWN or not targets)]
    return [
        field
        for field in targets
        if not (subjects and (field_subjects := subjects_of(field.name)) and field_subjects.isdisjoint(subjects))
    ]


def _field_containing(file: SampleField, fields: Fields) -> SampleField | None:
    uncovered = (field for field in fields.values() if file.is_covered and not field.is_covered)
    return next((field for field in uncovered if file.name in (field.keys or ())), None)


def _best_matches(
    candidates: list[SampleField], prediction: SampleField, partner: SampleField, is_input: bool = False
) -> list[SampleField]:
    """Keeps the candidates that best match the prediction, which may be several in a tie."""
    split = split_of(partner.name)

    def likeness(field: SampleField) -> tuple[int, ...]:
        shared, folder = set(field.words) & set(partner.words), field.name[: field.name.rfind("/") + 1]
        return (
            field.first.files[:1] == prediction.first.files[:1] and bool(field.first.entry.table),
            split_of(field.name) == split,
            split_of(field.name) != "train",
            len(field.shape) >= 3 if is_input else _spatial_size(field) == _spatial_size(prediction),
            bool(subjects_of(field.name) & subjects_of(prediction.name)),
            len(shared - ROLE_WORDS),
            field.shape != prediction.shape
            or is_input
            or is_integer(field.first.dtype) == is_integer(prediction.first.dtype),
            field.is_sure,
            len(shared),
            len(folder) if partner.name.startswith(folder) else -1,
        )

    fitting = [field for field in candidates if None in (split, split_of(field.name)) or split_of(field.name) == split]
    # One sample without a batch axis has its height and width in common with its partners.
    fitting = [field for field in fitting if _have_the_same_samples(field, prediction)] or [
        field for field in fitting if _may_be_one_sample(field, prediction)
    ]
    most = max(map(likeness, fitting), default=())
    return [field for field in fitting if likeness(field) == most]


def _have_the_same_samples(field: SampleField, prediction: SampleField) -> bool:
    if field.sample_count == prediction.sample_count:
        return True
    ours, theirs = prediction.keys, field.keys
    return bool(ours and theirs and gathering.matches(ours, theirs))


def _may_be_one_sample(field: SampleField, prediction: SampleField) -> bool:
    small, large = sorted(
        ([size for size in candidate.shape if size > 1] for candidate in (field, prediction)), key=len
    )
    if len(small) < 2:
        return not small and len(large) == 1
    sides = (small[-2:], small[:2])
    return bool(field.files) == bool(prediction.files) and (large[-2:] in sides or large[:2] in sides)


def _spatial_size(field: SampleField) -> list[int]:
    """Returns height and width wherever the channels are, or nothing for fewer than three axes."""
    return sorted(field.shape[1:])[-2:] if len(field.shape) >= 3 else []
