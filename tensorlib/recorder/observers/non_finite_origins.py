"""Finds the operation that made the first NaN or infinity, inside a model or in the loss."""

import inspect
import math
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from msgspec.structs import replace

from tensorlib.core.facts import Culprit, Direction, Facts, Fault
from tensorlib.core.roles_and_axes import Role
from tensorlib.recorder import events
from tensorlib.recorder.extra_passes.isolation import PassRefused
from tensorlib.recorder.extra_passes.replay import Replay, replay
from tensorlib.recorder.network.state import state_of
from tensorlib.recorder.network.steps import Phase
from tensorlib.recorder.observers.loss_operations import Suspect, culprit_among, suspects_among
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.pytorch import graph, source_lines
from tensorlib.recorder.pytorch.devices import is_deferred
from tensorlib.recorder.pytorch.tensors import has_nan, is_finite
from tensorlib.reduce.passes import as_float
from tensorlib.sources.opening import open_run

_MOST_BACKWARDS = 64


class NonFiniteOrigins(Observer):
    activity = "Searching for the operation that made a NaN"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._suspects: weakref.WeakKeyDictionary[Phase, list[list[Suspect]]] = weakref.WeakKeyDictionary()
        self._was_broken = False

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        phase = event.now.phase
        is_unknown = phase.loss is not None and is_deferred(phase.loss.device)
        is_broken = phase.loss is not None and not is_unknown and not math.isfinite(phase.loss)
        is_newly_broken, self._was_broken = is_broken and not self._was_broken, is_broken
        nodes = graph.nodes_behind(event.losses, math.inf, into_models=False) if is_newly_broken else event.nodes
        suspects = suspects_among(nodes, event.sources, is_unknown or is_newly_broken)
        if suspects:
            self._suspects[phase] = [*self._suspects.get(phase, [])[1 - _MOST_BACKWARDS :], suspects]

    def on_saving(self, event: events.Saving) -> None:
        if event.fault_event is None or event.fault_event.fault is Fault.LOSS_SPIKE:
            return
        phase = event.ended.phase
        direction: Direction = "forward" if event.fault_event.fault is Fault.NON_FINITE_LOSS else "backward"
        of_backwards = (
            culprit_among(suspects, direction, self._files(phase)) for suspects in self._suspects.get(phase, ())
        )
        in_loss = next(filter(None, of_backwards), None)
        # Forward, the models come before the loss. Backward, they come after it.
        rerun = None if direction == "backward" and in_loss else self._traced(event, direction)
        if rerun and rerun.culprit and (model := rerun.blamed):
            culprit = rerun.culprit
            self._report(lambda: replace(culprit, module=model.full_name(culprit.module or "")), event)
        elif in_loss and (direction == "backward" or not _came_from_a_model(phase, rerun)):
            self._report(lambda: in_loss, event)

    def _report(self, culprit: Callable[[], Culprit], event: events.Saving) -> None:
        self.report(lambda: Facts(culprit=culprit()), event.ended.step.number)

    def _files(self, phase: Phase) -> list[str]:
        lines = [*source_lines.stack(), *(line for forward in phase.passes[-1:] for line in forward.lines)]
        files = [file for file, _ in lines]
        for model in self.models.all:
            with suppress(TypeError, OSError):
                files.append(inspect.getfile(type(model.root)))
        return files

    def _traced(self, event: events.Saving, direction: Direction) -> Replay | None:
        passes, save = event.ended.phase.passes, event.save
        if not passes:
            return None
        try:
            if not self.context.may_run_extra_passes:
                raise PassRefused("extra passes are turned off")
            stand_ins, remark = (
                self._last_finite_weights(save.step) if event.fault_event and event.fault_event.is_late else ({}, "")
            )
            rerun = replay(passes, self.context.policy, save.budget, direction, stand_ins)
        except PassRefused as reason:
            self.notes.add(f"The model wasn't searched for the operation that made a NaN, as {reason}.")
            return None
        if rerun.failure:
            self.notes.add(
                f"A copy of the model failed on the batch, so later layers aren't recorded: {rerun.failure}", "copy"
            )
        for capture in rerun.captures.values() if remark else ():
            capture.remark(remark)
        rerun.culprit = rerun.culprit and replace(rerun.culprit, remark=remark)
        (save.traced if rerun.is_broken else save.captures).extend(rerun.captures.values())
        return rerun

    def _last_finite_weights(self, step: int) -> tuple[dict[int, torch.Tensor], str]:
        """Return saved values for the non-finite weights, by id, and a remark that says which were used."""
        non_finite = [
            entry for entry in state_of(self.models) if entry.role is not Role.BUFFER and not is_finite(entry.tensor)
        ]
        stand_ins, weights = {}, "weights that it had spoilt" if non_finite else "the weights of a step or two later"
        if non_finite:
            self.writer.wait()
            run = open_run(self.writer.folder.path)
            for entry in non_finite:
                history = run.history(entry.address.name, "train", self.writer.folder.worker)
                if saves := [save for save in history if save.has_values and (save.step or 0) <= step]:
                    stand_ins[id(entry.tensor)] = torch.tensor(as_float(saves[-1].data.read())).to(entry.tensor)
                    weights = f"the weights of step {saves[-1].step:,}"
        return stand_ins, f"It was found after the update, by running the batch again with {weights}."


def _came_from_a_model(phase: Phase, rerun: Replay | None) -> bool:
    """One part of a model may itself have been handed NaN, by the code between two calls."""
    if any(forward.path for forward in phase.passes):
        return False
    outputs = (tensor for forward in phase.passes for tensor in forward.outputs().values())
    return (rerun is not None and rerun.is_broken) or any(map(has_nan, outputs))
