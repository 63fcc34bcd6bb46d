"""Names and numbers as people read them."""

import hashlib
import math
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from tensorlib.core.errors import TensorlibError
from tensorlib.core.summary import Summary

REGEX_SECONDS = 1.0
REGEX_LENGTH = 1000
REGEX_REPEATS = 10_000


@lru_cache(maxsize=65536)
def natural_key(name: str) -> tuple[tuple[int, str], ...]:
    """Sorts layer2 before layer10."""
    parts = re.split(r"([0-9]+)", name)
    return tuple((len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part) for i, part in enumerate(parts))


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "–"
    if isinstance(value, int):
        return f"{value:,}"
    text = "NaN" if math.isnan(value) else f"{value + 0.0:.{digits}g}"
    return f"{value:,.0f}" if "e+" in text and abs(value) < 1e6 else text


def digits_between(low: float | None, high: float | None, least: int) -> int:
    """Returns enough significant digits to tell values in a range apart: more if it is narrow and far from zero."""
    if low is None or high is None or not 0 < high - low < math.inf:
        return least
    return min(least + max(math.floor(math.log10(max(abs(low), abs(high)) / (high - low))), 0), 12)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') and not noun.endswith('och') else 's'}"


def size_text(size: float) -> str:
    units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")]
    return next((f"{size / unit:.3g} {name}" for unit, name in units if size >= unit * 0.9995), f"{size:.0f} bytes")


def shape_text(shape: Sequence[int] | None) -> str:
    return "–" if shape is None else "×".join(map(str, shape)) or "scalar"


def listing(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def printable(text: str) -> str:
    """Escapes the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def displayable(name: str) -> str:
    """Percent-encodes each byte that isn't UTF-8, since no page or JSON reader accepts it."""
    if name.isascii():
        return name
    return re.sub("[\ud800-\udfff]", lambda match: f"%{ord(match[0]) & 255:02X}", name)


def file_name(name: str) -> str:
    """Makes a safe file name. Names that had to be changed, or that differ only in case, stay distinct by a digest."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip(".-")[:120]
    reserved = re.match(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", safe, re.IGNORECASE)
    if safe and safe == name.lower() == name and not reserved:
        return safe
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:8]
    return f"{'_' if reserved else ''}{safe or 'tensor'}~{digest}"


class Pattern:
    """A user's regular expression, with one allowance of time for all its uses."""

    def __init__(self, pattern: str) -> None:
        import regex  # Unlike re, it can be stopped.

        # Counted repeats are unrolled in compiling, which has no timeout.
        repeats = math.prod(max(int(count), 1) for count in re.findall(r"\{[\s0]*([0-9]{1,9})", pattern))
        if len(pattern) > REGEX_LENGTH or repeats > REGEX_REPEATS:
            raise TensorlibError("The pattern is too long, or repeats too often. Write a simpler one.")
        self._seconds_left = REGEX_SECONDS
        try:
            self._compiled = regex.compile(pattern)
        except (regex.error, RecursionError, ValueError) as error:
            raise TensorlibError(
                f"{pattern!r} is not a regular expression: {error}. Put a backslash before characters like ( and *."
            ) from error

    def finds(self, text: str) -> bool:
        return self._timed(lambda: self._compiled.search(text, timeout=self._seconds_left)) is not None

    def replace(self, replacement: str, text: str) -> str:
        return str(self._timed(lambda: self._compiled.sub(replacement, text, timeout=self._seconds_left)))

    def _timed(self, operation: Callable[[], object]) -> object:
        import regex

        started = time.thread_time()
        try:
            return operation()
        except TimeoutError:
            raise TensorlibError(
                f"The pattern {self._compiled.pattern!r} took over {REGEX_SECONDS:g} s. Write a simpler one."
            ) from None
        except (regex.error, IndexError) as error:
            raise TensorlibError(f"The replacement doesn't fit {self._compiled.pattern!r}: {error}.") from error
        finally:
            self._seconds_left = max(self._seconds_left - (time.thread_time() - started), 1e-3)


def statistics_line(summary: Summary) -> str:
    parts = [plural(summary.count, "value")] if summary.count or summary.counted else []
    digits = digits_between(summary.min, summary.max, 4)
    parts += [f"{key} {number(getattr(summary, key), digits)}" for key in ("min", "max", "mean")]
    parts.append(f"std {number(summary.std)}")
    if summary.counted and summary.zeros:
        parts.append(f"{summary.zeros / summary.count:.1%} zeros")
    return " · ".join(parts)


def non_finite_line(summary: Summary) -> str:
    counts = (summary.nan, "NaN"), (summary.posinf, "+inf"), (summary.neginf, "−inf")
    return ", ".join(f"{count:,} {what}" if summary.counted else what for count, what in counts if count)


def at_line(source: str | None) -> str:
    return f" at {source}" if source else ""
