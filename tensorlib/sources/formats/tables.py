"""Numbers in text files, as numpy.savetxt, pandas and spreadsheets write them."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.entry import Entry, Omission, Skipped, entry_in
from tensorlib.core.errors import NoTensorsError, SourceError
from tensorlib.core.meaning import Role
from tensorlib.core.text import listing
from tensorlib.semantics.names import words_of
from tensorlib.semantics.roles import guess_role
from tensorlib.sources.formats.record import Format, Items
from tensorlib.sources.io import delimited, limits
from tensorlib.sources.io.arrays import Rebuilt
from tensorlib.sources.io.blobs import Blob
from tensorlib.sources.io.delimited import Row, Sheet
from tensorlib.sources.io.texts import with_texts
from tensorlib.sources.io.trees import File

SUFFIXES = (".txt", ".csv", ".tsv", ".out")
_MOST_TITLE_LINES = 10
_NUMBER = re.compile(
    r"[-+−]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan(?:\(\w*\))?|inf(?:inity)?)", re.IGNORECASE
)
_ID = re.compile(r".*\bid|(image|sample|passenger|row)id|idx|index|(file|image) ?(name|path)?|name|path")
_WHOLE = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")


class _Table(NamedTuple):
    values: Array  # Of the numeric columns.
    names: list[str]  # Empty without a header.
    text_columns: dict[str, list[str]]
    doubt: str  # What was assumed about a first line that could be a header or values.


def numbers_in(sample: str) -> int:
    """How many the start of a file has, if it holds nothing else below its header. It may end inside a number."""
    lines = [line for line in sample.splitlines() if line.strip() and not line.startswith("#")]
    counts = []
    for line in lines[: delimited.SAMPLE_LINES]:
        cells = re.findall(r'[^\s,;"]+', line)
        cells = cells[:-1] if line is lines[-1] and cells and not _NUMBER.fullmatch(cells[-1]) else cells
        counts.append(len(cells) if all(_NUMBER.fullmatch(cell) or cell == "NA" for cell in cells) else None)
    start = next((at for at, count in enumerate(counts[:_MOST_TITLE_LINES]) if count), len(counts))
    return 0 if None in counts[start:] or start > len(counts) / 2 else sum(filter(None, counts))


def is_mostly_fractions(sample: str) -> bool:
    """As a printed array or a list of word vectors is."""
    words = re.findall(r"[^\s,;:\[\]{}()]+", sample)
    fractions = sum(bool(_NUMBER.fullmatch(word)) and not _WHOLE.fullmatch(word) for word in words)
    return fractions >= max(0.8 * len(words), 16)


def is_of_results(path: str, sample: str) -> bool:
    """Whether a table that has text as well is one of outputs: by its header, or by being mostly fractions."""
    header, *lines = [re.split(r"[,;\t]", line) for line in sample.splitlines()[:20]] or [[]]
    roles = [guess_role(cell) if len(cell) < 30 else Role.UNKNOWN for cell in header]
    # A column of targets in words may as well be a list of class names.
    first = zip(roles, lines[0] if lines else (), strict=False)
    has_targets = any(role is Role.TARGET and _NUMBER.fullmatch(cell.strip()) for role, cell in first)
    is_named = len(header) > 1 and (Role.PREDICTION in roles or has_targets)
    cells = [cell.strip() for line in lines[:-1] or lines for cell in line if len(line) == len(header)]
    fractions = sum(bool(_NUMBER.fullmatch(cell)) and not _WHOLE.fullmatch(cell) for cell in cells)
    is_dump = len(lines) > 10 or guess_role(path.rpartition(".")[0]) is not Role.UNKNOWN
    is_complex = re.match(r"\s*\([-+0-9.enaif]+j\)", sample) is not None
    return is_complex or (bool(cells) and (is_named or (is_dump and fractions >= len(cells) / 2)))


def read(file: File) -> Items | None:
    is_asked_for = file.path == file.tree.only
    if not (delimited.is_text(file.blob.head) and (is_asked_for or file.path.lower().endswith((*SUFFIXES, ".dat")))):
        return None
    if not file.path.lower().endswith(SUFFIXES) and not numbers_in(file.blob.head.decode(errors="replace")):
        return None
    return _entries(file)


def _entries(file: File) -> Items:
    blob = file.blob
    values, names, text_columns, doubt = _parsed(blob)
    shape = tuple(size for size in values.shape if size != 1)  # As numpy.loadtxt gives it.
    note = f"Its columns are {listing(names, 12)}." if names else ""
    whole = Rebuilt(shape, values.dtype.name, (blob,), lambda: _parsed(blob).values.copy())
    if values.size:
        yield Entry("", whole, note=f"{note} {doubt}".strip(), is_incidental=True)
    if doubt:
        yield Skipped(f"{file.name}/first line", f"{file.name}: {doubt}", kind=Omission.HARMLESS)
    facts = _row_ids({**dict(zip(names, values.T, strict=False)), **text_columns})
    for at, name in enumerate(names):
        if len(names) + len(text_columns) > 1 and guess_role(name) in (Role.TARGET, Role.PREDICTION):
            yield replace(_column(blob, name, values[:, at], at), facts=facts)
    for name, cells in text_columns.items():
        left_out = file.without(name, "is a column of text, and is left out.", Omission.HARMLESS)
        item = with_texts(left_out, name, blob, (len(cells),), cells.copy)
        if entry := entry_in(item):
            entry.facts = facts
        yield item


def _row_ids(columns: Mapping[str, Array | list[str]]) -> dict[str, object]:
    """Checksums that tell whether another table has the same rows in another order."""
    name = next((name for name in columns if _ID.fullmatch(words_of(name))), None)
    if name is None:
        return {}
    ids = [str(one).removesuffix(".0") for one in columns[name]]
    as_saved, in_order = (zlib.crc32("\n".join(own).encode(errors="replace")) for own in (ids, sorted(ids)))
    return {"row_ids": {"column": name, "as_saved": as_saved, "sorted": in_order}}


def _column(blob: Blob, name: str, values: Array, at: int) -> Entry:
    is_whole = bool(np.all(np.abs(values) < 2**53) and np.all(values % 1 == 0))
    data = Rebuilt(
        values.shape, "int64" if is_whole else "float64", (blob,), lambda: _parsed(blob).values[:, at].copy()
    )
    return Entry(name, data, guess_role(name), is_incidental=True)


@lru_cache(maxsize=2)
def _parsed(blob: Blob) -> _Table:
    limits.check(blob.name, "bytes of a table in text", blob.size, limits.UNPACKED_BYTES)
    sheet = Sheet(blob.name, delimited.decoded(blob.name, blob.read(0, blob.size)))
    full = [row for row in sheet.sample if len(row.cells) == sheet.width]
    columns = [at for at in range(sheet.width) if _is_numeric(sheet, [row.cells[at].strip() for row in full])]
    start = next((at for at, row in enumerate(sheet.sample) if _has_values(sheet, row, columns)), None)
    if sheet.sample and sheet.sample[0].cells[0].endswith("j)"):
        raise SourceError(f"{blob.name} holds complex numbers, which aren't read from text. Save them with numpy.save.")
    if not columns and sheet.sample and Role.PREDICTION in map(guess_role, sheet.sample[0].cells):
        start = 1  # Targets and predictions may both be words.
    if start is None or start > _MOST_TITLE_LINES:
        raise NoTensorsError(f"{blob.name} holds no table of numbers. Save one with numpy.savetxt or to_csv.")
    is_header, doubt = _numbered_header(sheet, start) if blob.name.lower().endswith((".csv", ".tsv")) else (False, "")
    start += is_header
    above = [cell.strip() for cell in sheet.sample[start - 1].cells] if start else []
    header = above if len(above) == sheet.width and all(above[1:-1]) and any(above[-2:]) else []
    if len(header) > 1 and header[0] in ("", "Unnamed: 0"):  # pandas writes its index there.
        columns = [at for at in columns if at]
    if sheet.width > 1 and not any(row.cells[-1].strip() for row in full):  # Each line ends in a separator.
        columns = [at for at in columns if at != sheet.width - 1]
    texts = [at for at in range(sheet.width) if not _is_numeric(sheet, [row.cells[at].strip() for row in full])]
    rows, is_whole, words = [], True, {at: list[str]() for at in texts}
    for row in sheet.rows(start):
        is_whole = is_whole and all(_WHOLE.fullmatch(row.cells[at]) for at in columns)
        # Whole numbers don't go through floats, which would round the large ones.
        rows.append(np.array([int(row.cells[at]) for at in columns] if is_whole else sheet.numbers(row, columns)))
        for at in texts:
            words[at].append(row.cells[at].strip())
    values = np.array(rows, np.int64 if is_whole else np.float64)
    names = header or [f"column {at + 1}" for at in range(sheet.width)]
    by_name = {names[at] or "its index": cells for at, cells in words.items()}
    return _Table(values, [header[at] for at in columns if header], by_name, doubt)


def _is_numeric(sheet: Sheet, cells: list[str]) -> bool:
    """The first may be a title or a header. A column with a few strays counts, so that they are refused."""
    filled = [cell for cell in cells if cell]
    numeric = [sheet.number(cell) is not None for cell in filled]
    return sum(numeric) > len(filled) / 2 or not filled or numeric[-1] or (len(filled) == 1 and not cells[-1])


def _has_values(sheet: Sheet, row: Row, columns: list[int]) -> bool:
    """Whether it is a line of the table, sound or not, rather than a title or a header."""
    cells = [row.cells[at] for at in columns] if len(row.cells) == sheet.width else row.cells
    filled = [cell for cell in cells if cell.strip()]
    numeric = sum(sheet.number(cell) is not None for cell in filled)
    if not filled:  # pandas writes NaN as nothing, and a spreadsheet leaves such a line between title and header.
        later = sheet.sample[sheet.sample.index(row) + 1 :]
        return bool(columns and later) and _has_values(sheet, later[0], columns)
    return numeric > len(filled) / 2 if len(row.cells) == sheet.width else numeric == len(filled)


def _numbered_header(sheet: Sheet, start: int) -> tuple[bool, str]:
    """Whether the first line is pandas' 0, 1, 2 and so on, and what to tell the user where it could be either."""
    cells, below = [cell.strip() for cell in sheet.sample[start].cells], sheet.sample[start + 1 :]
    has_index = not cells[0] and len(cells) > 1
    if not below or cells[has_index:] != [str(at) for at in range(len(cells) - has_index)]:
        return False, ""
    if has_index:
        return True, ""
    # Where a writer gives each float its point, numbers without one are no floats of its.
    is_header = not any(_WHOLE.fullmatch(cell) for row in below for cell in row.cells)
    if is_header and len(cells) > 2:  # Values hardly begin so.
        return True, ""
    taken = "the header that pandas writes, not for values" if is_header else "values, not for pandas' header"
    return is_header, f"Its first line, {listing(cells, 3)}, is taken for {taken}. If that is wrong, save it as .npy."


FORMAT = Format(fallback=read)
