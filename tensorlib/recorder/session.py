"""Turns what the hooks tell into steps, logs each, and saves those that are due or at fault."""

from __future__ import annotations

import itertools
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn.modules.loss import _Loss
from torch.optim import Optimizer

from tensorlib.core.meaning import Role
from tensorlib.recorder import alarms, devices, facts, hooks, loss_form, loss_graph, side_pass
from tensorlib.recorder.alarms import Alarms
from tensorlib.recorder.audit import Auditor
from tensorlib.recorder.calls import Call, CallWatcher, detached
from tensorlib.recorder.collecting import Collector
from tensorlib.recorder.copies import has_nan, is_finite, local, quietly, tensors_in
from tensorlib.recorder.devices import Number, Numbers, Post
from tensorlib.recorder.evaluation import EvaluationLooks, Evaluations, numbers_among
from tensorlib.recorder.hooks import Arguments
from tensorlib.recorder.loss_graph import LossCode, LossWatcher
from tensorlib.recorder.models import Models, parameters_of
from tensorlib.recorder.norms import Norms
from tensorlib.recorder.numbering import Numbering
from tensorlib.recorder.optimizers import Optimizers
from tensorlib.recorder.options import Options
from tensorlib.recorder.phase import Phase, Step
from tensorlib.recorder.samples import FixedSamples
from tensorlib.recorder.tap import Keeping, Tap
from tensorlib.recording.items import Item
from tensorlib.recording.ranks import ranks_in_environment
from tensorlib.recording.writer import Writer

_NORM, _FACT = "\0norm", "\0fact:"  # No number that the user passes has such a name.
# The first steps, and then a few in a row now and then, show whether the loader moves on and shuffles.
_FIRST_SAMPLED, _SAMPLED_IN_A_ROW, _SAMPLED_EVERY = 100, 3, 32
_MOST_ACCUMULATED = 1024
_MOST_THROWN_AWAY = 32  # So many backward passes may go into finding an adversarial batch.
_MOST_UNJUDGED = 32  # With more numbers than this on their way, a step's batches are let go rather than waited for.

_open_sessions: weakref.WeakValueDictionary[tuple[str, int], Session] = weakref.WeakValueDictionary()


def rank_and_ranks() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return ranks_in_environment()


