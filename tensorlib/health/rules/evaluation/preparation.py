"""Finds the step of preparation in which a later pass's inputs differ from training's, from the tables of samples."""

from collections import Counter

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.samples import Split
from tensorlib.core.text import listing, number
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.rule import at_line
from tensorlib.health.rules.data.text_rows import are_prompted
from tensorlib.health.samples import Evaluated, Samples, real_rows

_LEAST_SAMPLES, _LEAST_ROWS = 16, 4
_STANDARD_ERRORS = 5
_BETTER_FIT = 5  # Another order of the channels must fit this many times better.
_EXACTLY, _EXACTLY_ZERO = 5e-3, 5e-4
_SAME_SAMPLE = 0.5  # Across augmentation, the samples' means still correlate this well.
_ALWAYS, _NEVER = 0.9, 0.1
_HARMLESS_LOSS_RATIO, _HARMLESS_ACCURACY_GAP = 1.2, 0.05
_OTHER_VOCABULARY = 0.45  # The total variation between two splits' tokens, beyond that of sampling.
_SAME_WAY = "Prepare both in the same way, with the statistics of the training data."


def difference(samples: Samples, test: Evaluated, ratio: float) -> Finding | None:
    training, split = samples.training, test.split
    # One number for each sample is an id, such as an agent's state.
    if training.info.input_kind != split.info.input_kind or not split.info.shape:
        return None
    if split.info.input_kind == "tokens":
        # A script's own decoding calls a part of its model, which reads other tokens than the whole does.
        is_comparable = split.info.architecture or split.info.class_count == training.info.class_count
        # Masking is training's own task, and no later pass has it.
        return _other_tokens(samples, test) if is_comparable and not samples.is_masked_language_model else None
    if finding := _augmented(samples, test):
        return finding
    if split.values.shape[2] != training.values.shape[2] or len(split.values) < (
        _LEAST_SAMPLES if split.values.shape[1] == 1 else 1
    ):
        return None
    if not (np.isfinite(split.values).all() and np.isfinite(training.values).all()) or _does_as_well(samples, test):
        return None
    return (
        _rescaled(samples, test, ratio)
        or _reordered(samples, test)
        or _fitted_anew(samples, test)
        or _resized(samples, test)
    )


def _augmented(samples: Samples, test: Evaluated) -> Finding | None:
    split = test.split
    # Test-time augmentation goes through the data several times in one round, and averages the results.
    is_once_a_round = len({step for step, _ in test.rounds}) >= max(split.samples["visits"].max(), 2)
    is_known = split.info.target_kind == "class" and split.samples["origin"].all() and test.last.samples == len(split)
    is_training_data = samples.is_mostly_training(split)
    changed = np.flatnonzero(split.samples["changes"])
    if not (is_once_a_round and is_known) or is_training_data or len(changed) < len(split) / 2:
        return None
    with np.errstate(all="ignore"):
        kept = np.corrcoef(split.samples["first_moments"][:, 0], split.samples["last_moments"][:, 0])[0, 1]
    if not kept > _SAME_SAMPLE:  # They are drawn anew, as the pairs of a siamese network are.
        return None
    return samples.finding(
        split,
        f"{len(changed):,} of the {len(split):,} samples of {_where(test)} differ from one evaluation to the next, so "
        "they get training's random augmentation.",
        "Give the held-out data a data set with a transform of its own. The parts of a random_split share one.",
        changed,
        basis=EXACT,
        evidence={"changed": len(changed), "samples": len(split)},
    )


def _does_as_well(samples: Samples, test: Evaluated) -> bool:
    accuracy = samples.training_accuracy
    if accuracy is not None and test.last.accuracy is not None:
        return test.last.accuracy >= accuracy - _HARMLESS_ACCURACY_GAP
    return test.last.loss is not None and test.last.loss <= _HARMLESS_LOSS_RATIO * samples.late_loss


def _where(test: Evaluated) -> str:
    return f"{test.split.name}{at_line(test.last.source)}"


def _by_channel(split: Split) -> tuple[Array, Array]:
    values = split.values.reshape(-1, split.values.shape[2]).astype(np.float64)
    return values.mean(0), values.std(0)


