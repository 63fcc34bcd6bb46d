"""What is noted about a training besides its tensors: settings, modes and the like."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from tensorlib.recorder.copies import local
from tensorlib.recorder.devices import Number
from tensorlib.recorder.model_state import Owned
from tensorlib.recorder.models import Models

_MOST_RATES = 16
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


def of_optimizer(optimizer: Optimizer, owned: Sequence[Owned]) -> dict[str, Any]:
    names = {id(one.tensor): one.name for one in owned}
    groups = [
        {key: value for key, value in group.items() if key not in ("params", "lr", "param_names") and value is not None}
        | {"parameters": [names[id(one)] for one in group["params"] if id(one) in names], "count": len(group["params"])}
        for group in optimizer.param_groups
    ]
    return {"class": type(optimizer).__name__, "groups": groups}


def modes_of(models: Models) -> dict[str, dict[str, Any]]:
    """The mode of each model, and of the layers that behave by their mode."""
    modes: dict[str, dict[str, Any]] = {}
    for model in models.all:
        for member in model.members.values():
            module = member.module()
            if module is not None and (not member.path or isinstance(module, _DropoutNd | _NormBase)):
                settings = {
                    key: getattr(module, key) for key in ("p", "momentum") if member.path and hasattr(module, key)
                }
                modes[model.full_name(member.path)] = {
                    "module": type(module).__name__,
                    "training": module.training,
                    **settings,
                }
    return modes


def fingerprint(batch: torch.Tensor) -> torch.Tensor:
    """A sum that is the same for the same batch, over few enough values to be taken at every step."""
    # An odd stride doesn't keep to the border of pictures, whose sides are usually even.
    stride = batch.numel() // _FINGERPRINT_VALUES | 1
    if stride > 1 or type(batch) is not torch.Tensor or batch.is_complex():
        batch = local(batch).reshape(-1)[::stride].real
    return batch.sum(dtype=torch.float32)
