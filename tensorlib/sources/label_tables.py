"""Labels in lines and columns. A label on the wrong row is worse than none, so a stray line is refused."""

import csv
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from tensorlib.core.errors import SourceError
from tensorlib.semantics.names import words_of
from tensorlib.sources.io.delimited import Row, stated_separator

Line = tuple[int, str]

_COUNTED = re.compile(r"(.+)[ \t](-?[0-9][0-9.,e+-]*) *", re.DOTALL)
_NUMBERED = re.compile(r" *([0-9]{1,9})(?:\t|[,;:] ?| )([^\t]+)", re.DOTALL)
_LABEL_COLUMNS = ("token", "word", "label", "name", "text")
_OTHER_LABEL_COLUMNS = ("class name", "label name", "display name", "class", "category", "piece", "title")
_ID_COLUMNS = ("id", "index", "idx", "row", "token id", "word id", "class id", "label id", "class index", "label")
_MOST_TITLE_LINES = 10


@dataclass(frozen=True)
class Labels:
    file: str
    names: list[str]
    columns: dict[str, list[str]] = field(default_factory=dict)  # Further facts about each row.


@dataclass(frozen=True)
class Wanted:
    file: str
    rows: int | None  # How many items there are to label.
    is_by_line: bool  # Whether the file's own reader takes each line for the next row.


def from_lines(wanted: Wanted, text: str) -> Labels:
    stated, text = stated_separator(text)
    # Only at newlines: U+2028, a form feed or a lone carriage return can be a token.
    is_windows = text.count("\r\n") == text.count("\n") > 0
    lines = text.split("\r\n" if is_windows else "\n" if "\n" in text else "\r")
    lines = [line.removesuffix("\r") or line for line in (lines if lines[-1] else lines[:-1])]
    written = [(at + 1, line) for at, line in enumerate(lines) if line.strip(" \t\r")]
    for separator in stated or "\t,;":
        if (start := _place_of_header(written, separator)) is not None:
            return _from_table(wanted, _cells(written[start:], separator), has_header=True)
    if labels := _with_a_number_each(wanted, written):
        return labels
    if sum("\t" in line for _, line in written) > len(written) / 2:
        return _from_table(wanted, _cells(written, "\t"), has_header=len(written) != wanted.rows)
    return _one_to_a_line(wanted, lines[1:] if stated else lines)


def _cells(lines: list[Line], separator: str) -> list[Row]:
    """Between tabs a quotation mark is a token, unless every cell of the first line is quoted."""
    first = lines[0][1].split(separator)
    if separator == "\t" and not all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in first):
        return [Row(at, line.split(separator)) for at, line in lines]
    is_spaced = len(first) > 1 and first[1].startswith(" ")
    cells = partial(csv.reader, delimiter=separator, skipinitialspace=is_spaced)
    return [Row(at, next(cells([line[: csv.field_size_limit()].replace("\r", " ")]))) for at, line in lines]


def _place_of_header(lines: list[Line], separator: str) -> int | None:
    """Of a line that names the label's column or the ids', with nothing but titles above it."""
    for at, (_, line) in enumerate(lines[:_MOST_TITLE_LINES]):
        cells = [cell.strip(' "') for cell in line.split(separator)]
        is_named = _column(cells, _LABEL_COLUMNS) is not None or _column(cells, _ID_COLUMNS) is not None
        has_rows = sum(separator in later for _, later in lines[at:]) > len(lines[at:]) / 2
        if len(cells) > 1 and is_named and has_rows and not any(re.fullmatch("-?[0-9.]+", cell) for cell in cells):
            return at
        if sum(map(bool, cells)) > 1 and all(cells[1:-1]) and not line.startswith("#"):
            break
    return None


def _column(header: Sequence[str], names: Sequence[str]) -> int | None:
    return next(iter(_columns(header, names)), None)


def _columns(header: Sequence[str], names: Sequence[str]) -> list[int]:
    return [
        at
        for at, name in enumerate(header)
        if re.fullmatch(r"[\w ]+", name) and words_of(name) in names and not re.search("[0-9]", name)
    ]


def _with_a_number_each(wanted: Wanted, lines: list[Line]) -> Labels | None:
    """Before or after each label, as its id; or after it, as its count."""
    counted = [found for _, line in lines if (found := _COUNTED.fullmatch(line)) and line.count("\t") <= 1]
    # "class 0", "class 1"… are names, not one token with many counts.
    if len(counted) == len(lines) and len({found[1] for found in counted}) > len(lines) / 2:
        names, numbers = [found[1] for found in counted], [found[2] for found in counted]
        every = list(map(str, range(len(lines))))
        are_ids = set(numbers) == set(every) and numbers != every[::-1] and not wanted.is_by_line
        return from_columns(
            wanted, ["label", "id" if are_ids else "count"], [[*pair] for pair in zip(names, numbers, strict=True)]
        )
    numbered = [found for _, line in lines if (found := _NUMBERED.fullmatch(line))]
    ids = {int(found[1]) for found in numbered}
    # With gaps, the numbers could be counts or parts of names, unless a tab sets them apart and they rise.
    is_dense = ids in (set(range(len(lines))), set(range(1, len(lines) + 1)))
    rises = all("\t" in found[0] for found in numbered) and [int(found[1]) for found in numbered] == sorted(ids)
    if len(ids) == len(lines) > 1 and (is_dense or rises):
        return from_columns(wanted, ["id", "label"], [[found[1], found[2]] for found in numbered])
    return None


