"""Finds a layer that reverses its gradient, which makes a single optimizer's training adversarial."""

import math

import torch
from torch.autograd.function import BackwardCFunction

from tensorlib.core.facts import Facts
from tensorlib.recorder import events
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.pytorch import graph
from tensorlib.recorder.pytorch.tensors import is_plain

_AUDITS = (2, 6)  # The layer's factor often starts at zero.
_MOST_NODES, _MOST_VALUES = 4, 1024

Gradients = tuple[torch.Tensor | None, ...]


class GradientReversal(Observer):
    activity = "Looking for a reversed gradient"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._audits, self._is_due = 0, False
        self._are_reversed: list[torch.Tensor] = []

    def on_audit_started(self, event: events.AuditStarted) -> None:
        self._audits += 1
        self._is_due = self._audits in _AUDITS

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        is_due, self._is_due = self._is_due, False
        nodes = graph.nodes_behind(event.losses, math.inf, into_models=True) if is_due else []
        custom = [node for node in nodes if isinstance(node, BackwardCFunction) and len(node.next_functions) <= 2]
        for node in custom[:_MOST_NODES]:
            node.register_hook(self._compare)

    def _compare(self, passed_on: Gradients, received: Gradients) -> None:
        with self.notes.guarded(self.activity), torch.no_grad():
            ours, theirs = passed_on[0], received[0]
            if ours is None or theirs is None or not (is_plain(ours) and is_plain(theirs)):
                return
            if ours.shape == theirs.shape and ours.is_floating_point():
                signs = ours.flatten()[:_MOST_VALUES].sign() * theirs.flatten()[:_MOST_VALUES].sign()
                self._are_reversed.append((signs <= 0).all() & (signs < 0).any())

    def on_audit_ended(self, event: events.AuditEnded) -> None:
        found, self._are_reversed = self._are_reversed, []
        if any(found):
            self.writer.log(event.step, "train", facts=Facts(reverses_gradients=True))
