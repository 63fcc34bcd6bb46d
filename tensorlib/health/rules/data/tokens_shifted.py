"""Detects labels that are out of step with their text."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.text import at_line, listing
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, first_fault, share_of
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.data.text_rows import LEAST_ROWS, MOST_ROWS
from tensorlib.health.samples import Samples
from tensorlib.health.tensor_statistics import MissingData


@rule(
    "label-shift",
    RuleKind.CAUSE,
    "the labels are out of step with the text",
    signal="shifted_share",
    proof=proofs.Shown("samples"),
)
def label_shift(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the rows whose targets don't begin or lie where their input has them.

    Each position is trained on the token after next, the token after the prompt is never trained, a decoder starts from
    another token in generation, or a tagger's start token has the first word's tag. It needs a recording.
    """
    samples = evidence.samples
    if faults := first_fault(_decoder_starts_otherwise(samples)):
        yield from faults
    elif samples.texts.info.target_kind != "tokens":
        raise MissingData("a target for each token")
    elif samples.target_offset == 2:
        yield _shifted_twice(samples)
    else:
        yield from first_fault(_answers_start_late(samples) if samples.target_offset else _tags_start_early(samples))


def _decoder_starts_otherwise(samples: Samples) -> Iterator[Measurement]:
    trained = {token for _, batch in samples.evidence.batches for token in batch.decoder_starts}
    for test in (test for test in samples.evaluated if test.last.is_generation and trained):
        starts = [int(token) for example in test.split.examples for token in example.arrays["generated"][:1]]
        if len(set(starts)) == 1:
            finding = samples.finding(
                samples.training,
                f"Generation{at_line(test.last.source)} starts the decoder with {samples.word(starts[0])}, and "
                "training's decoder inputs start with "
                f"{listing([samples.word(token) for token in sorted(trained)], 2)}.",
                "Pass only labels, so that the model makes the decoder's inputs, or generate from training's start.",
                basis=EXACT,
            )
            yield Measurement(share_of(start not in trained for start in starts), finding)


def _shifted_twice(samples: Samples) -> Measurement:
    offsets = (review.target_offset([(row["input"], row["target"])]) for row in samples.texts.labelled_rows)
    finding = samples.finding(
        samples.texts,
        "Each position is trained to predict the token after next, where generation needs the next one.",
        "The model shifts its labels itself, so pass labels equal to input_ids.",
        basis=EXACT,
        evidence={"shift": 2},
    )
    return Measurement(share_of(offset == 2 for offset in offsets), finding)


def _tags_start_early(samples: Samples) -> Iterator[Measurement]:
    """The start token is the same in every row, so a tag that varies there is the first word's."""
    rows = samples.texts.labelled_rows
    starts, tags = {int(row["input"][0]) for row in rows}, Counter(int(row["target"][0]) for row in rows)
    has_a_start_token = len(starts) == 1 and starts.issubset(samples.special.values())
    if samples.texts.info.architecture != "encoder" or len(rows) < LEAST_ROWS or not has_a_start_token:
        return
    if max(tags.values()) <= MOST_ROWS * len(rows):
        finding = samples.finding(
            samples.texts,
            f"The start token {samples.word(starts.pop())} has {len(tags)} different tags, so the tags are those of "
            "the words, and out of step with the tokens.",
            "Align them by the tokenizer's word_ids, with -100 for special tokens.",
        )
        yield Measurement(share_of(tag >= 0 for tag in tags.elements()), finding, 1)


def _answers_start_late(samples: Samples) -> Iterator[Measurement]:
    """The token that ends a prompt is the same in every row, and its position must be the first that is trained."""
    starts = [(row["input"], int((row["target"] >= 0).argmax())) for row in samples.texts.labelled_rows]
    pairs = np.array([tokens[first - 1 : first + 1] for tokens, first in starts if first > 1]).reshape(-1, 2)
    if len(pairs) < LEAST_ROWS or np.ptp(pairs[:, 0]) or not np.ptp(pairs[:, 1]):
        return
    marker = int(pairs[0, 0])
    for test in samples.evaluated:
        if test.last.is_generation and np.mean(test.split.samples["last_token"] == marker) > MOST_ROWS:
            finding = samples.finding(
                samples.texts,
                f"The prompts{at_line(test.last.source)} end with {samples.word(marker)}, and the token after that is "
                "never trained: the labels of each answer begin one token late.",
                "Measure the prompt's length without an end token, so that the mask stops where the answer begins.",
                basis=EXACT,
            )
            yield Measurement(len(pairs) / len(starts), finding, MOST_ROWS)
