"""Histograms, grids and predictions as PNGs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from tensorlib.analysis.predictions.forms import Asked
from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.core.selection import Selection, Thresholds
from tensorlib.core.tensor import Frame, Tensor
from tensorlib.export.outputs import Output, namer, of_bytes
from tensorlib.figures import of_channels, of_predictions, of_tiles, of_values
from tensorlib.figures.kinds import Histogram
from tensorlib.figures.of_tiles import Slice
from tensorlib.figures.panels import Look, ScoredBatch
from tensorlib.figures.render import pictures
from tensorlib.reduce import summaries, tiles
from tensorlib.reduce.series import Binning
from tensorlib.semantics.ends import Triplet, ends_among, triplets_among

_CHANNELS_AT_ONCE = 64


def histograms(run: Run, tensors: Sequence[Tensor], bins: int, log: bool) -> list[Output]:
    def picture(tensor: Tensor) -> bytes:
        return pictures.png_of(replace(of_values.histogram(tensor, Binning(bins)), log=log))

    path = namer(run)
    return [of_bytes(f"{path(tensor)}.png", partial(picture, tensor)) for tensor in tensors]


def channel_histograms(run: Run, tensors: Sequence[Tensor], axis: int, bins: int, log: bool) -> Iterator[Output]:
    @lru_cache(maxsize=4)
    def group(tensor: Tensor, first: int) -> list[Histogram]:
        count = tensor.shape[summaries.checked_axis(tensor.data, axis)]
        return of_channels.histograms(
            tensor, axis, range(first, min(first + _CHANNELS_AT_ONCE, count)), Binning(bins), Thresholds()
        )

    def picture(tensor: Tensor, channel: int) -> bytes:
        within = channel % _CHANNELS_AT_ONCE
        return pictures.png_of(replace(group(tensor, channel - within)[within], log=log))

    path = namer(run)
    for tensor in tensors:
        # For an axis that the tensor lacks, the one planned file fails and says why.
        channels = tensor.shape[axis] if -len(tensor.shape) <= axis < len(tensor.shape) else 1
        for channel in range(channels):
            yield of_bytes(f"{path(tensor)}.channels/{channel:04}.png", partial(picture, tensor, channel))


def grids(selection: Selection, tensors: Sequence[Tensor], sample: int) -> Iterator[Output]:
    def picture(tensor: Tensor, channels: range) -> bytes:
        scale, cells = of_tiles.scale_of([tensor]), 8 * tiles.MOST_CELLS
        return pictures.png_of(
            of_tiles.grid(selection.run, tensor, Slice(sample), channels, scale, selection.thresholds, cells)
        )

    path = namer(selection.run)
    for tensor in tensors:
        arrangement = tiles.arrangement_of(tensor)
        total, each = of_tiles.tile_count(tensor, arrangement), tiles.tiles_per_page(tensor.shape, arrangement)
        for first in range(0, total, each):
            channels = range(first, min(first + each, total))
            yield of_bytes(f"{path(tensor)}.grid_{first:04}.png", partial(picture, tensor, channels))


def predictions_in(run: Run, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Callable[[], ScoredBatch]]]:
    """Each prediction among the tensors, with a way to score it against what lies beside it."""
    chosen = {(tensor.frame, tensor.name): tensor for tensor in tensors}
    frames: dict[Frame, None] = dict.fromkeys(tensor.frame for tensor in tensors)
    look = Look.recorded(run)

    @lru_cache(maxsize=4)
    def batch(triplet: Triplet, prediction: Tensor) -> ScoredBatch:
        return ScoredBatch(run, triplet, prediction, Asked(), look)

    found: list[tuple[Tensor, Callable[[], ScoredBatch]]] = []
    for frame in frames:
        ends = ends_among(run, run.tensors(None, frame.step, frame.mode, frame.worker))
        for triplet in triplets_among(ends):
            if prediction := chosen.get((frame, ends[triplet.prediction].first.name)):
                found.append((prediction, partial(batch, triplet, prediction)))
    if not found:
        raise TensorlibError(f"{run.location} has no prediction among these tensors. Name one logits or prediction.")
    return found


def triplet_pictures(run: Run, tensors: Sequence[Tensor]) -> Iterator[Output]:
    def picture(batch: Callable[[], ScoredBatch], sample: int) -> bytes:
        return pictures.png_of(of_predictions.cards_of(batch(), [sample]))

    path = namer(run)
    for prediction, batch in predictions_in(run, tensors):
        count = 1  # Where the prediction can't be read, the one planned file fails and says why.
        with suppress(TensorlibError):
            count = batch().size
        for sample in range(count):
            yield of_bytes(f"{path(prediction)}.samples/{sample:04}.png", partial(picture, batch, sample))
