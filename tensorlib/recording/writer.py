"""Writes a recording in the background. Whatever goes wrong in that is only ever a warning."""

import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tensorlib.core.facts import NO_FACTS, Facts
from tensorlib.core.graph import Graph
from tensorlib.core.run import LATER_TRAINING
from tensorlib.core.samples import Split
from tensorlib.core.text import size_text
from tensorlib.recording.folder import Folder, Save
from tensorlib.recording.items import Item, SaveFile
from tensorlib.recording.journal import THREAD_NAME, Entry, Journal, LateEntry, as_json
from tensorlib.recording.notes import Notes, tell
from tensorlib.recording.space import SaveBudget, Space
from tensorlib.recording.spool import Spool
from tensorlib.sources.formats import recording, recording_samples

_GRAPH_SHARE = 0.02  # Of max_bytes.


class Writer:
    def __init__(
        self,
        path: Path,
        rank: int = 0,
        ranks: int = 1,
        max_bytes: float | None = None,
        used_by_others: Callable[[], int] = lambda: 0,
        announce: bool = False,
    ) -> None:
        self.folder = Folder(path, f"worker_{rank}")
        self._rank, self._ranks, self.announces_first_save = (
            rank,
            ranks,
            announce and rank == 0 and not LATER_TRAINING.fullmatch(path.name),
        )
        self._journal = Journal(self.folder.log)
        self.notes = Notes(path, self._journal.add)
        self.space = Space(self.folder, self.notes, ranks, max_bytes, used_by_others)
        self._lock = threading.RLock()  # It guards the log file and the list of saves.
        self._saving: threading.Thread | None = None
        self._has_begun = False

    def begin(
        self, settings: Mapping[str, Any] = {}, tokens: Sequence[str] | None = None, oov_buckets: int = 0
    ) -> None:
        """Nothing reaches the folder before this, so that an earlier recording there can first be moved away."""
        if tokens is not None:
            self._write_json(recording.VOCABULARY, list(tokens))
            settings = {
                **settings,
                "vocabulary": {"file": recording.VOCABULARY, "size": len(tokens), "oov_buckets": oov_buckets},
            }
        self.write_settings(settings)
        if not self._has_begun:
            self._has_begun = True
            self._journal.start(partial(self._flush, is_periodic=True))

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        """A value of None takes its key out."""
        merged = {**self.folder.settings, **settings, "format": recording.FORMAT_NAME, "version": recording.VERSION}
        self.folder.settings = {key: as_json(value) for key, value in merged.items() if value is not None}
        self._write_json(recording.MANIFEST, self.folder.settings)

    def write_graph(self, graph: Graph) -> None:
        if len(encoded := msgspec.json.encode(graph)) < _GRAPH_SHARE * self.space.bound():
            self.write_settings({"graph": json.loads(encoded)})

    def _write_json(self, name: str, value: object) -> None:
        if self._rank == 0:
            with self.notes.guarded(f"Writing {name}"):
                # Each setting takes one line, as an indented graph would take many thousands.
                lines = [json.dumps(dict([item]))[1:-1] for item in value.items()] if isinstance(value, dict) else []
                text = "{\n " + ",\n ".join(lines) + "\n}" if lines else json.dumps(value)
                self.folder.write(name, [text.encode(), b"\n"])

    def log(self, step: int, mode: str, values: Mapping[str, float] = {}, facts: Facts = NO_FACTS) -> None:
        self._journal.add(Entry(step, mode, values, facts))

    def log_when(self, is_ready: Callable[[], bool], make: Callable[[], Entry]) -> None:
        """Both functions may be called from another thread."""
        self._journal.add(LateEntry(is_ready, make))

    def _flush(self, wait: bool = False, is_periodic: bool = False) -> None:
        with self.notes.guarded("Logging"), self._lock:
            if self._has_begun:
                written = self._journal.flush(wait)
                self.space.thin_log(written if is_periodic else math.inf)

    def spool(self) -> Spool:
        return Spool(self.folder.path)

    def save_budget(self, weights_size: int) -> SaveBudget | None:
        self._wait_for_the_save()
        with self._lock:
            return self.space.save_budget(weights_size)

    def save(self, step: int, mode: str, items: Sequence[Item], fault: str = "") -> None:
        """Write a save in the background, blocking only while the previous one is still being written."""
        self._in_background(partial(self._save, step, mode, items, fault))

    def save_samples(self, first_step: int, splits: Sequence[Split]) -> None:
        """Replace the tables of the samples that have been seen from this step on."""

        def write() -> None:
            with self.notes.guarded("Saving the samples"):
                content = recording_samples.encoded(splits, first_step)
                with self._lock:
                    if len(content) > self.space.room_for_samples(first_step):
                        self.notes.add(
                            "The table of samples is left out or out of date, since it doesn't fit max_bytes.",
                            warn=False,
                        )
                    else:
                        self.folder.write(recording_samples.samples_file(first_step, self.folder.worker), [content])

        self._in_background(write)

    def _in_background(self, write: Callable[[], None]) -> None:
        self._wait_for_the_save()
        thread = threading.Thread(target=write, name=THREAD_NAME, daemon=False)
        try:
            thread.start()
            self._saving = thread
        except RuntimeError:  # Python is exiting, and starts no more threads.
            write()

    def _save(self, step: int, mode: str, items: Sequence[Item], fault: str) -> None:
        with self.notes.guarded("Saving a step"):
            file = SaveFile(items, fault)
            save = Save.of(recording.step_file(step, mode, self.folder.worker), file.size, file.entries, bool(fault))
            with self._lock:
                self.space.forget(save.path)
                if not self.space.make_room(save):
                    return
            self.folder.write(save.path, file.pieces())
            with self._lock:
                self.space.add(save)
            if mode == "train":
                self.space.warn_if_growing_large(save)
            if mode == "train" and self.announces_first_save:
                self.announces_first_save = False
                tell(
                    f"The first save took {size_text(save.size)}. "
                    "Later ones leave out the tensors that haven't changed."
                )

    def _wait_for_the_save(self) -> None:
        if self._saving and self._saving is not threading.current_thread():
            self._saving.join()

    def wait(self) -> None:
        """Block until everything queued is on disk."""
        self._wait_for_the_save()
        self._flush(wait=True)

    def shrink(self, most_bytes: float) -> None:
        """Drops saves from between the first and the latest, to leave room for another training."""
        self._wait_for_the_save()
        with self.notes.guarded("Thinning the saves"), self._lock:
            if saves := self.space.saves():
                self.space.thin_saves(most_bytes, [saves[-1].path], saves[-1].step)

    def go_back_to(self, step: int) -> Path | None:
        """Archive everything recorded from this step on, and return the archive's path."""
        self.wait()
        with self._lock:
            self.space.read_again()
            if self._rank == 0:
                for worker in self.folder.workers() - {f"worker_{rank}" for rank in range(self._ranks)}:
                    self.folder.supersede(step, worker)
            archive = self.folder.supersede(step, self.folder.worker)
            if step == 0 and not self._has_begun:
                self.folder.start_afresh(archive, is_leader=self._rank == 0)
            return archive

    def close(self) -> None:
        self._journal.stop()
        self.wait()
        self._flush()  # Thinning may have added a note.
        self.folder.release()
