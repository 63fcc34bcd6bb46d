"""Schedules audits, the steps at which parameters and optimizers are measured."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorlib.recorder import events
from tensorlib.recorder.network.known_optimizers import KnownOptimizer

_MOST_ACCUMULATED, _MOST_STAGES = 64, 4


@dataclass
class _Audit:
    optimizers: list[KnownOptimizer]
    step: int | None = None
    backwards: int = 0
    has_update: bool = False


def _gap_after(steps: int, every: int) -> int:
    """Space audits at steps 0, 1, 2, 4, 8, 16, 32, 48, 64, 80, 100, 125 and so on: about 100 in 100,000 steps."""
    return max(min(steps, 16), min(steps // 4, every), steps // 16, 1)


class Audits:
    def __init__(self, every: int, publish: Callable[[events.Event], None]) -> None:
        self._every, self._publish = every, publish
        self._audit: _Audit | None = None
        self._next, self._has_seen_an_update = 0, False
        self._stages: list[KnownOptimizer] = []

    def is_due(self, steps: int) -> bool:
        return steps >= self._next

    def backward_started(self, is_audited: bool, optimizers: Callable[[], list[KnownOptimizer]]) -> None:
        self.finish()
        if is_audited and self._audit is None:
            self._audit = _Audit(optimizers())
            for known in self._audit.optimizers:
                known.read_groups()
            self._publish(events.AuditStarted(self._audit.optimizers))
        if self._audit:
            self._audit.backwards += 1

    def updating(self, known: KnownOptimizer) -> None:
        self._has_seen_an_update = True
        if len(self._stages) < _MOST_STAGES and known not in self._stages:
            self._stages.append(known)
            # A new optimizer begins another stage of the training, which may be over before the next audit.
            self._next = self._next if self._audit else 0
        if self._audit:
            self._audit.has_update = True
            self._audit.optimizers = list(dict.fromkeys([*self._audit.optimizers, known]))
            known.read_groups()

    def leave_out(self, known: KnownOptimizer) -> None:
        if self._audit:
            self._audit.optimizers = [other for other in self._audit.optimizers if other is not known]

    def step_ended(self, step: int, steps_before: int) -> None:
        if self._audit and self._audit.step is None:
            self._audit.step, self._next = step, steps_before + _gap_after(steps_before, self._every)

    def finish(self, force: bool = False) -> None:
        """Once the next step begins, the update is over, whoever made it."""
        audit = self._audit
        if audit is None or audit.step is None:
            return
        # A user may count each batch of an accumulation as a step, and the audit then goes on until their update.
        if self._has_seen_an_update and not audit.has_update and audit.backwards < _MOST_ACCUMULATED and not force:
            return
        self._audit = None
        self._publish(events.AuditEnded(audit.step, audit.optimizers))
