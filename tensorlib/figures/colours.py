"""Colour maps, palettes and scales."""

import colorsys
import io
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageColor

from tensorlib.core.data import Array
from tensorlib.core.errors import TensorlibError
from tensorlib.core.text import digits_between, number

# Each map is a row of evenly spaced stops.
MAPS = {
    "viridis": "440154 482878 3e4989 31688e 26828e 1f9e89 35b779 6ece58 b5de2b fde725",
    "magma": "000004 180f3d 440f76 721f81 9e2f7f cd4071 f1605d fd9668 feca8d fcfdbf",
    "cividis": "00224e 123570 3b496c 575d6d 707173 8a8678 a59c74 c3b369 e1cc55 fee838",
    "jet": "000080 0000ff 0080ff 00ffff 80ff80 ffff00 ff8000 ff0000 800000",
    "grey": "000000 ffffff",
    "diverging": "053061 2166ac 4393c3 92c5de d1e5f0 f7f7f7 fddbc7 f4a582 d6604d b2182b 67001f",
}
# These colours are in neither viridis nor the diverging map.
NAN, POSITIVE_INFINITY, NEGATIVE_INFINITY = "#ff00ff", "#ff8c00", "#00ffff"
MARKS = {"query": "#e6002e", "neighbour": "#e68a00", "match": "#c23bd6"}
HOLE = "#808080"
# These read well on both the light and the dark theme.
BLUE, ALERT, GREY = "#2f86c1", "#d55e00", "#8a8f98"
RANGES = (ALERT, GREY, "#009e73", "#cc79a7", BLUE)
SEVERITIES = {"error": "#e0304f", "warning": "#e68a00", "note": BLUE}
# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_MORE_SERIES = ("#8855d0", "#8c6d46", "#a6bd2f", "#7f8792", "#e0304f", "#2fd0b5")
# Each lies over the page's own background, with the opacity of its last two digits.
TOKEN_STATES = {
    "trained on": "#009e7355",
    "scored": "#009e7355",
    "generated": "#2f86c166",
    "given": "#8a8f9833",
    "ignored": "#8a8f9833",
    "masked": "#8a8f9800",
    "masked, with a label": "#d55e0077",
}
# The glyph, the Vega shape, the colour and the row of each kind of moment on a timeline.
MOMENTS = {
    "evaluation": ("●", "circle", GREY, 0),
    "save": ("■", "square", "#009e73", 1),
    "load": ("▲", "triangle-up", "#cc79a7", 2),
    "resume": ("▶", "triangle-right", BLUE, 0),
    "finding": ("◆", "diamond", ALERT, 2),
}


def rgb(colour: str) -> tuple[int, ...]:
    return ImageColor.getrgb(colour)[:3]


@cache
def table(name: str) -> Array:
    stops = np.array([rgb(f"#{stop}") for stop in MAPS[name].split()])
    channels = [
        np.interp(np.linspace(0, 1, 255), np.linspace(0, 1, len(stops)), stops[:, channel]) for channel in range(3)
    ]
    return np.stack(channels, 1).round().astype(np.uint8)


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    map: str = "viridis"
    log: bool = False

    @classmethod
    def fitting(cls, low: float, high: float) -> "Scale":
        """Returns a scale over a range, with a diverging map centred on zero for signed data."""
        if low < 0 < high:
            return cls(-max(-low, high), max(-low, high), "diverging")
        return cls(low, high) if low < high else cls(min(low, 0), max(high, 0) if low else 1)

    @classmethod
    def of(cls, values: Array, log: bool = False) -> "Scale":
        known = values[np.isfinite(values) & (values > 0 if log else True)]
        low, high = (float(known.min()), float(known.max())) if known.size else (1.0, 1.0)
        return cls(low if low < high else high / 10, high, log=True) if log else cls.fitting(low, high)

    @property
    def end_texts(self) -> tuple[str, str]:
        digits = digits_between(self.low, self.high, 3)
        return number(self.low, digits), number(self.high, digits)

    def legend_texts(self, values: Array) -> tuple[str, str]:
        """Returns the labels of the colour bar's ends, with ≤ or ≥ where values are clipped."""
        finite, (low, high) = values[np.isfinite(values)], self.end_texts
        low = f"≤ {low}" if np.any(finite < self.low) else low
        high = f"≥ {high}" if np.any(finite > self.high) else high
        return low, f"{high}, log scale" if self.log else high

    def paint(self, values: Array) -> Array:
        """Returns RGB of shape (*values.shape, 3), with special colours for NaN and the infinities."""
        return marked(table(self.map)[self.levels(values)], values)

    def levels(self, values: Array) -> Array:
        """Returns each value's index into the colour table."""
        with np.errstate(all="ignore"):
            wide, limits = values.astype(np.float64), np.array([self.low, self.high])
            wide, (low, high) = (
                (np.log(np.maximum(wide, 5e-324)), np.log(limits)) if self.log else (wide / 2, limits / 2)
            )
            shares = np.nan_to_num(np.clip((wide - low) / (high - low), 0, 1))
        return np.asarray(np.rint(shares * 254), np.intp)


def marked(pixels: Array, values: Array) -> Array:
    for where, colour in (
        (np.isnan(values), NAN),
        (values == np.inf, POSITIVE_INFINITY),
        (values == -np.inf, NEGATIVE_INFINITY),
    ):
        pixels[where] = rgb(colour)
    return pixels


def non_finite_swatches(values: Array) -> list[tuple[str, tuple[int, ...]]]:
    """Returns a legend entry for each of NaN, +inf and -inf that occurs in the values."""
    kinds = [
        ("NaN", np.isnan(values), NAN),
        ("+inf", values == np.inf, POSITIVE_INFINITY),
        ("−inf", values == -np.inf, NEGATIVE_INFINITY),
    ]
    return [(name, rgb(colour)) for name, where, colour in kinds if where.any()]


def class_colour(label: int, palette: tuple[str, ...] = ()) -> tuple[int, ...]:
    """Returns a class's fixed colour. Hues step by the golden angle, which keeps any number of classes apart."""
    if label < 0:
        return rgb(NAN)
    if label < len(palette):
        return rgb(palette[label])
    if label <= len(SERIES):
        return rgb(SERIES[label - 1] if label else "#1b1b2f")
    hue = label * 0.618033988749895 % 1
    saturation = 0.45 + label * 0.754877666 % 1 / 2
    value = 0.55 + label * 0.569840291 % 1 * 0.45
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, value))


def series_colours(count: int) -> list[str]:
    further = (f"rgb{class_colour(label)}" for label in range(len(SERIES) + 1, count))
    return [BLUE, *SERIES[1:-1], *_MORE_SERIES, *further][:count]


def parse_palette(text: str) -> tuple[str, ...]:
    colours = tuple(text.replace(",", " ").split())
    try:
        return tuple("#{:02x}{:02x}{:02x}".format(*rgb(colour)) for colour in colours)
    except ValueError as error:
        raise TensorlibError(f"The palette has an {error}. Write colours as names, or like #1f77b4.") from None


def png(pixels: Array) -> bytes:
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG", compress_level=3)
    return content.getvalue()
