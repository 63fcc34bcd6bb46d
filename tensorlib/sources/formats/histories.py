"""The curves that training frameworks keep: trainer_state.json, and logs in CSV or JSON."""

import json
import math
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensorlib.core.errors import CutShortError, SourceError
from tensorlib.core.log import Curve, Logged
from tensorlib.semantics.names import speaks_of_evaluation, usual_name, words_of
from tensorlib.sources.io import delimited
from tensorlib.sources.io.delimited import Row, Sheet

Point = tuple[int, str, float]  # A step, a name and a value.

TRAINER_STATE = "trainer_state.json"
_STEP_COLUMNS = ("step", "global step", "steps", "iteration", "iter", "epoch")  # The finest first.
_TIMING = re.compile(r"runtime|per_second|total_flos|preparation_time|^(step|epoch)$")
_LOGGED_KEY = re.compile(r'"([^"\n]{1,60})"\s*:\s*(?:[-0-9\[]|NaN|Inf)')
_LIST_OF_LOSSES = re.compile(r'loss(es)?"\s*:\s*\[\s*(?:[-0-9]|NaN)', re.IGNORECASE)
_MEASURE = re.compile(r"\b(loss|acc|accuracy|lr|reward)\b")


def is_a_history(path: str, sample: str) -> bool:
    """By the start of its text."""
    if sample.lstrip().startswith(("{", "[")):
        return any(_MEASURE.search(words_of(key)) for key in _LOGGED_KEY.findall(sample)) and _is_over_steps(sample)
    is_lightnings = posixpath.basename(path) == "metrics.csv"
    for line in sample.splitlines()[:10]:
        columns = [words_of(cell) for cell in re.split(r"[,;\t]", line)]
        if set(columns) & set(_STEP_COLUMNS) and (is_lightnings or any(map(_MEASURE.search, columns))):
            return not re.search(r"(^|[,;\t:=])\s*[0-9.]+\s*($|[,;\t])", line)  # That would be printed output.
    return False


def _is_over_steps(sample: str) -> bool:
    """Records that each name their step, or a list of losses as Keras keeps it."""
    keys = [words_of(key) for key in _LOGGED_KEY.findall(sample)]
    return any(keys.count(column) > 1 for column in _STEP_COLUMNS) or _LIST_OF_LOSSES.search(sample) is not None


def parse(name: str, content: bytes) -> Logged:
    text = delimited.decoded(name, content)
    if name.endswith(TRAINER_STATE):
        return _logged(_of_trainer(name, text))
    return _logged(_of_json(name, text) if text.lstrip().startswith(("{", "[")) else _of_table(name, text))


def _loaded(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise CutShortError(
            f"{name} is cut short or damaged ({error}). Wait until it is written, or copy it again."
        ) from error


def _of_trainer(name: str, text: str) -> Iterator[Point]:
    return _of_records(_loaded(name, text).get("log_history", ()), "step")


def _of_json(name: str, text: str) -> Iterator[Point]:
    """A record on each line, a list of records, or a list for each name."""
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and lines[0].rstrip().endswith("}"):
        is_whole = lines[-1].rstrip().endswith("}")  # Otherwise it is still being written.
        records = [_loaded(name, line) for line in (lines if is_whole else lines[:-1])]
    elif isinstance(records := _loaded(name, text), dict):
        lists = {key: values for key, values in records.items() if isinstance(values, list)}
        records = [
            {"epoch": at} | {key: values[at] for key, values in lists.items() if at < len(values)}
            for at in range(max(map(len, lists.values()), default=0))
        ]
    keys = {words_of(key): key for record in records for key in record}
    clock = next((keys[column] for column in _STEP_COLUMNS if column in keys), "")
    if not clock or not (points := list(_of_records(records, clock))):
        raise SourceError(f"{name} is a log in a form that isn't read. Save it as CSV, with a column of steps.")
    return iter(points)


def _of_records(records: Iterable[Mapping[str, Any]], clock: str) -> Iterator[Point]:
    """A record without a step is of the one before it."""
    step = 0
    for record in records:
        step = int(record.get(clock, step))
        for key, value in record.items():
            # Strict writers of JSON give NaN and infinity as text.
            is_number = type(value) in (int, float) or str(value).lower() in ("nan", "inf", "-inf", "infinity")
            if is_number and key != clock and not _TIMING.search(key):
                yield step, key, float(value)


def _of_table(name: str, text: str) -> Iterator[Point]:
    sheet = Sheet(name, text)
    last = sheet.cells(text.rpartition("\n")[2])
    if not text.endswith(("\n", "\r")) and (len(last) < sheet.width or not last[-1]):
        sheet = Sheet(name, text.rpartition("\n")[0])  # Its last line is still being written.
    header = next((row for row in sheet.sample if set(map(words_of, row.cells)) & set(_STEP_COLUMNS)), None)
    if header is None:
        raise SourceError(f"{name} has no column of steps. Name one step or epoch.")
    start, words = sheet.sample.index(header), list(map(words_of, header.cells))
    clock = next(column for column in _STEP_COLUMNS if column in words)
    sheet.width, place = len(words), words.index(clock)
    names = {
        at: cell.strip() for at, cell in enumerate(header.cells) if cell.strip() and words[at] not in _STEP_COLUMNS
    }
    rows = [row for row in sheet.rows(start + 1) if row.cells != header.cells and any(map(str.strip, row.cells))]
    for at, column in names.items():
        filled = _rows_of_a_loss(rows, at, place) if usual_name(column) == "loss" else _filled(rows, at)
        if any(sheet.number(row.cells[at]) is not None for row in filled):
            for row in filled:
                step, value = sheet.numbers(row, [place, at])
                if not step.is_integer():
                    raise SourceError(f"Line {row.line:,} of {name} has no whole number for its {clock}. Give it one.")
                yield int(step), column, value


def _filled(rows: list[Row], column: int) -> list[Row]:
    """An empty cell usually means that nothing was logged at that step."""
    return [row for row in rows if row.cells[column].strip()]


def _rows_of_a_loss(rows: list[Row], column: int, clock: int) -> list[Row]:
    """pandas writes NaN as an empty cell. That is what one means if the loss began in every row, and the row is like
    those that have it.
    """
    filled = _filled(rows, column)
    if len(filled) in (0, len(rows)) or filled[:3] != rows[:3]:
        return filled
    steps = {row.cells[clock] for row in filled}
    strangers = [at for at in range(len(rows[0].cells)) if not _filled(filled, at)]
    return [
        row
        for row in rows
        if row.cells[column].strip() or not (row.cells[clock] in steps or any(row.cells[at] for at in strangers))
    ]


def _logged(points: Iterable[Point]) -> Logged:
    values: dict[tuple[str, str], dict[int, float]] = {}
    for step, name, value in points:
        curve = values.setdefault(("eval" if speaks_of_evaluation(name) else "train", name), {})
        if math.isfinite(value) and not math.isfinite(curve.get(step, 0)):
            continue  # Where a step has several values, one that isn't finite must not be lost.
        curve[step] = value
    aliases: dict[tuple[str, str], str] = {}
    for mode, name in sorted(values, key=lambda key: -len(values[key])):
        if (usual := usual_name(name)) and (mode, usual) not in values:
            aliases.setdefault((mode, usual), name)
    return Logged({key: Curve.of(points) for key, points in values.items()}, aliases)
