"""One worker's share of a recording's folder: its lock, its saves, and the steps that it has abandoned."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import safetensors

from tensorlib.core.errors import TensorlibError, require
from tensorlib.recording.journal import records_in
from tensorlib.sources.formats import recording

FAULT_KEY = "tensorloupe_fault"
SUPERSEDED = ".superseded"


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
        return cls(path, int(named[2]), named[1], size, [one for one in entries if "digest" in one], is_fault)

    @cached_property
    def needs(self) -> set[str]:
        return {one["same_as"]["file"] for one in self.entries if "file" in one.get("same_as", ())}


class Folder:
    def __init__(self, path: Path, worker: str) -> None:
        """Takes the worker's lock, and clears what a killed process of that worker left half written."""
        self.path, self.worker = path, worker
        self.settings = self._earlier_settings()
        self.log = path / recording.log_file(worker)
        self._lock = self._locked()
        for leftover in [*path.glob(f".*.{worker}.tmp"), *path.glob(f"*/.*.{worker}.tmp")]:
            _remove(leftover)
        if self.log.exists():
            os.truncate(self.log, self.log.read_bytes().rfind(b"\n") + 1)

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
        """The step and the relative path of each save of one worker, or of all."""
        paths = (path.relative_to(self.path).as_posix() for path in self.path.glob("*/step_*.safetensors"))
        found = filter(None, map(recording.STEP_FILE.fullmatch, paths))
        return sorted((int(named[2]), named[0]) for named in found if worker in (None, named[3]))

    def workers(self) -> set[str]:
        saved = {cast(re.Match[str], recording.STEP_FILE.fullmatch(path))[3] for _, path in self.step_files(None)}
        return saved | {path.stem for path in self.log.parent.glob("*.jsonl")}

    def last_step(self) -> int | None:
        """The last training step that any worker reached, whether or not it was saved."""
        steps = [step for step, _ in self.step_files(None)]
        for log in self.log.parent.glob("*.jsonl"):
            steps += [record["step"] for _, record in records_in(log) if record.get("mode") == "train"]
        return max([*steps, self.settings.get("last_step", -1)]) if steps else None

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

    def write(self, name: str, save: Callable[[Path], object]) -> int:
        """The file appears whole or not at all. Gives its size."""
        final = self.path / name
        scratch = final.with_name(
            f".{final.name}.{self.worker}.tmp"
        )  # A folder, as safetensors makes files of its own.
        try:
            scratch.mkdir(parents=True, exist_ok=True)
            save(unfinished := scratch / "file")
            unfinished.chmod(final.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone.
            with unfinished.open("rb+") as file:
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):  # The page cache is better spent on the training's data.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            unfinished.replace(final)
        finally:
            _remove(scratch)
        return final.stat().st_size

    def write_bytes(self, name: str, content: bytes) -> None:
        self.write(name, lambda path: path.write_bytes(content))

    def supersede(self, first: int, worker: str) -> Path | None:
        """Move a worker's steps from this one on into a recording of their own, which isn't opened with this one."""
        abandoned = [save for save in self.saves(worker) if save.step >= first]
        log = recording.log_file(worker)
        records = records_in(self.path / log)
        later = b"".join(line for line, record in records if record.get("step", -1) >= first)
        if not abandoned and not later:
            return None
        names = (
            f"{SUPERSEDED}/{worker}_from_{first}" + (f"_{count}" if count > 1 else "") for count in itertools.count(1)
        )
        apart = next(name for name in names if not (self.path / name).exists())
        settings = {**self.settings, "format": recording.FORMAT_NAME, "version": recording.VERSION}
        self.write_bytes(f"{apart}/{recording.MANIFEST}", json.dumps(settings).encode())
        self.write_bytes(f"{apart}/{log}", later)
        moved = {save.path for save in abandoned}
        for path in moved.union(*(save.needs for save in abandoned)):
            (target := self.path / apart / path).parent.mkdir(exist_ok=True)
            if path in moved:
                (self.path / path).rename(target)
            else:
                _link_or_copy(self.path / path, target)
        self.write_bytes(log, b"".join(line for line, record in records if record.get("step", -1) < first))
        return self.path / apart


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
