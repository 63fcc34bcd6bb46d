"""Saves the loss, and the tensors that the user passes to `step()`."""

import weakref
from collections.abc import Mapping

import torch

from tensorlib.recorder import events
from tensorlib.recorder.network.forward import live_tensors
from tensorlib.recorder.network.kept_tensors import KeptTensor
from tensorlib.recorder.network.steps import Phase
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.saving.pending import PendingSave
from tensorlib.recorder.saving.streams import Stream
from tensorlib.semantics.roles import guess_role


class PassedValues(Observer):
    activity = "Copying what was passed to step()"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._kept: weakref.WeakKeyDictionary[Phase, dict[str, KeptTensor]] = weakref.WeakKeyDictionary()
        self._latest: dict[str, KeptTensor] = {}
        self._loss: torch.Tensor | None = None  # The sum over the step's phases.

    def on_phase_ended(self, event: events.PhaseEnded) -> None:
        phase = event.phase
        if phase.loss is not None:
            self._loss = phase.loss if self._loss is None else self._loss + phase.loss.to(self._loss.device)
        wanted = {name: tensor for name, tensor in phase.passed.items() if self.context.policy.is_wanted(name)}
        kept = {name: KeptTensor(tensor, is_input=False) for name, tensor in wanted.items()}
        self._kept[phase] = self._latest = kept if self._loss is None else {"loss": KeptTensor(self._loss), **kept}

    def on_step_ended(self, event: events.StepEnded) -> None:
        self._loss = None

    def on_saving(self, event: events.Saving) -> None:
        self._add(live_tensors(self._kept.get(event.ended.phase, {})), event.save)

    def on_saving_last_step(self, event: events.SavingLastStep) -> None:
        # The script may have written to a large tensor since.
        self._add(live_tensors({name: kept for name, kept in self._latest.items() if kept.copied_bytes}), event.save)

    def _add(self, tensors: Mapping[str, torch.Tensor], save: PendingSave) -> None:
        for name, tensor in tensors.items():
            role = guess_role(name, tuple(tensor.shape))
            save.named[name] = self.context.policy.item(name, Stream.of(tensor), role, save.spool, save.budget.state)
