"""In which mode a model is trained and evaluated, and what its evaluations are given."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensorlib.recorder import facts
from tensorlib.recorder.calls import Call
from tensorlib.recorder.experiments import of_main_input
from tensorlib.recording.writer import Writer

_MOST_CHANGES = 64
_MOST_CALLS = 4


class Passes:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.in_training_mode: list[Call] = []  # This step's calls without gradients, if it is audited.
        self.was_training = True
        self._rounds: dict[str, Counter[str]] = {}
        self._last_round: dict[str, int] = {}
        self._looked_at: set[str] = set()
        self._flags: object = None
        self._resting: object = None
        self._changes = 0

    def trained(self, calls: Sequence[Call], is_audited: bool) -> dict[str, Any]:
        """At a backward pass. Gives a fact when the layers that are trained in eval mode have changed."""
        flags = {call.name: call.module.training for call in calls[-_MOST_CALLS:]}
        self.was_training = any(flags.values())
        if (flags == self._flags and not is_audited) or not calls or self._changes >= _MOST_CHANGES:
            return {}
        self._flags = flags
        modules = {call.name: call.module for call in calls[-_MOST_CALLS:]}
        resting = {
            "calls": [name for name, is_training in flags.items() if not is_training],
            "layers": [layer for name, module in modules.items() for layer in facts.layers_in(module, name, False)],
        }
        if resting == self._resting:
            return {}
        self._resting, self._changes = resting, self._changes + 1
        return {"in_eval_mode": resting | {"source": calls[-1].source}}

    def evaluated(self, call: Call, step: int) -> None:
        """A round is all of a module's calls between two steps."""
        name = call.name
        if self._last_round.get(name) == step:
            return
        self._last_round[name] = step
        self._rounds.setdefault(name, Counter())["in_training_mode" if call.training else "in_eval_mode"] += 1
        if name not in self._looked_at and len(self._looked_at) < _MOST_CALLS:
            self._looked_at.add(name)
            look: dict[str, Any] = {"input": of_main_input(call), "source": call.source, "is_training": call.training}
            look |= {"active": facts.layers_in(call.module, name, True), "inputs": len(call.inputs)}
            self._writer.log(step, "eval", {}, {f"pass/{name}": look})

    def keep(self, call: Call) -> None:
        self.in_training_mode = [*self.in_training_mode, call][-_MOST_CALLS:]

    def look_again(self) -> None:
        self._looked_at = set()

    def counted(self) -> dict[str, dict[str, int]]:
        return {name: dict(counts) for name, counts in self._rounds.items()}
