"""Input, target and prediction as pictures, side by side."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorlib.analysis.predictions import forms, metrics, scoring
from tensorlib.core.data import Array
from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import AxisKind
from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number
from tensorlib.figures import colours, pixels
from tensorlib.figures.colours import Scale
from tensorlib.figures.kinds import Card
from tensorlib.figures.pixels import Normalisation
from tensorlib.reduce.passes import as_float, take
from tensorlib.semantics.axes import axes_of
from tensorlib.semantics.task import Triplet, sample_count, saved_with

TOP_CLASSES = 3


@dataclass(frozen=True)
class Look:
    normalisation: Normalisation = Normalisation()  # noqa: RUF009 (it is frozen)
    class_names: tuple[str, ...] = ()
    palette: tuple[str, ...] = ()
    ignore: int | None = metrics.IGNORE
    opacity: float = 0.7
    colour_map: str = "magma"
    log_depth: bool = False
    max_depth: float | None = None
    most_side: int = 1024

    @classmethod
    def recorded(cls, run: Run) -> Look:
        look = cls()
        with suppress(TypeError, ValueError, KeyError):
            mean, std = (tuple(map(float, run.settings[key])) for key in ("mean", "std"))
            look = replace(look, normalisation=Normalisation(mean, std))
        names = run.settings.get("classes")
        return replace(look, class_names=tuple(map(str, names))) if isinstance(names, list) else look

    def class_name(self, label: int) -> str:
        return "NaN" if label < 0 else self.class_names[label] if label < len(self.class_names) else str(label)


def input_picture(tensor: Tensor | None, sample: int, how: Normalisation) -> Array | None:
    """None for what isn't a picture or a batch of them."""
    if tensor is None or not tensor.is_matrix or len(tensor.shape) not in (3, 4):
        return None
    axes = axes_of(tensor)
    batch = axes.find(AxisKind.BATCH)
    if AxisKind.HEIGHT not in axes.kinds or sample >= (1 if batch is None else tensor.shape[batch]):
        return None
    values = forms.in_order(tensor.data.read() if batch is None else take(tensor.data, batch, [sample]), axes, "image")
    return pixels.restored(forms.pictures(values)[0], how) if values.ndim <= 4 else None


