"""Compares a batch's predictions with its targets sample by sample, on their device and without waiting for it."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import PurePath
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional

from tensorlib.analysis.samples import geometry
from tensorlib.core.credentials import text_without_credentials
from tensorlib.core.facts import LossKind
from tensorlib.core.samples import IGNORED, Architecture, TargetKind
from tensorlib.recorder.network.forward import Inputs
from tensorlib.recorder.pytorch.tensors import PIECE, is_plain
from tensorlib.recorder.saving.fused_heads import FusedOutput

_MOST_TARGET_VALUES = 64
_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Scores:
    kind: TargetKind
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # Each has a row for each sample.
    class_count: int = 0
    shown: torch.Tensor | None = None  # The targets to see beside the inputs, such as masks.
    guesses: torch.Tensor | None = None  # The predicted class of each target.

    def detached(self) -> Self:
        """Return a copy, since some of the tensors are views of the script's own."""
        tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, shown=None if self.shown is None else self.shown.clone())


def of_classes(scores: torch.Tensor, target: torch.Tensor, count: int, ignored: int, is_text: bool) -> Scores | None:
    """`scores` has its classes on axis 1, and `target` its other axes."""
    classes = scores.shape[1]
    if target.numel() % count or target.numel() * classes != scores.numel():
        return None
    target = target.to(scores.device).long().reshape(scores.shape[:1] + scores.shape[2:])
    if target.numel() == count:
        labels = target.clamp(0, classes - 1).reshape(count, 1)
        is_scored = _are_scored(target, classes, ignored).reshape(count)
        logs = scores.reshape(count, classes).float().log_softmax(1)
        losses = -logs.gather(1, labels)[:, 0]
        margins = logs.scatter(1, labels, -math.inf).amax(1) + losses
        named = {"labels": labels[:, 0].float(), "losses": losses, "suspicions": margins}
        tensors = {name: values.masked_fill(~is_scored, math.nan) for name, values in named.items()}
        best = logs.argmax(1)
        return Scores("class", tensors | {"predictions": best}, classes, guesses=best)
    parts = [(part.float().logsumexp(1), part.argmax(1)) for part in _chunks(scores)]
    logs = of_the_targets(scores, target).float() - torch.cat([total for total, _ in parts])[:, None]
    return replace(
        of_positions(logs, target, count, classes, ignored, is_text), guesses=torch.cat([ids for _, ids in parts])
    )


