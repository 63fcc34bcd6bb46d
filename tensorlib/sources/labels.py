"""Files of labels: vocabularies, TSV metadata and class names."""

import codecs
import csv
import json
import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tensorlib.core.errors import SourceError
from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.sources.io import limits
from tensorlib.sources.io.blobs import LocalBlob

MOST_BYTES = limits.HEADER_BYTES
_FILE = re.compile(r"(vocab|token|metadata|labels?|class|words|dict)[^/]*\.(txt|tsv|json)$|\.vocab$", re.IGNORECASE)
_NOT_LABELS = re.compile(r"_config\.json$|special_tokens|added_tokens|metadata\.json$")
_COUNTED = re.compile(r"(.+)[ \t](-?[0-9][0-9.,e+-]*) *", re.DOTALL)
_LABEL_COLUMNS = {"token", "word", "label", "name", "text"}
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


@dataclass(frozen=True)
class Labels:
    file: str
    names: list[str]
    columns: dict[str, list[str]] = field(default_factory=dict)  # Further facts about each row.


def beside(run: Run, tensor: Tensor | None = None) -> list[str]:
    """The run's files that look like labels, with those named for or nearest to a tensor first."""
    found = [path for path in run.files.beside() if _FILE.search(path) and not _NOT_LABELS.search(path)]
    near = posixpath.dirname(tensor.files[0].name) if tensor else ""
    found.sort(
        key=lambda path: (not near.endswith(posixpath.dirname(path)), "vocab" not in path.lower(), -path.count("/"))
    )
    return list(dict.fromkeys([tensor.entry.labels, *found] if tensor and tensor.entry.labels else found))


def of_run(run: Run, path: str, rows: int | None = None) -> Labels:
    return parse(path, run.files.contents(path, MOST_BYTES), rows)


def of_path(path: str, rows: int | None = None) -> Labels:
    blob = LocalBlob(path, path)
    limits.check(path, "bytes in a file of labels", blob.size, MOST_BYTES)
    return parse(path, blob.read(0, blob.size), rows)


def parse(file: str, content: bytes, rows: int | None = None) -> Labels:
    """`rows` is how many items there are to label, where that is known."""
    encoding = next((name for mark, name in _BOMS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
        if "\0" in text[:4096] and text.count("\0") > len(text) / 4:
            raise UnicodeDecodeError(encoding, content, 0, 1, "")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SourceError(f"{file} isn't UTF-8 text, at line {line}. Save it as UTF-8.") from None
    labels = _from_json(file, text) if file.lower().endswith(".json") else _from_lines(file, text, rows)
    if not labels.names:
        raise SourceError(f"{file} holds no labels. Give a file with one on each line.")
    return labels


def _from_lines(file: str, text: str, rows: int | None) -> Labels:
    # Only at newlines: U+2028, a form feed or a lone carriage return can be a token.
    lines = text.split("\r\n" if text.count("\r\n") == text.count("\n") > 0 else "\n" if "\n" in text else "\r")
    lines = [line.removesuffix("\r") or line for line in (lines if lines[-1] else lines[:-1])]
    written = [(at + 1, line) for at, line in enumerate(lines) if line.strip(" \t\r")]
    counted = [found for _, line in written if (found := _COUNTED.fullmatch(line)) and line.count("\t") <= 1]
    # "class 0", "class 1"… are names, not one token with many counts.
    if len(counted) == len(written) and len({found[1] for found in counted}) > len(written) / 2:
        return Labels(file, [found[1] for found in counted], {"count": [found[2] for found in counted]})
    if sum("\t" in line for _, line in written) > len(written) / 2:
        cells = [(at, line.split("\t")) for at, line in written]
        quoted = all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells[0][1])
        return _from_table(file, _unquoted(written, "\t") if quoted else cells, rows)
    for separator in ",;" if written else "":
        if _label_column(header := written[0][1].replace('"', "").split(separator)) is not None and len(header) > 1:
            return _from_table(file, _unquoted(written, separator), None)
    while lines and lines[-1] in ("", "\r") and len(lines) != rows:  # Where it is needed, it is an empty token.
        lines.pop()
    padded = len(written) > 1 and all(line.endswith(" ") for line in lines)
    return Labels(file, [line.rstrip(" ") for line in lines] if padded else lines)


def _unquoted(lines: list[tuple[int, str]], separator: str) -> list[tuple[int, list[str]]]:
    return [
        (at, next(csv.reader([line[: csv.field_size_limit()].replace("\r", " ")], delimiter=separator)))
        for at, line in lines
    ]


def _label_column(header: list[str]) -> int | None:
    return next((at for at, name in enumerate(header) if name.strip().lower() in _LABEL_COLUMNS), None)


def _from_table(file: str, lines: list[tuple[int, list[str]]], rows: int | None) -> Labels:
    """A stray line would shift every later label onto the wrong row, so it is refused."""
    if all(len(cells) > 1 and not cells[-1] for _, cells in lines):  # Each line ends in a separator.
        lines = [(at, cells[:-1]) for at, cells in lines]
    width = Counter(len(cells) for _, cells in lines).most_common(1)[0][0]
    header, *table = (cells for _, cells in lines)
    named = _label_column(header)
    if len(lines) == rows and named is None:  # Nothing to spare for a header.
        header, table = [f"column {at + 1}" for at in range(width)], [header, *table]
    strays = [at for at, cells in lines if len(cells) != width or not cells[named or 0]]
    strays += [lines[0][0]] if not all(header[1:]) else []
    if strays:
        raise SourceError(
            f"Line {min(strays)} of {file} lacks a label, or doesn't have the {width} columns of the others. "
            "Keep one header line and one line for each row, and no tabs or line breaks inside values."
        )
    columns = {name: [cells[at] for cells in table] for at, name in enumerate(header) if at != (named or 0)}
    return Labels(file, [cells[named or 0] for cells in table], columns)


def _from_json(file: str, text: str) -> Labels:
    try:
        value = json.loads(text)
        return Labels(file, _by_index(value))
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, RecursionError) as error:
        raise SourceError(
            f"{file} isn't a list of labels, or a mapping between labels and their indices ({error}). "
            "Give one of those."
        ) from None


def _by_index(value: Any) -> list[str]:
    if isinstance(value, dict) and isinstance(value.get("model"), dict):  # A whole tokenizer.
        added = {token["id"]: token["content"] for token in value.get("added_tokens", [])}
        return _filled(dict(enumerate(_by_index(value["model"]["vocab"]))) | added)
    if isinstance(value, list):
        return [str(item[0] if isinstance(item, list) else item) for item in value]
    value = value.get("id2label") if isinstance(value.get("id2label"), dict) else value
    if all(isinstance(index, int | float) and index % 1 == 0 for index in value.values()):
        return _filled({int(index): token for token, index in value.items()})
    return _filled({int(index): str(name[-1] if isinstance(name, list) else name) for index, name in value.items()})


def _filled(names: dict[int, str]) -> list[str]:
    if names and not 0 <= min(names) <= max(names) < 2 * len(names) + 10_000:
        raise ValueError(f"its indices run from {min(names)} to {max(names)}")
    return [names.get(index, f"<unnamed {index}>") for index in range(max(names, default=-1) + 1)]
