"""Finds the step of preparation in which a later pass's inputs differ from training's, from the tables of samples."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.samples import Split
from tensorlib.core.text import at_line, listing, number
from tensorlib.health.finding import EXACT, LIKELY
from tensorlib.health.measurement import MORE_THAN_HALF, Measurement, first_fault
from tensorlib.health.rules.evaluation import tokenisation
from tensorlib.health.samples import Evaluated, Samples

_LEAST_SAMPLES = 16
_STANDARD_ERRORS = 5
_BETTER_FIT = 5  # Another order of the channels must fit this many times better.
_EXACTLY, _EXACTLY_ZERO = 5e-3, 5e-4
_SAME_SAMPLE = 0.5  # Across augmentation, the samples' means still correlate this well.
_ONE_WAY = 0.8  # The mean sign of the channels' shifts, if they were shifted alike.
_HARMLESS_LOSS_RATIO, _HARMLESS_ACCURACY_GAP = 1.2, 0.05
_BGRA = 2, 1, 0, 3  # The channels of RGBA, in OpenCV's order.
_SAME_WAY = "Prepare both in the same way, with the statistics of the training data."


def difference(samples: Samples, test: Evaluated, ratio: float) -> list[Measurement]:
    return first_fault(_differences(samples, test, ratio))


def _differences(samples: Samples, test: Evaluated, ratio: float) -> Iterator[Measurement | None]:
    training, split = samples.training, test.split
    # One number for each sample is an id, such as an agent's state.
    if training.info.input_kind != split.info.input_kind or not split.info.shape:
        return
    if split.info.input_kind == "tokens":
        differences = tokenisation.differences(samples, test)
        yield from (found for found in differences if not (test.last.targets and _does_as_well(samples, test)))
        return
    yield _augmented(samples, test)
    least = _LEAST_SAMPLES if split.values.shape[1] == 1 else 1
    is_comparable = split.values.shape[2] == training.values.shape[2] and len(split.values) >= least
    is_finite = np.isfinite(split.values).all() and np.isfinite(training.values).all()
    if is_comparable and is_finite and not _does_as_well(samples, test):
        yield _rescaled(samples, test, ratio)
        yield from (measure(samples, test) for measure in (_reordered, _fitted_anew, _resized))


def _augmented(samples: Samples, test: Evaluated) -> Measurement | None:
    split = test.split
    # Test-time augmentation goes through the data several times in one round, and averages the results.
    is_once_a_round = len({step for step, _ in test.rounds}) >= max(split.samples["visits"].max(), 2)
    is_known = split.info.target_kind == "class" and split.samples["origin"].all() and test.last.samples == len(split)
    is_training_data = samples.is_mostly_training(split)
    changed = np.flatnonzero(split.samples["changes"])
    if not (is_once_a_round and is_known) or is_training_data or not len(changed):
        return None
    with np.errstate(all="ignore"):
        kept = np.corrcoef(split.samples["first_moments"][:, 0], split.samples["last_moments"][:, 0])[0, 1]
    if not kept > _SAME_SAMPLE:  # They are drawn anew, as the pairs of a siamese network are.
        return None
    finding = samples.finding(
        split,
        f"{len(changed):,} of the {len(split):,} samples of {test.where} differ from one evaluation to the next, so "
        "they get training's random augmentation.",
        "Give the held-out data a data set with a transform of its own. The parts of a random_split share one.",
        changed,
        basis=EXACT,
        evidence={"changed": len(changed), "samples": len(split)},
    )
    return Measurement(len(changed) / len(split), finding, 1 / 2)


def _does_as_well(samples: Samples, test: Evaluated) -> bool:
    accuracy = samples.training_accuracy
    if accuracy is not None and test.last.accuracy is not None:
        return test.last.accuracy >= accuracy - _HARMLESS_ACCURACY_GAP
    return test.last.loss is not None and test.last.loss <= _HARMLESS_LOSS_RATIO * samples.late_loss


def _by_channel(split: Split) -> tuple[Array, Array]:
    values = split.values.reshape(-1, split.values.shape[2]).astype(np.float64)
    return values.mean(0), values.std(0)


def _rescaled(samples: Samples, test: Evaluated, ratio: float) -> Measurement | None:
    """Preparation scales or shifts all channels alike, or standardises each. Another domain shifts each its own way."""
    (our_means, our_stds), (means, stds) = _by_channel(samples.training), _by_channel(test.split)
    varies = our_stds > 0
    if not varies.any():
        return None
    with np.errstate(all="ignore"):
        scales, shifts = np.abs(np.log(stds / our_stds))[varies], ((means - our_means) / our_stds)[varies]
    # A few pictures may all be dark or plain, so each of training's own is a possible neighbour.
    ours, theirs = (split.samples["first_moments"].astype(np.float64) for split in (samples.training, test.split))
    is_within = len(theirs) < _LEAST_SAMPLES and np.all(
        (ours.min(0) <= theirs.mean(0)) & (theirs.mean(0) <= ours.max(0))
    )
    is_shifted = abs(np.median(shifts)) > ratio - 1 and abs(np.sign(shifts).mean()) > _ONE_WAY
    if is_within or not (is_shifted or np.median(scales) > np.log(ratio)):
        return None
    channel = int(np.flatnonzero(varies)[np.argsort(scales + np.abs(shifts))[len(scales) // 2]])
    noun = "Channel" if test.split.info.input_kind == "pictures" else "Feature"
    finding = samples.finding(
        test.split,
        f"{noun} {channel} of {test.where} has a mean of {number(means[channel], 3)} and a standard deviation of "
        f"{number(stds[channel], 3)}. In training{at_line(samples.training.info.source)} they are "
        f"{number(our_means[channel], 3)} "
        f"and {number(our_stds[channel], 3)}.",
        _SAME_WAY,
        channels=[channel],
        basis=EXACT,
        evidence={
            "evaluation_mean": means[channel],
            "evaluation_std": stds[channel],
            "training_mean": our_means[channel],
            "training_std": our_stds[channel],
        },
    )
    return Measurement(np.mean((scales > np.log(ratio)) | (np.abs(shifts) > ratio - 1)), finding)


def _reordered(samples: Samples, test: Evaluated) -> Measurement | None:
    ours, theirs = (
        split.random.get("channel_means", split.values[:, 0]).astype(np.float64)
        for split in (samples.training, test.split)
    )
    count = ours.shape[1]
    if min(len(ours), len(theirs)) < _LEAST_SAMPLES or count < 2:
        return None
    if is_picture := test.split.info.input_kind == "pictures":  # Brightness varies much more than colour does.
        ours, theirs = (means - means.mean(1, keepdims=True) for means in (ours, theirs))
    with np.errstate(all="ignore"):
        errors = ours.var(0)[:, None] / len(ours) + theirs.var(0) / len(theirs)
        spreads = np.log(ours.std(0)[:, None] / theirs.std(0)) ** 2 / (1 / len(ours) + 1 / len(theirs))
        misfits = np.nan_to_num((ours.mean(0)[:, None] - theirs.mean(0)) ** 2 / errors + spreads, posinf=1e30)
    if is_picture and count <= len(_BGRA):
        order = np.array([channel for channel in _BGRA if channel < count])
    else:
        order = np.where(misfits.diagonal() > _STANDARD_ERRORS**2, misfits.argmin(0), np.arange(count))
    moved = np.flatnonzero(order != np.arange(count))
    given, best = misfits[moved, moved].sum(), misfits[order[moved], moved].sum()
    if len(moved) < 2 or set(order[moved]) != set(moved) or given < max(_STANDARD_ERRORS**2, _BETTER_FIT * best):
        return None
    noun = "channel" if is_picture else "feature"
    pairs = [f"{noun} {place} is like training's {order[place]}" for place in moved.tolist()]
    finding = samples.finding(
        test.split,
        f"The {noun}s of {test.where} are in another order than in training{at_line(samples.training.info.source)}: "
        f"{listing(pairs, 3)}.",
        "Convert BGR to RGB exactly once on each path."
        if is_picture
        else "Select the columns by one list of names on both paths.",
        channels=moved.tolist(),
        basis=EXACT,
        evidence={"misfit": given, "reordered_misfit": best},
    )
    return Measurement(len(moved) / count, finding)


def _fitted_anew(samples: Samples, test: Evaluated) -> Measurement | None:
    """Only a scaler that was fitted to a split gives each of its features a mean of exactly 0 and a deviation of 1."""
    split, count = test.split, len(test.split)
    if "features" not in split.totals or len(split.totals["features"]) < 2 or count == len(samples.training):
        return None
    means, squares = split.totals["features"] / count, split.totals["squared_features"] / count
    is_standard = (np.abs(means) < _EXACTLY_ZERO) & (np.abs(squares - 1) < _EXACTLY + 1 / count)
    message = (
        f"The features of {test.where} have a mean of exactly 0 and a deviation of 1, so they were scaled by their "
        "own statistics."
    )
    finding = samples.finding(
        split, message, "Fit the scaler on the training data alone, and only transform the rest.", basis=EXACT
    )
    return Measurement(is_standard.mean(), finding, MORE_THAN_HALF)


def _resized(samples: Samples, test: Evaluated) -> Measurement | None:
    ours, theirs = samples.training.info.shape, test.split.info.shape
    if test.split.info.input_kind != "pictures" or not test.last.targets or len(ours) != len(theirs):
        return None
    message = (
        f"The pictures of {test.where} are {'×'.join(map(str, theirs))}, and training's are "
        f"{'×'.join(map(str, ours))}. The model does worse on them."
    )
    sizes = math.prod(ours), math.prod(theirs)
    finding = samples.finding(test.split, message, "Resize both to the same scale.", basis=LIKELY)
    return Measurement(1 - min(sizes) / max(sizes), finding, 1 / 2)
