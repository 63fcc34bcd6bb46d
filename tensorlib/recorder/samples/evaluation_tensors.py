"""Gathers a whole evaluation's inputs, predictions and targets for a save, giving up detail as it outgrows its room."""

from dataclasses import dataclass, field

import numpy as np
import torch

from tensorlib.core.data import Array
from tensorlib.core.roles_and_axes import KEPT_IDS, KEPT_LOG_PROBABILITIES, Role
from tensorlib.core.samples import IGNORED
from tensorlib.recorder.pytorch.tensors import on_host
from tensorlib.recorder.samples.evaluated_batch import EvaluatedBatch
from tensorlib.recorder.saving import logits
from tensorlib.recording.items import Item
from tensorlib.recording.spool import Spool

_LEAST_SIDE = 12
_FILLS = {"target": IGNORED}


@dataclass
class EvaluationTensors:
    room: float  # In bytes, for the inputs and again for the rest.
    count: int = 0
    seen: int = 0  # It counts the samples that there was no room for, too.
    is_partial: bool = False
    _parts: dict[str, list[Array]] = field(default_factory=dict)
    _bytes: dict[bool, int] = field(default_factory=lambda: {True: 0, False: 0})  # By whether they are the inputs'.
    _names: tuple[str, str] = ("input", "output")
    _stride: int = 1  # Of the pictures, or 0 once the inputs have been given up.
    _keeps_guesses: bool = False
    _has_the_scripts_guesses: bool = False
    _is_thinned: bool = False
    _is_text: bool = False
    _vocabulary: int = 0
    _remark: str = ""

    def add(self, batch: EvaluatedBatch) -> None:
        self.seen += batch.given.count
        if not self.room or self.is_partial:
            return
        # A script's own way to choose a class may agree with ours in one batch and not in the next.
        if batch.answer and not batch.answer.prediction.is_floating_point() and not batch.answer.likeliest:
            self._keep_guesses()
            self._has_the_scripts_guesses |= batch.has_the_scripts_guesses
        parts = self._parts_of(batch)
        first = {name: kept[0] for name, kept in self._parts.items()}
        if first and "input" in parts and not self._fits(parts["input"], first.get("input")):
            self._give_up_inputs()
            del parts["input"]
        is_alike = parts.keys() == first.keys() and all(self._fits(parts[name], first[name]) for name in parts)
        self.is_partial |= bool(first) and (not is_alike or self._bytes[False] > self.room)
        if self.is_partial:
            return
        for name, array in parts.items():
            self._parts.setdefault(name, []).append(array)
            self._bytes[name == "input"] += array.nbytes
        self.count += batch.given.count
        while self._bytes[True] > self.room:
            self._shrink_inputs()
        if self._bytes[False] > self.room:
            self._keep_guesses()

    def _keep_guesses(self) -> None:
        if "guesses" in self._parts and not self._keeps_guesses:
            self._keeps_guesses, self._parts["output"] = True, self._parts["guesses"]
            self._parts = {
                name: kept for name, kept in self._parts.items() if name not in (KEPT_IDS, KEPT_LOG_PROBABILITIES)
            }
            self._bytes[False] = sum(
                part.nbytes for name, kept in self._parts.items() if name != "input" for part in kept
            )

    def _fits(self, array: Array, first: Array | None) -> bool:
        """Texts are padded to one length when they are saved."""
        same = 2 if self._is_text else 1
        return first is not None and array.ndim == first.ndim and array.shape[same:] == first.shape[same:]

    def _parts_of(self, batch: EvaluatedBatch) -> dict[str, Array]:
        given, answer = batch.given, batch.answer
        name, prediction = (answer.name, answer.prediction) if answer else next(iter(batch.outputs.items()), ("", None))
        self._is_text, self._is_thinned = given.geometry.kind == "tokens", not given.is_whole
        self._names = self._names if self._parts else (given.name, name)
        tensors = {"mask": given.small["mask"]} if "mask" in given.small else {}
        if self._stride:
            is_plain = given.is_whole and given.geometry.kind != "pictures" and not given.geometry.channels_last
            tensors["input"] = given.shown.reshape(-1, *given.shape) if is_plain else given.shown
            if self._stride > 1:
                tensors["input"] = tensors["input"][..., :: self._stride, :: self._stride]
        if answer:
            tensors["target"] = _narrowed(answer.target, answer.scores.class_count)
            if (guesses := answer.scores.guesses) is not None:
                tensors["guesses"] = _narrowed(guesses.reshape(answer.target.shape), answer.scores.class_count or 2)
        is_guessed = answer is not None and not (answer.likeliest or answer.prediction.is_floating_point())
        if (self._keeps_guesses or is_guessed) and "guesses" in tensors:
            self._keeps_guesses, tensors["output"] = True, tensors["guesses"]
        elif answer and answer.likeliest:
            tensors |= answer.likeliest
            self._vocabulary, self._remark = answer.scores.class_count, answer.remark
        elif prediction is not None and len(prediction) == given.count and prediction.nbytes <= self.room:
            tensors["output"] = prediction
        elif "guesses" in tensors:
            self._keeps_guesses, tensors["output"] = True, tensors["guesses"]
        return {name: on_host(tensor) for name, tensor in tensors.items()}

    def _shrink_inputs(self) -> None:
        pictures = self._parts["input"]
        if pictures[0].ndim != 4 or min(pictures[0].shape[2:]) < 2 * _LEAST_SIDE:
            self._give_up_inputs()
            return
        self._parts["input"], self._stride = [part[..., ::2, ::2].copy() for part in pictures], 2 * self._stride
        self._bytes[True] = sum(part.nbytes for part in self._parts["input"])

    def _give_up_inputs(self) -> None:
        self._parts.pop("input", None)
        self._stride = self._bytes[True] = 0

    def items(self, prefix: str, about: str, spool: Spool) -> list[Item]:
        arrays = {name: _joined(parts, _FILLS.get(name, 0)) for name, parts in self._parts.items() if name != "guesses"}
        input_name, output_name = (prefix + name for name in self._names)
        covered = f"{about}, for its first {self.count:,} samples." if self.is_partial else f"{about}."
        covered += " It has the script's own predictions, such as an ensemble's." * self._has_the_scripts_guesses
        is_small = self._stride > 1 or self._is_thinned
        described = {
            "input": (input_name, Role.INPUT, "These are thinned to save space." if is_small else ""),
            "mask": (f"{input_name.rpartition('/')[0] or input_name}/attention_mask", Role.INPUT, ""),
            "output": (output_name, Role.PREDICTION, covered),
            "target": (f"{prefix}target", Role.TARGET, ""),
            **{key: (f"{output_name}/{key}", Role.BOOKKEEPING, "") for key in (KEPT_IDS, KEPT_LOG_PROBABILITIES)},
        }
        items = [
            Item(name, spool.add_array(arrays[key]), role, {"note": note} if note else {})
            for key, (name, role, note) in described.items()
            if key in arrays
        ]
        if KEPT_IDS in arrays:
            shape = [*arrays[KEPT_IDS].shape[:2], self._vocabulary]
            nan = int(np.isnan(arrays[KEPT_LOG_PROBABILITIES][..., 0]).sum())
            items.append(logits.stand_in(output_name, shape, nan, f"{covered} {self._remark}".strip()))
        return items


def _narrowed(labels: torch.Tensor, classes: int) -> torch.Tensor:
    return labels.short() if labels.ndim > 2 and labels.dtype is torch.int64 and 0 < classes < 2**15 else labels


def _joined(parts: list[Array], fill: int) -> Array:
    if len({part.shape[1:] for part in parts}) > 1:
        width = max(part.shape[1] for part in parts)
        widths = [[(0, 0), (0, width - part.shape[1]), *[(0, 0)] * (part.ndim - 2)] for part in parts]
        parts = [np.pad(part, pad, constant_values=fill) for part, pad in zip(parts, widths, strict=True)]
    return np.concatenate(parts)
