"""A close look at a few steps, for the rules that name causes. docs/recording.md lists what it logs."""

import math
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from tensorlib.core.meaning import Role
from tensorlib.recorder import facts, loss_form
from tensorlib.recorder.calls import Call
from tensorlib.recorder.copies import quietly
from tensorlib.recorder.experiments import Experiments
from tensorlib.recorder.model_state import Owned, owned_by
from tensorlib.recorder.models import Models, parameters_of
from tensorlib.recorder.modes import Passes
from tensorlib.recorder.movement import Movement, sample_of
from tensorlib.recorder.norms import Norms
from tensorlib.recording.writer import Writer

_MOST_ACCUMULATED = 64
_MOST_BACKWARDS = 8  # Those of one step that are looked at.


@dataclass
class _Audit:
    trained: list[Owned]
    updated_before: set[int]  # The ids of the optimizers that updated in the step before.
    optimizers: dict[int, Optimizer]  # This keeps them alive until the audit is written, which may be at exit.
    evaluating: set[str] = field(default_factory=set)  # The layers in eval mode.
    step: int | None = None
    backwards: int = 0
    left_over: list[Norms | None] = field(default_factory=list)  # The gradients that each backward found.
    gradients: dict[int, float] = field(default_factory=dict)
    updates: dict[int, dict[str, Any]] = field(default_factory=dict)
    noted: dict[str, Any] = field(default_factory=dict)


