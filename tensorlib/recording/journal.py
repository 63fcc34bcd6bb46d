"""A worker's log: a line of JSON for each step, only ever appended to."""

import errno
import json
import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_FLUSH_SECONDS = 1.0


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._records: list[Mapping[str, Any]] = []
        self._flushed = time.monotonic()

    def add(self, step: int, mode: str, values: Mapping[str, float], facts: Mapping[str, Any]) -> None:
        record: dict[str, Any] = {"step": step, "mode": mode}
        if values:
            record["values"] = {name: value if math.isfinite(value) else str(value) for name, value in values.items()}
        if facts:
            record["facts"] = as_json(facts)
        self._append(record)

    def note(self, text: str, step: int) -> None:
        self._append({"note": text, "step": step})

    def _append(self, record: Mapping[str, Any]) -> None:
        with self._lock:
            self._records.append(record)
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            records, self._records, self._flushed = self._records, [], time.monotonic()
            lines = [json.dumps(record, separators=(",", ":")) + "\n" for record in records]
            if not lines:
                return
            with self._path.open("ab", buffering=0) as file:
                content, start = "".join(lines).encode(), file.tell()
                if file.write(content) != len(content):
                    file.truncate(start)  # Half a line would spoil the next one too.
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def records_in(path: Path) -> list[tuple[bytes, dict[str, Any]]]:
    """Each whole line, and what it says. A damaged one says nothing."""
    records = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        records.append((line + b"\n", record if isinstance(record, dict) else {}))
    return records


def as_json(value: Any, depth: int = 0) -> Any:
    """Anything as strict JSON. What has no such form becomes text."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if depth < 10 and isinstance(value, Mapping):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if depth < 10 and isinstance(value, list | tuple):
        return [as_json(item, depth + 1) for item in value]
    return str(value)[:200]
