"""One batch of an evaluation, from its pass until its targets are known."""

import copy
import re
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from tensorlib.core.facts import LossKind
from tensorlib.core.samples import IGNORED
from tensorlib.recorder.network.forward import Inputs
from tensorlib.recorder.pytorch.tensors import is_plain, on_host
from tensorlib.recorder.samples import scores
from tensorlib.recorder.samples.draws import Draw
from tensorlib.recorder.samples.given import Given, TrainingTask
from tensorlib.recorder.samples.scores import Scores
from tensorlib.recorder.samples.target_search import Match
from tensorlib.recorder.saving import fused_heads, logits
from tensorlib.recorder.saving.fused_heads import FusedOutput

_MOST_COPIED = 2**24  # Of a larger output, only the predicted classes wait for the targets.
_PROBABILITY_TOLERANCE = 1e-2
_LEAST_PLACEHOLDERS = 32


@dataclass(frozen=True)
class Answer:
    """A prediction beside its target. Both have the samples first, and class scores lie as the model gave them."""

    name: str
    prediction: torch.Tensor
    target: torch.Tensor
    scores: Scores
    likeliest: Mapping[str, torch.Tensor] = field(default_factory=dict)  # In place of logits over a vocabulary.
    is_copied: bool = False
    remark: str = ""


