"""A run's pictures, each with its true and its predicted boxes, as corners in the same units."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorlib.analysis.detection import forms
from tensorlib.analysis.detection.reading import BoxTable, is_in_yolo_s_form, table_of
from tensorlib.core.data import Array
from tensorlib.core.errors import TensorlibError, UndecidedError
from tensorlib.core.run import Run
from tensorlib.core.selection import Selection
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import listing, natural_key
from tensorlib.semantics.boxes import BoxField, box_fields, pictures_among

Picture = tuple[Tensor, int | None]
_MOST_FRAMES, _MOST_NAME_BYTES = 6, 2**20


class Choice(NamedTuple):
    """What the user has said. A name may be that of a field, or the path of its file or folder."""

    target: str | None = None
    prediction: str | None = None
    form: str | None = None


@dataclass(frozen=True, eq=False)
class Boxes:
    table: BoxTable
    images: Array  # Indices into the scenes' keys.
    corners: Array
    form: str
    in_shares: bool


@dataclass(frozen=True, eq=False)
class Scenes:
    keys: list[str]
    sizes: Array  # Of shape (pictures, 2): the width and the height, or NaN.
    stems: list[str]  # What each picture's file or tensor goes by.
    targets: Boxes | None
    predictions: Boxes | None
    classes: Mapping[int, str]
    step: int | None

    def class_name(self, label: int) -> str:
        return self.classes.get(label) or f"class {label}"

    @property
    def described(self) -> list[str]:
        sides = filter(None, (self.predictions, self.targets))
        return [
            f"{side.table.name} is read as {forms.FORMS[side.form]}, in {'shares' if side.in_shares else 'pixels'}."
            for side in sides
        ]

    def better_form(self, side: Boxes) -> str | None:
        """Return another form in which a side's boxes fit their pictures better, if there is one."""
        fitting = forms.fitting_forms(side.table.boxes, self.sizes_around(side))
        return None if side.form in fitting else fitting[0]

    def sizes_around(self, side: Boxes) -> Array:
        """Return the width and the height of each box's picture, in the units that the box was stored in."""
        return np.ones((1, 2)) if side.in_shares else self.sizes[side.images]

    @property
    def doubts(self) -> Iterator[str]:
        """Yield what would make a score mislead."""
        if not (self.predictions and self.targets and len((table := self.predictions.table).boxes)):
            return
        corners = forms.corners(table.boxes, self.predictions.form)
        outside = forms.are_outside(corners, self.sizes_around(self.predictions), 0.1).mean()
        if outside > 0.1 and (form := self.better_form(self.predictions)):
            yield (
                f"{outside:.0%} of the predictions lie outside their pictures. They would fit as "
                f"{forms.FORMS[form]} ({form})."
            )
        if len(table.scores) > 1 and not np.ptp(table.scores):
            yield "The predictions have no confidences to rank them by, so their order decides the score."
        if len(self.targets.images) and not np.isin(table.labels, self.targets.table.labels).any():
            yield "No predicted class occurs among the targets. Check that both number their classes alike."


def saves_with_boxes(selection: Selection) -> Iterator[tuple[list[BoxField], list[Tensor]]]:
    """Yield the boxes of the latest few saves, each with all the tensors beside them. Evaluations come first."""
    run = selection.run
    stepless = [tensor for frame in run.frames if frame.step is None for tensor in run.of(frame)]
    steps = [step for step in selection.steps() if selection.step is None or step <= selection.step]
    frames = [
        frame for step in steps[-_MOST_FRAMES:] for frame in run.frames_at(step, selection.mode, selection.worker)
    ]
    for tensors in [*([*run.of(frame), *stepless] for frame in reversed(frames)), stepless]:
        if fields := [field for field in box_fields(tensors) if _is_of_boxes(field)]:
            yield fields, tensors


def _is_of_boxes(field: BoxField) -> bool:
    """Any folder of text files may have five columns, and YOLO's begin with a class."""
    with suppress(TensorlibError):
        return not field.is_yolo or "box" in field.name or is_in_yolo_s_form(field)
    return False


