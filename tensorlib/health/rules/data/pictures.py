"""Detects pictures whose pixels have been shuffled by a reshape."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.tensor_statistics import MissingData

ROUGHNESS_RATIO = Threshold("roughness_ratio", 1.15)
_MOST_PICTURES, _LEAST_SIDE = 16, 6


def _roughness(pictures: Array) -> float:
    """Return the mean squared difference of neighbouring pixels in (count, channels, height, width)."""
    return float(np.mean(np.diff(pictures, axis=2) ** 2) + np.mean(np.diff(pictures, axis=3) ** 2))


def _rearrangements(pictures: Array, is_whole: bool) -> Iterator[Array]:
    count, channels, height, width = pictures.shape
    if not is_whole:  # Thinning has lost the layout, but each pixel's channels still lie in turn along a row.
        yield pictures[..., ::channels]
        return
    yield pictures.reshape(count, height, width, channels).transpose(0, 3, 1, 2)
    yield pictures.transpose(0, 2, 3, 1).reshape(pictures.shape)
    yield pictures.reshape(count, channels, width, height)


@rule(
    "scrambled-input",
    RuleKind.CAUSE,
    "the pictures are scrambled",
    signal="roughness_ratio",
    proof=proofs.Shown("samples"),
    thresholds=(ROUGHNESS_RATIO,),
)
def scrambled_input(evidence: Evidence) -> Iterator[Measurement]:
    """Compare how much neighbouring pixels differ as they are given, and with the values laid out otherwise.

    Neighbouring pixels would differ less with the axes in another order. It needs a recording.
    """
    samples = evidence.samples
    splits = [
        split
        for split in (samples.training, *(test.split for test in samples.evaluated))
        if split.info.input_kind == "pictures" and split.examples
    ]
    if not splits:
        raise MissingData("a recording of a training on pictures")
    for split in splits:
        arrays = [example.arrays["input"] for example in split.examples[:_MOST_PICTURES]]
        pictures = np.stack([array for array in arrays if array.shape == arrays[0].shape]).astype(np.float64)
        if min(pictures.shape[2:]) < _LEAST_SIDE or not np.isfinite(pictures).all():
            continue
        given = _roughness(pictures)
        best = min(map(_roughness, _rearrangements(pictures, pictures[0].size == np.prod(split.info.shape))))
        if given > evidence.limits[ROUGHNESS_RATIO] * best > 0:
            finding = samples.finding(
                split,
                f"Neighbouring pixels of {split.name}{at_line(split.info.source)} differ {number(given / best, 3)} "
                "times as much "
                "as they would if the same values were laid out with their axes in another order.",
                "Move axes with permute or transpose. reshape and view only read the same memory in another shape.",
                basis=EXACT,
            )
            yield Measurement(given / best, finding)
            return