def _one_to_a_line(wanted: Wanted, lines: list[str]) -> Labels:
    is_a_table = wanted.file.lower().endswith((".csv", ".tsv"))
    if wanted.file.lower().endswith(".csv"):
        lines = [line[1:-1].replace('""', '"') if re.fullmatch('".*"', line) else line for line in lines]
    while lines and lines[-1] in ("", "\r") and len(lines) != wanted.rows:  # Where it is needed, it is an empty token.
        lines.pop()
    spare = len(lines) - (wanted.rows or len(lines))
    names_a_column = [
        _column([line.strip()], _LABEL_COLUMNS + _OTHER_LABEL_COLUMNS) == 0 for line in lines[:_MOST_TITLE_LINES]
    ]
    if 0 < spare <= len(names_a_column) and (names_a_column[spare - 1] or (spare == 1 and wanted.is_by_line)):
        lines = lines[spare:]
    elif is_a_table and names_a_column[:1] == [True] and len(lines) != wanted.rows:
        lines = lines[1:]
    padded = sum(bool(line.strip()) for line in lines) > 1 and all(line.endswith(" ") for line in lines)
    return Labels(wanted.file, [line.rstrip(" ") for line in lines] if padded else lines)


def _from_table(wanted: Wanted, lines: list[Row], has_header: bool) -> Labels:
    while len(lines) > 1 and not any(lines[-1].cells):
        lines.pop()
    if all(len(cells) > 1 and not cells[-1].strip() for _, cells in lines):  # Each line ends in a separator.
        lines = [Row(at, cells[:-1]) for at, cells in lines]
    width = Counter(len(cells) for _, cells in lines).most_common(1)[0][0]
    header = [cell.strip() for cell in lines[0].cells] if has_header else [f"column {at + 1}" for at in range(width)]
    rows = lines[has_header:]
    strays = [at for at, cells in lines if len(cells) != width] + ([] if all(header[1:]) else [lines[0].line])
    if not strays:
        place = _places(wanted, header, [cells for _, cells in rows])[0]
        strays = [at for at, cells in rows if not cells[place]]
        bare = [at for at, cells in rows if width > 1 and sum(map(bool, cells)) == 1]
        if len(bare) == 1 and len(rows) != wanted.rows:  # It is likelier a title than the one row without facts.
            strays += bare
    if strays:
        raise SourceError(
            f"Line {min(strays)} of {wanted.file} lacks a label, or doesn't have the {width} columns of the others. "
            "Keep one header line and one line for each row, and no tabs or line breaks inside values."
        )
    return from_columns(wanted, header, [cells for _, cells in rows])


def from_columns(wanted: Wanted, header: list[str], table: list[list[str]]) -> Labels:
    place, rows = _places(wanted, header, table)
    columns = {name: dict(zip(rows, (cells[at] for cells in table), strict=True)) for at, name in enumerate(header)}
    names = filled(columns.pop(header[place]))
    return Labels(
        wanted.file, names, {name: [own.get(row, "") for row in range(len(names))] for name, own in columns.items()}
    )


def _places(wanted: Wanted, header: list[str], table: list[list[str]]) -> tuple[int, Sequence[int]]:
    """The column of the labels, and the row that each line is about."""
    # pandas leaves the column of its index without a name.
    candidates = [*_columns(header, _ID_COLUMNS), *([] if header[0] else [0])] if len(header) > 1 else []
    by_id = ((at, rows) for at in candidates if (rows := _rows_by_id(wanted, [cells[at].strip() for cells in table])))
    ids, rows = next(by_id, (None, None))
    named = [*_columns(header, _LABEL_COLUMNS), *_columns(header, _OTHER_LABEL_COLUMNS)]
    others = [at for at in range(len(header)) if at not in candidates]
    place = next(at for at in [*named, *others, *range(len(header))] if at != ids)
    return place, range(len(table)) if rows is None or wanted.is_by_line else rows


def _rows_by_id(wanted: Wanted, cells: list[str]) -> list[int] | None:
    """None where the ids can't be rows, as a database's aren't."""
    if not cells or not all(re.fullmatch(r"[0-9]{1,9}(\.0+)?", cell) for cell in cells):
        return None
    ids = [int(float(cell)) for cell in cells]
    if len(set(ids)) < len(ids):
        return None
    if min(ids) == 1 and max(ids) == len(ids) == wanted.rows:
        return [one - 1 for one in ids]
    is_dense = max(ids) < len(ids)
    return ids if is_dense or max(ids) < min(wanted.rows or math.inf, 2 * len(ids) + 10_000) else None


def filled(names: dict[int, str]) -> list[str]:
    if names and not 0 <= min(names) <= max(names) < 2 * len(names) + 10_000:
        raise ValueError(f"its indices run from {min(names)} to {max(names)}")
    return [names.get(index, f"<unnamed {index}>") for index in range(max(names, default=-1) + 1)]
