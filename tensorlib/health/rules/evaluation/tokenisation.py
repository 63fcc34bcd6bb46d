"""Measures the share of a later pass's rows or tokens that are built otherwise than training's texts."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, permutations

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.text import listing
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, share_of
from tensorlib.health.rules.data.text_rows import are_prompted
from tensorlib.health.samples import Evaluated, Samples, real_rows

_LEAST_TRAINING_ROWS, _LEAST_ROWS = 16, 4
_ALWAYS, _NEVER = 0.9, 0.1
_OTHER_VOCABULARY = 0.45  # The total variation between two splits' tokens, beyond that of sampling.
_HALF_MEAN_DEVIATION = 0.4  # Half of a Gaussian's mean absolute deviation, in standard deviations.

_Differences = Iterator[tuple[float, str]]  # Each is a share, and a message.


def differences(samples: Samples, test: Evaluated) -> Iterator[Measurement]:
    # A script's own decoding calls a part of its model, which reads other tokens than the whole does.
    is_comparable = test.split.info.architecture or test.split.info.class_count == samples.training.info.class_count
    ours, theirs = (real_rows(split, samples.special.get("pad")) for split in (samples.training, test.split))
    # Masking is training's own task, and no later pass has it.
    if not (is_comparable and theirs) or samples.is_masked_language_model or len(ours) < _LEAST_TRAINING_ROWS:
        return
    advice = "Build and tokenise both with one function: the same tokenizer, template and add_special_tokens."
    for share, message in chain(
        _in_the_edges(samples, test, ours, theirs),
        _in_the_template(samples, test, ours, theirs),
        _in_the_vocabulary(samples, test),
    ):
        yield Measurement(share, samples.finding(test.split, message, advice, basis=EXACT))


def _shares(rows: list[Array]) -> Counter[int]:
    counts = Counter(token for row in rows for token in set(row.tolist()))
    return Counter({token: count / len(rows) for token, count in counts.items()})


def _shares_at(rows: list[Array], position: int) -> Counter[int]:
    return _shares([row[position:][:1] if len(row) >= -position else row[:0] for row in rows])


def _usual(rows: list[Array], position: int) -> int | None:
    return next((token for token, share in _shares_at(rows, position).items() if share >= _ALWAYS), None)


def _in_the_edges(samples: Samples, test: Evaluated, ours: list[Array], theirs: list[Array]) -> _Differences:
    is_prompt = test.split.info.is_generated and test.split.info.architecture == "decoder"
    last, ends = _usual(theirs, -1), (samples.special.get("eos"), samples.special.get("sep"))
    if is_prompt and last is not None and last in ends and share_of(last in row[1:-1] for row in ours) < _NEVER:
        message = f"The prompts of {test.where} end with {samples.word(last)}, which in training only ever ends a text."
        yield _shares_at(theirs, -1)[last], message
    places = {0: "first", 1: "second"} | ({} if is_prompt or samples.predicts_tokens else {-1: "last"})
    for position, place in places.items():
        for (name, rows), (other_name, others) in permutations([("training", ours), (test.where, theirs)]):
            token, elsewhere = _usual(rows, position), _shares_at(others, position)
            if token is not None and token in samples.special.values() and elsewhere[token] < _NEVER:
                message = f"The {place} token of each row is {samples.word(token)} in {name}, and not in {other_name}."
                yield _shares_at(rows, position)[token] - elsewhere[token], message


def _in_the_template(samples: Samples, test: Evaluated, ours: list[Array], theirs: list[Array]) -> _Differences:
    if len(theirs) < _LEAST_ROWS:
        return
    in_training, in_test = _shares(ours), _shares(theirs)
    if foreign := [token for token, share in in_test.items() if share >= _ALWAYS and in_training[token] < _NEVER / 2]:
        words = listing([samples.word(token) for token in foreign], 4)
        share = in_test[foreign[0]] - in_training[foreign[0]]
        yield share, f"Every row of {test.where} has {words}, which training's rows don't."
    # A prompt rightly lacks what belongs to the answer.
    generated = _shares([example.arrays.get("generated", np.zeros(0, int)) for example in test.split.examples])
    answers = _shares([row[-max(len(row) // 4, 2) :] for row in ours]) if samples.predicts_tokens else Counter()
    is_prompted = samples.predicts_tokens and are_prompted(samples.training)
    trained = _shares([row["target"] for row in samples.training.labelled_rows])
    # Without a tokenizer, the rows still have their padding.
    padding = last if (last := _usual(ours, -1)) == _usual(ours, -2) else None
    if missing := [
        token
        for token, share in in_training.items()
        if share >= _ALWAYS and in_test[token] < _NEVER and token not in (samples.special.get("eos"), padding)
        if (trained[token] < _NEVER if is_prompted else generated[token] < _NEVER and answers[token] < 1 / 2)
    ]:
        words = listing([samples.word(token) for token in missing], 4)
        share = in_training[missing[0]] - in_test[missing[0]]
        yield share, f"Every training row has {words}, which the rows of {test.where} lack."


def _in_the_vocabulary(samples: Samples, test: Evaluated) -> _Differences:
    ours, theirs = (
        split.totals.get("input_tokens", np.zeros(1)).astype(np.float64) for split in (samples.training, test.split)
    )
    if test.split.info.is_generated or not test.last.targets or not theirs.sum():
        return
    ours, theirs = (np.pad(counts, (0, max(len(ours), len(theirs)) - len(counts))) for counts in (ours, theirs))
    expected = ours / ours.sum()
    variation = np.abs(expected - theirs / theirs.sum()).sum() / 2
    errors = np.sqrt(expected / theirs.sum() + expected / ours.sum())
    by_sampling = np.minimum(_HALF_MEAN_DEVIATION * errors, expected).sum()
    renumbered = np.abs(np.sort(expected) - np.sort(theirs) / theirs.sum()).sum() / 2
    if 2 * max(renumbered, by_sampling) < variation and samples.does_far_worse(test):
        message = (
            f"The tokens of {test.where} are as frequent as training's, but under other ids, so its vocabulary is "
            "numbered differently."
        )
        yield variation, message
    elif variation - by_sampling >= _OTHER_VOCABULARY:
        message = (
            f"{variation:.0%} of the token ids of {test.where} would have to change for them to be as frequent as in "
            "training."
        )
        yield variation, message