def _gap_after(steps: int, every: int) -> int:
    """Steps 0, 1, 2, 4, 8, 16, 32, 48, 64, 80, 100, 125 and so on: about a hundred audits in 100,000 steps."""
    return max(min(steps, 16), min(steps // 4, every), steps // 16, 1)


class Auditor:
    def __init__(self, models: Models, writer: Writer, every: int) -> None:
        self._models, self._writer, self._every = models, writer, every
        self._movement, self._experiments = Movement(), Experiments(writer)
        self.passes = Passes(writer)
        self._audit: _Audit | None = None
        self._steps = self._next = 0
        self._last: int | None = None
        self._totals: Counter[str] = Counter()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._updated: set[int] = set()  # The ids of the optimizers that have updated since the last backward.
        self._updated_at: dict[int, int] = {}
        self._leader: int | None = None
        self._witness: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None
        self._form: object = None
        self.unloaded: list[dict[str, Any]] = []

    def is_due(self, is_saved: bool, is_deferred: bool) -> bool:
        """An audit waits for the device, so there it waits for a step that is saved."""
        return self._steps >= self._next and (is_saved or not is_deferred)

    def know(self, optimizer: Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def _trained(self) -> list[Owned]:
        if any(model.is_sharded for model in self._models.all):  # Their parameters are other tensors in each phase.
            return []
        self._models.settle_names()
        owned = owned_by(self._models)
        return [one for one in owned if one.role is not Role.BUFFER and one.tensor.requires_grad and one.tensor.numel()]

    def before_backward(
        self, losses: Sequence[torch.Tensor], calls: Sequence[Call], sources: Mapping[int, str | None], is_due: bool
    ) -> None:
        self.finish()
        self._totals["backwards"] += 1
        if is_due and self._audit is None:
            self._audit = _Audit(self._trained(), self._just_updated(), dict(self._optimizers))
            self._movement.before_update(self._audit.trained)
        self._updated = set()
        audit = self._audit
        if audit is None:
            return
        audit.backwards += 1
        if audit.backwards <= _MOST_BACKWARDS:
            audit.evaluating = facts.evaluating_layers(self._models)
            audit.left_over.append(Norms.of(self._models.parameters()))
        if calls and audit.backwards == 1:
            with self._writer.guarded("Reading the loss's form"), quietly():
                chains = [chain for loss in losses for chain in loss_form.chains_of(loss, sources)]
                form = [[(link["operation"], link.get("source")) for link in chain] for chain in chains]
                audit.noted |= {} if form == self._form else {"loss_form": chains}
                self._form = form
                audit.noted["batch"] = self._experiments.of_batch(calls, losses)

    def _just_updated(self) -> set[int]:
        """Without an optimizer, the id 0 stands for the user's own code."""
        if len(self._optimizers) > 1:
            return {key for key, steps in self._updated_at.items() if steps >= self._steps - 1}
        if self._witness is None or (parameter := self._witness[0]()) is None:
            return self._updated
        return set() if torch.equal(sample_of(parameter), self._witness[1]) else {0}

    def after_backward(self, norms: Norms | None) -> None:
        self._witness = None
        if not self._totals["updates"] and self._steps + 1 >= self._next:
            last = next((one for one in reversed(self._models.parameters()) if one.grad is not None), None)
            self._witness = None if last is None else (weakref.ref(last), sample_of(last).clone())
        audit = self._audit
        if audit is not None and norms is not None and audit.backwards <= _MOST_BACKWARDS:
            scale = 1 if norms.scale is None else float(norms.scale)
            audit.gradients |= {
                owner: norm / scale for owner, norm in zip(norms.owners, norms.each.tolist(), strict=True)
            }
            self._movement.after_backward(audit.trained)

    def cleared(self) -> None:
        if self._audit is not None:
            self._audit.left_over.append(None)

    def updating(self, optimizer: Optimizer, norms: Norms | None, unscaled: Collection[int]) -> None:
        if "param_groups" not in vars(optimizer):
            return
        self.know(optimizer)
        # A scaler tells of an update before its optimizer does.
        self._totals["updates"] += id(optimizer) not in self._updated or not self._totals["backwards"]
        if not self._updated:  # Rivals take turns to follow a backward, while partners follow the same one.
            self._totals["turns"] += self._leader not in (None, id(optimizer))
            self._leader = id(optimizer)
        self._updated.add(id(optimizer))
        self._updated_at[id(optimizer)] = self._steps
        if self._audit is None:
            return
        self._audit.optimizers[id(optimizer)] = optimizer
        own = parameters_of(optimizer)
        is_scaled = norms is not None and not any(id(parameter) in unscaled for parameter in own)
        now = Norms.of(own, norms.scale if norms and is_scaled else None)
        self._audit.updates[id(optimizer)] = {
            "norm": float(norms.total(optimizer)) if norms else 0.0,
            "norm_at_update": float(now.total()) if now else 0.0,
            "loss_scale": None if norms is None or norms.scale is None else float(norms.scale),
            "groups": facts.settings_of(optimizer),
            "source": facts.calling_line(),
        }

    def phase_ended(self, calls: Sequence[Call]) -> None:
        """Before the update, while the weights are those that the calls ran with."""
        audit = self._audit
        if audit is not None and audit.step is None and calls:
            unreached = {one.name: one.tensor for one in audit.trained if id(one.tensor) not in audit.gradients}
            batch = audit.noted.get("batch", {})
            found = self._experiments.run(calls, self.passes.in_training_mode, unreached, batch, self._steps)
            audit.noted["probes"] = audit.noted.get("probes", {}) | found

    def step_ended(self, step: int) -> None:
        if self._audit is not None and self._audit.step is None:
            self._audit.step = step
            self._next = self._steps + _gap_after(self._steps, self._every)
            self.passes.look_again()
        self._steps, self._last = self._steps + 1, step
        self.passes.in_training_mode = []

    def finish(self, anyway: bool = False) -> None:
        """Once the next step begins, the update is over, whoever made it."""
        audit = self._audit
        if audit is None or audit.step is None:
            return
        # A user may count each batch of an accumulation as a step, and the audit then goes on until their update.
        if self._totals["updates"] and not audit.updates and audit.backwards < _MOST_ACCUMULATED and not anyway:
            return
        self._audit = None
        with self._writer.guarded("Auditing a step"):
            noted = self._state(audit) | self._counts() | audit.noted | {"checksum": self._movement.checksum()}
            noted |= {"uncleared": self._uncleared(audit)}
            self._writer.log(audit.step, "train", {}, {"audit": noted})

    def close(self) -> None:
        """A script's model and optimizer may be gone by now, and then the last audit stands for the end."""
        self.finish(anyway=True)
        if self._last is not None:
            rows = self._movement.rows(self._trained(), with_update=False)
            self._writer.log(self._last, "train", {}, {"ending": {"parameters": rows} | self._counts()})

    def _counts(self) -> dict[str, Any]:
        totals = {"steps": self._steps, **self._totals}
        return {"totals": totals, "evaluations": self.passes.counted(), "unloaded": self.unloaded}

    def _state(self, audit: _Audit) -> dict[str, Any]:
        optimizers: list[dict[str, Any]] = []
        holders: dict[int, list[int]] = {}
        for key, optimizer in audit.optimizers.items():
            if "param_groups" in vars(optimizer):
                for at, group in enumerate(optimizer.param_groups):
                    holders |= {id(parameter): [len(optimizers), at] for parameter in group["params"]}
                described = {"class": type(optimizer).__name__, "groups": facts.settings_of(optimizer)}
                optimizers.append(described | audit.updates.get(key, {}))
        rows = self._movement.rows(audit.trained, with_update=True)
        for one in audit.trained:
            if row := rows.get(one.name):
                row |= {"count": one.tensor.numel(), "held_by": holders.get(id(one.tensor))}
                if one.tensor.dtype is not torch.float32:
                    row["dtype"] = str(one.tensor.dtype).removeprefix("torch.")
                row |= {"is_matrix": True} if one.tensor.ndim > 1 else {}
                row |= {"is_evaluating": True} if one.layer in audit.evaluating else {}
                if (norm := audit.gradients.get(id(one.tensor))) is not None:
                    row["gradient"] = float(f"{norm / math.sqrt(one.tensor.numel()):.3g}")
        return {"parameters": rows, "optimizers": optimizers}

    def _uncleared(self, audit: _Audit) -> float | None:
        """The norm of the gradients that outlived an update, and that no backward of this step found cleared."""
        optimizers = audit.optimizers
        # Of several, one that sits this step out may still be cleared before its turn.
        judged = [key for key in audit.updated_before if len(optimizers) < 2 or key in audit.updates]
        least = [
            min(0.0 if norms is None else float(norms.total(optimizers.get(key))) for norms in audit.left_over)
            for key in judged
        ]
        return max(least, default=None)
