"""Labelled PNGs, drawn directly: a plotting library takes many times longer over each."""

import io
import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tensorlib.imaging import colours
from tensorlib.imaging.colours import Scale
from tensorlib.model import Array, Summary
from tensorlib.reduce.distribution import Bars
from tensorlib.text import figures_line, number

_WIDTH, _HEIGHT = 640, 400
_LEFT, _TOP, _RIGHT, _BOTTOM = 64, 72, 616, 364
# Drawn in greys, two of which the palette turns into colours.
_BAR, _ALERT, _INK, _MUTED, _RULE, _PAPER = 1, 2, 40, 100, 228, 255
_PALETTE = [
    0,
    0,
    0,
    *colours.rgb(colours.SERIES[0]),
    *colours.rgb(colours.SERIES[5]),
    *np.arange(3, 256).repeat(3).tolist(),
]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


@lru_cache(maxsize=1024)
def _glyph(character: str, size: int) -> tuple[Array, float]:
    image = Image.new("L", (2 * size, size + size // 3))
    ImageDraw.Draw(image).text((0, 0), character, 255, _font(size))
    return np.asarray(image), _font(size).getlength(character)


def _write(
    image: Image.Image, x: float, y: float, text: str, size: int = 12, ink: int = _MUTED, align: float = 0
) -> None:
    """From cached glyphs, since shaping each string anew would be most of a picture's time."""
    plain = text.replace("×", "x").replace("–", "-").replace("·", "|").encode("ascii", "backslashreplace").decode()
    most = int((image.width - x * (1 - align)) / (0.5 * size)) if not align else len(plain)
    glyphs = [
        _glyph(c if c.isprintable() else " ", size)
        for c in (plain if len(plain) <= most else "..." + plain[3 - most :])
    ]
    mask = np.zeros((size + size // 3, math.ceil(sum(width for _, width in glyphs)) + 2 * size + 1), np.uint8)
    at = 0.0
    for pixels, width in glyphs:
        mask[:, round(at) : round(at) + 2 * size] |= pixels
        at += width
    image.paste(ink if image.mode == "L" else (ink,) * 3, (round(x - align * at), round(y)), Image.fromarray(mask))


def _ticks(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    rough = max((high - low) / most, 1 if whole else 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = unit * next(multiple for multiple in (1, 2, 5, 10, 20) if multiple * unit >= rough)
    return [at * step for at in range(math.ceil(low / step), math.floor(high / step) + 1)][: most + 1]


def _encoded(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()


def histogram(title: str, summary: Summary, bars: Bars, log: bool) -> bytes:
    image = Image.new("L", (_WIDTH, _HEIGHT), _PAPER)
    draw = ImageDraw.Draw(image)
    _write(image, 16, 10, title, 16, _INK)
    _write(image, 16, 34, figures_line(summary))
    heights = np.where(bars.counts > 0, np.log10(np.maximum(bars.counts, 1)) + 0.3, 0) if log else bars.counts
    top = max(float(heights.max(initial=0)), 1)
    for tick in _ticks(0, top - (0.3 if log else 0), 5, whole=True):
        y = _BOTTOM - (tick + (0.3 if log else 0)) / top * (_BOTTOM - _TOP)
        draw.line((_LEFT, y, _RIGHT, y), _RULE)
        _write(image, _LEFT - 6, y - 7, f"{10**tick if log else tick:g}", align=1)
    low, high = (float(bars.edges[0]), float(bars.edges[-1])) if bars.edges.size else (0, 1)
    places = _LEFT + (bars.edges - low) / ((high - low) or 1) * (_RIGHT - _LEFT)
    for left, right, height in zip(places.tolist(), places[1:].tolist(), heights.tolist(), strict=False):
        if height:
            right = max(right - (2 if right - left > 4 else 1), left)
            draw.rectangle((left, _BOTTOM - max(height / top * (_BOTTOM - _TOP), 2), right, _BOTTOM), _BAR)
    draw.line((_LEFT, _BOTTOM, _RIGHT, _BOTTOM), _MUTED)
    digits = 4 + max(math.ceil(math.log10(max(-low, high, 1e-300) / max(high - low, 1e-300))), 0)
    for tick in _ticks(low, high, 7 if digits < 7 else 4, summary.whole):
        x = _LEFT + (tick - low) / ((high - low) or 1) * (_RIGHT - _LEFT)
        draw.line((x, _BOTTOM, x, _BOTTOM + 4), _MUTED)
        _write(image, x, _BOTTOM + 8, number(tick, digits), align=0.5)
    remarks = [(summary.nan, "NaN"), (summary.posinf + summary.neginf, "infinite")]
    remarks += [
        (bars.below, f"below, down to {number(summary.min)}"),
        (bars.above, f"above, up to {number(summary.max)}"),
    ]
    if shown := [f"{count:,} {what}" for count, what in remarks if count]:
        draw.rectangle((16, 55, 23, 62), _ALERT)
        _write(image, 30, 51, "Not drawn: " + "; ".join(shown), ink=_INK)
    image.putpalette(_PALETTE)
    return _encoded(image)


def sheet(
    title: str, remark: str, pictures: Sequence[Array], captions: Sequence[str], scale: Scale | None = None
) -> bytes:
    """Pictures in rows, enlarged with crisp cells, with captions and perhaps a colour bar."""
    height, width = (max((picture.shape[axis] for picture in pictures), default=1) for axis in (0, 1))
    zoom = max((256 if len(pictures) <= 4 else 96 if len(pictures) <= 128 else 36) // max(height, width), 1)
    step_x, step_y = max(width * zoom, 30) + 8, height * zoom + 24
    columns = max(min(len(pictures), 1200 // step_x), 1)
    image = Image.new("RGB", (max(columns * step_x + 24, _WIDTH), 84 + step_y * -(-len(pictures) // columns)), "white")
    _write(image, 16, 10, title, 16, _INK)
    _write(image, 16, 34, remark)
    if scale:
        image.paste(Image.fromarray(colours.table(scale.map)[None].repeat(10, 0)), (76, 56))
        _write(image, 70, 53, number(scale.low, 3), align=1)
        _write(image, 338, 53, number(scale.high, 3))
    for at, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        x, y = 16 + at % columns * step_x, 76 + at // columns * step_y
        image.paste(Image.fromarray(picture).resize((width * zoom, height * zoom), Image.Resampling.NEAREST), (x, y))
        _write(image, x, y + height * zoom + 3, caption)
    return _encoded(image)


def curve(title: str, steps: Sequence[int], values: Sequence[float]) -> bytes:
    """A scalar over steps, with a mark at each step where it isn't finite."""
    image = Image.new("L", (_WIDTH, _HEIGHT), _PAPER)
    draw = ImageDraw.Draw(image)
    _write(image, 16, 10, title, 16, _INK)
    finite = np.clip([value for value in values if math.isfinite(value)] or [0.0], -1e300, 1e300)
    low, high = min(float(finite.min()), 0), float(finite.max()) or 1

    def place(step: float, value: float) -> tuple[float, float]:
        x = _LEFT + (step - steps[0]) / ((steps[-1] - steps[0]) or 1) * (_RIGHT - _LEFT)
        return x, _BOTTOM - min(max((value - low) / ((high - low) or 1), 0), 1) * (_BOTTOM - _TOP)

    for tick in _ticks(low, high, 5):
        draw.line((place(steps[0], tick), (_RIGHT, place(0, tick)[1])), _RULE)
        _write(image, _LEFT - 6, place(0, tick)[1] - 7, number(tick), align=1)
    for tick in _ticks(steps[0], steps[-1], 7, whole=True):
        _write(image, place(tick, 0)[0], _BOTTOM + 8, f"{tick:g}", align=0.5)
    draw.line([place(step, value) for step, value in zip(steps, values, strict=True) if math.isfinite(value)], _BAR, 2)
    if broken := [step for step, value in zip(steps, values, strict=True) if not math.isfinite(value)]:
        _write(image, 16, 34, f"NaN or infinite at the marked steps, first at {broken[0]}")
    for step in broken:
        draw.line((place(step, low), place(step, high)), _ALERT)
    image.putpalette(_PALETTE)
    return _encoded(image)