class ScoredBatch:
    """A triplet at one step, scored."""

    def __init__(self, run: Run, triplet: Triplet, prediction: Tensor, look: Look) -> None:
        self.task, self.look, self.step = triplet.task, look, prediction.step
        self._input = saved_with(run, prediction, triplet.input)
        self.answers = scoring.answers(triplet.task, prediction, saved_with(run, prediction, triplet.target))
        self.size = len(self.answers.predicted)
        if self._input and sample_count(self._input) != self.size:
            raise TensorlibError(
                f"An input of shape {self._input.shape} and a prediction of shape {prediction.shape} don't hold the "
                "same samples. Choose another input, or none."
            )
        self.scores = (
            None if self.answers.wanted is None else metrics.score(self.task, self.answers, ignore=look.ignore)
        )
        self.depth_scale = self._depth_scale() if self.task == "depth" else None

    def card(self, sample: int) -> Card:
        given = input_picture(self._input, sample, self.look.normalisation)
        panels = {} if given is None else {"input": given}
        wanted = None if self.answers.wanted is None else self.answers.wanted[sample]
        predicted = self.answers.predicted[sample]
        if self.task != "classification":
            draw = {"segmentation": self._segmentation, "depth": self._depth, "image": self._image}[self.task]
            with np.errstate(all="ignore"):
                panels |= draw(given, wanted, predicted)
        panels = {title: pixels.fitted(panel, self.look.most_side) for title, panel in panels.items()}
        if self.task == "classification":
            if wanted is None:
                return Card(sample, self.step, panels, top=self._top(sample))
            target = self.look.class_name(int(wanted)) if wanted >= 0 else "ignored"
            right = bool(wanted == predicted) if wanted >= 0 else None
            return Card(sample, self.step, panels, f"target {target}", self._top(sample), right, {"target": target})
        scores = {key: float(values[sample]) for key, values in self.scores.by_sample.items()} if self.scores else {}
        caption = " · ".join(f"{key} {number(value, 3)}" for key, value in scores.items())
        return Card(sample, self.step, panels, caption, scores=scores)

    @cached_property
    def classes_present(self) -> list[int]:
        if self.task != "segmentation":
            return []
        maps = [self.answers.predicted, *([] if self.answers.wanted is None else [self.answers.wanted])]
        return sorted({label for labels in maps for label in np.unique(labels).tolist()})

    def _top(self, sample: int) -> list[tuple[str, float | None]]:
        predicted = int(self.answers.predicted[sample])
        if self.answers.probabilities is None or predicted < 0:
            return [(self.look.class_name(predicted), None)]
        chances = np.nan_to_num(self.answers.probabilities[sample])
        return [
            (self.look.class_name(int(at)), float(chances[at]))
            for at in np.argsort(-chances, kind="stable")[:TOP_CLASSES]
        ]

    def _segmentation(self, given: Array | None, wanted: Array | None, predicted: Array) -> dict[str, Array]:
        look = self.look
        if (
            self.answers.wanted is not None
            and look.ignore != metrics.IGNORE
            and metrics.is_binary_mask(self.answers.wanted)
        ):
            wanted = None if wanted is None else np.where(wanted == metrics.IGNORE, 1, wanted)
            predicted = np.where(predicted == metrics.IGNORE, 1, predicted)
        maps = {"target": wanted, "prediction": predicted}
        panels = {
            title: pixels.over(pixels.label_map(labels, look.ignore, look.palette), given, look.opacity)
            for title, labels in maps.items()
            if labels is not None
        }
        if wanted is not None:
            wrong = np.where((wanted == look.ignore) | (wanted < 0), 2, wanted != predicted)
            panels["errors"] = pixels.label_map(wrong, 2, ("#1b1b2f", colours.SERIES[1]))
        return panels

    def _depth_scale(self) -> Scale:
        depths = self.answers.predicted if self.answers.wanted is None else self.answers.wanted
        seen = Scale.of(depths, log=True)
        high = self.look.max_depth or seen.high
        return Scale(min(seen.low, high / 2), high, self.look.colour_map, self.look.log_depth)

    def _depth(self, given: Array | None, wanted: Array | None, predicted: Array) -> dict[str, Array]:
        scale = self.depth_scale or Scale(0, 1)
        if wanted is None:
            return {"prediction": pixels.with_holes(predicted, predicted <= 0, scale)}
        holes = metrics.holes(wanted)
        return {
            "target": pixels.with_holes(wanted, holes, scale),
            "prediction": scale.paint(predicted),
            "error, ±50%": pixels.with_holes((predicted - wanted) / wanted, holes, Scale(-0.5, 0.5, "diverging")),
        }

    def _image(self, given: Array | None, wanted: Array | None, predicted: Array) -> dict[str, Array]:
        how = self.look.normalisation
        if predicted.dtype == np.uint8:  # Already pixels, whatever was done to the input.
            how = replace(how, mean=(), std=())
        if wanted is None:
            return {"prediction": pixels.restored(predicted, how)}
        if not how.mean:  # One range for both, or a shift in brightness would be hidden.
            span = Scale.of(as_float(wanted).astype(np.float64))
            low, high = (0, 255) if wanted.dtype == np.uint8 else (span.low, span.high)
            how = replace(how, mean=(min(-low / (high - low), 1),), std=(1 / (high - low),))
        gap = np.abs(np.subtract(as_float(predicted), as_float(wanted), dtype=np.float64)).mean(2)
        largest = Scale.of(gap).high
        return {
            "target": pixels.restored(wanted, how),
            "prediction": pixels.restored(predicted, how),
            f"difference, to {number(largest, 2)}": Scale(0, largest, "magma").paint(gap),
        }
