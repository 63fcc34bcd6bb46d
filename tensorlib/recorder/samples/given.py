"""Reduces what a model is given to a few values of each sample, on its device, and makes a table's batch of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from msgspec import structs
from torch import nn

from tensorlib.analysis.samples import geometry, hashing
from tensorlib.analysis.samples.collecting import Identities, LateArrays, SampleBatch
from tensorlib.analysis.samples.geometry import Geometry
from tensorlib.core.data import Array
from tensorlib.core.masks import is_padding_mask
from tensorlib.core.samples import IGNORED, SplitInfo
from tensorlib.recorder.network.forward import Inputs, data_among
from tensorlib.recorder.pytorch.devices import ArrayReadout
from tensorlib.recorder.pytorch.tensors import is_plain
from tensorlib.recorder.samples.draws import Draw, signature_of
from tensorlib.recorder.samples.scores import Scores, architecture_of, label_names, may_mask_itself
from tensorlib.semantics.prediction_names import is_an_attention_mask

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_OTHER_INPUTS, _MOST_OTHER_VALUES, _MOST_TOKENS = 3, 256, 2**22


@dataclass
class TrainingTask:
    """What training's targets have shown, which an evaluation can't see in time."""

    is_sequence_first: bool = False
    class_count: int | None = None  # It is 0 where a sample's target is no single class.
    ignored: int = IGNORED  # The label of the tokens or pixels that its loss leaves out.
    takes_the_loaders_labels: bool | None = None  # A script may shift or map them before its loss.
    # All of a graph's nodes go through the model, and the loss takes only some. This is the signature of their labels.
    labels_of_some_rows: torch.Tensor | None = None


def main_among(inputs: Inputs) -> tuple[str, torch.Tensor] | None:
    data = {name: tensor for name, tensor in data_among(inputs).items() if is_plain(tensor) and tensor.numel()}
    name = next((name for name in data if name.endswith("/input_ids")), next(iter(data), None))
    if name is None:
        return None
    # A detector takes a list of pictures, which has no batch axis.
    is_listed = data[name].ndim == 3 and len(data[name]) == 3 and min(data[name].shape[1:]) >= 32 and name != "input"
    return None if is_listed else (name, data[name])


@dataclass(frozen=True)
class Given:
    name: str
    shape: list[int]  # Of one sample.
    count: int
    geometry: Geometry
    small: dict[str, torch.Tensor]  # What the host needs of every sample.
    shown: torch.Tensor  # A view of the batch, thinned if its samples are large.
    is_whole: bool  # Whether that has every value.

    @classmethod
    def of(cls, inputs: Inputs, is_sequence_first: bool) -> Self | None:
        if (chosen := main_among(inputs)) is None:
            return None
        name, main = chosen[0], chosen[1].detach()
        small = {"signature": signature_of(main)}
        if main.ndim == 1 and main.is_floating_point():  # It is one sample, as an agent's observation is.
            main = main[None]
        main = main.swapaxes(0, 1) if is_sequence_first and main.ndim > 1 else main
        count, holds_ids = len(main), main.dtype in (torch.int64, torch.int32) and main.numel() <= _MOST_TOKENS
        shape = Geometry.of(tuple(main.shape), holds_ids)
        if shape.kind == "tokens":
            masks = (tensor for key, tensor in inputs.items() if is_an_attention_mask(key) and "decoder" not in key)
            mask = next((mask for mask in masks if mask.shape == main.shape), None)
            small |= {"tokens": main} | ({} if mask is None else {"mask": mask != 0})
            # An argument that is passed by position has no name, so its values must show whether it is the mask.
            unnamed = [key for key in inputs if key[-1].isdigit() and key != name and inputs[key].shape == main.shape]
            if mask is None:
                small |= {f"unnamed/{key}": inputs[key].detach().float() for key in unnamed[:_MOST_OTHER_INPUTS]}
            numbers = {key: tensor for key, tensor in data_among(inputs).items() if tensor.is_floating_point()}
            small |= _other_inputs({key: numbers[key] for key in numbers if key not in unnamed}, name, main)
            return cls(name, list(main.shape[1:]), count, shape, small, main, is_whole=True)
        small["points"] = shape.points(main).float()
        if small["points"].numel() < main.numel():
            # A sum of integers is exact, so it tells samples apart that differ only between the points.
            small["checksums"] = main.view(_WORDS[main.itemsize]).sum(list(range(1, main.ndim)))
        small |= _other_inputs(data_among(inputs), name, main)
        is_whole = main[0].numel() <= geometry.MOST_SHOWN
        shown = geometry.thinned(shape.channels_first(main), geometry.MOST_SHOWN, leading=2)
        return cls(name, list(main.shape[1:]), count, shape, small, shown, is_whole)

    def detached(self) -> Self:
        """Return a copy that outlasts the script's batch."""
        small = {name: tensor.clone() for name, tensor in self.small.items()}
        return replace(self, small=small, shown=small["tokens"] if "tokens" in small else self.shown.clone())

    def of_rows(self, rows: torch.Tensor) -> Self:
        small = {name: tensor if name == "signature" else tensor[rows] for name, tensor in self.small.items()}
        return replace(self, count=len(rows), small=small, shown=self.shown[rows])

    def info(
        self, name: str, source: str | None, scored: Scores | None, draw: Draw | None, module: nn.Module | None
    ) -> SplitInfo:
        names = (draw.dataset.class_names if draw else []) or (label_names(module) if module is not None else [])
        info = SplitInfo(
            name,
            self.geometry.kind,
            self.shape,
            source=source,
            class_names=names,
            batch_size=draw.batch_size if draw else 0,
        )
        info = structs.replace(info, target_kind=scored.kind, class_count=scored.class_count) if scored else info
        if module is None:
            return info
        return structs.replace(info, architecture=architecture_of(module), may_mask_itself=may_mask_itself(module))

    def batch(
        self,
        step: int,
        arrays: Mapping[str, Array],
        targets: torch.Tensor | None,
        identities: Identities | None,
        padding: int | None,
    ) -> SampleBatch:
        """`arrays` has the small tensors and the scores, and `targets` those that are to be seen beside the inputs."""
        scores = {
            key: arrays[key]
            for key in ("labels", "losses", "predictions", "suspicions", "target_values")
            if key in arrays
        }
        if "tokens" in arrays:
            return _batch_of_tokens(step, arrays, scores, identities, padding)
        contents = hashing.of_values(arrays["points"].reshape(self.count, -1))
        if "checksums" in arrays:
            contents = contents ^ hashing.mixed(arrays["checksums"])
        if "others" in arrays:
            contents = hashing.mixed(contents) ^ hashing.of_values(arrays["others"])

        def example_of(place: int) -> LateArrays:
            parts = {"input": self.shown[place]} | ({} if targets is None else {"target": targets[place]})
            parts |= {"generated": self.small["generated"][place]} if "generated" in self.small else {}
            return ArrayReadout(parts).arrays

        return SampleBatch(step, contents, example_of, identities, arrays["points"], scores=scores)


