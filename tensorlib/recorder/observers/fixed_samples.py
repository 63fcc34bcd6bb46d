"""Saves the model's predictions on the samples that the user chose."""

from tensorlib.core.roles_and_axes import Role
from tensorlib.recorder import events
from tensorlib.recorder.extra_passes.isolation import PassRefused
from tensorlib.recorder.observers.observer import Observer
from tensorlib.recorder.saving import logits
from tensorlib.recorder.saving.pending import PendingSave
from tensorlib.recorder.saving.streams import Stream
from tensorlib.recorder.saving.weights import refer_if_unchanged
from tensorlib.recording.items import Item


class FixedSamplePredictions(Observer):
    activity = "Running the fixed samples"

    def on_saving(self, event: events.Saving) -> None:
        if not (event.fault_event and event.fault_event.is_late):
            self._add(event.save)

    def on_saving_last_step(self, event: events.SavingLastStep) -> None:
        self._add(event.save)

    def _add(self, save: PendingSave) -> None:
        fixed, policy = self.context.fixed_samples, self.context.policy
        model = next((model for model in self.models.all if model.root is not None), None)
        if fixed is None or model is None or save.samples is not None:
            return
        save.samples = []
        try:
            tensors = fixed.run(model)
        except PassRefused as reason:
            self.notes.add(f"The model isn't run on the fixed samples, as {reason}.")
            return
        model_inputs = {name: tensor for name, role, tensor in tensors if role is not Role.PREDICTION}
        for name, role, tensor in (named for named in tensors if policy.is_wanted(named[0])):
            is_large = role is Role.PREDICTION and self.writer.space.is_bounded and logits.may_be_large_logits(tensor)
            labels = logits.labels_among(model_inputs, tensor) if is_large else []
            item, stream = Item(name, None, role), Stream.of(tensor)
            if labels or not refer_if_unchanged(item, stream, policy):
                policy.filled(
                    item, stream, save.spool, has_room=not labels and stream.nbytes <= save.budget.activations
                )
            save.samples += [item, *(logits.kept_of(name, tensor, labels, save.spool) if labels else ())]