def latest_save(selection: Selection) -> tuple[list[BoxField], list[Tensor]]:
    """Prefer a save that has both targets and predictions. Without boxes, both lists are empty."""
    saves = saves_with_boxes(selection)
    return max(saves, key=lambda save: len({field.is_predicted for field in save[0]}), default=([], []))


def scenes_in(selection: Selection, choice: Choice) -> Scenes:
    fields, tensors = latest_save(selection)
    if not fields:
        raise TensorlibError(f"{selection.run.location} has no boxes. Name their tensors like gt_boxes and pred_boxes.")
    classes = class_names(selection.run)
    of_targets = [table_of(field) for field in _named(fields, choice.target, is_predicted=False)]
    predicted = _named(fields, choice.prediction, is_predicted=True)[:1]
    prediction = table_of(predicted[0], len(classes) or None) if predicted else None
    # Of several splits' labels, those are meant that have the predicted pictures.
    wanted = set(prediction.keys if prediction else ())
    target = max(
        of_targets,
        key=lambda table: (len(wanted.intersection(_known_as(table))), "train" not in table.name),
        default=None,
    )
    if prediction and target and wanted.isdisjoint(target.keys):  # Some tools give a file's name as its id.
        ids = {stem: key for key, stem in target.files.items()}
        prediction = replace(prediction, keys=[ids.get(key, key) for key in prediction.keys])
        wanted = set(prediction.keys)
    if prediction and target and target.keys and prediction.keys:
        unknown = sorted(wanted.difference(target.keys)) if target.files else []
        if unknown or wanted.isdisjoint(target.keys):
            raise TensorlibError(
                f"{prediction.name} has boxes for the pictures {listing(unknown or prediction.keys, 3)}, which "
                f"{target.name} lacks: it has {listing(target.keys, 3)}. Give both the same ids."
            )
    return scenes_of(target, prediction, tensors, choice.form, classes, fields[0].first.step)


def _known_as(table: BoxTable) -> list[str]:
    return [*table.keys, *table.files.values()]


def _named(fields: Sequence[BoxField], name: str | None, is_predicted: bool) -> list[BoxField]:
    if not name:
        return [field for field in fields if field.is_predicted == is_predicted]
    path = posixpath.normpath(name.replace("\\", "/"))

    def goes_by(field: BoxField) -> bool:
        file = field.first.files[0].name if field.first.files else ""
        return (
            path in (field.name, posixpath.dirname(field.name))
            or f"/{file}".endswith(f"/{path}")
            or path.endswith(f"/{file}")
        )

    if not (found := list(filter(goes_by, fields))):
        raise TensorlibError(
            f"There are no boxes in {name}. Choose from {listing([field.name for field in fields], 5)}."
        )
    return found


