"""Saves the models' inputs, layer outputs, outputs and targets."""

import weakref
from dataclasses import dataclass, field

import torch

from tensorlib.core.roles_and_axes import Role
from tensorlib.recorder import events
from tensorlib.recorder.extra_passes.isolation import PassRefused
from tensorlib.recorder.extra_passes.replay import replay
from tensorlib.recorder.network.forward import ForwardPass
from tensorlib.recorder.network.kept_tensors import KeptTensor
from tensorlib.recorder.network.models import Model
from tensorlib.recorder.network.state import weights_size
from tensorlib.recorder.network.steps import Phase
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.pytorch import graph, loss_terms
from tensorlib.recorder.pytorch.tensors import tensors_in
from tensorlib.recorder.saving.activation_capture import ActivationCapture
from tensorlib.recorder.saving.pending import PendingSave
from tensorlib.recorder.saving.streams import Stream

_OTHER_RANDOM_NUMBERS = "From an eager pass on a copy, whose random numbers may differ from the compiled model's."


@dataclass
class _Batch:
    """The captures of one batch. With gradient accumulation, only the last batch is saved."""

    captures: dict[Model, ActivationCapture] = field(default_factory=dict)
    target: KeptTensor | None = None


class LayerOutputs(Observer):
    activity = "Copying layer outputs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._batches: weakref.WeakKeyDictionary[Phase, _Batch] = weakref.WeakKeyDictionary()
        self._has_seen_a_pass = False
        self._running: weakref.WeakKeyDictionary[ForwardPass, ActivationCapture] = weakref.WeakKeyDictionary()

    def on_forward_started(self, event: events.ForwardStarted) -> None:
        forward, phase = event.forward, event.now.phase
        if not forward.has_gradients:
            return
        self._has_seen_a_pass = True
        if event.is_new_batch or phase not in self._batches:
            self._batches[phase] = _Batch()
        if not event.now.may_be_saved or not phase.has_room:
            return
        captures = self._batches[phase].captures
        if forward.model not in captures or not forward.path:
            if (budget := self.writer.save_budget(weights_size(self.models))) is None:
                return
            share = budget._replace(activations=budget.activations / len(self.models.all))
            captures[forward.model] = ActivationCapture(forward.model, self.context.policy, share)
        self._running[forward] = capture = captures[forward.model]
        capture.begin(event.inputs)
        if not forward.is_opaque:  # Looking into compiled code would compile it anew.
            event.watch(capture)

    def on_forward_ended(self, event: events.ForwardEnded) -> None:
        if capture := self._running.pop(event.forward, None):
            capture.end(dict(tensors_in(event.output, "output")), is_whole_model=not event.forward.path)

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        batch, target = self._batches.setdefault(event.now.phase, _Batch()), graph.target_among(event.nodes)
        if target is None and event.now.may_be_saved:
            target = graph.target_among(graph.nodes_behind(event.losses, graph.MOST_LOSS_NODES, into_models=True))
            target = loss_terms.labels_written_by_hand(event.losses) if target is None else target
        batch.target = None if target is None else KeptTensor(target)
        if batch.target and event.now.may_be_saved:
            batch.target.pin()
        for capture in batch.captures.values():
            capture.finish(target)

    def on_saving(self, event: events.Saving) -> None:
        phase, save, policy = event.ended.phase, event.save, self.context.policy
        batch = self._batches.pop(phase, _Batch())
        target = batch.target.get() if batch.target else None
        if target is not None and save.target is None and policy.is_wanted("target"):
            save.target = policy.item("target", Stream.of(target), Role.TARGET, save.spool, save.budget.activations)
        passes = phase.passes[phase.last_batch :]
        captures = {
            model: capture
            for model, capture in batch.captures.items()
            if any(forward.model is model for forward in passes)
        }
        save.captures += captures.values() or self._capture_inputs_and_outputs(passes, save, target)
        if not self._has_seen_a_pass and self.models.all and (phase.backwards or self.context.finds_steps):
            self.notes.add(
                "No module of the model was seen running, so inputs and layer outputs aren't recorded. "
                "That happens inside a compiled function, or where the model's forward calls no module."
            )
        elif passes and not event.fault_event and not captures and not self.context.finds_steps:
            self.notes.add("Where the step number given to step() jumps, a save has no layer outputs.", warn=False)
        elif not event.fault_event:  # At a NaN, the search for its operation gives the layer outputs.
            self._add_hidden_layers([forward for forward in passes if _hides_layers(forward, captures)], save)

    def _capture_inputs_and_outputs(
        self, passes: list[ForwardPass], save: PendingSave, target: torch.Tensor | None
    ) -> list[ActivationCapture]:
        """Capture only the inputs and outputs, which are all that is left of a step that wasn't due to be saved."""
        captures: dict[Model, ActivationCapture] = {}
        whole = {forward.model: forward for forward in passes if not forward.path}
        for forward in (forward for forward in passes if whole.get(forward.model, forward) is forward):
            if forward.model not in captures:
                captures[forward.model] = ActivationCapture(forward.model, self.context.policy, save.budget)
            captures[forward.model].begin(forward.inputs())
            captures[forward.model].end(forward.outputs(), is_whole_model=not forward.path)
        for capture in captures.values():
            capture.finish(target)
        return list(captures.values())

    def _add_hidden_layers(self, passes: list[ForwardPass], save: PendingSave) -> None:
        if any(isinstance(forward.module, torch.jit.ScriptModule) for forward in passes):
            self.notes.add(
                "The layers inside a TorchScript module aren't recorded. Record the model before scripting it."
            )
            return
        if not passes:
            return
        try:
            if not self.context.may_run_extra_passes:
                raise PassRefused("extra passes are turned off")
            rerun = replay(passes, self.context.policy, save.budget)
        except PassRefused as reason:
            self.notes.add(f"A compiled model's layer outputs aren't recorded, as {reason}.")
            return
        if rerun.failure:
            self.notes.add(
                f"A copy of the compiled model failed, so later layers aren't recorded: {rerun.failure}", "copy"
            )
        for capture in rerun.captures.values() if rerun.has_drawn else ():
            capture.remark(_OTHER_RANDOM_NUMBERS)
            self.notes.add(f"A compiled model's layer outputs are approximate. {_OTHER_RANDOM_NUMBERS}")
        save.captures += rerun.captures.values()


def _hides_layers(forward: ForwardPass, captures: dict[Model, ActivationCapture]) -> bool:
    capture, module = captures.get(forward.model), forward.module
    is_unseen = capture is not None and not capture.has_seen_inside and module is not None and len(module._modules) > 0
    # A layer that uses its children's weights without calling them hides nothing.
    return forward.is_opaque or (is_unseen and isinstance(module, torch.jit.ScriptModule))
