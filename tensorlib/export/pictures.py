"""Histograms, grids and predictions as PNGs."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from tensorlib.export.files import Output, caption, namer, of_bytes
from tensorlib.health.layers import dead_along
from tensorlib.imaging import raster, tiles
from tensorlib.model import Summary, TensorlibError
from tensorlib.predictions import triplets
from tensorlib.predictions.panels import Batch, Card, Look
from tensorlib.predictions.triplets import Triplet
from tensorlib.reduce import distribution, stored, summaries
from tensorlib.reduce.distribution import Bars, Distribution
from tensorlib.reduce.passes import take
from tensorlib.run import Run
from tensorlib.sources.arrays import Held
from tensorlib.tensors import Frame, Tensor
from tensorlib.text import figures_line

_CHANNELS_AT_ONCE = 64


def histogram(tensor: Tensor, bins: int, log: bool) -> bytes:
    summary = stored.summary(tensor)
    return raster.histogram(caption(tensor), summary, stored.bars(tensor, Distribution(summary).bulk(), bins), log)


def histograms(run: Run, tensors: Sequence[Tensor], bins: int, log: bool) -> list[Output]:
    path = namer(run)
    return [of_bytes(f"{path(tensor)}.png", partial(histogram, tensor, bins, log)) for tensor in tensors]


def channel_histograms(run: Run, tensors: Sequence[Tensor], axis: int, bins: int, log: bool) -> Iterator[Output]:
    @lru_cache(maxsize=4)
    def group(tensor: Tensor, first: int) -> list[tuple[Summary, Bars]]:
        block = take(tensor.data, axis, range(first, min(first + _CHANNELS_AT_ONCE, tensor.shape[axis])))
        channels = [Held(block.take(at, axis)) for at in range(block.shape[axis])]
        figures = [summaries.of_data(channel, stored.BINS, sketch=True) for channel in channels]
        return [
            (s, distribution.exact_bars(c, Distribution(s).bulk(), bins))
            for c, s in zip(channels, figures, strict=True)
        ]

    def picture(tensor: Tensor, channel: int) -> bytes:
        summaries.checked_axis(tensor.data, axis)
        within = channel % _CHANNELS_AT_ONCE
        return raster.histogram(f"{caption(tensor)}, channel {channel}", *group(tensor, channel - within)[within], log)

    path = namer(run)
    for tensor in tensors:
        channels = tensor.shape[axis] if -len(tensor.shape) <= axis < len(tensor.shape) else 1  # Then it says why not.
        for channel in range(channels):
            yield of_bytes(f"{path(tensor)}.channels/{channel:04}.png", partial(picture, tensor, channel))


def grid(tensor: Tensor, sample: int = 0, first_channel: int = 0) -> bytes:
    axes = tiles.guess_axes(tensor)
    if axes.batch is not None and not 0 <= sample < max(tensor.shape[axes.batch], 1):
        raise TensorlibError(f"{tensor.name} has {tensor.shape[axes.batch]} samples. Choose a lower --sample.")
    total = 1 if axes.channel is None else tensor.shape[axes.channel]
    channels = range(first_channel, min(first_channel + tiles.tiles_per_page(tensor.shape, axes), total))
    page, scale = tiles.cut(tensor.data, axes, sample, {}, channels, 8 * tiles.MOST_CELLS), tiles.scale_of([tensor])
    dead = set(dead_along(tensor, axes.channel))
    captions = [f"{channel} dead" if channel in dead else str(channel) for channel in page.channels] or [""] * len(
        page.values
    )
    remark = figures_line(stored.summary(tensor)) + (f" · pooled {page.pool[0]}×{page.pool[1]}" if page.pooled else "")
    title = caption(tensor) + ("" if axes.batch is None else f", index {sample} of axis {axes.batch}")
    return raster.sheet(title, remark, list(tiles.paint(page, scale)), captions, scale if axes.colour is None else None)


def grids(run: Run, tensors: Sequence[Tensor], sample: int) -> Iterator[Output]:
    path = namer(run)
    for tensor in tensors:
        axes = tiles.guess_axes(tensor)
        total = 1 if axes.channel is None else tensor.shape[axes.channel]
        for first in range(0, total, tiles.tiles_per_page(tensor.shape, axes)):
            yield of_bytes(f"{path(tensor)}.grid_{first:04}.png", partial(grid, tensor, sample, first))


def predictions_in(run: Run, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Callable[[], Batch]]]:
    """Each prediction among the tensors, with a way to score it against what lies beside it."""
    chosen = {(tensor.frame, tensor.name): tensor for tensor in tensors}
    frames: dict[Frame, None] = dict.fromkeys(tensor.frame for tensor in tensors)
    look = Look.recorded(run)

    @lru_cache(maxsize=4)
    def batch(triplet: Triplet, prediction: Tensor) -> Batch:
        return Batch(run, triplet, prediction, look)

    found: list[tuple[Tensor, Callable[[], Batch]]] = []
    for frame in frames:
        for triplet in triplets.guess(run, run.tensors(None, frame.step, frame.mode, frame.worker)):
            if prediction := chosen.get((frame, triplet.prediction)):
                found.append((prediction, partial(batch, triplet, prediction)))
    if not found:
        raise TensorlibError(f"{run.location} has no prediction among these tensors. Name one logits or prediction.")
    return found


def card_picture(title: str, card: Card) -> bytes:
    guesses = ", ".join(name if chance is None else f"{name} {chance:.0%}" for name, chance in card.top)
    remark = " · ".join(filter(None, [card.caption, guesses and f"predicted {guesses}"]))
    return raster.sheet(f"{title}, sample {card.sample}", remark, list(card.panels.values()), list(card.panels))


def triplet_pictures(run: Run, tensors: Sequence[Tensor]) -> Iterator[Output]:
    def picture(prediction: Tensor, batch: Callable[[], Batch], sample: int) -> bytes:
        if sample >= batch().size:
            raise TensorlibError(f"{prediction.name} holds one sample, without a batch axis.")
        return card_picture(caption(prediction), batch().card(sample))

    path = namer(run)
    for prediction, batch in predictions_in(run, tensors):
        for sample in range(prediction.shape[0]):
            yield of_bytes(f"{path(prediction)}.samples/{sample:04}.png", partial(picture, prediction, batch, sample))
