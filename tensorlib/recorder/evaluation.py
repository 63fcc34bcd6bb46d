"""What is kept of evaluation, which comes in batches between training steps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from tensorlib.core.data import Array
from tensorlib.recorder.calls import Call
from tensorlib.recorder.copies import copied, local
from tensorlib.recorder.devices import Number, Post
from tensorlib.recorder.tap import Keeping, Tap
from tensorlib.recording.items import Item
from tensorlib.semantics.roles import guess_role


@dataclass
class _Round:
    sums: dict[str, torch.Tensor] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    others: dict[str, Array] = field(default_factory=dict)
    is_saved: bool = False  # Whether it goes into a file of its own, besides the log.
    names_written: set[str] = field(default_factory=set)

    @property
    def names(self) -> set[str]:
        return {*self.sums, *self.others}


class Evaluations:
    """Numbers are averaged over an evaluation's batches. Other tensors are the first batch's."""

    def __init__(self, keeping: Keeping, post: Post) -> None:
        self._keeping, self._post = keeping, post
        self._rounds: dict[tuple[int, str], _Round] = {}

    def add(self, step: int, mode: str, passed: Mapping[str, torch.Tensor], save: bool) -> None:
        is_first = (step, mode) not in self._rounds
        if is_first:
            self.finish()
        own = self._rounds.setdefault((step, mode), _Round())
        own.is_saved |= save
        for name, value in passed.items():
            if value.ndim == 0:
                own.sums[name] = own.sums[name] + value if name in own.sums else value.clone()
                own.counts[name] += 1
            elif name not in own.others and self._keeping.wanted(name):
                own.others[name] = copied(value)
        if is_first and save:  # A job that is killed after this still shows its evaluation.
            self._write(step, mode, own)

    def finish(self) -> None:
        for (step, mode), own in self._rounds.items():
            if not own.is_saved or max(own.counts.values(), default=0) > 1 or own.names != own.names_written:
                self._write(step, mode, own)
        self._rounds = {}

    def _write(self, step: int, mode: str, own: _Round) -> None:
        writer, wanted = self._keeping.writer, self._keeping.wanted
        means = {name: total / count if (count := own.counts[name]) > 1 else total for name, total in own.sums.items()}
        means = {name: mean for name, mean in means.items() if wanted(name)}
        self._post.send(numbers_among(means), lambda numbers: writer.log(step, mode, numbers, {}))
        if own.is_saved:
            arrays = {name: copied(mean) for name, mean in means.items()} | own.others
            writer.save(
                step, mode, [Item(name, array, guess_role(name, array.shape)) for name, array in arrays.items()]
            )
            own.names_written = own.names
        self._post.deliver(wait=own.is_saved)


def numbers_among(tensors: Mapping[str, torch.Tensor]) -> dict[str, Number]:
    return {
        name: local(one) for name, one in tensors.items() if one.ndim <= 1 and one.numel() == 1 and not one.is_complex()
    }


class EvaluationLooks:
    """Keeps the input and output of the first pass without gradients after each save, with that save."""

    def __init__(self, keeping: Keeping) -> None:
        self._keeping = keeping
        self._looked_after: int | None = None
        self._tap: Tap | None = None

    def begin(self, call: Call, last_saved: int | None) -> Tap | None:
        self._tap = Tap(call.model, self._keeping, is_live=True) if last_saved != self._looked_after else None
        self._looked_after = last_saved
        return self._tap

    def end(self, step: int) -> None:
        items, self._tap = self._tap.items() if self._tap else [], None
        for item in items if step != self._looked_after else ():
            item.about["note"] = f"Evaluated after step {step:,}."
        if items and self._looked_after is not None:
            self._keeping.writer.save(self._looked_after, "eval", items)
