"""Tables, JSON, warnings and progress on the terminal."""

import itertools
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tensorlib.core.data import Progress, no_progress
from tensorlib.core.entry import Skipped
from tensorlib.core.text import number, printable


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def warn(text: str) -> None:
    print(f"tensorloupe: {printable(text)}", file=sys.stderr)


def warn_of(skipped: Sequence[Skipped]) -> None:
    for reason in dict.fromkeys(item.reason for item in skipped):
        warn(reason)


def as_json(skipped: Sequence[Skipped]) -> list[dict[str, str]]:
    return [{"path": item.path, "reason": item.reason} for item in skipped]


def print_json(value: Mapping[str, Any]) -> None:
    print(_dumped(value))


def print_rows_as_json(key: str, rows: Iterator[Mapping[str, Any]], rest: Callable[[], Mapping[str, Any]]) -> None:
    """One object, whose first key has the rows. They are written as they come."""
    sys.stdout.write(f'{{"{key}": [')
    for at, some in enumerate(iter(lambda: list(itertools.islice(rows, 1000)), [])):
        sys.stdout.write((", " if at else "") + _dumped(some)[1:-1])
    print(f"], {_dumped(rest())[1:]}")


def _dumped(value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(_strict(value))


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Columns that are empty throughout are left out."""
    columns = [key for key in columns if any(row.get(key) not in (None, "") for row in rows)]
    cells = [
        [printable(row[key]) if isinstance(row[key], str) else number(row[key], 6) for key in columns] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    texts = [any(isinstance(row[key], str) for row in rows) for key in columns]
    for line in [columns, *cells]:
        say(
            "  ".join(
                cell.ljust(w) if text else cell.rjust(w) for cell, w, text in zip(line, widths, texts, strict=True)
            ).rstrip()
        )


@contextmanager
def progress_bar(doing: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield no_progress
        return
    from tqdm import tqdm

    with tqdm(desc=doing, leave=False, delay=0.3, unit="") as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(max(done - bar.n, 0))

        yield report
