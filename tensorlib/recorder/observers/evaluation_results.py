"""Records an evaluation's metrics, averaged over its batches, and the tensors passed for its first batch."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from tensorlib.recorder import events
from tensorlib.recorder.network.state import weights_size
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.pytorch import graph
from tensorlib.recorder.pytorch.devices import Readout
from tensorlib.recorder.pytorch.tensors import all_tensors, local, numbers_among
from tensorlib.recorder.saving.streams import Stream
from tensorlib.recording.items import Item
from tensorlib.recording.journal import Entry
from tensorlib.semantics.roles import guess_role


@dataclass
class _Round:
    step: int
    mode: str
    sums: dict[str, torch.Tensor] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    tensors: dict[str, Item] = field(default_factory=dict)
    is_saved: bool = False  # Whether it goes into a file of its own, besides the log.
    is_written: bool = False


class EvaluationResults(Observer):
    activity = "Recording an evaluation"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._round: _Round | None = None
        self._model_returns_loss = False

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        if event.now.is_audited:
            outputs = (tensor for forward in event.now.phase.last_passes for tensor in forward.outputs().values())
            near = graph.nodes_behind(event.losses, 3, into_models=True)
            self._model_returns_loss = any(not tensor.ndim for tensor in outputs) and any(
                map(graph.is_model_output, near)
            )

    def on_forward_started(self, event: events.ForwardStarted) -> None:
        if event.forward.has_gradients:
            self._finish()

    def on_forward_ended(self, event: events.ForwardEnded) -> None:
        output, step = event.output, event.now.last_step
        if event.forward.has_gradients or step is None:
            return
        if isinstance(output, Mapping) and isinstance(output.get("loss"), torch.Tensor):
            self._add_loss(step, output["loss"])
        elif (
            self._model_returns_loss
            and len(scalars := [tensor for tensor in all_tensors(output) if not tensor.ndim]) == 1
        ):
            self._add_loss(step, scalars[0])

    def on_loss_evaluated(self, event: events.LossEvaluated) -> None:
        self._add_loss(event.step, event.loss)

    def _add_loss(self, step: int, loss: torch.Tensor) -> None:
        if self.context.finds_evaluation_loss:
            self._add(step, "eval", {"loss": local(loss).float().mean()})

    def on_evaluation_reported(self, event: events.EvaluationReported) -> None:
        current = self._add(event.step, event.mode, event.passed)
        if not current.is_saved:  # A job that is killed after this still shows its evaluation.
            current.is_saved = True
            self._write(current)

    def on_phase_ended(self, event: events.PhaseEnded) -> None:
        self._finish()

    def on_training_ending(self, event: events.TrainingEnding) -> None:
        self._finish()

    def _add(self, step: int, mode: str, passed: Mapping[str, torch.Tensor]) -> _Round:
        if self._round and (self._round.step, self._round.mode) != (step, mode):
            self._finish()
        self._round = current = self._round or _Round(step, mode)
        for name in filter(self.context.policy.is_wanted, passed):
            if passed[name].ndim == 0:
                current.sums[name] = current.sums[name] + passed[name] if name in current.sums else passed[name].clone()
                current.counts[name] += 1
                current.is_written = False
            elif name not in current.tensors:
                current.tensors |= self._items({name: passed[name]})
                current.is_written = False
        return current

    def _items(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Item]:
        budget, spool = self.writer.save_budget(weights_size(self.models)), self.writer.spool()
        return {
            name: self.context.policy.item(
                name, Stream.of(tensor), guess_role(name, tuple(tensor.shape)), spool, budget.state
            )
            for name, tensor in tensors.items()
            if budget
        }

    def _finish(self) -> None:
        current, self._round = self._round, None
        if current and not current.is_written:
            self._write(current)

    def _write(self, current: _Round) -> None:
        sums, counts, step, mode = current.sums, current.counts, current.step, current.mode
        means = {name: total / counts[name] if counts[name] > 1 else total for name, total in sums.items()}
        readout, current.is_written = Readout(numbers_among(means)), True
        self.writer.log_when(readout.has_arrived, lambda: Entry(step, mode, readout.values()))
        if current.is_saved and (items := self._items(means) | current.tensors):
            self.writer.save(step, mode, list(items.values()))
