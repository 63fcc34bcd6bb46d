"""Keeps a worker's share of a recording within `max_bytes` and the disk's free space."""

import math
import shutil
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tensorlib.core.text import size_text
from tensorlib.recording import thinning
from tensorlib.recording.folder import Folder, Save
from tensorlib.recording.notes import Notes

# Shares of max_bytes.
_SAVE_SHARE, _ACTIVATIONS_SHARE, _SAMPLES_SHARE, _LOG_SHARE = 1 / 8, 1 / 320, 0.1, 0.4
_LARGE_BYTES, _LARGE_IN_STEPS = 50e9, 100_000
_UNMEASURED_SHARE = 1e-5
_CHECKPOINTS_OF_WEIGHTS = 6  # Two checkpoints with Adam's state take this many times the weights' size.


class SaveBudget(NamedTuple):
    """The bytes that the next save may take."""

    activations: float  # This covers inputs, layer outputs and outputs.
    state: float  # This covers weights, buffers and gradients.
    limit: str  # This names the limit that applies, for messages.


class Space:
    def __init__(
        self, folder: Folder, notes: Notes, ranks: int, max_bytes: float | None, used_by_others: Callable[[], int]
    ) -> None:
        """`used_by_others` is what this worker has recorded of the script's other trainings."""
        self._folder, self._notes, self._ranks = folder, notes, ranks
        self._max_bytes, self._used_by_others = max_bytes, used_by_others
        self._limit = "the disk's free space" if max_bytes is None else f"max_bytes ({size_text(max_bytes)})"
        self._saves: list[Save] | None = None
        self._stored: dict[str, Mapping[str, Any]] = {}  # Each name maps to its last digest and location.
        self._last_written: int | None = None
        self._other_bytes = 0
        self._unmeasured = 0.0
        self.are_activations_large = False  # Whether they have outgrown even the budget of a run's first saves.

    @property
    def is_bounded(self) -> bool:
        return self._max_bytes is not None

    @property
    def used(self) -> int:
        return self._other_bytes + self._save_bytes()

    def bound(self) -> float:
        return math.inf if self._max_bytes is None else self._max_bytes / self._ranks - self._used_by_others()

    def _save_bytes(self) -> int:
        return sum(save.size for save in self.saves())

    def saves(self) -> list[Save]:
        if self._saves is None:
            self._saves = []
            for save in self._folder.saves(self._folder.worker):
                self.add(save)
        return self._saves

    def read_again(self) -> None:
        self._saves, self._stored, self._last_written = None, {}, None

    def add(self, save: Save) -> None:
        self._saves = sorted([*self.saves(), save], key=lambda save: save.step)
        for entry in save.entries:
            location = {"file": save.path, "name": entry["name"], **entry.get("same_as", {})}
            kept = {"summary": entry["summary"]} if "summary" in entry else {"same_as": location}
            self._stored[entry["name"]] = {"digest": entry["digest"], **kept}

    def forget(self, path: str) -> None:
        self._saves = [save for save in self.saves() if save.path != path]
        self._stored = {name: kept for name, kept in self._stored.items() if _file_of(kept) != path}

    def stored(self, name: str) -> Mapping[str, Any]:
        """Return a tensor's digest at its last save, with its `same_as` or its `summary`."""
        self.saves()
        return self._stored.get(name, {})

    def save_budget(self, weights_size: int) -> SaveBudget | None:
        """Return the budget of the next save, or None if the disk is too full for any."""
        disk = shutil.disk_usage(self._folder.path)
        reserve = _CHECKPOINTS_OF_WEIGHTS * weights_size + min(2**30, disk.total // 20)
        if disk.free < reserve:
            self._notes.add(
                f"Tensors are no longer saved, since the disk of {self._folder.path} has only {size_text(disk.free)} "
                f"free and checkpoints may need {size_text(reserve)}. "
                "The log goes on. Free some space, or set max_bytes.",
                "disk is nearly full",
            )
            return None
        on_disk = (disk.free - reserve) / self._ranks / 4  # Each half of a save lies there twice while it is written.
        if self._max_bytes is None:
            return SaveBudget(on_disk, on_disk, self._limit)
        bound, kept = self.bound(), thinning.protected(self.saves(), self._needed())
        # Each save takes only a part of what can't be thinned away, so that there is always room for a later one.
        room = min(bound * _SAVE_SHARE, (bound - sum(save.size for save in self.saves() if save.path in kept)) / 3)
        activations = max(bound * _ACTIVATIONS_SHARE, min(room / 2, 2**24))
        if not self.are_activations_large:
            activations = max(activations, (bound * _SAVE_SHARE - self.used) / 4)
        limit = self._limit if room <= on_disk else "the disk's free space"
        return SaveBudget(min(activations, on_disk), min(room, on_disk), limit)

    def room_for_samples(self, first_step: int | None) -> float:
        """Return the bytes that the table of samples from this step on may take."""
        return self.bound() * _SAMPLES_SHARE - self._sample_bytes(apart_from=first_step)

    def _sample_bytes(self, apart_from: int | None = None) -> int:
        files = self._folder.sample_files(self._folder.worker)
        return sum((self._folder.path / path).stat().st_size for step, path in files if step != apart_from)

    def _needed(self, apart_from: Collection[str] = ()) -> set[str]:
        """Return the files that the next save may refer to."""
        return {file for name, kept in self._stored.items() if name not in apart_from and (file := _file_of(kept))}

    def make_room(self, coming: Save) -> bool:
        if self._max_bytes is None:
            return True
        self._measure()
        needed = coming.needs | self._needed(apart_from={entry["name"] for entry in coming.entries})
        # The log goes on growing after the last save.
        for_the_log = max(min(self._other_bytes, self.bound() * _LOG_SHARE - self._other_bytes), 0.03 * self.bound())
        if self.thin_saves(self.bound() - for_the_log - coming.size, needed, coming.step):
            return True
        self._notes.add(f"Some saves are left out, since they don't fit {self._limit}. Raise it. The log goes on.")
        return False

    def thin_saves(self, most_bytes: float, needed: Collection[str], coming_step: int) -> bool:
        while self.used > most_bytes:
            dropped = thinning.next_to_drop(self.saves(), needed, coming_step)
            if dropped is None:
                return False
            (self._folder.path / dropped.path).unlink(missing_ok=True)
            self.forget(dropped.path)
            self._notes.add(
                f"Old saves are thinned to stay within {self._limit}. "
                "The first, the latest and those at faults are kept."
            )
        return True

    def _measure(self) -> int:
        """Measure the files other than saves, and return the size of the log."""
        log = self._folder.log.stat().st_size if self._folder.log.exists() else 0
        self._other_bytes = log + sum(path.stat().st_size for path in self._folder.path.glob("*.json")) // self._ranks
        self._other_bytes += self._sample_bytes()
        return log

    def thin_log(self, new_bytes: float) -> None:
        """Measuring the folder takes a core from the training, so it waits until enough has been written to matter."""
        self._unmeasured += new_bytes
        if self._max_bytes is None or self._unmeasured < _UNMEASURED_SHARE * self._max_bytes:
            return
        self._unmeasured = 0
        log = self._measure()
        # While the log is within its share, it is old saves that give way.
        if log <= self.bound() * _LOG_SHARE and self.used > self.bound() and (saves := self.saves()):
            self.thin_saves(self.bound(), {*self._needed(), saves[-1].path}, saves[-1].step)
        most = min(self.bound() * _LOG_SHARE, self.bound() - (self.used - log))
        if log > max(most, 2**12):
            log_file = self._folder.log
            self._folder.write(str(log_file.relative_to(self._folder.path)), thinning.thinned_log(log_file, 0.6 * most))
            self._measure()
            self._notes.add(f"The log is thinned to stay within {self._limit}. Its curves no longer have every step.")

    def warn_if_growing_large(self, save: Save) -> None:
        previous, self._last_written = self._last_written, save.step
        if self._max_bytes is not None or previous is None or save.step <= previous:
            return
        projected = save.size * self._ranks * _LARGE_IN_STEPS / (save.step - previous)
        total = self._save_bytes() * self._ranks
        # A short trial that saves every step would never come near its projection.
        if (projected > _LARGE_BYTES and total > 2**28) or total > _LARGE_BYTES / 5:
            self._notes.add(
                f"This recording is growing large: {size_text(total)} so far, and {size_text(projected)} in "
                f"{_LARGE_IN_STEPS:,} steps at this rate. Set max_bytes, or save less often.",
                "large",
            )


def _file_of(kept: Mapping[str, Any]) -> str | None:
    return kept["same_as"]["file"] if "same_as" in kept else None
