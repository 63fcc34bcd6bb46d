"""Opens a save at each step that is due or at fault, and at the last, and writes what the others add to it."""

from tensorlib.core.facts import Facts
from tensorlib.recorder import events
from tensorlib.recorder.network.state import weights_size
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.saving.pending import PendingSave


class Saves(Observer):
    activity = "Saving a step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending: PendingSave | None = None
        self._phase = 0  # The id of the last phase that was added to it.
        self._last_saved: int | None = None

    def _opened(self, step: int) -> PendingSave | None:
        self.models.refresh(force=True)
        budget = self.writer.save_budget(weights_size(self.models))
        return None if budget is None else PendingSave(step, budget, self.writer.spool())

    def _add(self, ended: events.PhaseEnded, fault_event: events.FaultFound | None) -> None:
        self._pending, self._phase = self._pending or self._opened(ended.step.number), id(ended.phase)
        if self._pending:
            self._pending.fault = self._pending.fault or (fault_event.fault if fault_event else None)
            self.context.publish(events.Saving(self._pending, ended, fault_event))

    def on_phase_ended(self, event: events.PhaseEnded) -> None:
        if (self._pending and self._phase != id(event.phase)) or (event.step.is_due and not self._pending):
            self._add(event, None)
        self._phase = 0

    def on_fault_found(self, event: events.FaultFound) -> None:
        if not event.is_late:
            self._add(event.ended, event)
        elif event.ended.step.number != self._last_saved and (save := self._opened(event.ended.step.number)):
            self.notes.add(
                "A fault between scheduled saves is noticed after its update, and saved without weights or gradients."
            )
            save.fault = event.fault
            self.context.publish(events.Saving(save, event.ended, event))
            self._write(save)

    def on_step_ended(self, event: events.StepEnded) -> None:
        save, self._pending = self._pending, None
        if save:
            self._write(save)

    def on_weights_leaving(self, event: events.WeightsLeaving) -> None:
        if event.step != self._last_saved and (save := self._opened(event.step)):
            self.context.publish(events.SavingLastStep(save))
            if save.weights:
                self._write(save)

    def _write(self, save: PendingSave) -> None:
        items = save.items()
        logits = {item.name: float(item.about["largest_logit"]) for item in items if "largest_logit" in item.about}
        if logits:
            self.writer.log(save.step, "train", facts=Facts(largest_logits=logits))
        if items:
            self._last_saved = save.step
            self.writer.save(save.step, "train", items, save.fault or "")
            self.context.publish(events.Saved(save.step))
