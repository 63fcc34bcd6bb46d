"""The curves that training frameworks keep: trainer_state.json, and CSV logs such as Lightning's metrics.csv."""

import json
import math
import posixpath
import re
from collections.abc import Iterable, Iterator

from tensorlib.core.errors import CutShortError, SourceError
from tensorlib.core.log import Curve, Logged
from tensorlib.semantics.names import speaks_of_evaluation, usual_name, words_of
from tensorlib.sources.io import delimited
from tensorlib.sources.io.delimited import Sheet

Point = tuple[int, str, float]  # A step, a name and a value.

TRAINER_STATE = "trainer_state.json"
_STEP_COLUMNS = ("step", "global step", "steps", "iteration", "iter", "epoch")  # The finest first.
_TIMING = re.compile(r"runtime|per_second|total_flos|preparation_time|^(step|epoch)$")
_MEASURE = re.compile(r"\b(loss|acc|accuracy|lr|reward)\b")


def is_a_history(path: str, sample: str) -> bool:
    """Of a table, by the start of its text."""
    is_lightnings = posixpath.basename(path) == "metrics.csv"
    for line in sample.splitlines()[:10]:
        columns = [words_of(cell) for cell in re.split(r"[,;\t]", line)]
        if set(columns) & set(_STEP_COLUMNS) and (is_lightnings or any(map(_MEASURE.search, columns))):
            return not re.search(r"(^|[,;\t:=])\s*[0-9.]+\s*($|[,;\t])", line)  # That would be printed output.
    return False


def parse(name: str, content: bytes) -> Logged:
    text = delimited.decoded(name, content)
    return _logged(_of_trainer(name, text) if name.endswith(TRAINER_STATE) else _of_table(name, text))


def _of_trainer(name: str, text: str) -> Iterator[Point]:
    try:
        state = json.loads(text)
    except ValueError as error:
        raise CutShortError(
            f"{name} is cut short or damaged ({error}). Wait until it is written, or copy it again."
        ) from error
    for record in state.get("log_history", ()):
        for key, value in record.items():
            # Strict writers of JSON give NaN and infinity as text.
            is_number = type(value) in (int, float) or str(value).lower() in ("nan", "inf", "-inf", "infinity")
            if is_number and not _TIMING.search(key) and "step" in record:
                yield int(record["step"]), key, float(value)


def _of_table(name: str, text: str) -> Iterator[Point]:
    sheet = Sheet(name, text)
    if not text.endswith(("\n", "\r")) and len(sheet.cells(text.rpartition("\n")[2])) < sheet.width:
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
        # An empty cell means that nothing was logged at that step.
        filled = [row for row in rows if row.cells[at].strip()]
        if any(sheet.number(row.cells[at]) is not None for row in filled):
            for row in filled:
                step, value = sheet.numbers(row, [place, at])
                if not step.is_integer():
                    raise SourceError(f"Line {row.line:,} of {name} has no whole number for its {clock}. Give it one.")
                yield int(step), column, value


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
