"""Measures how far each trainable parameter moves, from a strided sample of its values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from tensorlib.core.data import Array
from tensorlib.core.facts import CopyProgress, Facts, ParameterStats
from tensorlib.recorder import events
from tensorlib.recorder.network.state import StateTensor, state_of
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.observers.repeated_use import SELDOM
from tensorlib.recorder.pytorch.tensors import dtype_name, is_plain, samples_on_host

_MOST_BACKWARDS = 8  # An audit examines at most this many backward passes.


@dataclass
class _Start:
    values: Array
    had_gradient: Array


class ParameterMovement(Observer):
    activity = "Measuring the parameters"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._starts: dict[str, _Start] = {}
        # The attributes below describe the current audit, keyed by parameter id.
        self._before: dict[int, Array] | None = None
        self._gradients: dict[int, Array] = {}
        self._norms: dict[int, float] = {}
        self._in_eval_mode: set[int] = set()
        self._backwards = 0
        self._copy_used_at: int | None = None

    def _trained(self) -> list[StateTensor]:
        # A sharded model's parameters are other tensors in each part of a step.
        return [] if self.models.are_sharded else [entry for entry in state_of(self.models) if entry.is_trainable]

    def on_audit_started(self, event: events.AuditStarted) -> None:
        self._before, self._gradients, self._norms, self._backwards = {}, {}, {}, 0

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        self._backwards += 1
        if event.now.phase.gradients.unreadable_reason:
            self._before = None
        if self._before is not None and self._backwards <= _MOST_BACKWARDS:
            trained = {id(entry.tensor): entry.tensor for entry in self._trained()}
            self._before |= samples_on_host({key: trained[key] for key in trained if key not in self._before})
            modules = (module for model in self.models.all for _, module in model.modules() if not module.training)
            self._in_eval_mode = {id(parameter) for module in modules for parameter in module._parameters.values()}

    def on_backward_ended(self, event: events.BackwardEnded) -> None:
        norms = event.now.phase.gradients.norms
        if self._before is not None and norms is not None and self._backwards <= _MOST_BACKWARDS:
            self._norms |= zip(norms.parameter_ids, norms.per_parameter.tolist(), strict=True)
            gradients = {
                id(parameter): parameter.grad for parameter in self.models.parameters() if id(parameter) in self._before
            }
            self._gradients |= samples_on_host(
                {key: grad for key, grad in gradients.items() if grad is not None and not grad.is_sparse}
            )

    def on_audit_ended(self, event: events.AuditEnded) -> None:
        before, self._before = self._before, None
        if not before:
            return
        trained = [entry for entry in self._trained() if id(entry.tensor) in before]
        after = samples_on_host({id(entry.tensor): entry.tensor for entry in trained})
        holders = {
            key: (index, group) for index, known in enumerate(event.optimizers) for key, group in known.groups.items()
        }
        parameters = {}
        for entry in trained:
            key, name = id(entry.tensor), entry.address.name
            if len(after[key]) == len(before[key]):
                if name not in self._starts or len(self._starts[name].values) != len(after[key]):
                    self._starts[name] = _Start(before[key], np.zeros(len(after[key]), bool))
                parameters[name] = self._update_stats(
                    entry.tensor, self._starts[name], before[key], after[key], holders
                )
        checksum = float(sum(np.abs(values).sum() for values in before.values()))
        self.writer.log(event.step, "train", facts=Facts(parameters=parameters, weight_checksum=checksum))

    def _update_stats(
        self,
        parameter: torch.Tensor,
        start: _Start,
        before: Array,
        after: Array,
        holders: Mapping[int, tuple[int, int]],
    ) -> ParameterStats:
        key = id(parameter)
        gradient, norm, uphill = self._gradients.get(key), self._norms.get(key), None
        with np.errstate(all="ignore"):
            update = _rms(after - before)
            if gradient is not None:
                start.had_gradient |= gradient != 0
                if update and _rms(gradient):
                    uphill = round(float(np.mean((after - before) * gradient)) / update / _rms(gradient), 2)
        return replace(
            _stats_since(start, after),
            size=_rms(before),
            count=parameter.numel(),
            held_by=holders.get(key),
            gradient=None if norm is None else float(f"{norm / math.sqrt(parameter.numel()):.3g}"),
            update=update,
            uphill=uphill,
            dtype=dtype_name(parameter.dtype),
            is_matrix=parameter.ndim > 1,
            is_in_eval_mode=key in self._in_eval_mode,
        )

    def on_inferred(self, event: events.Inferred) -> None:
        """Measure how far a copy of the model, such as a moving average, has followed the training."""
        if event.is_trained_model or event.step is None:
            return
        last, self._copy_used_at = self._copy_used_at, event.step
        if (last is not None and event.step - last < SELDOM) or not (pairs := self._paired_with(event.root)):
            return
        trained, copied = (self._distance({name: pair[side] for name, pair in pairs.items()}) for side in (0, 1))
        if trained > 0:
            progress = CopyProgress(copied / trained, event.source)
            self.writer.log(event.step, "eval", facts=Facts(copy_progress=progress))

    def _paired_with(self, copy: nn.Module) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        names, theirs = {id(entry.tensor): entry.address.name for entry in self._trained()}, list(copy.parameters())
        roots = (root for model in self.models.all if (root := model.root) is not None and root is not copy)
        for ours in (list(root.parameters()) for root in roots):
            if all(map(_is_readable, (*ours, *theirs))) and [part.shape for part in ours] == [
                part.shape for part in theirs
            ]:
                pairs = zip(ours, theirs, strict=True)
                return {names[id(pair[0])]: pair for pair in pairs if names.get(id(pair[0])) in self._starts}
        return {}

    def _distance(self, tensors: Mapping[str, torch.Tensor]) -> float:
        sampled = samples_on_host(tensors)
        starts = {name: self._starts[name].values for name in sampled}
        return sum(_rms(sampled[name] - start) for name, start in starts.items() if len(start) == len(sampled[name]))

    def on_weights_leaving(self, event: events.WeightsLeaving) -> None:
        trained = {entry.address.name: entry.tensor for entry in self._trained() if entry.address.name in self._starts}
        final = {
            name: _stats_since(self._starts[name], after)
            for name, after in samples_on_host(trained).items()
            if len(after) == len(self._starts[name].values)
        }
        if final:
            self.writer.log(event.step, "train", facts=Facts(final_parameters=final))


def _is_readable(parameter: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and is_plain(parameter)


def _rms(values: Array) -> float:
    with np.errstate(all="ignore"):
        return float(f"{np.sqrt(np.square(values, dtype=np.float64).sum() / max(len(values), 1)):.3g}")


def _stats_since(start: _Start, after: Array) -> ParameterStats:
    stuck = round(float(np.mean((after == start.values)[start.had_gradient])), 2) if start.had_gradient.any() else None
    with np.errstate(all="ignore"):
        return ParameterStats(_rms(after), _rms(start.values), _rms(after - start.values), stuck=stuck)
