"""Manages one worker's files in a recording: its lock, its saves, and its abandoned steps."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import safetensors

from tensorlib.core.errors import TensorlibError, require
from tensorlib.core.run import LATER_TRAINING
from tensorlib.recording.items import FAULT_KEY
from tensorlib.recording.journal import encoded, lines_in
from tensorlib.sources.formats import recording
from tensorlib.sources.formats.recording_samples import SAMPLES_FILE, samples_file

SUPERSEDED = ".superseded"
_STEP_IN_A_PATH = re.compile(rb"(train|eval)/step_([0-9]{9})\.")


@dataclass(frozen=True)
class Save:
    path: str  # Relative to the folder.
    step: int
    mode: str
    size: int
    entries: Sequence[Mapping[str, Any]]  # Only those with a digest or a reference to another file.
    is_fault: bool

    @classmethod
    def of(cls, path: str, size: int, entries: Sequence[Mapping[str, Any]], is_fault: bool) -> Save:
        named = cast(re.Match[str], recording.STEP_FILE.fullmatch(path))
        return cls(path, int(named[2]), named[1], size, [entry for entry in entries if "digest" in entry], is_fault)

    @cached_property
    def needs(self) -> set[str]:
        return {entry["same_as"]["file"] for entry in self.entries if "file" in entry.get("same_as", ())}


def later_training(number: int) -> str:
    return f"training_{number}"


class Folder:
    def __init__(self, path: Path, worker: str) -> None:
        """Takes the worker's lock, and clears what a killed process of that worker left half written."""
        self.path, self.worker = path, worker
        self.settings = self._earlier_settings()
        self.log = path / recording.log_file(worker)
        inner = (manifest.parent for manifest in path.glob(f"*/{recording.MANIFEST}"))
        self.earlier_trainings = [folder for folder in inner if LATER_TRAINING.fullmatch(folder.name)]
        self._lock = self._locked()
        for leftover in [*path.glob(f".*.{worker}.tmp"), *path.glob(f"*/.*.{worker}.tmp")]:
            _remove(leftover)
        if self.log.exists():
            os.truncate(self.log, sum(len(text) for text, _ in lines_in(self.log)))

    def release(self) -> None:
        self._lock.release()

    def _locked(self) -> Any:
        filelock = require("filelock", "Recording")
        try:
            self.log.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.log.with_suffix(".lock"), timeout=0, thread_local=False)
            lock.acquire()
        except filelock.Timeout:
            raise TensorlibError(
                f"Another process is recording {self.worker} into {self.path}. "
                "Record into another folder, or end that process."
            ) from None
        return lock

    def _earlier_settings(self) -> dict[str, Any]:
        path = self.path / recording.MANIFEST
        if not path.is_file():
            return {}
        settings = recording.manifest(str(path), path.read_bytes())
        if settings is None:
            raise TensorlibError(f"{path} is not a recording's. Record into another folder.")
        return settings

    def step_files(self, worker: str | None) -> list[tuple[int, str]]:
        """Return the step and the relative path of each save of one worker, or of all."""
        paths = (path.relative_to(self.path).as_posix() for path in self.path.glob("*/step_*.safetensors"))
        matches = filter(None, map(recording.STEP_FILE.fullmatch, paths))
        return sorted((int(named[2]), named[0]) for named in matches if worker in (None, named[3]))

    def sample_files(self, worker: str) -> list[tuple[int, str]]:
        """Return the first step and the relative path of each of a worker's tables of samples."""
        matches = (SAMPLES_FILE.fullmatch(f"samples/{path.name}") for path in self.path.glob(f"samples/*.{worker}.npz"))
        return sorted((int(named[1]), named[0]) for named in matches if named)

    def workers(self) -> set[str]:
        saved = {cast(re.Match[str], recording.STEP_FILE.fullmatch(path))[3] for _, path in self.step_files(None)}
        return saved | {path.stem for path in self.log.parent.glob("*.jsonl")}

    def last_step(self, only_its_own: bool = False) -> int | None:
        """Return the last training step that any worker reached, whether or not it was saved."""
        steps = [step for step, _ in self.step_files(self.worker if only_its_own else None)]
        for log in [self.log] if only_its_own else self.log.parent.glob("*.jsonl"):
            steps += [line["step"] for _, line in lines_in(log) if line.get("mode") == "train"]
        return max([*steps, -1 if only_its_own else self.settings.get("last_step", -1)]) if steps else None

    def saves(self, worker: str) -> list[Save]:
        return [self._described(path) for _, path in self.step_files(worker)]

    def _described(self, path: str) -> Save:
        try:
            with safetensors.safe_open(self.path / path, "numpy") as file:
                metadata = file.metadata() or {}
            entries = json.loads(metadata.get(recording.METADATA_KEY, "[]"))
        except (safetensors.SafetensorError, ValueError):
            metadata, entries = {}, []
        # Version 1 doesn't say which of its saves are of faults, so all of them are kept as if they were.
        return Save.of(path, (self.path / path).stat().st_size, entries, metadata.get(FAULT_KEY) != "")

    def write(self, name: str, pieces: Iterable[bytes]) -> None:
        """Write a file atomically."""
        final = self.path / name
        unfinished = final.with_name(f".{final.name}.{self.worker}.tmp")
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            with unfinished.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):  # The page cache is better spent on the training's data.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            unfinished.replace(final)
        finally:
            _remove(unfinished)

    def supersede(self, first: int, worker: str) -> Path | None:
        """Move a worker's steps from this one on into a recording of their own, which isn't opened with this one."""
        abandoned = [save for save in self.saves(worker) if save.step >= first]
        log = recording.log_file(worker)

        def lines(is_later: bool) -> Iterator[bytes]:
            return (text for text, line in lines_in(self.path / log) if (line.get("step", 0) >= first) == is_later)

        if not abandoned and not any(lines(is_later=True)):
            return None
        archive = self._unused(f"{SUPERSEDED}/{worker}_from_{first}")
        settings = {**self.settings, "format": recording.FORMAT_NAME, "version": recording.VERSION}
        self.write(f"{archive}/{recording.MANIFEST}", [json.dumps(settings).encode()])
        self.write(f"{archive}/{log}", lines(is_later=True))
        moved = {save.path for save in abandoned} | {path for step, path in self.sample_files(worker) if step >= first}
        for path in moved.union(*(save.needs for save in abandoned)):
            (target := self.path / archive / path).parent.mkdir(exist_ok=True)
            if path in moved:
                (self.path / path).rename(target)
            else:
                _link_or_copy(self.path / path, target)
        with suppress(FileNotFoundError):
            _link_or_copy(self.path / recording.VOCABULARY, self.path / archive / recording.VOCABULARY)
        self.write(log, lines(is_later=False))
        return self.path / archive

    def _unused(self, name: str) -> str:
        names = (name + (f"_{count}" if count > 1 else "") for count in itertools.count(1))
        return next(name for name in names if not (self.path / name).exists())

    def start_afresh(self, archive: Path | None, is_leader: bool) -> None:
        """Archive the earlier script's settings and further trainings along with its steps."""
        trainings, self.earlier_trainings, self.settings = self.earlier_trainings, [], {}
        if is_leader:
            _remove(self.path / recording.VOCABULARY)
            for training in trainings:
                target = archive or self.path / self._unused(f"{SUPERSEDED}/{training.name}")
                target.mkdir(parents=True, exist_ok=True)
                training.rename(target / training.name)

    def append(self, other: Folder, first: int) -> int:
        """Move this worker's steps here from another folder, renumbered from `first`, and return the next number."""

        def renumbered(named: re.Match[bytes]) -> bytes:
            return b"%s/step_%09d." % (named[1], int(named[2]) + first)

        for _, path in other.step_files(self.worker):
            with (other.path / path).open("rb+") as file:
                header = file.read(int.from_bytes(file.read(8), "little"))
                file.seek(8)
                file.write(_STEP_IN_A_PATH.sub(renumbered, header))
            (target := self.path / _STEP_IN_A_PATH.sub(renumbered, path.encode()).decode()).parent.mkdir(exist_ok=True)
            (other.path / path).rename(target)
        for step, path in other.sample_files(self.worker):
            (target := self.path / samples_file(step + first, self.worker)).parent.mkdir(exist_ok=True)
            (other.path / path).replace(target)
        after = first
        with self.log.open("ab") as log:
            for _, line in lines_in(other.log):
                if line:
                    log.write(encoded(line | {"step": line["step"] + first}))
                    after = max(after, line["step"] + first + 1)
        return after

    def discard(self) -> None:
        """Removes this worker's share, and the folder itself if no other worker has one."""
        self.release()
        for path in [
            *(self.path / path for _, path in [*self.step_files(self.worker), *self.sample_files(self.worker)]),
            *self.log.parent.glob(f"{self.worker}.*"),
        ]:
            _remove(path)
        if not self.workers() and not any(self.log.parent.glob("*.lock")):
            _remove(self.path)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
