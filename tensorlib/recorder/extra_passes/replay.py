"""Runs a step's passes again on a copy, to see inside compiled code or to find what made a NaN."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tensorlib.core.facts import Culprit, Direction
from tensorlib.recorder.extra_passes.isolation import NEEDS_OTHER_RANKS, PassRefused, Sandbox, in_a_sandbox
from tensorlib.recorder.extra_passes.tracing import Tracer
from tensorlib.recorder.network.forward import ForwardPass, named_inputs
from tensorlib.recorder.network.kept_tensors import InputFreed
from tensorlib.recorder.network.models import Model
from tensorlib.recorder.network.pass_tracker import PassTracker
from tensorlib.recorder.pytorch.tensors import all_tensors, has_nan, is_finite, tensors_in
from tensorlib.recorder.saving.activation_capture import ActivationCapture
from tensorlib.recorder.saving.policy import SavePolicy
from tensorlib.recording.space import SaveBudget


@dataclass
class Replay:
    captures: dict[Model, ActivationCapture] = field(default_factory=dict)
    culprit: Culprit | None = None  # Its module is a path within the `blamed` model.
    blamed: Model | None = None
    is_broken: bool = False  # Whether any pass gave NaN or infinity, whoever is to blame.
    has_drawn: bool = False  # Whether it used random numbers.
    failure: str = ""  # What the model itself raised, as it may at a NaN.


def replay(
    passes: Sequence[ForwardPass],
    policy: SavePolicy,
    budget: SaveBudget,
    trace: Direction | None = None,
    stand_ins: Mapping[int, torch.Tensor] | None = None,
) -> Replay:
    """Rerun passes on a copy. With `trace`, capture the first whole-model pass that goes wrong, or else the last."""
    if any(forward.model.is_sharded for forward in passes):
        raise PassRefused(NEEDS_OTHER_RANKS)

    def run(sandbox: Sandbox) -> Replay:
        result = Replay()
        for forward in passes:
            if forward.model not in result.captures or not forward.path:
                if result.is_broken:
                    break
                result.captures[forward.model] = ActivationCapture(
                    forward.model, policy, budget, faults_first=trace is not None
                )
            _run(forward, sandbox, policy, result, None if result.is_broken else trace)
        result.has_drawn = sandbox.generators.has_drawn
        return result

    try:
        return in_a_sandbox(run, stand_ins=stand_ins)
    except InputFreed:
        raise PassRefused("the script had already freed what the model was given") from None


def _run(forward: ForwardPass, sandbox: Sandbox, policy: SavePolicy, result: Replay, trace: Direction | None) -> None:
    if forward.module is None or forward.arguments is None:
        raise InputFreed
    module, (args, kwargs) = sandbox.copier.copy((forward.module, forward.arguments.get()))
    capture = result.captures[forward.model]
    tracker = PassTracker(
        lambda copied: forward.model.member(sandbox.copier.original_of(copied)),
        forward.path,
        policy.writer.notes,
        False,
    )
    tracker.watchers.append(capture)
    tracer = Tracer(lambda: tracker.path, forward.source, sys._getframe()) if trace else None
    autocast = torch.autocast(forward.device.type, forward.autocast, forward.autocast is not None, cache_enabled=False)
    capture.begin(named_inputs(args, kwargs))
    sandbox.generators.start_from(forward.random_states)
    output = None
    try:
        with sandbox.running(tracker), torch.set_grad_enabled(trace == "backward"):
            if module.training != forward.training:
                module.train(forward.training)
            tracker.start()
            with autocast, tracer or nullcontext():
                output = module(*args, **kwargs)
            tracker.stop()
            if trace == "backward":
                _run_backward(module, output)
    except Exception as error:
        result.failure = f"{type(error).__name__}: {str(error)[:200]}"
    capture.end(dict(tensors_in(output, "output")), is_whole_model=not forward.path)
    capture.finish()
    if tracer:
        broken = [tensor for tensor in all_tensors(output) if trace == "forward" and not is_finite(tensor)]
        result.culprit = tracer.in_backward or next(filter(None, map(tracer.culprit_of, broken)), None)
        result.blamed, result.is_broken = forward.model, result.culprit is not None or any(map(has_nan, broken))


def _run_backward(module: nn.Module, output: Any) -> None:
    """Backpropagate ones, which finds a non-finite derivative as well as the lost true gradient would."""
    outputs = [tensor for tensor in all_tensors(output) if tensor.requires_grad]
    outputs = [tensor for tensor in outputs if tensor.ndim == 0] or outputs
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if outputs and parameters:
        torch.autograd.grad(outputs, parameters, list(map(torch.ones_like, outputs)), allow_unused=True)
