"""Where a recording starts counting in a folder that has been used before."""

from typing import cast

from torch.optim import Optimizer

from tensorlib.core.meaning import Role
from tensorlib.recorder import facts
from tensorlib.recorder.copies import copied
from tensorlib.recorder.model_state import owned_by
from tensorlib.recorder.models import Models, live
from tensorlib.recording import resuming
from tensorlib.recording.resuming import Start
from tensorlib.recording.writer import Writer, tell
from tensorlib.sources.opening import open_run

_TELLING_SIZE = 2**14  # A weight of about so many values is quick to read, and never equal by chance.


class Numbering:
    def __init__(self, writer: Writer, first: int | None, restarts_afresh: bool) -> None:
        """A fresh training either starts again at 0, or counts on after the steps that are there."""
        self._writer, self._given, self._restarts_afresh = writer, first, restarts_afresh
        # This is read before training begins, and so before any other rank can have added a step.
        self._earlier = writer.folder.last_step()
        self._is_fresh = self._has_looked = False
        self.last: int | None = None  # The last step of this process.
        after_earlier = 0 if self._earlier is None else self._earlier + 1
        self.next = after_earlier if first is None else first

    def look_at(self, models: Models) -> None:
        """Once the weights are those that training starts from."""
        if self._has_looked or self._earlier is None:
            return
        self._has_looked = True
        with self._writer.guarded("Comparing with the steps that the folder has"):
            start = self._start(models, self._earlier)
            self._is_fresh = start.is_fresh
            if self._given is None:
                self.next = 0 if start.is_fresh and self._restarts_afresh else start.step

    def _start(self, models: Models, earlier: int) -> Start:
        run, worker = open_run(self._writer.folder.path), self._writer.folder.worker
        trained = [one for one in owned_by(models) if one.role is Role.WEIGHT and one.tensor.requires_grad]
        if not trained:
            return Start(earlier + 1)
        weight = min(trained, key=lambda one: abs(one.tensor.numel() - _TELLING_SIZE))
        names = run.names()
        # Among several models, each has its own name before those of its tensors.
        prefixed = [name for name in names if name.partition(".")[2] == weight.name and "/" not in name]
        name = prefixed[0] if prefixed and weight.name not in names else weight.name
        optimizers = [one for one in live(Optimizer) if "param_groups" in vars(one) and models.holds_any_of(one)]
        updates = facts.updates_of(optimizers[0]) if len(optimizers) == 1 else None
        return resuming.start_in(run, worker, earlier, name, copied(weight.tensor), updates)

    def take(self, number: int | None = None) -> int:
        """The number of the step that is ending. Steps recorded before from that number on are set apart."""
        number = self.next if number is None else number
        self._writer.step, path = number, self._writer.folder.path
        is_first = self.last is None
        reached = self._earlier if is_first else cast(int, self.last) - 1  # One step may be given twice running.
        apart = self._writer.go_back_to(number) if reached is not None and number <= reached else None
        if is_first and self._earlier is not None and (self._is_fresh or number == 0):
            fate = f"The earlier steps are kept apart in {apart}." if apart else f"Its steps begin at {number:,}."
            advice = "To keep two trainings apart, give each a folder."
            self._writer.note(f"A fresh training is being recorded into {path}, which held another. {fate} {advice}")
        elif apart:
            text = f"Training went back to step {number:,}. The steps that it abandoned are kept apart in {apart}."
            self._writer.note(text, warn=False)
            tell(text)
        if is_first:
            self._writer.write_settings({"last_step": None})
        self.last, self.next = number, number + 1
        return number