def _other_inputs(inputs: Inputs, name: str, main: torch.Tensor) -> dict[str, torch.Tensor]:
    """Two samples with the same main input may differ in another, as a table's rows with the same categories do."""
    others = [
        tensor.detach().reshape(len(main), -1)[:, :_MOST_OTHER_VALUES].float().to(main.device)
        for key, tensor in inputs.items()
        if key != name and is_plain(tensor) and len(tensor) == len(main) and tensor.numel()
    ]
    return {"others": torch.cat(others[:_MOST_OTHER_INPUTS], 1)} if others else {}


def _batch_of_tokens(
    step: int, arrays: Mapping[str, Array], scores: dict[str, Array], identities: Identities | None, padding: int | None
) -> SampleBatch:
    tokens, mask, targets = arrays["tokens"], arrays.get("mask"), arrays.get("token_targets")
    if mask is None:
        unnamed = (values for key, values in arrays.items() if key.startswith("unnamed/"))
        mask = next((values == 1 for values in unnamed if is_padding_mask(values, tokens)), None)
    is_real = _before_padding(tokens, padding) if mask is None else mask

    def example_of(place: int) -> LateArrays:
        parts = {"input": tokens, "mask": mask, "target": targets, "generated": arrays.get("generated")}
        copies = {name: part[place].copy() for name, part in parts.items() if part is not None}
        return lambda: copies

    contents = hashing.of_tokens(tokens, is_real)
    if "others" in arrays:
        contents = hashing.mixed(contents) ^ hashing.of_values(arrays["others"])
    return SampleBatch(step, contents, example_of, identities, None, tokens, is_real, targets, scores)


def _before_padding(tokens: Array, padding: int | None) -> Array:
    """Without a mask, padding is a run of the pad token at the end of a row."""
    if padding is None:
        return np.ones(tokens.shape, bool)
    return np.asarray(np.logical_or.accumulate(tokens[:, ::-1] != padding, 1)[:, ::-1])


def follows_down_the_rows(tokens: Array, targets: Array) -> bool:
    """Return whether each target is the token of the next row, as in a batch that has the sequence first."""
    if tokens.shape != targets.shape or len(tokens) < 3 or (targets == IGNORED).all():
        return False
    return bool((tokens[1:] == targets[:-1]).all() and not (tokens[:, 1:] == targets[:, :-1]).all())
