"""A session's optimizers: which take part in a step, and what is logged about each."""

import weakref

import torch
from torch.optim import Optimizer

from tensorlib.recorder import facts
from tensorlib.recorder.devices import Post
from tensorlib.recorder.models import Models, parameters_of
from tensorlib.recorder.phase import Step
from tensorlib.recording.writer import Writer


class Optimizers:
    def __init__(self, models: Models, writer: Writer, post: Post) -> None:
        self._models, self._writer, self._post = models, writer, post
        self._alive: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._unread: set[int] = set()  # The ids of those whose parameters haven't been looked at yet.
        self._ours: list[int] = []
        self._foreign: set[int] = set()
        self._expected: set[int] = set()  # Those that updated in the last step, and those made since.
        self._has_updated = self._never_updates = False
        self._with_gradient: weakref.ref[torch.Tensor] | None = None
        self._last_rates: dict[int, int] = {}
        self.named_by_user: set[str] = set()

    def made(self, optimizer: Optimizer) -> None:
        """It may not have its parameters yet."""
        self._alive[id(optimizer)] = optimizer
        self._unread.add(id(optimizer))
        self._foreign.discard(id(optimizer))
        self._expected.add(id(optimizer))

    @property
    def will_update(self) -> bool:
        return bool(self._alive) and not self._never_updates

    @property
    def are_several(self) -> bool:
        return len(self._expected.union(self._ours) & set(self._alive)) > 1

    def is_ours(self, optimizer: Optimizer, adopt: bool) -> bool:
        # Accelerate and Lightning hand out wrappers, which pass each update on to the optimizer inside.
        if not isinstance(optimizer, Optimizer) or "param_groups" not in vars(optimizer):
            return False
        if self._alive.get(id(optimizer)) is not optimizer:
            self.made(optimizer)
        for key in list(self._unread):
            self._unread.discard(key)
            other = self._alive.get(key)
            if other is not None and adopt and "param_groups" in vars(other):
                self._models.adopt_all_of(parameters_of(other))
            if other is None or "param_groups" not in vars(other) or not self._models.holds_any_of(other):
                self._expected.discard(key)
                self._foreign.add(key)
        if id(optimizer) in self._foreign:
            return False
        if id(optimizer) not in self._ours:
            self._ours.append(id(optimizer))
        self._has_updated, self._never_updates = True, False
        return True

    def is_awaited(self, optimizer: Optimizer, step: Step | None) -> bool:
        """Whether it is another optimizer's turn after the same backward."""
        return step is not None and id(optimizer) not in step.optimizers

    def is_round_complete(self, step: Step) -> bool:
        return self._expected & set(self._alive) <= step.optimizers

    def end_round(self, step: Step) -> None:
        if step.optimizers:
            self._expected = step.optimizers | self._unread

    def label_of(self, optimizer: Optimizer) -> str:
        self._models.settle_names()
        first = parameters_of(optimizer)[0]
        owners = [model.name for model in self._models.all if any(first is one for one in model.parameters())]
        return owners[0] if owners and owners[0] else f"optimizer_{self._ours.index(id(optimizer))}"

    def remember_gradient(self) -> None:
        parameter = next((one for one in self._models.parameters() if one.grad is not None), None)
        self._with_gradient = None if parameter is None else weakref.ref(parameter)

    def were_gradients_cleared(self) -> bool:
        """Since the last backward. If no update has come before that, none is waited for again."""
        parameter = self._with_gradient() if self._with_gradient else None
        is_cleared = parameter is not None and parameter.grad is None
        self._never_updates = is_cleared and not self._has_updated
        return is_cleared

    def log(self, optimizer: Optimizer, step: int, is_saved: bool) -> None:
        if self._last_rates.get(id(optimizer)) == step:
            return
        self._last_rates[id(optimizer)] = step
        place = self._ours.index(id(optimizer)) if id(optimizer) in self._ours else 0
        every = facts.learning_rates(optimizer, place)
        rates = {name: rate for name, rate in every.items() if name not in self.named_by_user}
        noted = {"updates": facts.updates_of(optimizer)} if is_saved and not place else {}
        self._post.send(rates, lambda numbers: self._writer.log(step, "train", numbers, noted))
        self._post.deliver()
