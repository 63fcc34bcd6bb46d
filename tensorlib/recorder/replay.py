"""Runs a step's calls again, to see inside compiled code or to find what broke."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from tensorlib.recorder import devices, hooks, places
from tensorlib.recorder.calls import Call, detached
from tensorlib.recorder.copies import has_nan, is_finite, tensors_in
from tensorlib.recorder.hooks import Arguments
from tensorlib.recorder.models import Model, unwrapped_module
from tensorlib.recorder.places import Culprit
from tensorlib.recorder.side_pass import NeedsOtherRanks, undisturbed
from tensorlib.recorder.tap import Keeping, Tap
from tensorlib.recorder.tracing import Tracer

NOT_ALONE = (
    "This model needs the other ranks to run, so it isn't run again on the side. Fixed samples are left out, "
    "as are layer outputs and the broken operation at an unscheduled save."
)


@dataclass
class Replayed:
    taps: dict[Model, Tap] = field(default_factory=dict)
    culprit: Culprit | None = None
    is_broken: bool = False  # Whether any call gave NaN or infinity, whoever is to blame.
    drew_random_numbers: bool = False


class Follower:
    """Tells a tap of every module that a pass on the side calls, and knows which is running."""

    outermost: nn.Module | None = None
    every_module = True

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._paths: list[str] = []

    def entering(self, module: nn.Module, args: Arguments) -> None:
        member = self._tap.model.member(module)
        self._paths.append(member.path if member else self._path())
        self._tap.entering(module, args)

    def left(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any], output: Any) -> None:
        del self._paths[-1:]
        self._tap.left(module, output)

    def _path(self) -> str:
        return self._paths[-1] if self._paths else ""

    def running(self) -> str:
        return self._tap.model.full_name(self._path())


def replay(
    calls: Sequence[Call],
    keeping: Keeping,
    trace: Literal["forward", "backward"] | None = None,
    stand_ins: Mapping[int, torch.Tensor] | None = None,
) -> Replayed:
    """When tracing, the taps are those of the first whole-model call that goes wrong, or else of the last."""
    replayed = Replayed()
    for call in calls:
        if call.model not in replayed.taps or not call.path:
            if replayed.is_broken:
                break
            replayed.taps[call.model] = Tap(call.model, keeping, is_live=False, faults_first=trace is not None)
        try:
            _run(call, replayed.taps[call.model], replayed, trace, stand_ins)
        except NeedsOtherRanks:
            keeping.writer.note(NOT_ALONE)
        except Exception as error:  # A model may check for NaN itself, and raise.
            keeping.writer.note(
                f"Running a batch again failed, so later layers aren't recorded: {str(error)[:300]}", "replay"
            )
    return replayed


def _run(
    call: Call, tap: Tap, replayed: Replayed, trace: str | None, stand_ins: Mapping[int, torch.Tensor] | None
) -> None:
    module, follower = unwrapped_module(call.module), Follower(tap)
    tracer = Tracer(follower.running, places.chosen_source(call.place)) if trace and not replayed.is_broken else None
    args, kwargs = detached(call.args, copy=True), detached(call.kwargs, copy=True)
    autocast = torch.autocast(call.device.type, call.autocast, call.autocast is not None, cache_enabled=False)
    output = None
    tap.begin(args, watch_attention=False)
    try:
        with undisturbed(call.model, [follower], stand_ins), torch.set_grad_enabled(trace == "backward"):
            if module.training != call.training:
                module.train(call.training)
            devices.set_random_state(call.device, call.random_state)
            with autocast, tap.watching_attention(), tracer or nullcontext():
                if tracer:
                    tracer.outer_frame = sys._getframe()
                output = module(*args, **kwargs)
            replayed.drew_random_numbers |= not all(
                map(torch.equal, call.random_state, devices.random_state(call.device))
            )
            if tracer and trace == "backward":
                _run_backward(module, output)
                replayed.culprit, replayed.is_broken = tracer.in_backward, tracer.in_backward is not None
    finally:
        tap.end(call.args, call.kwargs, output, is_root=not call.path)
    if tracer and trace == "forward" and (broken := [one for _, one in tensors_in(output, "") if not is_finite(one)]):
        replayed.culprit = next(filter(None, map(tracer.culprit_of, broken)), None)
        replayed.is_broken = replayed.culprit is not None or any(map(has_nan, broken))


def _run_backward(module: nn.Module, output: Any) -> None:
    """The true gradient of the output is gone. Any other finds an operation whose own derivative isn't finite."""
    outputs = [tensor for _, tensor in tensors_in(output, "") if tensor.requires_grad]
    outputs = [tensor for tensor in outputs if tensor.ndim == 0] or outputs
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if outputs and parameters:
        with hooks.heard_only_by():
            torch.autograd.grad(outputs, parameters, [torch.ones_like(one) for one in outputs], allow_unused=True)
