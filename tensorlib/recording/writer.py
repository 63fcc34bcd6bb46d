"""Writes a recording in the background. Whatever goes wrong in that is only ever a warning."""

import hashlib
import json
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors.numpy

from tensorlib.core.data import Array
from tensorlib.core.text import size_text
from tensorlib.recording import thinning
from tensorlib.recording.digests import digested
from tensorlib.recording.folder import FAULT_KEY, Folder, Save
from tensorlib.recording.items import Item, bytes_of, fit_all, fit_flows, sharing, summarise
from tensorlib.recording.journal import Journal, as_json
from tensorlib.sources.formats import recording

_LEAST_SHARED_BYTES = 4096  # A smaller tensor is stored again, rather than tie an old save to the new one.
_FLOWS_SHARE, _SAVE_SHARE = 1 / 320, 1 / 8  # Of max_bytes, for one save.
_LARGE_BYTES, _LARGE_IN_STEPS = 50e9, 100_000
_CHECKPOINTS_OF_WEIGHTS = 6  # Two checkpoints with Adam's state take this many times the weights' size.


class Writer:
    def __init__(
        self,
        path: Path,
        rank: int = 0,
        ranks: int = 1,
        max_bytes: float | None = None,
        summarised: Callable[[str], bool] = lambda name: False,
        announce: bool = False,
    ) -> None:
        self.folder = Folder(path, f"worker_{rank}")
        self.step = 0  # The step that notes are about.
        self._rank, self._ranks, self._summarised, self._announce = rank, ranks, summarised, announce and rank == 0
        self._max_bytes = None if max_bytes is None else max_bytes / ranks
        self._journal = Journal(self.folder.log)
        self._thread = ThreadPoolExecutor(1, "tensorlib-recorder")
        self._room = threading.Semaphore(2)  # One step may be being written, and one waiting.
        self._said: set[str] = set()
        self._saves: list[Save] | None = None
        self._stored: dict[str, Mapping[str, Any]] = {}  # For each name, its last digest and where those values lie.
        self._last_written: int | None = None

    def note(self, text: str, kind: str = "", warn: bool = True) -> None:
        """Say once, to the user and in the recording, what isn't recorded. `kind` tells what counts as the same."""
        if (kind or text) in self._said:
            return
        self._said.add(kind or text)
        with suppress(OSError):
            self._journal.note(text, self.step)
        if warn:
            warn_user(text)

    def guarded(self, doing: str) -> AbstractContextManager[None]:
        return _Guarded(self, doing)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        """A value of None takes its key out."""
        merged = {**self.folder.settings, **settings, "format": recording.FORMAT_NAME, "version": recording.VERSION}
        self.folder.settings = {key: as_json(value) for key, value in merged.items() if value is not None}
        self.write_json(recording.MANIFEST, self.folder.settings)

    def write_json(self, name: str, value: object) -> None:
        if self._rank == 0:
            with self.guarded(f"Writing {name}"):
                self.folder.write_bytes(
                    name, json.dumps(value, indent=1 if isinstance(value, dict) else None).encode() + b"\n"
                )

    def log(self, step: int, mode: str, values: Mapping[str, float], facts: Mapping[str, Any]) -> None:
        with self.guarded("Logging"):
            self._journal.add(step, mode, values, facts)

    def save(self, step: int, mode: str, items: Sequence[Item], fault: str = "") -> None:
        """Takes over the items. It returns at once, unless the disk has fallen two saves behind."""
        self._room.acquire()

        def work() -> None:
            try:
                with self.guarded("Saving a step"):
                    self._save(step, mode, items, fault)
                    self._journal.flush()
            finally:
                self._room.release()

        try:
            self._thread.submit(work)
        except RuntimeError:  # Python is exiting, and starts no more threads.
            work()

    def wait(self) -> None:
        with suppress(RuntimeError):
            self._thread.submit(lambda: None).result()
        with self.guarded("Logging"):
            self._journal.flush()

    def go_back_to(self, step: int) -> Path | None:
        """Sets apart what was recorded from this step on, and gives its place."""
        self.wait()
        self._saves, self._stored, self._last_written = None, {}, None
        if self._rank == 0:
            for worker in self.folder.workers() - {f"worker_{rank}" for rank in range(self._ranks)}:
                self.folder.supersede(step, worker)
        return self.folder.supersede(step, self.folder.worker)

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
        self.folder.release()

    def _own_saves(self) -> list[Save]:
        if self._saves is None:
            self._saves = self.folder.saves(self.folder.worker)
            for save in self._saves:
                self._remember(save)
        return self._saves

    def _remember(self, save: Save) -> None:
        for entry in save.entries:
            place = {"file": save.path, **entry.get("same_as", {})}
            kept = {"summary": entry["summary"]} if "summary" in entry else {"same_as": place}
            self._stored[entry["name"]] = {"digest": entry["digest"], **kept}

    def _forget(self, path: str) -> None:
        self._saves = [save for save in self._own_saves() if save.path != path]
        self._stored = {
            name: kept for name, kept in self._stored.items() if kept.get("same_as", {}).get("file") != path
        }

    def _save(self, step: int, mode: str, items: Sequence[Item], fault: str) -> None:
        path = recording.step_file(step, mode, self.folder.worker)
        self._forget(path)
        weights_size = sum(item.size for item in items if item.is_state)
        items = items if self._max_bytes is None else digested(list(items))
        summarise(item for item in items if self._summarised(item.name))
        self._refer_to_unchanged(items)
        needed = {item.about["same_as"]["file"] for item in items if "same_as" in item.about}
        if self._max_bytes is not None:
            self._fit(items, needed, self._max_bytes)
        arrays = {}
        for first, *others in sharing(items):
            arrays[first.name] = cast(Array, first.values)
            for other in others:
                other.about["same_as"] = {"name": first.name}
        entries = [item.entry() for item in items]
        metadata = {recording.METADATA_KEY: json.dumps(entries, separators=(",", ":")), FAULT_KEY: fault}
        # In the file's header, each quote of the entries gains a backslash and each array has a record.
        size = bytes_of(items) + len(json.dumps(metadata)) + sum(len(json.dumps(name)) + 120 for name in arrays)
        if not (self._make_room(size, needed, step) and self._leaves_room_on_disk(size, weights_size)):
            return
        written = self.folder.write(path, lambda file: safetensors.numpy.save_file(arrays, file, metadata))
        save = Save.of(path, written, entries, bool(fault))
        self._saves = sorted([*self._own_saves(), save], key=lambda one: one.step)
        self._remember(save)
        if mode == "train":
            self._report_size(step, written)

    def _refer_to_unchanged(self, items: Sequence[Item]) -> None:
        for item in items:
            is_lasting = item.is_state or item.name.startswith(recording.FIXED_SAMPLES)
            if is_lasting and item.values is not None and item.size >= _LEAST_SHARED_BYTES:
                digest = hashlib.sha256(f"{item.values.dtype}{item.values.shape}".encode())
                digest.update(item.values.reshape(-1).view(np.uint8).data)
                item.about["digest"] = digest.hexdigest()[:24]
                kept = self._stored.get(item.name, {})
                # A summary made to fit an earlier bound doesn't stand in for values when there is no bound.
                if kept.get("digest") == item.about["digest"] and ("same_as" in kept or self._max_bytes):
                    item.about |= kept
                    item.values = None

    def _fit(self, items: Sequence[Item], needed: set[str], max_bytes: float) -> None:
        saves = self._own_saves()
        kept = thinning.protected(saves, needed)
        # Each save takes only a part of what can't be thinned away, so that there is always room for a later one.
        room = min(max_bytes * _SAVE_SHARE, (max_bytes - sum(save.size for save in saves if save.path in kept)) / 3)
        bound = f"To stay within max_bytes ({size_text(max_bytes * self._ranks)})"
        if fit_flows(items, max(max_bytes * _FLOWS_SHARE, min(room / 2, 2**24))):
            self.note(
                f"{bound} over a long run, layer outputs keep one sample, and the largest only a summary.", warn=False
            )
        if fit_all(items, room):
            self.note(f"{bound}, the largest tensors are kept as summaries, without their values.")

    def _make_room(self, size: int, needed: set[str], step: int) -> bool:
        if self._max_bytes is None:
            return True
        bound = f"max_bytes ({size_text(self._max_bytes * self._ranks)})"
        besides = sum(
            path.stat().st_size for path in (self.folder.log, *self.folder.path.glob("*.json")) if path.exists()
        )
        # A little is left over for the log, which goes on growing after the last save.
        while besides + size + sum(save.size for save in self._own_saves()) > 0.97 * self._max_bytes:
            dropped = thinning.next_to_drop(self._own_saves(), needed, step)
            if dropped is None:
                self.note(f"Some saves are left out, since they don't fit {bound}. Raise it. The log goes on.")
                return False
            (self.folder.path / dropped.path).unlink(missing_ok=True)
            self._forget(dropped.path)
            self.note(
                f"Old saves are thinned to stay within {bound}. The first, the latest and those at faults are kept."
            )
        return True

    def _leaves_room_on_disk(self, size: int, weights_size: int) -> bool:
        disk = shutil.disk_usage(self.folder.path)
        reserve = _CHECKPOINTS_OF_WEIGHTS * weights_size + min(2**30, disk.total // 20)
        if disk.free - size * self._ranks < reserve:
            self.note(
                f"Tensors are no longer saved, since the disk of {self.folder.path} has only {size_text(disk.free)} "
                f"free and checkpoints may need {size_text(reserve)}. "
                "The log goes on. Free some space, or set max_bytes.",
                "disk is nearly full",
            )
            return False
        return True

    def _report_size(self, step: int, written: int) -> None:
        previous, self._last_written = self._last_written, step
        if self._announce:
            self._announce = False
            tell(f"The first save took {size_text(written)}. Later ones leave out the tensors that haven't changed.")
        if self._max_bytes is not None or previous is None or step <= previous:
            return
        projected = written * self._ranks * _LARGE_IN_STEPS / (step - previous)
        total = sum(save.size for save in self._own_saves()) * self._ranks
        # A short trial that saves every step would never come near its projection.
        if (projected > _LARGE_BYTES and total > 2**28) or total > _LARGE_BYTES / 5:
            self.note(
                f"This recording is growing large: {size_text(total)} so far, and {size_text(projected)} in "
                f"{_LARGE_IN_STEPS:,} steps at this rate. Set max_bytes, or save less often.",
                "large",
            )


class _Guarded(NamedTuple):
    """Turns any failure into a note, since training matters more than its record. A generator would be slower."""

    writer: Writer
    doing: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError):
            advice = "Training goes on. Free some space, or record to another folder."
            self.writer.note(f"Some of {self.writer.folder.path} could not be written: {error}. {advice}", "disk")
        elif isinstance(error, Exception):
            self.writer.note(
                f"{self.doing} failed, and is left out: {type(error).__name__}: {str(error)[:300]}", self.doing
            )
        return isinstance(error, Exception)


def warn_user(text: str) -> None:
    try:
        warnings.warn(f"tensorloupe: {text}", stacklevel=1)
    except Warning:  # The user has made warnings errors, and ours must not end their training.
        tell(text)


def tell(text: str) -> None:
    with suppress(OSError, ValueError):
        print(f"tensorloupe: {text}", file=sys.stderr, flush=True)