class EvaluatedBatch:
    def __init__(self, given: Given, module: nn.Module, ignored: int) -> None:
        self._ignored = ignored  # An accuracy leaves out the positions that training does.
        # The script may free or overwrite its batch before the targets turn up.
        self.given, self._module = given.detached(), weakref.ref(module)
        self.outputs: dict[str, torch.Tensor] = {}
        self.answer: Answer | None = None
        # How often the model's best class is the sample's own label, where the script compares others.
        self.likeliest_hits: torch.Tensor | None = None
        self.has_gradients = self.has_the_scripts_guesses = False
        self._drawn: list[torch.Tensor] = []
        self._targets_alone: Scores | None = None

    @property
    def module(self) -> nn.Module | None:
        return self._module()

    @property
    def scores(self) -> Scores | None:
        return self.answer.scores if self.answer else self._targets_alone

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in (self.given.shown, *self.outputs.values(), *self._drawn))

    def of_rows(self, rows: torch.Tensor) -> "EvaluatedBatch":
        part = copy.copy(self)
        part.given, part.outputs = self.given.of_rows(rows), {name: out[rows] for name, out in self.outputs.items()}
        return part

    def labels_among(self, inputs: Inputs, returns_a_loss: bool) -> torch.Tensor | None:
        """Return the targets that the model itself was given."""
        labels, tokens = scores.labels_among(inputs, is_shifted=False), self.given.small.get("tokens")
        if labels is None and returns_a_loss and len(inputs) == 2:
            return next(tensor for name, tensor in inputs.items() if name != self.given.name)
        if labels is None or tokens is None or labels.shape != tokens.shape or self.module is None:
            return labels
        # No model is scored on repeating the token that it has just been given.
        is_a_copy = bool(((labels == tokens) | (labels < 0)).all())
        return scores.labels_among(
            inputs, not scores.is_seq2seq(self.module) and (is_a_copy or scores.shifts_its_labels(self.module))
        )

    def take_fused(self, fused: FusedOutput) -> None:
        scored = scores.of_fused(fused)
        self.answer = Answer(
            fused_heads.LOGITS, fused.guesses, fused.targets, scored, fused.likeliest(), True, fused_heads.NOTE
        )

    def keep_targets(self, labels: torch.Tensor) -> None:
        """A model with a fused loss returns no logits, and its labels can still be shown."""
        self._targets_alone = Scores("tokens", {"token_targets": labels.long().masked_fill(labels < 0, IGNORED)})

    def keep_drawn(self, draw: Draw) -> None:
        """Copy what else the loader gave, in case the script compares outside torch."""
        signature = on_host(self.given.small["signature"]).tobytes()
        names = [
            name
            for name in draw.tensors
            if draw.signatures.get(name) != signature and not re.search("attention|type|_ids", name)
        ]
        others = (draw.tensors[name].get() for name in names)
        self._drawn = [
            tensor.clone() for tensor in others if tensor is not None and tensor.shape[:1] == (self.given.count,)
        ]

    def drawn_answer(self) -> Answer | None:
        """Pair an output with the loader's tensor, if that is the only one that fits it."""
        for name, output in self.outputs.items():
            if len(answers := list(filter(None, (self.fitted(name, output, tensor) for tensor in self._drawn)))) == 1:
                return answers[0]
        return None

    def reduce_answer(self) -> None:
        """Copy the answer out of the script's tensors, keeping only the likeliest tokens of a large vocabulary."""
        if (answer := self.answer) is None or answer.is_copied:
            return
        prediction, guesses, likeliest = answer.prediction, answer.scores.guesses, {}
        if answer.scores.kind == "tokens" and logits.is_over_a_vocabulary(prediction):
            likeliest = logits.likeliest(prediction, [answer.target])
        if guesses is not None and (likeliest or prediction.numel() > _MOST_COPIED):
            prediction = guesses.reshape(answer.target.shape)
        self.answer = Answer(
            answer.name, prediction.clone(), answer.target.clone(), answer.scores.detached(), likeliest, True
        )
        self.outputs, self._drawn = {}, []

    def keep_outputs(self, outputs: Inputs) -> None:
        self.outputs = {}
        for name, tensor in predictions_among(outputs, self.given.count).items():
            is_large = tensor.numel() > _MOST_COPIED
            if not is_large or (tensor.ndim > 2 and not self.outputs):
                self.outputs[name] = tensor.argmax(self._class_axis) if is_large else tensor.detach().clone()

    @property
    def _class_axis(self) -> int:
        return -1 if self.given.geometry.kind == "tokens" else 1

    def compare(self, match: Match) -> bool:
        """Take the targets from a call of the script's, and return whether they fit this batch."""
        target, prediction = without_broadcast(match.target), match.prediction.detach()
        if not (is_plain(target) and is_plain(prediction)) or not target.numel():
            return False
        if match.use == "classes":
            target = target.argmax(1) if target.shape == prediction.shape and target.is_floating_point() else target
            self.answer = (
                self._of_classes(match.output, prediction, target, match.ignored) if prediction.ndim > 1 else None
            )
        elif match.use == "equality":
            self._take_equality(match.output, prediction, target)
        elif match.use != "difference" or target.shape == prediction.shape:
            kind: LossKind = "squares" if match.use == "difference" else match.use
            self.answer = self._of_values(kind, match.output, prediction, target, match.is_on_logits)
        return self.answer is not None

    def _take_equality(self, name: str, guesses: torch.Tensor, target: torch.Tensor) -> None:
        count, output = self.given.count, self.outputs.get(name)
        if target.numel() % count:
            return
        self.answer = answer = None if output is None else self.fitted(name, output, target, are_classes=True)
        ours = answer.scores.guesses if answer else None
        # With a threshold or a slice of its own, the script's guesses are the ones that its metric counts.
        target = self._masked(target)
        if guesses.numel() == target.numel() and (
            ours is None or ((ours.flatten() != guesses.long().flatten()) & (target.flatten() != IGNORED)).any()
        ):
            self.answer, self.has_the_scripts_guesses = self._of_guesses(name, guesses, target), ours is not None
        if ours is None and output is not None and output.numel() == target.numel():  # It regresses the class's number.
            ours, answer = output.round(), None
        labels = [tensor for tensor in self._drawn if tensor.numel() == target.numel() and tensor.dtype is target.dtype]
        if ours is not None and (len(labels) == 1 or self.answer is not answer):
            loader_labels = labels[0] if len(labels) == 1 else target
            is_hit = ours.flatten() == loader_labels.flatten().to(ours.device)
            self.likeliest_hits = (is_hit & (target.flatten().to(ours.device) != IGNORED)).sum()

    def fitted(self, name: str, output: torch.Tensor, target: torch.Tensor, are_classes: bool = False) -> Answer | None:
        """Work out from their shapes and values how an output is to be compared with a target."""
        target = target.to(output.device)
        if target.numel() % self.given.count:
            return None
        is_whole = not target.is_floating_point() or bool((target % 1 == 0).all())
        if not output.is_floating_point():
            return self._of_guesses(name, output, target) if output.numel() == target.numel() else None
        if output.numel() == target.numel():
            is_binary = bool(((target == 0) | (target == 1)).all())
            if (
                is_binary
                and output.ndim == 2
                and output.shape[1] > 1
                and bool((target.reshape(output.shape).sum(1) == 1).all())
            ):
                return self.fitted(name, output, target.reshape(output.shape).argmax(1))
            if is_binary:
                return self._of_values("binary", name, output, target, not bool(((output >= 0) & (output <= 1)).all()))
            return None if are_classes else self._of_values("squares", name, output, target)
        axes = [
            axis
            for axis in (self._class_axis, 1, -1)
            if output.ndim > 1 and output.shape[axis] * target.numel() == output.numel()
        ]
        if not (axes and is_whole):
            return None
        rows = output.flatten(0, -2) if axes[0] == -1 else output
        first = rows[0].float()
        are_probabilities = bool((first >= 0).all() & ((first.sum(0) - 1).abs() < _PROBABILITY_TOLERANCE).all())
        answer = self._of_classes(
            name, rows.float().log() if are_probabilities else rows, self._masked(target), IGNORED
        )
        return answer and (replace(answer, prediction=output) if are_probabilities and output.ndim == 2 else answer)

    def _masked(self, target: torch.Tensor) -> torch.Tensor:
        is_left_as_it_is = self._ignored == IGNORED or target.numel() == self.given.count
        return target if is_left_as_it_is else target.long().masked_fill(target == self._ignored, IGNORED)

    def _of_classes(self, name: str, rows: torch.Tensor, target: torch.Tensor, ignored: int) -> Answer | None:
        count, is_text = self.given.count, self.given.geometry.kind == "tokens"
        scored = scores.of_classes(rows, target, count, ignored, is_text)
        if scored is None:
            return None
        if scored.kind == "class":
            return Answer(name, rows.reshape(count, -1), scored.tensors["labels"].nan_to_num(IGNORED).long(), scored)
        target = target.long().masked_fill(target == ignored, IGNORED)
        if is_text or rows.ndim == 2:
            return Answer(
                name, rows.movedim(1, -1).reshape(count, -1, rows.shape[1]), target.reshape(count, -1), scored
            )
        return Answer(name, rows, target.reshape(count, *rows.shape[2:]), scored)

    def _of_values(
        self, kind: LossKind, name: str, output: torch.Tensor, target: torch.Tensor, are_logits: bool = True
    ) -> Answer | None:
        given, output = output, output.float().logit(1e-7) if kind == "binary" and not are_logits else output
        scored = scores.of_values(kind, output, target, self.given.count)
        if scored is None:
            return None
        shape: tuple[int, ...] = output.shape if len(output) == self.given.count else (self.given.count, -1)
        shape = (self.given.count,) if output.numel() == self.given.count else shape
        # Fractional targets are values, as an autoencoder's pixels are.
        if kind == "binary" and bool((target % 1 != 0).any()):
            name, output = (f"{name}/sigmoid", output.sigmoid()) if are_logits else (name, given)
        elif kind == "binary" and "logit" not in name:
            name = f"{name}/logits"
        return Answer(name, output.reshape(shape), target.reshape(shape), scored)

    def _of_guesses(self, name: str, guesses: torch.Tensor, target: torch.Tensor) -> Answer:
        count = self.given.count
        shape = (count,) if target.numel() == count else target.shape if len(target) == count else (count, -1)
        scored = scores.of_guesses(guesses, target, count, self.given.geometry.kind == "tokens")
        return Answer(name, guesses.long().reshape(shape), target.long().reshape(shape), scored)


