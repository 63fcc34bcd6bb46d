"""Saves a detector's evaluation: its boxes, the true ones, and as many small pictures as there is room for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tensorlib.core.data import Array
from tensorlib.core.roles_and_axes import Role
from tensorlib.recorder import events
from tensorlib.recorder.network.state import weights_size
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.pytorch import source_lines
from tensorlib.recorder.pytorch.tensors import on_host, tensors_in
from tensorlib.recorder.samples import boxes
from tensorlib.recorder.samples.boxes import PictureBoxes
from tensorlib.recorder.samples.draws import signature_of
from tensorlib.recorder.samples.scores import label_names
from tensorlib.recording.items import Item

_MOST_BYTES, _SHARE_OF_MAX_BYTES, _MOST_SIDE = 2**24, 1 / 400, 320  # The boxes and the pictures each have so much.


@dataclass(eq=False)
class _Round:
    step: int
    lines: Sequence[source_lines.Line]
    predictions: list[PictureBoxes] = field(default_factory=list)
    targets: list[PictureBoxes] = field(default_factory=list)
    sizes: list[tuple[int, ...]] = field(default_factory=list)
    pictures: list[Array] = field(default_factory=list)
    box_bytes: int = 0
    picture_bytes: int = 0
    is_partial: bool = False

    @property
    def has_targets(self) -> bool:
        return len(self.targets) == len(self.predictions)


class Detections(Observer):
    activity = "Following a detector's evaluation"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._running: _Round | None = None
        self._latest: _Round | None = None
        self._is_due, self._saved_step = True, -1

    def on_inferred(self, event: events.Inferred) -> None:
        outputs = dict(tensors_in(event.output, "output"))
        if event.step is None or not self.context.finds_steps or not boxes.has_boxes(outputs):
            return
        if self._running is None or (self._running.step, self._running.lines) != (event.step, event.site.lines):
            self._finish()
            self._running = _Round(event.step, event.site.lines)
            if not self.writer.folder.settings.get("classes") and (names := label_names(event.module)):
                self.writer.write_settings({"classes": names})
        current, room = self._running, min(_MOST_BYTES, self.writer.space.bound() * _SHARE_OF_MAX_BYTES)
        current.is_partial = current.box_bytes > room
        predictions = [] if current.is_partial else boxes.predicted_boxes(outputs, event.module)
        if not predictions or len(pictures := boxes.pictures_in(event.inputs)) != len(predictions):
            return
        targets = boxes.listed_boxes(event.inputs) or self._drawn_targets(event, len(pictures))
        current.predictions += predictions
        current.targets += targets if len(targets) == len(predictions) else []
        current.sizes += [tuple(picture.shape[1:]) for picture in pictures]
        current.box_bytes += sum(values.nbytes for fields in (*predictions, *targets) for values in fields.values())
        for picture in pictures:
            if current.picture_bytes < room:
                current.pictures.append(_thumbnail(picture))
                current.picture_bytes += current.pictures[-1].nbytes

    def _drawn_targets(self, event: events.Inferred, count: int) -> list[PictureBoxes]:
        """torchvision's detectors are evaluated without their targets, which only the data loader has seen."""
        draws, signature = self.context.draws, on_host(signature_of(next(iter(event.inputs.values()))))
        draw = draws.take(draws.candidates(), count, [signature])
        return draw.boxes if draw else []

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        self._finish()

    def on_saved(self, event: events.Saved) -> None:
        self._is_due = True

    def on_evaluations_ending(self, event: events.EvaluationsEnding) -> None:
        self._is_due = True
        self._finish()

    def _finish(self) -> None:
        """A step has one save, which is of its first evaluation with targets."""
        current, self._running = self._running, None
        if current and current.predictions and current.step > self._saved_step:
            earlier = self._latest
            self._latest = earlier if earlier and earlier.step == current.step and earlier.has_targets else current
        if self._latest and self._is_due and self.writer.save_budget(weights_size(self.models)):
            saved, self._latest, self._is_due = self._latest, None, False
            self._saved_step, spool = saved.step, self.writer.spool()
            covered = f", for its first {len(saved.sizes):,} pictures" if saved.is_partial else ""
            note = f"This is the evaluation at {source_lines.chosen_source(saved.lines)}{covered}."
            items = [
                Item(name, spool.add_array(values), role, {"note": note} if name.endswith("boxes") else {})
                for name, values, role in _arrays_of(saved)
                if self.context.policy.is_wanted(name)
            ]
            self.writer.save(saved.step, "eval", items)


def _thumbnail(picture: torch.Tensor) -> Array:
    stride = math.ceil(max(picture.shape[1:]) / _MOST_SIDE)
    values = picture[:3, ::stride, ::stride].float().nan_to_num(0, 0, 0)
    stretched = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    return on_host((255 * stretched).round().byte().permute(1, 2, 0).contiguous())


def _arrays_of(saved: _Round) -> Iterator[tuple[str, Array, Role]]:
    sides = [
        ("output", saved.predictions, Role.PREDICTION),
        *[("target", saved.targets, Role.TARGET)] * saved.has_targets,
    ]
    for prefix, pictures, role in sides:
        counts = [len(next(iter(fields.values()))) for fields in pictures]
        yield f"{prefix}/image_id", np.repeat(np.arange(len(pictures), dtype=np.int32), counts), Role.BOOKKEEPING
        for key in (key for key in pictures[0] if all(key in fields for fields in pictures)):
            values = np.concatenate([fields[key] for fields in pictures])
            yield f"{prefix}/{key}", values, role if key.endswith("boxes") else Role.BOOKKEEPING
    yield "image_sizes", np.array(saved.sizes), Role.BOOKKEEPING
    yield from ((f"pictures/{index}", picture, Role.BOOKKEEPING) for index, picture in enumerate(saved.pictures))
