"""What is noted about a training besides its tensors: settings, modes and the like."""

import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from tensorlib.recorder import loss_form, places
from tensorlib.recorder.calls import Call
from tensorlib.recorder.copies import local
from tensorlib.recorder.devices import Number
from tensorlib.recorder.models import Models, clean_path, unwrapped_module

_MOST_RATES, _MOST_LAYERS = 16, 64
_SETTINGS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "momentum", "betas", "maximize")
_FINGERPRINT_VALUES = 4096


def learning_rates(optimizer: Optimizer, place: int) -> dict[str, Number]:
    """`place` counts the optimizers from 0. The first group of the first has the plain name."""
    rates: dict[str, Number] = {}
    for at, group in enumerate(optimizer.param_groups[:_MOST_RATES]):
        if group.get("lr") is not None:
            own = [f"optimizer_{place}" if place else "", f"group_{at}" if at else ""]
            rates["/".join(filter(None, ["learning_rate", *own]))] = group["lr"]
    return rates


def updates_of(optimizer: Optimizer) -> int:
    """How many it has made by its own count, or 0 if it keeps none."""
    counts = (state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state)
    return max((int(count) for count in islice(counts, 8)), default=0)


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Those of each group."""
    return [
        {
            key: float(value) if isinstance(value, torch.Tensor) else value
            for key, value in group.items()
            if key in _SETTINGS and value is not None
        }
        for group in optimizer.param_groups
    ]


def calling_line() -> str | None:
    return places.chosen_source(places.stack_from(sys._getframe()))


def layers_in(module: nn.Module, name: str, training: bool) -> list[dict[str, Any]]:
    """The layers that behave by their mode, and are in this one. A norm that is frozen on its own doesn't count."""
    found = []
    for path, parent in unwrapped_module(module).named_modules():
        block = ".".join(filter(None, [name, clean_path(path)]))
        for key, layer in parent.named_children():
            is_norm = isinstance(layer, _NormBase) and layer.track_running_stats
            drops = (isinstance(layer, _DropoutNd) and layer.p) or (isinstance(layer, nn.RNNBase) and layer.dropout)
            if (is_norm or drops) and layer.training == parent.training == training:
                found.append({"layer": f"{block}.{key}".lstrip("."), "block": block, "is_norm": is_norm})
    return found[:_MOST_LAYERS]


def evaluating_layers(models: Models) -> set[str]:
    members = ((model, member.path, member.module()) for model in models.all for member in model.members.values())
    return {model.full_name(path) for model, path, module in members if module is not None and not module.training}


def of_loading(given: int, missing: Sequence[str], unexpected: Sequence[str]) -> dict[str, Any] | None:
    """With strict=False, a checkpoint whose names don't fit is passed over in silence."""
    if not missing or len(unexpected) < 0.9 * given or not given:
        return None
    examples = {"missing_key": missing[0], "unexpected_key": unexpected[0], "source": calling_line()}
    return {"given": given, "missing": len(missing), "unexpected": len(unexpected), **examples}


def of_batch(calls: Sequence[Call], losses: Sequence[torch.Tensor]) -> dict[str, Number]:
    """A few numbers, none of which waits for the device."""
    found = next((call.main_input for call in reversed(calls) if call.module is calls[0].module), None)
    if found is None or found[1].layout is not torch.strided:
        return {}
    numbers: dict[str, Number] = {"input_fingerprint": _fingerprint(found[1])}
    labels = loss_form.labels_of(losses)
    if labels is not None and labels.numel() in found[1].shape[:2]:
        numbers["label_spread"], numbers["label_mean"] = torch.std_mean(local(labels).float(), correction=0)
        numbers["label_count"] = labels.numel()
    return numbers


def _fingerprint(batch: torch.Tensor) -> torch.Tensor:
    """A number that is the same for the same batch, over few enough values to be cheap."""
    # An odd stride doesn't keep to the border of pictures, whose sides are usually even.
    values = local(batch).reshape(-1)[:: batch.numel() // _FINGERPRINT_VALUES | 1].real.float()
    # A plain sum would be the same for all batches of one-hot or standardised samples.
    return values.cumsum(0).square().sum()
