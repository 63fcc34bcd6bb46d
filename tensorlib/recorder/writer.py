"""Writes a recording in the background. Each file appears whole or not at all."""

import json
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from tensorlib.core.errors import TensorlibError
from tensorlib.recorder.capture import Captured
from tensorlib.reduce.summaries import of_data
from tensorlib.sources.formats import recording
from tensorlib.sources.io.arrays import Held
from tensorlib.sources.io.memory import as_array

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)


class Writer:
    def __init__(self, folder: Path, worker: str, summarised: Callable[[str], bool]) -> None:
        self._folder, self._worker, self._summarised = folder, worker, summarised
        self._thread = ThreadPoolExecutor(1, "tensorlib-recorder")
        self._room = threading.Semaphore(2)  # Steps in memory: one being written, and one waiting.
        self._warned = False
        self.earlier = self._earlier_settings()

    def last_step(self) -> int | None:
        """The last training step that this folder knows of, whether or not it was saved."""
        paths = (path.relative_to(self._folder).as_posix() for path in self._folder.glob("*/step_*.safetensors"))
        steps = [int(named[2]) for path in paths if (named := recording.STEP_FILE.fullmatch(path))]
        return max([*steps, self.earlier.get("last_step", -1)]) if steps else None

    def write_settings(self, settings: dict[str, Any]) -> None:
        text = json.dumps(
            {**self.earlier, **settings, "format": recording.FORMAT_NAME, "version": recording.VERSION}, indent=1
        )
        self.write_text(recording.MANIFEST, text + "\n")

    def write_text(self, name: str, text: str) -> None:
        self._thread.submit(self._write, name, lambda path: path.write_bytes(text.encode())).result()

    def write_step(self, step: int, mode: str, captured: list[Captured]) -> None:
        """Returns at once, unless the disk has fallen two steps behind."""
        self._room.acquire()
        name = recording.step_file(step, mode, self._worker)
        done: Future[None] = self._thread.submit(self._write, name, lambda path: self._save(path, captured))
        done.add_done_callback(lambda _: self._room.release())

    def close(self) -> None:
        self._thread.shutdown()

    def _earlier_settings(self) -> dict[str, Any]:
        path = self._folder / recording.MANIFEST
        if not path.is_file():
            return {}
        settings = recording.manifest(str(path), path.read_bytes())
        if settings is None:
            raise TensorlibError(f"{path} is not a recording's. Record into another folder.")
        return settings

    def _save(self, path: Path, captured: list[Captured]) -> None:
        described = [self._described(item) for item in captured]
        values = {
            item.name: item.value for item, about in zip(captured, described, strict=True) if "summary" not in about
        }
        safetensors.torch.save_file(
            values, path, {recording.METADATA_KEY: json.dumps(described, separators=(",", ":"))}
        )

    def _described(self, item: Captured) -> dict[str, Any]:
        about: dict[str, Any] = {"name": item.name}
        if item.role:
            about["role"] = item.role.value
        if item.module is not None:
            about["module"] = type(item.module).__name__
            if isinstance(item.module, _TRANSPOSED) or about["module"] == "Conv1D":
                about["layout"] = "in_out"
            elif isinstance(item.module, _PLAIN):
                about["layout"] = "out_in"
        if self._summarised(item.name):
            about["summary"] = _summary(item)
        return about

    def _write(self, name: str, save: Callable[[Path], object]) -> None:
        final = self._folder / name
        unfinished = final.with_name(f".{final.name}.{self._worker}.tmp")
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            save(unfinished)
            unfinished.chmod(final.parent.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone.
            with unfinished.open("rb+") as file:
                os.fsync(file.fileno())
            unfinished.replace(final)
        except Exception as error:  # Whatever it is, training matters more than its record.
            with suppress(OSError):
                unfinished.unlink()
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{final} could not be written: {error}. Training goes on, and steps are left out of the "
                    "recording until they can be written again. Free some space, or record to another folder.",
                    stacklevel=1,
                )


def _summary(item: Captured) -> dict[str, Any]:
    summary = of_data(Held(as_array(item.value)), 256, sketch=True)
    statistics = {
        key: getattr(summary, key) for key in ("count", "nan", "posinf", "neginf", "zeros", "min", "max", "mean", "std")
    }
    return {
        "shape": list(item.value.shape),
        "dtype": str(item.value.dtype).removeprefix("torch."),
        "figures": statistics | {"abs_mean": summary.mean_abs, "l2": summary.norm},
        "edges": summary.edges.tolist(),
        "counts": summary.counts.tolist(),
    }
