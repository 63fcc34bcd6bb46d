"""Finds a detector's boxes among what it is given and what it returns, in torchvision's and Hugging Face's forms."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from tensorlib.analysis.detection.forms import from_logits
from tensorlib.core.data import Array
from tensorlib.recorder.pytorch.tensors import on_host

PictureBoxes = dict[str, Array]  # Boxes, with their labels and their scores or crowd flags.

_COLUMNS = ("boxes", "labels", "class_labels", "scores", "iscrowd")


def has_boxes(names: Iterable[str]) -> bool:
    return any(name.endswith(("/boxes", "/pred_boxes")) for name in names)


def listed_boxes(tensors: Mapping[str, torch.Tensor]) -> list[PictureBoxes]:
    """Copy a list that has a dict for each picture."""
    folders = [
        name.removesuffix("boxes")
        for name, tensor in tensors.items()
        if name.endswith("/boxes") and tensor.shape[1:] == (4,)
    ]
    return [
        {
            key: _copied(tensor)
            for key in _COLUMNS
            if (tensor := tensors.get(folder + key)) is not None
            and tensor.shape[:1] == tensors[f"{folder}boxes"].shape[:1]
        }
        for folder in folders
    ]


def predicted_boxes(outputs: Mapping[str, torch.Tensor], module: nn.Module) -> list[PictureBoxes]:
    boxes, logits = outputs.get("output/pred_boxes"), outputs.get("output/logits", outputs.get("output/pred_logits"))
    if boxes is None or logits is None or boxes.shape != (*logits.shape[:2], 4):
        return listed_boxes(outputs)
    config: Any = vars(module).get("config")
    classes = len(vars(config).get("id2label") or ()) if hasattr(config, "__dict__") else 0
    ranked = [from_logits(of_picture, classes) for of_picture in _copied(logits)]
    return [
        {"pred_boxes": of_picture[queries], "labels": labels, "scores": scores.astype("f4")}
        for of_picture, (queries, labels, scores) in zip(_copied(boxes), ranked, strict=True)
    ]


def pictures_in(inputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Return each picture as (channels, height, width), cut to the frame that its boxes are shares of."""
    batch = next((tensor for tensor in inputs.values() if tensor.ndim == 4), None)
    if batch is None:
        return [tensor for name, tensor in inputs.items() if tensor.ndim == 3 and not name.endswith("masks")]
    # Hugging Face's processors state that frame. It takes in the padding if they padded the boxes' pictures too.
    sizes = [tensor.tolist() for name, tensor in inputs.items() if name.endswith("/size") and tensor.shape == (2,)]
    masks = inputs.get("input/pixel_mask")
    if len(sizes) != len(batch):
        if masks is None or masks.shape[1:] != batch.shape[2:]:
            return list(batch)
        sizes = [[mask[:, 0].sum(), mask[0].sum()] for mask in masks]
    return [picture[:, : int(height), : int(width)] for picture, (height, width) in zip(batch, sizes, strict=False)]


def _copied(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    return on_host(tensor.float() if tensor.is_floating_point() else tensor).copy()