def take_drawn_targets(batches: Sequence[EvaluatedBatch], task: TrainingTask, is_whole: bool) -> bool:
    """Where the script compares out of sight, take the loader's labels if they suit the task, and say whether so."""
    answers = {batch: answer for batch in batches if not batch.answer and (answer := batch.drawn_answer())}
    classified = [answer for answer in answers.values() if answer.scores.kind == "class"]
    if classified:
        labels = torch.cat([answer.target.flatten() for answer in classified])
        # Features may look like class scores, and a set without labels often has placeholders.
        classes = max(int(labels.max()) + 1, 2) if task.class_count is None else task.class_count
        are_placeholders = len(labels) >= _LEAST_PLACEHOLDERS and int(labels.min()) == int(labels.max())
        is_as_trained = classified[0].scores.class_count == classes and task.takes_the_loaders_labels is not False
        if not is_as_trained or (are_placeholders and is_whole):
            return False
    for batch, answer in answers.items():
        batch.answer = answer
        batch.reduce_answer()
    return bool(answers)


def predictions_among(outputs: Inputs, count: int) -> dict[str, torch.Tensor]:
    """Return the first few outputs that may have a prediction for each sample, with any logits first."""
    fitting = {
        name: tensor[None] if count == 1 and tensor.ndim == 1 else tensor
        for name, tensor in outputs.items()
        if is_plain(tensor) and tensor.is_floating_point() and tensor.ndim and tensor.numel()
        if not tensor.numel() % count and "loss" not in name
    }
    return {name: fitting[name] for name in sorted(fitting, key=lambda name: "logits" not in name)[:3]}


def without_broadcast(tensor: torch.Tensor) -> torch.Tensor:
    """Undo `expand`, as in the usual code for top-k accuracy."""
    if not is_plain(tensor):
        return tensor
    return tensor[tuple(slice(0, 1) if not stride else slice(None) for stride in tensor.stride())]