class Session:
    """An automatic one finds the end of each step itself. Otherwise its owner calls `end_step`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module | None,
        options: Options,
        *,
        automatic: bool,
        first_step: int | None = None,
    ) -> None:
        self.options, self.automatic, self.models = options, automatic, Models(model)
        fixed = None
        if options.dataset is not None:
            with side_pass.own_random_state(torch.device("cpu")):
                fixed = FixedSamples(options.dataset, options.samples, options.predict)
        folder, (rank, ranks) = Path(path).expanduser().absolute(), rank_and_ranks()
        # In a notebook, running a cell again makes a new recorder while the old one is still open.
        if earlier := _open_sessions.get((os.path.realpath(folder), rank)):
            earlier.close()
        self.writer = Writer(folder, rank, ranks, options.max_bytes, options.summarises, announce=automatic)
        _open_sessions[os.path.realpath(folder), rank] = self
        self.numbering = Numbering(self.writer, first_step, restarts_afresh=automatic)
        options.write_settings(self.writer)
        self._keeping = Keeping(options.layer_samples, options.wants, self.writer, options.max_bytes is not None)
        self._collector = Collector(self.models, self._keeping, fixed)
        self._post = Post()
        self.evaluations = Evaluations(self._keeping, self._post)
        self.calls, self._loss_watcher = CallWatcher(self), LossWatcher()
        self._looks = EvaluationLooks(self._keeping)
        self._auditor = Auditor(self.models, self.writer, options.every)
        self._optimizers = Optimizers(self.models, self.writer, self._post)
        self.finds_evaluation_loss = automatic
        self._seeks_tokenizer = automatic and options.tokenizer is None and options.vocabulary is None
        self.is_closed = self._model_returns_loss = False
        self._phase, self._ending = Phase(), cast(Phase | None, None)
        self._step: Step | None = None
        self._alarms: dict[object, Alarms] = {}
        self._norms: Norms | None = None
        self._scaler: Any = None
        self._unscaled: set[int] = set()
        self._usual_backwards, self._steps_seen, self._passes_thrown_away = 1, 0, 0
        self._last_saved: int | None = None
        self._process = os.getpid()
        if options.optimizer is not None:
            self.optimizer_made(options.optimizer)
        hooks.attach(self)

    def is_due(self, number: int) -> bool:
        return number % self.options.every == 0

    @property
    def _may_be_due(self) -> bool:
        # While a round of several optimizers is open, this phase may still belong to it.
        return self.is_due(self.numbering.next) or (self._step is not None and self.is_due(self._step.number))

    # What the hooks tell of forward passes.

    def call_begins(self, call: Call) -> Tap | None:
        self._loss_watcher.stop_learning()
        if not call.has_gradients:
            return self._looks.begin(call, self._last_saved) if self.automatic else None
        self.numbering.look_at(self.models)
        self.evaluations.finish()
        self._end_step_without_update()
        self._auditor.finish()
        phase = self._phase
        if phase.is_after_backward:
            phase.begin_group()
        if not self._may_be_due or not phase.has_room:
            return None
        if call.model not in phase.taps or not call.path:
            phase.taps[call.model] = Tap(call.model, self._keeping, is_live=True)
        return phase.taps[call.model]

    def call_ended(self, call: Call, args: Arguments, kwargs: dict[str, Any], output: Any) -> None:
        if not call.has_gradients:
            self._evaluation_ended(call, args, kwargs, output)
            return
        # By the time that this batch is judged, the loader may have used its memory again.
        call.keep(args, kwargs, output, copy=devices.is_deferred(call.device) or self._usual_backwards > 1)
        self._phase.add(call)
        if not call.training and self._auditor.passes.was_training and self.numbering.last is not None:
            self._auditor.passes.evaluated(call, self.numbering.last)  # Not everyone turns gradients off to evaluate.
        if call.module._modules or not call.path:
            loss_graph.mark_as_model_output(output)
        self._loss_watcher.outside_models()

    def _evaluation_ended(self, call: Call, args: Arguments, kwargs: dict[str, Any], output: Any) -> None:
        if isinstance(call.module, _Loss):
            self.loss_module_ran(output)
            return
        call.keep(args, kwargs, None, copy=False)
        if call.training and self._is_audited(call.device):
            self._auditor.passes.keep(call)
        if self.numbering.last is None:
            return
        self._looks.end(self.numbering.last)
        self._auditor.passes.evaluated(call, self.numbering.last)
        if isinstance(output, Mapping) and isinstance(output.get("loss"), torch.Tensor):
            self.loss_module_ran(output["loss"])
        elif (
            self._model_returns_loss and len(scalars := [one for _, one in tensors_in(output, "") if not one.ndim]) == 1
        ):
            self.loss_module_ran(scalars[0])

    def _is_audited(self, device: torch.device) -> bool:
        return self._auditor.is_due(self._may_be_due, devices.is_deferred(device))

    def loss_module_ran(self, loss: torch.Tensor) -> None:
        last = self.numbering.last
        if self.finds_evaluation_loss and last is not None and not torch.is_grad_enabled():
            self.evaluations.add(last, "eval", {"loss": local(loss).float().mean()}, save=False)

    # What they tell of backward passes and updates.

    def scaling(self, scaler: Any) -> None:
        self._scaler = scaler

    def unscaling(self, optimizer: Optimizer) -> None:
        with self.writer.guarded("Watching the scaler"):
            self._unscaled |= {id(parameter) for parameter in parameters_of(optimizer)}

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._optimizers.made(optimizer)
        self._auditor.know(optimizer)

    def loaded(self, given: int, outcome: Any) -> None:
        with self.writer.guarded("Watching weights being loaded"):
            if found := facts.of_loading(given, outcome.missing_keys, outcome.unexpected_keys):
                self._auditor.unloaded = [found]

    def before_backward(self, losses: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | None]) -> None:
        with self.writer.guarded("Watching a backward pass"):
            self.calls.abandon()
            losses = [loss for loss in losses if isinstance(loss, torch.Tensor)]
            phase = self._phase
            self._add_loss(phase, losses, weights)
            if self.automatic and not self.models.parameters():
                self.models.adopt_all_of(loss_graph.leaves_of(losses))
            if self._seeks_tokenizer:
                self._seeks_tokenizer = False
                Options(tokenizer=self.models.tokenizer()).write_settings(self.writer)
            is_broken = (
                phase.loss is not None and not devices.is_deferred(phase.loss.device) and not math.isfinite(phase.loss)
            )
            code = self._loss_watcher.look(losses, is_broken and not phase.loss_code_is_broken)
            phase.loss_code, phase.target = [*phase.loss_code[-63:], code], code.target
            phase.loss_code_is_broken = is_broken
            if self._may_be_due:
                target = loss_graph.target_of(losses)
                phase.target = loss_form.labels_written_by_hand(losses) if target is None else target
            if losses:
                self._look_closer(phase, losses, code)

    def _look_closer(self, phase: Phase, losses: Sequence[torch.Tensor], code: LossCode) -> None:
        calls, is_audited = phase.last_calls, self._is_audited(losses[0].device)
        if not self._optimizers.are_several:  # Rivals put each other in eval mode on purpose.
            phase.modes |= self._auditor.passes.trained(calls, is_audited)
        self._auditor.before_backward(losses, calls, code.sources, is_audited)
        if is_audited:
            near = loss_graph.nodes_behind(losses, 3, into_models=True)
            self._model_returns_loss = any(not one.ndim for call in calls for one in call.outputs) and any(
                map(loss_graph.is_model_output, near)
            )
        if self._is_sampled and calls and not phase.backwards:
            with self.writer.guarded("Looking at a batch"), quietly():
                phase.sampled = facts.of_batch(calls, losses)

    @property
    def _is_sampled(self) -> bool:
        return self._steps_seen < _FIRST_SAMPLED or self._steps_seen % _SAMPLED_EVERY < _SAMPLED_IN_A_ROW

    def _add_loss(self, phase: Phase, losses: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | None]) -> None:
        scaler, self._scaler = self._scaler or self.options.scaler, None
        phase.scale, self._unscaled = None, set()
        if scaler is not None and scaler.is_enabled() and losses:
            with hooks.heard_only_by():  # Asking for the scale itself would wait for the device.
                phase.scale = scaler.scale(torch.ones((), device=losses[0].device))
        for loss, weight in itertools.zip_longest(losses, weights[: len(losses)]):
            if loss.numel() == 1:
                value = local(loss) if weight is None else local(loss) * weight.detach()
                value = value.sum(dtype=torch.float64 if value.dtype is torch.float64 else torch.float32)
                value = value if phase.scale is None else value / phase.scale
                phase.loss = value if phase.loss is None else phase.loss + value.to(phase.loss.device)

    def after_backward(self) -> None:
        with self.writer.guarded("Watching a backward pass"):
            phase = self._phase
            phase.backwards, phase.is_after_backward, phase.gradients = phase.backwards + 1, True, None
            self._norms = Norms.of(self.models.parameters(), phase.scale)
            with self.writer.guarded("Auditing a step"):
                self._auditor.after_backward(self._norms)
            if not self.automatic:
                return
            self._optimizers.remember_gradient()
            # Clipping comes next, and would hide how large the gradients were and where they broke.
            if phase.backwards >= self._usual_backwards and (self._may_be_due or self._looks_faulty(phase)):
                phase.gradients = self._collector.gradients(phase.scale)
            if not self._optimizers.will_update or phase.backwards >= _MOST_ACCUMULATED:
                self.end_step()

    def _looks_faulty(self, phase: Phase) -> bool:
        if self._norms is None or self._norms.is_deferred:
            return False
        loss, norm = None if phase.loss is None else float(phase.loss), float(self._norms.total())
        return any(alarms.would_be(loss, norm, phase.scale is not None) for alarms in self._alarms.values())

    def _end_step_without_update(self) -> None:
        """Gradients that are cleared without an update were a step's, unless they only prepared its batch."""
        phase = self._phase
        if not (self.automatic and phase.backwards and self._optimizers.were_gradients_cleared()):
            return
        self._auditor.cleared()
        self._passes_thrown_away += 1
        if (
            self._optimizers.will_update
            and self._passes_thrown_away < _MOST_THROWN_AWAY
            and not self._looks_faulty(phase)
        ):
            self._phase = Phase(modes=phase.modes)
        else:
            self.end_step()

    def updating(self, optimizer: Optimizer) -> None:
        with self.writer.guarded("Watching an update"):
            is_ours = self._optimizers.is_ours(optimizer, adopt=self.automatic)
            with self.writer.guarded("Auditing a step"):
                self._auditor.updating(optimizer, self._norms, self._unscaled)
            if not is_ours:
                return
            if not self.automatic:
                number = self.numbering.last if self._phase.is_empty else self.numbering.next
                if number is not None:
                    self._log_update(optimizer, number)
                return
            # A scaler, a subclass or a wrapper tells of one update several times.
            if self._phase.is_empty and not self._optimizers.is_awaited(optimizer, self._step):
                return
            if self._step and id(optimizer) in self._step.optimizers:
                self._close_step()
            step, self._passes_thrown_away = self._end_phase(optimizer), 0
            step.optimizers.add(id(optimizer))
            self._log_update(optimizer, step.number)
            if self._optimizers.is_round_complete(step):
                self._close_step()

    def _log_update(self, optimizer: Optimizer, number: int) -> None:
        is_saved = number == self._last_saved or self.is_due(number)
        self._optimizers.log(optimizer, number, is_saved)

    # Ending a step.

    def end_step(self, passed: Mapping[str, torch.Tensor] | None = None, number: int | None = None) -> None:
        with self.writer.guarded("Recording a step"):
            self._close_step()
            self._phase.passed = dict(passed or {})
            self._optimizers.named_by_user |= self._phase.passed.keys()
            self._end_phase(None, number)
            given, last = self.options.optimizer, self.numbering.last
            if given is not None and last is not None and not self.automatic and self._optimizers.is_ours(given, False):
                self._log_update(given, last)
            self._close_step()

    def _end_phase(self, optimizer: Optimizer | None, number: int | None = None) -> Step:
        self.calls.abandon()
        self._loss_watcher.stop_learning()
        self.evaluations.finish()
        phase, self._phase = self._phase, Phase()
        if self._step is None:
            self.numbering.look_at(self.models)
            self._step = Step(self.numbering.take(number))
            self._steps_seen += 1
        step, is_due = self._step, self.is_due(self._step.number)
        self._usual_backwards = phase.backwards or self._usual_backwards
        if not phase.backwards and not step.optimizers:  # Gradients may have been set by hand.
            self._norms = Norms.of(self.models.parameters())
        own = optimizer if self._optimizers.are_several else None
        step.facts |= phase.modes
        self._auditor.phase_ended(phase.last_calls)
        self._ending = phase
        try:
            self._post.send(self._numbers(phase, own), partial(self._judge, step, phase, own))
            self._post.deliver(wait=is_due)
        finally:
            self._ending = None
        if is_due or phase.fault or step.fault:
            self._collect(step, phase, own)
        elif len(self._post) > _MOST_UNJUDGED:
            phase.calls, phase.loss_code, phase.passed = [], [], {}
        elif len(self._post):
            phase.passed = detached(phase.passed, copy=True)
        return step

    def _numbers(self, phase: Phase, optimizer: Optimizer | None) -> dict[str, Number]:
        numbers: dict[str, Number] = {}
        if self._norms is not None:
            numbers[_NORM] = self._norms.total(optimizer)
        if phase.scale is not None:
            numbers["loss_scale"] = phase.scale
        numbers |= {_FACT + name: value for name, value in phase.sampled.items()}
        if "loss" in phase.passed:
            loss = local(phase.passed["loss"])
            numbers["loss"] = loss if loss.numel() == 1 else loss.float().mean()
        elif phase.loss is not None and (self.automatic or phase.calls):
            numbers["loss"] = phase.loss
        else:
            phase.loss = None  # That backward was of another model's loss.
        return {
            name: value for name, value in numbers_among(phase.passed).items() if self.options.wants(name)
        } | numbers

    def _judge(self, step: Step, phase: Phase, optimizer: Optimizer | None, numbers: Numbers) -> None:
        loss, norm = numbers.pop("loss", None), numbers.pop(_NORM, None)
        for name in [name for name in numbers if name.startswith(_FACT)]:
            step.facts.setdefault(name.removeprefix(_FACT), numbers.pop(name))
        norm_name = "gradient_norm_of_shards" if any(model.is_sharded for model in self.models.all) else "gradient_norm"
        if loss is not None:
            step.values["loss"] = step.values.get("loss", 0.0) + loss
        if norm is not None:
            step.values[norm_name] = math.hypot(step.values.get(norm_name, 0.0), norm)
        if optimizer is not None and loss is not None:
            step.values[f"loss/{self._optimizers.label_of(optimizer)}"] = loss
        step.values |= numbers
        phase.fault = self._alarms.setdefault(id(optimizer), Alarms()).fault(loss, norm, phase.scale is not None)
        if phase.fault and phase is not self._ending and not step.items:
            with self.writer.guarded("Recording a step"):
                items = self._collector.of_late_fault(phase, step.number)
                if phase.fault == alarms.BROKEN_GRADIENT:  # The gradients are gone, and their norm stands for them.
                    items.append(Item(norm_name, np.array(norm, np.float32), Role.GRADIENT))
                self.writer.save(step.number, "train", items, phase.fault)
                step.facts |= phase.facts | {"fault": phase.fault}

    def _collect(self, step: Step, phase: Phase, optimizer: Optimizer | None) -> None:
        gradients = phase.gradients
        if gradients is None:
            gradients = self._collector.gradients(self._norms.scale if self._norms else None, self._unscaled)
        own = {id(parameter) for parameter in parameters_of(optimizer)} if optimizer else gradients.keys()
        chosen = [item for owner, item in gradients.items() if owner in own]
        for item in self._collector.of_phase(phase, chosen, step.items.keys()):
            # What the user passes outranks our own names, and what a faulty phase saw outranks an earlier one's.
            if item.name not in step.items or item.name in phase.passed or phase.fault:
                step.items[item.name] = item
        if optimizer is not None and "loss" in step.values:
            step.items["loss"] = Item("loss", np.array(step.values["loss"], np.float32), Role.LOSS)
        step.fault = step.fault or phase.fault
        step.facts |= phase.facts | ({"fault": step.fault} if step.fault else {})
        if logits := {
            item.name: item.about["largest_logit"] for item in step.items.values() if "largest_logit" in item.about
        }:
            step.facts["largest_logits"] = logits
        self._last_saved = step.number

    def _close_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._optimizers.end_round(step)
        self._auditor.step_ended(step.number)
        self._post.send({}, lambda _: self.writer.log(step.number, "train", step.values, step.facts))
        self._post.deliver()
        if step.items:
            self.writer.save(step.number, "train", list(step.items.values()), step.fault)

    def close(self) -> None:
        if self.is_closed or os.getpid() != self._process:
            return
        self.is_closed = True
        hooks.detach(self)
        with self.writer.guarded("Finishing the recording"):
            self.calls.abandon()
            self._loss_watcher.stop_learning()
            self._keep_unfinished_step()
            self._close_step()
            self.evaluations.finish()
            self._post.deliver(wait=True)
            self._auditor.close()
        if self.numbering.last is not None:
            self.writer.write_settings({"last_step": self.numbering.last})
        self.writer.close()

    def _keep_unfinished_step(self) -> None:
        """A script may stop at the first NaN, before its step is complete. That step is the one to see."""
        phase = self._phase
        outputs = phase.calls[-1].outputs if phase.calls else []
        if phase.loss is None and any(map(has_nan, outputs)):
            phase.loss = torch.tensor(math.nan)
        is_broken = phase.loss is not None and not is_finite(phase.loss)
        if is_broken or (self.automatic and phase.backwards and self.numbering.last is None):
            self.end_step()
