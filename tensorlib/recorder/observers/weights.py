"""Saves the weights, buffers and gradients."""

import weakref
from dataclasses import replace
from typing import NamedTuple

import torch

from tensorlib.core.facts import Fault
from tensorlib.core.roles_and_axes import Role
from tensorlib.recorder import events
from tensorlib.recorder.network.models import ids_of, parameters_of
from tensorlib.recorder.network.state import state_of, weights_size
from tensorlib.recorder.network.steps import Gradients
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.saving.streams import Stream
from tensorlib.recorder.saving.weights import StateCopier, StateItem
from tensorlib.recording.items import AFTER_THE_UPDATE, Item
from tensorlib.recording.space import SaveBudget


class _Copies(NamedTuple):
    """Copied weights and gradients, keyed by parameter id."""

    weights: dict[int, StateItem]
    gradients: dict[int, StateItem]


class WeightsAndGradients(Observer):
    activity = "Copying weights and gradients"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # What had to be copied before the phase ended.
        self._early: weakref.WeakKeyDictionary[Gradients, _Copies] = weakref.WeakKeyDictionary()
        self._in_backward: StateCopier | None = None

    def _copier(self, budget: SaveBudget | None = None) -> StateCopier | None:
        budget = budget or self.writer.save_budget(weights_size(self.models))
        return None if budget is None else StateCopier(state_of(self.models), self.context.policy, budget)

    def _copy_gradients(self, gradients: Gradients) -> None:
        """Clipping comes next, and would hide how large the gradients were and where they broke."""
        is_due = self.context.finds_steps and not gradients.unreadable_reason and gradients not in self._early
        if is_due and (copier := self._copier()):
            self._early[gradients] = _Copies({}, copier.gradients(gradients.scale))

    def on_backward_ended(self, event: events.BackwardEnded) -> None:
        self._in_backward = None
        if event.may_be_last and event.now.may_be_saved:
            self._copy_gradients(event.now.phase.gradients)

    def on_fault_suspected(self, event: events.FaultSuspected) -> None:
        self._copy_gradients(event.phase.gradients)

    def on_updating(self, event: events.Updating) -> None:
        if event.is_in_backward and event.now.may_be_saved:
            self._in_backward = copier = self._in_backward or self._copier()
            if copier:
                ids = ids_of(parameters_of(event.optimizer))
                early = self._early.setdefault(event.now.phase.gradients, _Copies({}, {}))
                early.weights.update(copier.weights(ids))
                early.gradients.update(copier.gradients(event.gradients.scale, ids=ids))

    def on_saving(self, event: events.Saving) -> None:
        save, gradients, optimizer = event.save, event.ended.phase.gradients, event.ended.optimizer
        if event.fault_event and event.fault_event.is_late:
            norm = event.fault_event.gradient_norm
            if norm is not None and event.fault_event.fault is Fault.NON_FINITE_GRADIENT:
                # The gradients are gone, and their norm stands for them.
                values = Stream.of(torch.tensor(norm, device="cpu")).written_to(save.spool)
                save.named["gradient_norm"] = Item("gradient_norm", values, Role.GRADIENT)
            return
        if copier := self._copier(save.budget):
            early = self._early.get(gradients, _Copies({}, {}))
            save.weights = early.weights | save.weights
            save.weights = copier.weights(left_out=save.weights) | save.weights
            ids = optimizer.groups if optimizer else None
            if not gradients.unreadable_reason:
                copies = early.gradients or copier.gradients(gradients.scale, gradients.unscaled, ids)
                save.gradients |= {key: item for key, item in copies.items() if ids is None or key in ids}

    def on_saving_last_step(self, event: events.SavingLastStep) -> None:
        if copier := self._copier(event.save.budget):
            for key, (address, item) in copier.weights().items():
                note = " ".join(filter(None, [item.about.get("note"), AFTER_THE_UPDATE]))
                event.save.weights[key] = StateItem(address, replace(item, about=item.about | {"note": note}))
