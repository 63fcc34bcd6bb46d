"""Gathers the tensors of one save, and the operation to blame if it is of a fault."""

import inspect
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Literal, cast

import torch
from torch import nn

from tensorlib.core.data import Array
from tensorlib.core.meaning import Role
from tensorlib.recorder import alarms, model_state, places, replay
from tensorlib.recorder.copies import copied, dense, is_finite, quietly
from tensorlib.recorder.model_state import owned_by
from tensorlib.recorder.models import Models, runs_out_of_sight, unwrapped_module
from tensorlib.recorder.phase import Phase
from tensorlib.recorder.places import Culprit
from tensorlib.recorder.replay import Replayed
from tensorlib.recorder.samples import FixedSamples
from tensorlib.recorder.side_pass import NeedsOtherRanks, undisturbed
from tensorlib.recorder.tap import Keeping
from tensorlib.recording.items import Item
from tensorlib.recording.writer import Writer
from tensorlib.reduce.passes import as_float
from tensorlib.semantics.roles import guess_role
from tensorlib.sources.opening import open_run

_RERUN = "From an eager pass on the side, whose random numbers may differ from the compiled model's."


@dataclass
class Collector:
    models: Models
    keeping: Keeping
    fixed: FixedSamples | None

    @property
    def _writer(self) -> Writer:
        return self.keeping.writer

    def gradients(self, scale: torch.Tensor | None, unscaled: Collection[int] = ()) -> dict[int, Item]:
        """True gradients, by the parameter's id. `unscaled` are those that the scaler has divided already."""
        self.models.settle_names()
        items = {}
        for one in owned_by(self.models):
            gradient = None if one.role is Role.BUFFER else one.tensor.grad
            if gradient is not None and gradient.numel() and self.keeping.wanted(f"gradients/{one.name}"):
                with self._writer.guarded(f"Copying a gradient of {gradient.dtype}"), quietly():
                    if scale is not None and id(one.tensor) not in unscaled:
                        # In 16 bits, the true gradient may be too small to hold.
                        gradient = dense(gradient).to(torch.promote_types(gradient.dtype, torch.float32)) / float(scale)
                    items[id(one.tensor)] = one.gradient_item(gradient)
        return items

    def of_phase(self, phase: Phase, gradients: Sequence[Item], have: Collection[str]) -> list[Item]:
        """Before the update. `have` are the names that an earlier phase of the step has saved."""
        self.models.refresh(anyway=True)
        self.models.settle_names()
        flowed = self._flows(phase)
        own = []
        for one in owned_by(self.models):
            if (
                one.name not in have
                and self.keeping.wanted(one.name)
                and (one.tensor.numel() or "note" not in one.about)
            ):
                with self._writer.guarded(f"Copying a tensor of {one.tensor.dtype} on {one.tensor.device.type}"):
                    own.append(one.item())
        if any(item.name.startswith("shards/") for item in own):
            self._writer.note("Each worker saves only its own shards of the weights and gradients, under shards/.")
        ordered, gradients = model_state.in_forward_order(flowed, own, gradients)
        return [*ordered, *self._passed(phase, flowed), *gradients, *([] if have else self._fixed_samples())]

    def of_late_fault(self, phase: Phase, step: int) -> list[Item]:
        """After the update, when a device's verdict has come late."""
        self.models.settle_names()
        stand_ins, weights = None, "the weights of a step or two later"
        if not all(map(is_finite, self.models.parameters())):
            stand_ins, weights = self._saved_weights(step)
        remark = f"It was found after the update, by running the batch again with {weights}."
        self._writer.note(
            "A fault between scheduled saves is noticed after its update, and saved without weights or gradients."
        )
        flowed = self._flows(phase, stand_ins, remark)
        return [*flowed, *self._passed(phase, flowed)]

    def _saved_weights(self, step: int) -> tuple[dict[int, torch.Tensor], str]:
        self._writer.wait()
        run, worker = open_run(self._writer.folder.path), self._writer.folder.worker
        stand_ins, used = {}, None
        for one in owned_by(self.models):
            saves = [t for t in run.history(one.name, "train", worker) if t.has_values and (t.step or 0) <= step]
            if saves and one.role is not Role.BUFFER and not is_finite(one.tensor):
                stand_ins[id(one.tensor)] = torch.tensor(as_float(saves[-1].data.read())).to(one.tensor)
                used = saves[-1].step
        return stand_ins, "weights that it had spoilt" if used is None else f"the weights of step {used:,}"

    def _flows(self, phase: Phase, stand_ins: Mapping[int, torch.Tensor] | None = None, remark: str = "") -> list[Item]:
        if not phase.calls:
            self._explain_no_calls(phase)
            return []
        rerun = self._traced(phase, stand_ins, remark) if phase.fault else None
        live = phase.taps
        is_blind = any(
            tap.is_blind or (not tap.has_seen_inside and len(tap.model.members) > 1) for tap in live.values()
        )
        if rerun is None and (is_blind or not live):
            rerun = replay.replay(phase.calls[phase.last_group :], self.keeping, stand_ins=stand_ins)
        if any(isinstance(call.module, torch.jit.ScriptModule) and call.module._modules for call in phase.calls):
            self._writer.note(
                "The layers inside a TorchScript module aren't recorded. Record the model before scripting it."
            )
        if rerun is None:
            return [item for tap in live.values() for item in tap.items()]
        is_opaque = any(call.model.is_opaque or runs_out_of_sight(call.module) for call in phase.calls)
        if is_opaque and rerun.drew_random_numbers:
            remark = remark or _RERUN
            self._writer.note(f"A compiled model's layer outputs are approximate. {_RERUN}")
        items = []
        for model, tap in rerun.taps.items():
            if remark:
                tap.remark(remark)
            # The ends that really flowed are kept, unless it was an earlier batch of the step that broke.
            real = live.get(model) if len(phase.calls) == len(live) or not rerun.is_broken else None
            items += real.items(tap if tap.has_seen_inside else None) if real else tap.items()
        return items

    def _explain_no_calls(self, phase: Phase) -> None:
        if self.models.all and phase.backwards:
            self._writer.note(
                "No module of the model was seen running, so inputs and layer outputs aren't recorded. "
                "That happens inside a compiled function, or where the model's forward calls no module."
            )

    def _traced(self, phase: Phase, stand_ins: Mapping[int, torch.Tensor] | None, remark: str) -> Replayed | None:
        if phase.fault == alarms.SPIKE:
            return None
        direction: Literal["forward", "backward"] = "forward" if phase.fault == alarms.BROKEN_LOSS else "backward"
        files = [file for file, _ in places.stack_from(sys._getframe())] + [file for file, _ in phase.calls[-1].place]
        for model in self.models.all:
            with suppress(TypeError, OSError):
                files.append(inspect.getfile(type(model.root)))
        in_loss = next(filter(None, (code.culprit(direction, files) for code in phase.loss_code)), None)
        culprit: Culprit | None
        # Forward, the models come before the loss. Backward, they come after it.
        if direction == "backward" and in_loss:
            rerun, culprit = None, in_loss
        else:
            rerun = replay.replay(phase.calls, self.keeping, direction, stand_ins)
            culprit = rerun.culprit if rerun.is_broken else in_loss
            if rerun.culprit and remark:
                culprit = replace(rerun.culprit, remark=remark)
            # One part of a model may have been handed NaN by the code between two calls.
            culprit = culprit or (in_loss if any(call.path for call in phase.calls) else None)
        if culprit:
            phase.facts["culprit"] = asdict(culprit)
        return rerun

    def _passed(self, phase: Phase, flowed: Sequence[Item]) -> list[Item]:
        passed = {name: value for name, value in phase.passed.items() if self.keeping.wanted(name)}
        if phase.loss is not None:
            passed.setdefault("loss", phase.loss)
        items = [Item(name, copied(value), guess_role(name, tuple(value.shape))) for name, value in passed.items()]
        has_target = any(item.role is Role.TARGET for item in (*flowed, *items))
        if phase.target is not None and not has_target and self.keeping.wanted("target"):
            items.insert(0, Item("target", _shaped_like_a_prediction(copied(phase.target), flowed), Role.TARGET))
        return items

    def _fixed_samples(self) -> list[Item]:
        if self.fixed is None or not self.models.all:
            return []
        model = self.models.all[0]
        with self._writer.guarded("Running the fixed samples"):
            try:
                with undisturbed(model):
                    items = list(self.fixed.run(unwrapped_module(cast(nn.Module, model.root)), model.device))
                return [item for item in items if self.keeping.wanted(item.name)]
            except NeedsOtherRanks:
                self._writer.note(replay.NOT_ALONE)
        return []


def _shaped_like_a_prediction(target: Array, flowed: Sequence[Item]) -> Array:
    """A loss often gets its targets flattened, with the batch and the tokens on one axis."""
    shapes = [item.values.shape for item in flowed if item.role is Role.PREDICTION and item.values is not None]
    fitting = [shape[:-1] for shape in shapes if len(shape) > 2 and target.shape == (math.prod(shape[:-1]),)]
    # A causal model's last place has nothing to predict.
    fitting += [
        (shape[0], shape[1] - 1) for shape in shapes if len(shape) == 3 and target.shape == (shape[0] * (shape[1] - 1),)
    ]
    return target.reshape(fitting[0]) if fitting else target