def _rescaled(samples: Samples, test: Evaluated, ratio: float) -> Finding | None:
    """Preparation scales or shifts all channels alike, or standardises each. Another domain shifts each its own way."""
    (our_means, our_stds), (means, stds) = _by_channel(samples.training), _by_channel(test.split)
    varies = our_stds > 0
    if not varies.any():
        return None
    with np.errstate(all="ignore"):
        scales, shifts = np.abs(np.log(stds / our_stds))[varies], ((means - our_means) / our_stds)[varies]
    # A few pictures may all be dark or plain, so each of training's own is a possible neighbour.
    own, theirs = (split.samples["first_moments"].astype(np.float64) for split in (samples.training, test.split))
    is_within = len(theirs) < _LEAST_SAMPLES and np.all((own.min(0) <= theirs.mean(0)) & (theirs.mean(0) <= own.max(0)))
    if is_within or not (
        np.median(scales) > np.log(ratio)
        or (abs(np.median(shifts)) > ratio - 1 and abs(np.sign(shifts).mean()) > _ALWAYS - _NEVER)
    ):
        return None
    channel = int(np.flatnonzero(varies)[np.argsort(scales + np.abs(shifts))[len(scales) // 2]])
    noun = "Channel" if test.split.info.input_kind == "pictures" else "Feature"
    return samples.finding(
        test.split,
        f"{noun} {channel} of {_where(test)} has a mean of {number(means[channel], 3)} and a standard deviation of "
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


def _reordered(samples: Samples, test: Evaluated) -> Finding | None:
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
    if is_picture and count <= 4:
        order = np.array([*reversed(range(min(count, 3))), *range(3, count)])
    else:
        order = np.where(misfits.diagonal() > _STANDARD_ERRORS**2, misfits.argmin(0), np.arange(count))
    moved = np.flatnonzero(order != np.arange(count))
    given, best = misfits[moved, moved].sum(), misfits[order[moved], moved].sum()
    if len(moved) < 2 or set(order[moved]) != set(moved) or given < max(_STANDARD_ERRORS**2, _BETTER_FIT * best):
        return None
    noun = "channel" if is_picture else "feature"
    pairs = [f"{noun} {place} is like training's {order[place]}" for place in moved.tolist()]
    return samples.finding(
        test.split,
        f"The {noun}s of {_where(test)} are in another order than in training{at_line(samples.training.info.source)}: "
        f"{listing(pairs, 3)}.",
        "Convert BGR to RGB exactly once on each path."
        if is_picture
        else "Select the columns by one list of names on both paths.",
        channels=moved.tolist(),
        basis=EXACT,
        evidence={"misfit": given, "reordered_misfit": best},
    )


def _fitted_anew(samples: Samples, test: Evaluated) -> Finding | None:
    """Only a scaler that was fitted to a split gives each of its features a mean of exactly 0 and a deviation of 1."""
    split, count = test.split, len(test.split)
    if "features" not in split.totals or len(split.totals["features"]) < 2 or count == len(samples.training):
        return None
    means, squares = split.totals["features"] / count, split.totals["squared_features"] / count
    is_standard = (np.abs(means) < _EXACTLY_ZERO) & (np.abs(squares - 1) < _EXACTLY + 1 / count)
    if is_standard.mean() <= 1 / 2:
        return None
    message = (
        f"The features of {_where(test)} have a mean of exactly 0 and a deviation of 1, so they were scaled by their "
        "own statistics."
    )
    return samples.finding(
        split, message, "Fit the scaler on the training data alone, and only transform the rest.", basis=EXACT
    )


def _resized(samples: Samples, test: Evaluated) -> Finding | None:
    ours, theirs = samples.training.info.shape, test.split.info.shape
    if (
        test.split.info.input_kind != "pictures"
        or not test.last.targets
        or len(ours) != len(theirs)
        or 1 / 2 < np.prod(theirs) / np.prod(ours) < 2
    ):
        return None
    message = (
        f"The pictures of {_where(test)} are {'×'.join(map(str, theirs))}, and training's are "
        f"{'×'.join(map(str, ours))}. The model does worse on them."
    )
    return samples.finding(test.split, message, "Resize both to the same scale.", basis=LIKELY)


# Texts.


def _shares(rows: list[Array]) -> Counter[int]:
    counts = Counter(token for row in rows for token in set(row.tolist()))
    return Counter({token: count / len(rows) for token, count in counts.items()})


def _other_tokens(samples: Samples, test: Evaluated) -> Finding | None:
    pad = samples.special.get("pad")
    ours, theirs = real_rows(samples.training, pad), real_rows(test.split, pad)
    if len(ours) < _LEAST_SAMPLES or not theirs:
        return None
    what = (
        _other_edges(samples, test, ours, theirs)
        or _other_template(samples, test, ours, theirs)
        or _other_vocabulary(samples, test)
    )
    if what is None or (test.last.targets and _does_as_well(samples, test)):
        return None
    advice = "Build and tokenise both with one function: the same tokenizer, template and add_special_tokens."
    return samples.finding(test.split, what, advice, basis=EXACT)


def _usual(rows: list[Array], position: int) -> int | None:
    (token, count), *_ = Counter(
        int(row[position]) if len(row) > abs(position + (position < 0)) else -1 for row in rows
    ).most_common(1)
    return token if count >= _ALWAYS * len(rows) and token >= 0 else None


def _other_edges(samples: Samples, test: Evaluated, ours: list[Array], theirs: list[Array]) -> str | None:
    special, is_prompt = (
        set(samples.special.values()),
        test.split.info.is_generated and test.split.info.architecture == "decoder",
    )
    last, eos = _usual(theirs, -1), samples.special.get("eos")
    if (
        is_prompt
        and last is not None
        and last in (eos, samples.special.get("sep"))
        and np.mean([last in row[1:-1] for row in ours]) < _NEVER
    ):
        return f"The prompts of {_where(test)} end with {samples.word(last)}, which in training only ever ends a text."
    for position, place in (
        (0, "first"),
        (1, "second"),
        *([] if is_prompt or samples.predicts_tokens else [(-1, "last")]),
    ):
        for rows, others, names in (
            (ours, theirs, ("training", _where(test))),
            (theirs, ours, (_where(test), "training")),
        ):
            token = _usual(rows, position)
            if (
                token in special
                and np.mean([len(row) > max(position, 0) and row[position] == token for row in others]) < _NEVER
            ):
                return (
                    f"The {place} token of each row is {samples.word(token or 0)} in {names[0]}, and not in {names[1]}."
                )
    return None


def _other_template(samples: Samples, test: Evaluated, ours: list[Array], theirs: list[Array]) -> str | None:
    if len(theirs) < _LEAST_ROWS:
        return None
    in_training, in_test = _shares(ours), _shares(theirs)
    if foreign := [token for token, share in in_test.items() if share >= _ALWAYS and in_training[token] < _NEVER / 2]:
        return (
            f"Every row of {_where(test)} has {listing([samples.word(token) for token in foreign], 4)}, which "
            "training's rows don't."
        )
    # A prompt rightly lacks what belongs to the answer.
    generated = _shares([example.arrays.get("generated", np.zeros(0, int)) for example in test.split.examples])
    answers = _shares([row[-max(len(row) // 4, 2) :] for row in ours]) if samples.predicts_tokens else Counter()
    is_prompted = samples.predicts_tokens and are_prompted(samples.training)
    trained = _shares([row["target"] for row in samples.training.labelled_rows])
    padding = (
        last if (last := _usual(ours, -1)) == _usual(ours, -2) else None
    )  # Without a tokenizer, it is still there.
    missing = [
        token
        for token, share in in_training.items()
        if share >= _ALWAYS and in_test[token] < _NEVER and token not in (samples.special.get("eos"), padding)
        if (trained[token] < _NEVER if is_prompted else generated[token] < _NEVER and answers[token] < 1 / 2)
    ]
    words = listing([samples.word(token) for token in missing], 4)
    return f"Every training row has {words}, which the rows of {_where(test)} lack." if missing else None


def _other_vocabulary(samples: Samples, test: Evaluated) -> str | None:
    ours, theirs = (
        split.totals.get("input_tokens", np.zeros(1)).astype(np.float64) for split in (samples.training, test.split)
    )
    if test.split.info.is_generated or not test.last.targets or not theirs.sum():
        return None
    ours, theirs = (np.pad(counts, (0, max(len(ours), len(theirs)) - len(counts))) for counts in (ours, theirs))
    expected = ours / ours.sum()
    variation = np.abs(expected - theirs / theirs.sum()).sum() / 2
    by_sampling = np.minimum(np.sqrt(expected / theirs.sum() + expected / ours.sum()) * 0.4, expected).sum()
    renumbered = np.abs(np.sort(expected) - np.sort(theirs) / theirs.sum()).sum() / 2
    if 2 * max(renumbered, by_sampling) < variation and samples.does_far_worse(test):
        return (
            f"The tokens of {_where(test)} are as frequent as training's, but under other ids, so its vocabulary is "
            "numbered differently."
        )
    if variation - by_sampling < _OTHER_VOCABULARY:
        return None
    return (
        f"{variation:.0%} of the token ids of {_where(test)} would have to change for them to be as frequent as in "
        "training."
    )
