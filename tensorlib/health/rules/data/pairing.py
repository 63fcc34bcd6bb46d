"""Detects targets that don't go with their inputs, from the table of samples."""

import re
from itertools import combinations
from pathlib import PurePath

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.samples import Example
from tensorlib.core.text import number, plural
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement

_LEAST_SAMPLES = 32
_PARTED_BY_CHANCE = 0.2  # A symmetric picture fits several turns.
# Two visits' pictures correlate above the first if nothing has moved, and below the second if it has.
_SAME, _MOVED = 0.9, 0.6
_STANDARD_ERRORS, _LEAST_SHIFT = 6, 0.6


def _files_differ(evidence: Evidence) -> Measurement | None:
    if not (samples := evidence.samples).has_training:
        return None
    split = samples.training
    numbers = [
        [[int(digits) for digits in re.findall("[0-9]+", PurePath(path).stem)] for path in paths]
        for paths in (split.paths, split.target_paths)
    ]
    if not all(numbers) or not all(numbers[0]) or not all(numbers[1]):
        return None
    # The same numbers must occur on both sides, or the files are simply named in two ways.
    ours, theirs = ([tuple(found) for found in side] for side in numbers)
    rows = np.flatnonzero([left != right for left, right in zip(ours, theirs, strict=True)])
    if not len(rows) or len(set(ours) & set(theirs)) < len(set(ours)) / 2:
        return None
    first = (PurePath(paths[rows[0]]).name for paths in (split.paths, split.target_paths))
    finding = samples.finding(
        split,
        f"{len(rows):,} of {plural(len(split), 'input')} are listed beside another sample's target, such as "
        f"{' with '.join(first)}.",
        "Derive each target's path from its input's, rather than listing two folders.",
        rows,
        basis=EXACT,
        evidence={"mispaired": len(rows), "samples": len(split)},
    )
    return Measurement(len(rows) / len(split), finding)


def _correlation(first: Array, second: Array) -> float:
    with np.errstate(all="ignore"):
        return abs(float(np.corrcoef(first.ravel(), second.ravel())[0, 1])) if first.shape == second.shape else np.nan


def _turns(values: Array) -> list[Array]:
    """List a map as it is, and under each flip and quarter turn of its last two axes."""
    return [np.rot90(side, turns, (-2, -1)) for side in (values, values[..., ::-1]) for turns in range(4)]


def _have_parted(earlier: Example, later: Example) -> bool:
    """Return whether the picture has been moved in one way between two visits, and its mask in another."""
    pictures, masks = (
        [visit.arrays[part].astype(np.float64) for visit in (earlier, later)] for part in ("input", "target")
    )
    of_picture, of_mask = ([_correlation(turned, pair[1]) for turned in _turns(pair[0])] for pair in (pictures, masks))
    best = int(np.argmax(np.nan_to_num(of_picture)))
    if of_picture[best] > _SAME:
        return bool(of_mask[best] < _MOVED and np.nanmax(of_mask) > _SAME)
    return bool(of_picture[0] < _MOVED and np.array_equal(masks[0], masks[1]) and np.ptp(masks[0]))


def _not_moved_together(evidence: Evidence) -> Measurement | None:
    if not (samples := evidence.samples).has_training:
        return None
    split, by_row = samples.training, dict[int, list[Example]]()
    for example in split.examples if split.info.input_kind == "pictures" else ():
        target = example.arrays.get("target", np.zeros(0))
        if target.shape[-2:] == example.arrays["input"].shape[-2:] and not (target % 1).any():
            by_row.setdefault(example.row, []).append(example)
    pairs = [pair for visits in by_row.values() for pair in combinations(visits, 2)]
    parted = [earlier.row for earlier, later in pairs if _have_parted(earlier, later)]
    if len(set(parted)) < 2:
        return None
    finding = samples.finding(
        split,
        f"In {len(parted):,} of {len(pairs):,} pairs of visits to one sample, the picture and its mask haven't moved "
        "alike.",
        "Draw each flip, turn and crop once, and apply it to both.",
        np.unique(parted),
        basis=EXACT,
        evidence={"parted": len(parted), "pairs": len(pairs)},
    )
    return Measurement(len(parted) / len(pairs), finding, _PARTED_BY_CHANCE)


def _targets_differ(evidence: Evidence) -> Measurement | None:
    """An augmentation that forgets part of a target leaves training's targets unlike evaluation's."""
    if not (samples := evidence.samples).has_training:
        return None
    split = samples.training
    ours = split.random.get("target_values")
    if ours is None or len(np.unique(ours)) < _LEAST_SAMPLES:
        return None
    for test in samples.evaluated:
        theirs = test.split.random.get("target_values")
        if theirs is None or theirs.shape[1:] != ours.shape[1:] or min(len(ours), len(theirs)) < _LEAST_SAMPLES:
            continue
        gaps = np.abs(ours.mean(0) - theirs.mean(0))
        errors = np.sqrt(ours.var(0) / len(ours) + theirs.var(0) / len(theirs))
        is_apart = (
            (gaps > _STANDARD_ERRORS * errors) & (gaps > _LEAST_SHIFT * theirs.std(0)) & (ours.std(0) > theirs.std(0))
        )
        if is_apart.any() and not is_apart.all():
            worst = int(np.argmax(np.where(is_apart, gaps, 0)))
            finding = samples.finding(
                split,
                f"With augmentation, {int(is_apart.sum()):,} of a target's {len(gaps):,} values lie elsewhere than in "
                f"{test.split.name}: "
                f"value {worst} averages {number(float(ours[:, worst].mean()), 2)} against "
                f"{number(float(theirs[:, worst].mean()), 2)}.",
                "Check that each augmentation changes the target as it should. A flip also exchanges left and right "
                "points.",
                evidence={"values": int(is_apart.sum())},
            )
            return Measurement(float(np.mean(split.samples["changes"] > 0)), finding, 1 / 2)
    return None


MEASURES = (_files_differ, _not_moved_together, _targets_differ)