def scenes_of(
    target: BoxTable | None,
    prediction: BoxTable | None,
    tensors: Sequence[Tensor],
    form: str | None = None,
    classes: Mapping[int, str] = {},
    step: int | None = None,
) -> Scenes:
    tables, pictures = [table for table in (target, prediction) if table], pictures_among(tensors)
    # Under YOLO, a picture whose file of labels is empty or missing has no objects.
    folder = (
        re.sub(r"\blabels\b", "images", posixpath.dirname(target.name)) if target and target.form == "cxcywh" else None
    )
    background = [stem for stem, (tensor, _) in pictures.items() if folder and posixpath.dirname(tensor.name) == folder]
    keys = sorted({*background, *(key for table in tables for key in table.keys)}, key=natural_key)
    stems = [next((table.files[key] for table in tables if key in table.files), key) for key in keys]
    stated = dict(_recorded_sizes(tensors)) | {key: size for table in tables for key, size in table.sizes.items()}
    sizes = np.array(
        [stated.get(key) or _size_of(pictures.get(stem)) for key, stem in zip(keys, stems, strict=True)], float
    )
    places, sizes = {key: place for place, key in enumerate(keys)}, sizes.reshape(-1, 2)
    images = {table: np.array([places[key] for key in table.keys], np.intp)[table.images] for table in tables}
    in_shares = {table: forms.are_shares(table.boxes) for table in tables}
    own_sizes = {table: np.ones((1, 2)) if in_shares[table] else sizes[images[table]] for table in tables}
    fitting = {
        table: [known]
        if (known := (form if table is tables[-1] else None) or table.form or form)
        else forms.fitting_forms(table.boxes, own_sizes[table])
        for table in tables
    }
    # Both sides mostly have one form, so either may settle it for the other.
    shared = [name for name in forms.FORMS if all(name in listed for listed in fitting.values())]
    is_mixed = len({in_shares[table] for table in tables if len(table.boxes)}) > 1

    def resolved(table: BoxTable | None) -> Boxes | None:
        if table is None:
            return None
        options = fitting[table] if len(fitting[table]) == 1 else shared or fitting[table]
        # A recorded list of dicts is torchvision's, which has corners.
        if len(options) > 1 and not (options[0] == "xyxy" and table.name.startswith(("input/", "output/", "target/"))):
            answers = {option: forms.FORMS[option].capitalize() for option in options}
            raise UndecidedError(f"The boxes of {table.name} fit several forms.", "boxes", answers)
        scale = sizes[images[table]] if in_shares[table] else np.ones((1, 2))
        if is_mixed and np.isnan(scale).any():
            raise TensorlibError(
                f"{table.name} is in shares of the picture, and the other side in pixels. Put the pictures beside them."
            )
        corners = forms.corners(table.boxes, options[0]) * np.tile(np.nan_to_num(scale, nan=1), 2)
        return Boxes(table, images[table], corners, options[0], in_shares[table])

    names = next((table.classes for table in tables if table.classes), classes)
    return Scenes(keys, sizes, stems, resolved(target), resolved(prediction), names, step)


def _size_of(picture: Picture | None) -> tuple[float, float]:
    if picture is None:
        return np.nan, np.nan
    shape = picture[0].shape[picture[1] is not None :]
    height, width = shape[1:] if len(shape) == 3 and shape[0] <= 4 < shape[2] else shape[:2]
    return width, height


def _is_stated_size(tensor: Tensor) -> bool:
    return tensor.name.endswith("/size") and tensor.shape == (2,)


def _recorded_sizes(tensors: Sequence[Tensor]) -> Iterator[tuple[str, tuple[float, float]]]:
    """A recording keeps pictures smaller than they were, and a batch may pad them."""
    # Where Hugging Face's processor states the frame of a picture's boxes, that has the last word.
    for tensor in sorted((tensor for tensor in tensors if tensor.has_values), key=_is_stated_size):
        if _is_stated_size(tensor):
            height, width = tensor.data.read().tolist()
            yield tensor.name.split("/")[-2], (width, height)
        elif tensor.name == "image_sizes" and tensor.shape[1:] == (2,):
            yield from ((str(key), (width, height)) for key, (height, width) in enumerate(tensor.data.read().tolist()))
        elif tensor.name.endswith("pixel_mask") and len(tensor.shape) == 3:
            masks = enumerate(tensor.data.read() != 0)
            yield from ((str(key), (int(mask.any(0).sum()), int(mask.any(1).sum()))) for key, mask in masks)


def class_names(run: Run) -> dict[int, str]:
    """Take them from the recording, from YOLO's data.yaml, or from a classes.txt."""
    import yaml

    names = run.settings.get("classes")
    lists = (path for path in run.files.beside() if path.endswith((".yaml", ".yml", "classes.txt", ".names")))
    for path in () if names else sorted(lists, key=len)[:4]:
        with suppress(TensorlibError, ValueError, AttributeError, RecursionError, yaml.YAMLError):
            content = run.files.contents(path, _MOST_NAME_BYTES)
            is_yaml = path.endswith("ml")
            names = names or (
                yaml.safe_load(content).get("names") if is_yaml else content.decode("utf-8-sig").splitlines()
            )
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {label: str(name).strip() for label, name in pairs if isinstance(label, int) and isinstance(name, str | int)}
