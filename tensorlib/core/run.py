"""A run: named tensors by step, mode and worker, listed only as far as they are asked for."""

from __future__ import annotations

import copy
import difflib
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np

from tensorlib.core.data import Array, Origin
from tensorlib.core.display import Displayed
from tensorlib.core.entry import Entry, Omission, Skipped
from tensorlib.core.errors import TensorlibError
from tensorlib.core.facts import LoggedFacts
from tensorlib.core.log import Curve, Log, Point
from tensorlib.core.roles_and_axes import Corrections, Role
from tensorlib.core.tensor import Frame, Tensor, TensorInfo, matching, matching_entries
from tensorlib.core.text import Pattern, listing, natural_key

Item = TypeVar("Item")
LATER_TRAINING = re.compile(r"training_[0-9]+")  # A script's later trainings have folders of their own.

MODES = ("train", "eval", "predict", "global")
LOOK_BACK_TENSORS = 20_000


class Files(Protocol):
    """The files that a run was opened from."""

    remote: bool

    @property
    def last_written(self) -> float:
        """Returns the latest modification time, or 0 if it isn't known."""

    def changed(self) -> bool: ...

    def beside(self) -> Sequence[str]:
        """Lists the relative paths of the files in the run's folder."""

    def contents(self, path: str, limit: int) -> bytes: ...

    def each(self, work: Callable[[Frame], object], items: Sequence[Frame]) -> Sequence[object]: ...


@dataclass
class Contents:
    """What discovery found at a location."""

    frames: list[Frame] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # Task, class names and the like, as recorded.
    notes: list[str] = field(default_factory=list)
    logs: list[Log] = field(default_factory=list)


