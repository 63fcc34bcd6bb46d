"""Text as people save it, and its lines as cells."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorlib.core.errors import SourceError

_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_STATED = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n', re.IGNORECASE)
_MISSING = re.compile(r"|na|n/a|#n/a|#[a-z/0]+[!?]|null|none|[-+]?nan\(\w*\)", re.IGNORECASE)
# A script that writes a tensor without calling item() leaves this.
_WRAPPED = re.compile(r"(?:tensor|tf\.Tensor|np\.float[0-9]+)\(\[?([^,\[\]()]+)\]?(?:, \w+=.*)?\)")
_DECIMAL_COMMA = re.compile(r"[-+−]?[0-9]*,[0-9]+(e[-+]?[0-9]+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+−]?[1-9][0-9]{0,2},[0-9]{3}")
SAMPLE_LINES = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


def encoding_of(content: bytes) -> str:
    return next((name for mark, name in _BOMS.items() if content.startswith(mark)), "utf-8-sig")


def decoded(file: str, content: bytes) -> str:
    try:
        text = content.decode(encoding_of(content))
        if "\0" in text[:4096] and text.count("\0") > len(text) / 4:
            raise UnicodeDecodeError("utf-8", content, 0, 1, "")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SourceError(f"{file} isn't UTF-8 text, at line {line}. Save it as UTF-8.") from None
    return text


def is_text(head: bytes) -> bool:
    text = head.decode(encoding_of(head), "replace")
    return not re.search(r"[\0-\x06\x0e-\x19]", text) and text.count("\ufffd") <= len(text) / 10


def stated_separator(text: str) -> tuple[str | None, str]:
    """The one that Excel's `sep=` line gives, and the text with that line blank."""
    found = _STATED.match(text)
    return (found[1], "\n" + text[found.end() :]) if found else (None, text)


class Sheet:
    """Lines of numbers, parted by tabs, semicolons, commas or spaces. Those that start with # are comments."""

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        stated, text = stated_separator(text)
        lines = [(at, line) for at, line in enumerate(text.rstrip("\x1a").splitlines(), 1) if line.strip()]
        self._lines = [(at, line) for at, line in lines if not re.match(r"\s*#(?!N/A|[A-Z/0]+[!?])", line)]
        sample = [line for _, line in self._lines[:SAMPLE_LINES]]
        common = (mark for mark in "\t;," if sum(mark in line.strip() for line in sample) > len(sample) / 2)
        self._separator = stated or next(common, None)
        self.sample = [Row(at, self.cells(line)) for at, line in self._lines[:SAMPLE_LINES]]
        self.width = Counter(len(row.cells) for row in reversed(self.sample)).most_common(1)[0][0] if sample else 0
        self._has_decimal_commas = self._separator != "," and self._finds_decimal_commas()

    def cells(self, line: str) -> list[str]:
        if self._separator is None:
            return [cell.strip('"') for cell in line.split()]
        if '"' not in line:
            return line.split(self._separator)
        return next(csv.reader([line], delimiter=self._separator, skipinitialspace=True))

    def rows(self, start: int) -> Iterator[Row]:
        """From the one at that place on. All must be equally wide, apart from empty ones at the end."""
        lines = self._lines[start:]
        while lines and self.width > 1 and not lines[-1][1].strip(',;\t "'):
            lines.pop()
        for at, line in lines:
            cells = self.cells(line)
            if len(cells) != self.width:
                raise SourceError(
                    f"Line {at:,} of {self.file} has {len(cells):,} values where the others have {self.width:,}. "
                    "Give every line the same number."
                )
            yield Row(at, cells)

    def number(self, cell: str) -> float | None:
        """NaN for a missing value, and None for text."""
        cell = cell.strip().replace("−", "-")
        cell = wrapped[1] if (wrapped := _WRAPPED.fullmatch(cell)) else cell
        try:
            return float(cell.replace(",", ".") if self._has_decimal_commas else cell)
        except ValueError:
            return float("nan") if _MISSING.fullmatch(cell) else None

    def numbers(self, row: Row, columns: Sequence[int]) -> list[float]:
        try:
            return [float(row.cells[at]) for at in columns]
        except ValueError:
            values = [self.number(row.cells[at]) for at in columns]
        if None in values:
            stray = row.cells[columns[values.index(None)]].strip()
            raise SourceError(
                f"Line {row.line:,} of {self.file} has {stray[:40]!r} among its numbers. Write it as a plain number."
            )
        return [value for value in values if value is not None]

    def _finds_decimal_commas(self) -> bool:
        cells = [(row.line, cell.strip()) for row in self.sample for cell in row.cells]
        commas = [(line, cell) for line, cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
        has_points = any(re.fullmatch(r"[-+−]?[0-9]*\.[0-9]+", cell) for _, cell in cells)
        if commas and (has_points or all(_GROUPED.fullmatch(cell) for _, cell in commas)):
            raise SourceError(
                f"Line {commas[0][0]:,} of {self.file} has {commas[0][1]}, whose comma may mark decimals or thousands. "
                "Save it with decimal points, and without separators of thousands."
            )
        return bool(commas)
