"""Reads a field of boxes into one table, whatever tensors and files it is spread over."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorlib.analysis.detection import forms
from tensorlib.core.data import Array
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import evenly_spaced
from tensorlib.reduce.passes import read_float64
from tensorlib.semantics.boxes import BoxField, BoxTensors


@dataclass(frozen=True, eq=False)
class BoxTable:
    """Each array has a row for each box. The numbers are as they were stored."""

    name: str
    keys: list[str]  # Those of the pictures, with or without boxes.
    images: Array  # Indices into the keys.
    boxes: Array
    labels: Array
    scores: Array
    crowd: Array
    form: str | None  # Only if its source has one form, as COCO, YOLO and Hugging Face do.
    in_shares: bool | None
    sizes: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # Width and height, by key.
    files: Mapping[str, str] = field(default_factory=dict)  # The stem of a picture's file, where that isn't its key.
    classes: Mapping[int, str] = field(default_factory=dict)


def table_of(boxes: BoxField, class_count: int | None = None) -> BoxTable:
    facts, first = boxes.first.entry.facts, boxes.parts[0]
    listed = [(str(key), name, width, height) for key, name, width, height in facts.get("images", ())]
    is_yolo = is_in_yolo_s_form(boxes)
    pictures = [picture for part in boxes.parts for picture in _pictures_in(part, class_count, is_yolo)]
    if listed:  # Its column of images holds places in that list.
        pictures = [(listed[int(key)][0], rows) for key, rows in pictures]
    named = [*(image[0] for image in listed), *(key for key, _ in pictures)]
    keys = {key: place for place, key in enumerate(dict.fromkeys(named))}
    rows = np.concatenate([np.zeros((0, 7)), *(rows for _, rows in pictures)])
    if np.any(rows[:, 4] % 1 != 0):
        raise TensorlibError(f"The classes of {boxes.name} aren't whole numbers. Save a box's class first or last.")
    labels = first.columns.get("labels")
    is_hugging_face = boxes.first.name.endswith("pred_boxes") and boxes.first.name.startswith("output/")
    is_hugging_face |= labels is not None and labels.name.endswith("class_labels")
    is_centred = is_hugging_face or is_yolo
    is_torchvision = any(boxes.first.beside(f"output/{loss}") for loss in ("loss_box_reg", "bbox_regression"))
    form = facts.get("form") or ("cxcywh" if is_centred else "xyxy" if is_torchvision else None)
    return BoxTable(
        boxes.name,
        list(keys),
        np.repeat([keys[key] for key, _ in pictures], [len(rows) for _, rows in pictures]).astype(np.intp),
        *(rows[:, :4], rows[:, 4].astype(np.int64), rows[:, 5], rows[:, 6] > 0),
        form,
        is_centred if form else None,
        {key: (width, height) for key, _, width, height in listed if width and height},
        {key: posixpath.splitext(posixpath.basename(name.replace("\\", "/")))[0] for key, name, *_ in listed if name},
        facts.get("classes", {}),
    )


def is_in_yolo_s_form(boxes: BoxField) -> bool:
    """A few files decide it for all, so that a faulty one is reported rather than read in another way."""
    if not boxes.is_yolo:
        return False
    files = [np.atleast_2d(read_float64(part.boxes.data)) for part in evenly_spaced(boxes.parts, 16)]
    is_named = any(re.search(r"\blabels\b", boxes.name) and not np.any(rows[:, 0] % 1) for rows in files)
    has_pictures = any(name.startswith("images") or "/images" in name for name in boxes.first.frame.entries)
    return (is_named and has_pictures) or 2 * sum(map(_has_its_class_first, files)) > len(files)


def _has_its_class_first(rows: Array) -> bool:
    rows = rows.reshape(-1, rows.shape[-1])
    return (
        rows.shape[1] > 4
        and not np.any(rows[:, 0] % 1)
        and (bool(np.any(rows[:, -1] % 1)) or (forms.are_shares(rows[:, 1:]) and bool(np.any(rows % 1))))
    )


def _pictures_in(part: BoxTensors, class_count: int | None, is_yolo: bool) -> Iterator[tuple[str, Array]]:
    """Yield each picture's key, with rows of the box's four numbers, its label, its score and whether it is a crowd."""
    boxes = read_float64(part.boxes.data)
    columns = {name: read_float64(tensor.data) for name, tensor in part.columns.items()}
    is_padded = boxes.ndim == 3 and part.key is None
    if (logits := columns.pop("logits", None)) is not None and logits.shape[:-1] == boxes.shape[:-1] and is_padded:
        for index, (picture_rows, of_picture) in enumerate(zip(boxes, logits, strict=True)):
            queries, labels, scores = forms.from_logits(of_picture, class_count)
            yield str(index), np.column_stack([picture_rows[queries, :4], labels, scores, np.zeros(len(scores))])
        return
    flat = boxes.reshape(-1, boxes.shape[-1])
    if part.key is not None or is_padded:
        columns.pop("images", None)
    if odd := [part.columns[name].name for name, values in columns.items() if values.size != len(flat)]:
        raise TensorlibError(
            f"{odd[0]} has no value for each of the {len(flat):,} boxes in {part.boxes.name}. Save one."
        )
    if is_yolo or _has_its_class_first(flat):
        columns |= dict(zip(("labels", "scores"), (flat[:, 0], *flat[:, 5:].T), strict=False))
        flat = flat[:, 1:5]
    elif flat.shape[1] > 4:
        names = ("scores", "labels") if flat.shape[1] == 6 else ("scores",) if np.any(flat[:, 4] % 1) else ("labels",)
        columns |= dict(zip(names, flat[:, 4:].T, strict=True))
    further = (
        columns.get(name, np.full(len(flat), usual)) for name, usual in (("labels", 0), ("scores", 1), ("crowd", 0))
    )
    rows = np.column_stack([flat[:, :4], *(values.ravel() for values in further)])
    if is_padded:
        for index, picture_rows in enumerate(rows.reshape(*boxes.shape[:2], 7)):
            is_padding = (
                (picture_rows[:, :4] <= 0).all(1) | np.isnan(picture_rows[:, :4]).all(1) | (picture_rows[:, 4] < 0)
            )
            yield str(index), picture_rows[~is_padding]
    elif "images" in columns:
        order = np.argsort(columns["images"].ravel(), kind="stable")
        ids, starts = np.unique(columns["images"].ravel()[order], return_index=True)
        yield from (
            (f"{key:.0f}", picture_rows)
            for key, picture_rows in zip(ids, np.split(rows[order], starts[1:]), strict=False)
        )
    else:
        yield part.key or "0", rows