class Run(Displayed):
    """The tensors and curves at one location. docs/commands.md says which of its methods are public."""

    def __init__(self, location: str, contents: Contents, files: Files, curve_role: Callable[[str], Role]) -> None:
        self.location, self.files, self._curve_role = location, files, curve_role
        self.settings, self.notes, self.logs = contents.settings, contents.notes, contents.logs
        self.version = uuid.uuid4().hex  # Tells this opening from a later one, in cache keys.
        self._set_frames(sorted(contents.frames, key=_frame_order))
        self.corrections = Corrections()
        self.stored_frames = self.frames
        self._dequantised: list[Run] = []  # Corrected copies share this list, and so one dequantised run.

    def _set_frames(self, frames: list[Frame]) -> None:
        self.frames = frames
        self._by_step: dict[int | None, list[Frame]] = {}
        for frame in frames:
            self._by_step.setdefault(frame.step, []).append(frame)

    def dequantised(self) -> Run:
        """Returns a view of the run in which quantised weights have their dequantised values and original names."""
        if self.frames is not self.stored_frames:
            return self
        if not self._dequantised:
            run = copy.copy(self)
            run.version, run._dequantised = f"{self.version}, dequantised", []
            run._set_frames([frame.dequantised() for frame in self.frames])
            self._dequantised.append(run)
        return self._dequantised[0].corrected(self.corrections)

    def __repr__(self) -> str:
        return f"Run({self.location!r})"

    def names(self, regex: str | None = None) -> list[str]:
        """Lists the tensors' names, in the model's order if the source keeps it, else in natural order."""
        entries: dict[str, Entry] = {}
        for frame in self._loaded(self.frames):
            if not entries.keys() >= frame.entries.keys():
                entries.update(frame.entries)
        pattern = Pattern(regex) if regex else None
        curves = [
            name for name in self._listed_curves() if name not in entries and (not pattern or pattern.finds(name))
        ]
        return curves + [entry.name for entry in matching_entries(list(entries.values()), regex)]

    def steps(self, name: str | None = None, mode: str | None = None) -> list[int]:
        frames = self._loaded(self._frames(self.frames, mode, None))
        matching_frames = [frame for frame in frames if (frame.entries if name is None else name in frame.entries)]
        if name is not None and not matching_frames and name not in self.names():
            raise self._missing_error(name, None, mode, None)
        return sorted(
            {frame.step for frame in matching_frames if frame.step is not None}.union(self.logged_steps(name))
        )

    def _listed_curves(self) -> dict[str, tuple[Curve, Origin]]:
        return {
            name: (curve, log.origin)
            for log in self.logs
            for (_, name), curve in log.curves.items()
            if log.origin and name in log.listed
        }

    def logged_steps(self, name: str | None = None) -> list[int]:
        """Lists the steps of the curves whose points count among the run's tensors."""
        steps = (curve.steps for curve_name, (curve, _) in self._listed_curves().items() if name in (None, curve_name))
        return list(np.unique(np.concatenate([np.zeros(0, np.int64), *steps])).tolist())

    def points(self, step: int | None = None, match: str | None = None) -> Iterator[list[Tensor]]:
        """Yields the logged values that count among the run's tensors, one list for each step."""
        pattern = Pattern(match) if match else None
        curves = {name: source for name, source in self._listed_curves().items() if not pattern or pattern.finds(name)}
        for logged_step in self.logged_steps() if step is None else [step]:
            if logged_points := self._points_at(logged_step, curves):
                yield logged_points

    def _points_at(self, step: int, curves: Mapping[str, tuple[Curve, Origin]]) -> list[Tensor]:
        indices = ((name, curve, origin, curve.index_of(step)) for name, (curve, origin) in curves.items())
        entries = [
            Entry(name, Point(curve, index, origin), self._curve_role(name))
            for name, curve, origin, index in indices
            if index is not None
        ]
        return self.of(Frame(lambda: entries, step))

    def has_step(self, step: int) -> bool:
        return step in self._by_step or any(
            curve.index_of(step) is not None for curve, _ in self._listed_curves().values()
        )

    def only(self, steps: Collection[int]) -> Run:
        """Returns a copy that has only these steps, and the tensors without a step."""
        run = copy.copy(self)
        run._set_frames([frame for frame in self.frames if frame.step is None or frame.step in steps])
        run.version, run._dequantised = f"{self.version}, at {sorted(steps)}", [run]
        run.stored_frames = [frame for frame in self.stored_frames if frame.step is None or frame.step in steps]
        return run

    def read(
        self,
        name: str,
        step: int | None = None,
        mode: str | None = None,
        worker: str | None = None,
        *,
        dequantise: bool = False,
    ) -> Array:
        """Reads a tensor's values in the stored dtype, by default at the last step.

        With `dequantise`, a quantised weight is dequantised, and can be read by its original name as well.
        """
        if not dequantise:
            return self.tensor(name, step, mode, worker).data.read()
        tensor = self._find_tensor(name, step, mode, worker) or self.dequantised().tensor(name, step, mode, worker)
        if (real := tensor.entry.real) is None:
            return tensor.data.read()
        if real.data is None:
            raise TensorlibError(
                f"{name} in {self.location} is quantised in a way that isn't known. "
                "Dequantise it with the library that made it, or read the stored numbers."
            )
        return real.data.read()

    def curve(self, name: str, mode: str | None = None, worker: str | None = None) -> tuple[Array, Array]:
        """Returns the steps and values of a logged or saved scalar, by default for training on the first worker."""
        for curve_mode in [mode.lower()] if mode else self.modes_of_curve(name, worker)[:1]:
            if scalar_curve := self._curve(name, curve_mode, worker):
                return scalar_curve.steps.copy(), scalar_curve.values.astype(np.float64)
        scalars = [tensor for tensor in self.as_of(None, mode, worker) if tensor.is_scalar and tensor.step is not None]
        if name == "loss" and (losses := [t.name for t in scalars if t.role is Role.LOSS and t.name != name]):
            return self.curve(min(losses, key=len), mode, worker)
        others = listing(list(dict.fromkeys([*self.logged_names(), *(tensor.name for tensor in scalars)])))
        where = f" in mode {mode}" if mode else ""
        raise TensorlibError(f"{self.location} has no curve of {name!r}{where}. It has {others or 'none'}.")

    def logged_names(self) -> list[str]:
        return list(dict.fromkeys(name for log in self.logs for _, name in log.curves))

    def log(self, worker: str | None = None) -> Log:
        """Returns the log of the run's top-level training, by default for its first worker."""
        return next((log for log in self._logs_of(worker) if not log.training), Log({}))

    def modes_of_curve(self, name: str, worker: str | None = None) -> list[str | None]:
        frames = self._loaded(self._frames(self.frames, None, worker))
        present = {
            frame.mode
            for frame in frames
            if frame.step is not None and name in frame.entries and self._tensor(frame.entries[name], frame).is_scalar
        }
        present |= {mode for log in self._logs_of(worker) for mode in MODES if log.curve(mode, name)}
        return [mode for mode in (*MODES, None) if mode in present]

    def facts(self, worker: str | None) -> LoggedFacts:
        """Returns what the recorder measured besides curves, by default on the first worker."""
        return self.log(worker).facts()

    def _logs_of(self, worker: str | None) -> list[Log]:
        logs = (log for log in self.logs if worker in (None, log.worker) or not log.worker)
        return sorted(logs, key=lambda log: (not log.worker, natural_key(log.worker)))

    def _curve(self, name: str, mode: str | None, worker: str | None) -> Curve:
        logged = next((curve for log in self._logs_of(worker) if (curve := log.curve(mode or "", name))), Curve())
        saved = {}
        for tensor in self.history(name, mode, worker):
            if tensor.step is not None and tensor.is_scalar and logged.index_of(tensor.step) is None:
                value = tensor.data.read().item()
                saved[tensor.step] = abs(value) if isinstance(value, complex) else float(value)
        return logged.followed_by(Curve.of(saved)) if saved else logged

    def info(self, name: str, step: int | None = None) -> TensorInfo:
        tensor = self.tensor(name, step)
        return TensorInfo(name, tensor.entry.content.shape, tensor.entry.content.dtype, tensor.role)

    def modes(self) -> list[str]:
        present = {frame.mode for frame in self.frames}
        return [mode for mode in MODES if mode in present]

    def workers(self) -> list[str]:
        return sorted({frame.worker for frame in self.frames if frame.worker}, key=natural_key)

    @property
    def skipped(self) -> list[Skipped]:
        self._loaded(self.frames)
        return self.skipped_so_far()

    def skipped_so_far(self) -> list[Skipped]:
        return [skipped for skipped in self.left_out_so_far() if skipped.kind is not Omission.NO_TENSORS]

    @property
    def without_tensors(self) -> list[Skipped]:
        """Lists the files that hold no tensors, such as notes and plots."""
        self._loaded(self.frames)
        return [skipped for skipped in self.left_out_so_far() if skipped.kind is Omission.NO_TENSORS]

    def left_out_so_far(self) -> list[Skipped]:
        return list(dict.fromkeys(skipped for frame in self.stored_frames if frame.loaded for skipped in frame.skipped))

    def listed_steps(self, mode: str | None = None, worker: str | None = None) -> list[int]:
        """Lists the steps found in file names, without opening the files."""
        return sorted({frame.step for frame in self._frames(self.frames, mode, worker) if frame.step is not None})

    def tensor(self, name: str, step: int | None = None, mode: str | None = None, worker: str | None = None) -> Tensor:
        """Looks up a tensor by name, or failing that by the label that pages show."""
        if located := self._find_tensor(name, step, mode, worker):
            return located
        labelled = {
            entry.name
            for frame in self.frames
            if frame.loaded
            for entry in frame.entries.values()
            if entry.label == name
        }
        if len(labelled) == 1 and (located := self._find_tensor(labelled.pop(), step, mode, worker)):
            return located
        raise self._missing_error(name, step, mode, worker)

    def _find_tensor(self, name: str, step: int | None, mode: str | None, worker: str | None) -> Tensor | None:
        for candidate in reversed(self._by_step) if step is None else (step, None):
            for frame in self._frames(self._by_step.get(candidate, []), mode, worker):
                if name in frame.entries:
                    return self._tensor(frame.entries[name], frame)
        if not (logged := self._listed_curves().get(name)):
            return None
        return next(iter(self._points_at(int(logged[0].steps[-1]) if step is None else step, {name: logged})), None)

    def tensors(
        self, match: str | None = None, step: int | None = None, mode: str | None = None, worker: str | None = None
    ) -> list[Tensor]:
        """Lists the matching tensors at one step or at all. Tensors that have no step belong to every step."""
        candidates = [
            tensor for frame in self._loaded(self._frames_of(step, mode, worker)) for tensor in self.of(frame)
        ]
        return matching(candidates, match)

    def tensors_in_turn(
        self, match: str | None, step: int | None, mode: str | None, worker: str | None
    ) -> Iterator[tuple[list[Tensor], list[Skipped]]]:
        """Yields the matching tensors and skipped items of one frame at a time, without keeping earlier frames."""
        pattern = Pattern(match or "")
        finds = cache(pattern.finds) if match else lambda name: True
        for listed in self._frames_of(step, mode, worker):
            frame = listed if listed.loaded or self.files.remote else listed.like(listed.load)
            yield [t for t in self.of(frame) if finds(t.name) or (t.entry.label and finds(t.label))], frame.skipped

    def _frames_of(self, step: int | None, mode: str | None, worker: str | None) -> list[Frame]:
        if step is not None and not self.has_step(step):
            raise self.no_such_step(step)
        frames = self.frames if step is None else self._by_step.get(None, []) + self._by_step.get(step, [])
        return self._frames(frames, mode, worker)

    def frames_at(self, step: int, mode: str | None, worker: str | None) -> list[Frame]:
        return self._frames(self._by_step.get(step, []), mode, worker)

    def of(self, frame: Frame) -> list[Tensor]:
        return [self._tensor(entry, frame) for entry in frame.entries.values()]

    def texts(self, step: int | None, mode: str | None, worker: str | None) -> list[Tensor]:
        """Lists the string arrays at a step, and those without a step."""
        frames = self._frames(
            self._by_step.get(None, []) + (self._by_step.get(step, []) if step is not None else []), mode, worker
        )
        return [self._tensor(entry, frame) for frame in frames for entry in frame.texts.values()]

    def history(self, name: str, mode: str | None = None, worker: str | None = None) -> list[Tensor]:
        """Lists one tensor at each of its steps."""
        by_step: dict[int | None, Tensor] = {}
        for frame in self._loaded(self._frames(self.frames, mode, worker)):
            if name in frame.entries and frame.step not in by_step:
                by_step[frame.step] = self._tensor(frame.entries[name], frame)
        return list(by_step.values())

    def as_of(self, step: int | None, mode: str | None = None, worker: str | None = None) -> list[Tensor]:
        """Lists the tensors at a step, then those last saved shortly before it. No step means the last one."""
        by_name: dict[str, Tensor] = {}
        seen = 0
        for frame in self._frames_backwards(step, mode, worker):
            if frame.step is not None and seen > LOOK_BACK_TENSORS:
                continue
            seen += len(frame.entries) * (100 if self.files.remote and frame.step != step else 1)
            if not by_name.keys() >= frame.entries.keys():
                fresh = (entry for name, entry in frame.entries.items() if name not in by_name)
                by_name.update({entry.name: self._tensor(entry, frame) for entry in fresh})
        return list(by_name.values())

    def corrected(self, corrections: Corrections) -> Run:
        """Returns a copy in which the user's corrections replace our guesses."""
        run = copy.copy(self)
        run.corrections = corrections
        return run

    def no_such_step(self, step: int) -> TensorlibError:
        steps = self.listed_steps() or self.steps()
        others = f"Choose from {listing(steps)}." if steps else "It has no steps: leave the step out."
        return TensorlibError(f"{self.location} has no step {step}. {others}")

    def no_such_worker(self, worker: str) -> TensorlibError:
        return TensorlibError(f"{self.location} has no worker {worker!r}. It has {listing(self.workers()) or 'none'}.")

    def _frames_backwards(self, step: int | None, mode: str | None, worker: str | None) -> Iterator[Frame]:
        for earlier, frames in reversed(self._by_step.items()):
            if earlier is None or step is None or earlier <= step:
                yield from self._frames(frames, mode, worker)

    def _tensor(self, entry: Entry, frame: Frame) -> Tensor:
        return Tensor.of(entry, frame, self.corrections)

    def _frames(self, frames: list[Frame], mode: str | None, worker: str | None) -> list[Frame]:
        mode = mode.lower() if mode else None
        if mode == "global" and mode not in self.modes():
            mode = None  # As in smdebug, where it stands for every step.
        if mode is not None and mode not in MODES:
            raise TensorlibError(f"There is no mode {mode!r}. Choose from {listing(MODES)}.")
        return [
            frame
            for frame in frames
            if (mode is None or frame.mode in (mode, None)) and (worker is None or frame.worker in (worker, None))
        ]

    def _loaded(self, frames: list[Frame]) -> list[Frame]:
        self.files.each(lambda frame: frame.entries, [frame for frame in frames if not frame.loaded])
        return frames

    def _missing_error(self, name: str, step: int | None, mode: str | None, worker: str | None) -> TensorlibError:
        names = self.names()
        if name not in names:
            causes = [skipped.reason for skipped in self.skipped if skipped.path.endswith(f"/{name}")]
            similar = difflib.get_close_matches(name, names[:5000], 3) or names
            hint = causes[0] if causes else f"It has {listing(similar, 5)}."
            return TensorlibError(f"{self.location} has no tensor named {name!r}. {hint}")
        asked = [
            f"{word} {value}"
            for word, value in [("step", step), ("mode", mode), ("worker", worker)]
            if value is not None
        ]
        causes = [skipped.reason for frame in self._by_step.get(step, []) for skipped in frame.skipped]
        hint = causes[0] if causes else f"Its steps are {listing(self.steps(name)) or 'none'}."
        return TensorlibError(f"{self.location} has no {name!r} at {', '.join(asked)}. {hint}")


def _frame_order(frame: Frame) -> tuple[Any, ...]:
    mode = MODES.index(frame.mode) if frame.mode else -1
    return frame.step is not None, frame.step or 0, mode, natural_key(frame.worker or "")


def evenly_spaced(items: Sequence[Item], most: int) -> list[Item]:
    """Picks at most `most` evenly spaced items, including the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]