def of_the_targets(scores: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Pick each target's score from axis 1, which is kept."""
    return scores.gather(1, target.clamp(0, scores.shape[1] - 1).reshape(len(scores), 1, *scores.shape[2:]))


def of_positions(
    logs: torch.Tensor, target: torch.Tensor, count: int, classes: int, ignored: int, is_text: bool
) -> Scores:
    """Score samples that have many targets each, such as tokens or pixels, from the targets' log-probabilities."""
    is_scored = _are_scored(target, classes, ignored)
    targets, by_sample = target.masked_fill(~is_scored, IGNORED), is_scored.reshape(count, -1)
    means = -logs.float().reshape(count, -1).masked_fill(~by_sample, 0).sum(1) / by_sample.sum(1)
    tensors = {"losses": means, "suspicions": means}
    if is_text:
        return Scores("tokens", tensors | {"token_targets": targets.reshape(count, -1)}, classes)
    return Scores("values", tensors, classes, _shown(targets, count))


def _are_scored(target: torch.Tensor, classes: int, ignored: int) -> torch.Tensor:
    return (target != ignored) & (target >= 0) & (target < classes)


def _chunks(scores: torch.Tensor) -> Iterator[torch.Tensor]:
    """Logits over a vocabulary may fill much of the device, so no copy is made of them all."""
    yield from scores.split(max(4 * PIECE * len(scores) // scores.numel(), 1))


def of_values(kind: LossKind, output: torch.Tensor, target: torch.Tensor, count: int) -> Scores | None:
    """`output` holds logits if the kind is binary, and else has the target's units."""
    if output.numel() != target.numel() or output.numel() % count:
        return None
    outputs, targets = output.float().reshape(count, -1), target.to(output.device).float().reshape(count, -1)
    if kind == "binary":
        losses = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(1)
    else:
        losses = (outputs - targets).abs().pow(2 if kind == "squares" else 1).mean(1)
    guesses = (outputs > 0).long() if kind == "binary" else None
    if targets.shape[1] > 1:
        return Scores(
            "values",
            {
                "losses": losses,
                "suspicions": losses,
                "target_values": geometry.thinned(targets, _MOST_TARGET_VALUES, 1),
            },
            0,
            _shown(target, count),
            guesses,
        )
    if guesses is None:
        tensors = {"labels": targets[:, 0], "predictions": outputs[:, 0], "losses": losses, "suspicions": losses}
        return Scores("number", tensors)
    labels = (targets[:, 0] > 0.5).float()
    tensors = {"labels": labels, "predictions": guesses[:, 0], "losses": losses}
    return Scores("class", tensors | {"suspicions": outputs[:, 0] * (1 - 2 * labels)}, 2, guesses=guesses)


def of_fused(fused: FusedOutput) -> Scores:
    is_scored = fused.targets != IGNORED
    means = -fused.log_probabilities.masked_fill(~is_scored, 0).sum(1) / is_scored.sum(1)
    tensors = {"losses": means, "suspicions": means, "token_targets": fused.targets}
    return Scores("tokens", tensors, fused.vocabulary, guesses=fused.guesses)


def of_guesses(guesses: torch.Tensor, target: torch.Tensor, count: int, is_text: bool) -> Scores:
    """The script has compared classes that it worked out in its own way, so there is no loss."""
    guesses, target = guesses.long().reshape(count, -1), target.long().reshape(count, -1)
    if target.shape[1] == 1:
        return Scores("class", {"labels": target[:, 0], "predictions": guesses[:, 0]}, guesses=guesses)
    return (
        Scores("tokens", {"token_targets": target}, guesses=guesses) if is_text else Scores("values", guesses=guesses)
    )


def confusion_of(guesses: torch.Tensor, target: torch.Tensor, classes: int) -> torch.Tensor:
    """Count the pairs in a tensor of shape (labels, predictions), leaving out the targets that are ignored."""
    labels, guesses = target.flatten().to(guesses.device), guesses.flatten()
    is_scored = (labels >= 0) & (labels < classes) & (guesses >= 0)  # A fused head doesn't tell its wrong guesses.
    cells = (labels * classes + guesses) * is_scored
    return cells.new_zeros(classes**2).scatter_add_(0, cells, is_scored.long()).view(classes, classes)


def _shown(target: torch.Tensor, count: int) -> torch.Tensor:
    target = target.detach() if len(target) == count else target.reshape(count, -1)
    return geometry.thinned(target, geometry.MOST_SHOWN, leading=2 if target.ndim > 3 else 1)


def _config_of(module: nn.Module) -> dict[str, Any]:
    configs = (vars(inner).get("config") for inner in islice(module.modules(), 8))
    return next((vars(config) for config in configs if type(config).__module__.startswith("transformers")), {})


def checkpoint_of_configuration(module: nn.Module) -> str | None:
    """Return the last part of the name that a Hugging Face model's configuration was read from."""
    name = PurePath(str(_config_of(module).get("_name_or_path") or "")).name
    return None if name.endswith(".json") else text_without_credentials(name) or None


def is_seq2seq(module: nn.Module) -> bool:
    return bool(_config_of(module).get("is_encoder_decoder"))


def architecture_of(module: nn.Module) -> Architecture | None:
    if not _config_of(module):
        return None
    is_causal = any(vars(inner).get("is_causal") is True for inner in islice(module.modules(), 64))
    return "seq2seq" if is_seq2seq(module) else "decoder" if is_causal or shifts_its_labels(module) else "encoder"


def may_mask_itself(module: nn.Module) -> bool:
    """Return whether it is a wrapper whose code speaks of a mask, which it may make for the model inside it."""
    code = getattr(inspect.getattr_static(type(module), "forward"), "__code__", None)
    is_a_wrapper = not any(kind.__module__.startswith(("transformers.", "peft.")) for kind in type(module).__mro__)
    return is_a_wrapper and (code is None or "mask" in str((code.co_names, code.co_varnames, code.co_consts)))


def label_names(module: nn.Module) -> list[str]:
    """Return the class names in a Hugging Face model's configuration, unless they are its placeholders."""
    names = _config_of(module).get("id2label") or {}
    return [] if names.get(0, "LABEL_0") == "LABEL_0" else [str(names.get(label, label)) for label in range(len(names))]


def shifts_its_labels(module: nn.Module) -> bool:
    """Return whether it is one of Hugging Face's decoders, whose output at a position is scored on the next label."""
    return any(
        type(inner).__name__.endswith(_CAUSAL_CLASSES) for inner in islice(module.modules(), 8)
    ) and not is_seq2seq(module)


def labels_among(inputs: Inputs, is_shifted: bool) -> torch.Tensor | None:
    """Return the targets that a model was given to work out its own loss, each at the position that predicts it."""
    named = {name.rpartition("/")[2]: tensor for name, tensor in inputs.items() if is_plain(tensor) and tensor.ndim}
    if "shift_labels" in named:
        return named["shift_labels"]
    labels = next((named[key] for key in ("labels", "label", "targets", "target") if key in named), None)
    if labels is None or labels.ndim != 2 or labels.is_floating_point() or not is_shifted:
        return labels
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
