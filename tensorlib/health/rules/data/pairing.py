"""Detects targets that don't go with their inputs, from the table of samples."""

import re
from collections.abc import Iterator
from itertools import combinations
from pathlib import PurePath

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.data import Array
from tensorlib.core.samples import Example, Split
from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.samples import Samples
from tensorlib.health.tensor_statistics import MissingData

WRONG_LABEL_MARGIN = Threshold("wrong_label_margin", 1)
_LEARNT_ACCURACY, _SURE_ACCURACY = 0.7, 0.85
_MISPAIRED_SHARE, _PARTED_SHARE = 0.05, 0.2
_LEAST_SAMPLES, _LEAST_VISITS = 32, 4
# Two visits' pictures correlate above the first if nothing has moved, and below the second if it has.
_SAME, _MOVED = 0.9, 0.6
_STANDARD_ERRORS, _LEAST_SHIFT = 6, 0.6


def mispaired(samples: Samples) -> Finding | None:
    if not samples.has_training:
        return None
    return _files_differ(samples) or _not_moved_together(samples) or _targets_differ(samples)


def _files_differ(samples: Samples) -> Finding | None:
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
    if len(rows) < _MISPAIRED_SHARE * len(split) or len(set(ours) & set(theirs)) < len(set(ours)) / 2:
        return None
    first = (PurePath(paths[rows[0]]).name for paths in (split.paths, split.target_paths))
    return samples.finding(
        split,
        f"{len(rows):,} of {plural(len(split), 'input')} are listed beside another sample's target, such as "
        f"{' with '.join(first)}.",
        "Derive each target's path from its input's, rather than listing two folders.",
        rows,
        basis=EXACT,
        evidence={"mispaired": len(rows), "samples": len(split)},
    )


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


def _not_moved_together(samples: Samples) -> Finding | None:
    split, by_row = samples.training, dict[int, list[Example]]()
    for example in split.examples if split.info.input_kind == "pictures" else ():
        target = example.arrays.get("target", np.zeros(0))
        if target.shape[-2:] == example.arrays["input"].shape[-2:] and not (target % 1).any():
            by_row.setdefault(example.row, []).append(example)
    pairs = [pair for visits in by_row.values() for pair in combinations(visits, 2)]
    parted = [earlier.row for earlier, later in pairs if _have_parted(earlier, later)]
    if len(set(parted)) < 2 or len(parted) < _PARTED_SHARE * len(pairs):
        return None
    return samples.finding(
        split,
        f"In {len(parted):,} of {len(pairs):,} pairs of visits to one sample, the picture and its mask haven't moved "
        "alike.",
        "Draw each flip, turn and crop once, and apply it to both.",
        np.unique(parted),
        basis=EXACT,
        evidence={"parted": len(parted), "pairs": len(pairs)},
    )


def _targets_differ(samples: Samples) -> Finding | None:
    """An augmentation that forgets part of a target leaves training's targets unlike evaluation's."""
    split = samples.training
    ours = split.random.get("target_values")
    if ours is None or np.mean(split.samples["changes"] > 0) < 1 / 2 or len(np.unique(ours)) < _LEAST_SAMPLES:
        return None
    for test in samples.evaluated:
        theirs = test.split.random.get("target_values")
        if theirs is None or theirs.shape[1:] != ours.shape[1:] or min(len(ours), len(theirs)) < _LEAST_SAMPLES:
            continue
        gaps, errors = (
            np.abs(ours.mean(0) - theirs.mean(0)),
            np.sqrt(ours.var(0) / len(ours) + theirs.var(0) / len(theirs)),
        )
        is_apart = (
            (gaps > _STANDARD_ERRORS * errors) & (gaps > _LEAST_SHIFT * theirs.std(0)) & (ours.std(0) > theirs.std(0))
        )
        if is_apart.any() and not is_apart.all():
            worst = int(np.argmax(np.where(is_apart, gaps, 0)))
            return samples.finding(
                split,
                f"With augmentation, {int(is_apart.sum()):,} of a target's {len(gaps):,} values lie elsewhere than in "
                f"{test.split.name}: "
                f"value {worst} averages {number(float(ours[:, worst].mean()), 2)} against "
                f"{number(float(theirs[:, worst].mean()), 2)}.",
                "Check that each augmentation changes the target as it should. A flip also exchanges left and right "
                "points.",
                evidence={"values": int(is_apart.sum())},
            )
    return None


def _disputed(split: Split, margin: float) -> Array:
    """A hard sample is disputed too, but less firmly than the model believes the labels that it has learnt."""
    rows, margins = review.suspects(split), split.samples["suspicion"]
    usual = -np.median(margins[margins < 0]) if (margins < 0).any() else np.inf
    return rows[margins[rows] > max(margin, usual)]


@rule(
    "wrong-labels",
    RuleKind.CAUSE,
    "some labels seem wrong",
    proof=proofs.Shown("suspects"),
    thresholds=(WRONG_LABEL_MARGIN,),
)
def wrong_labels(evidence: Evidence) -> Iterator[Finding]:
    """Measure by how much another class has beaten each sample's label, on average over its visits.

    A model that learns most labels prefers another class for some samples, by this margin in log-probability and by
    as much as it usually prefers the label. It is a note. It needs a recording.
    """
    samples, margin = evidence.samples, evidence.limits[WRONG_LABEL_MARGIN]
    split = samples.training
    if split.info.target_kind != "class":
        raise MissingData("a recording of a classifier")
    if evidence.training.dry_run.is_cut_short or (samples.training_accuracy or 0) <= _LEARNT_ACCURACY:
        return
    rows = _disputed(split, margin)
    # In the first epochs, a hard sample is disputed as much as a wrong one.
    if len(rows := rows[split.samples["visits"][rows] >= _LEAST_VISITS]):
        yield _suspects(samples, split, rows, "The model learns most labels, and keeps preferring another class for")
    for test in samples.evaluated:
        is_classified = test.split.info.target_kind == "class" and (test.last.accuracy or 0) > _SURE_ACCURACY
        if is_classified and not samples.is_mostly_training(test.split) and len(rows := _disputed(test.split, margin)):
            yield _suspects(samples, test.split, rows, f"In {test.split.name}, the model is sure of another class for")


def _suspects(samples: Samples, split: Split, rows: Array, opening: str) -> Finding:
    names = [name for row in rows[:5].tolist() if (name := split.path_of(row) or split.index_of(row)) is not None]
    return samples.finding(
        split,
        f"{opening} {len(rows):,} of {plural(len(split), 'sample')}"
        + (f"{', first of all' if len(rows) > len(names) else ':'} {listing(names, 5)}." if names else "."),
        "Look at them on the Data page, and correct or drop those that are mislabelled. Some may only be hard.",
        rows,
        severity="note",
        source=None,
        evidence={"samples": len(rows)},
    )
