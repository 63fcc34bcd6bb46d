"""Detects tokens that are scored with the right answer in sight."""

import numpy as np

from tensorlib.core.text import at_line
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.samples import Samples

_LEAST_TOKENS = 3  # An answer's first token is predicted without help.
_MOSTLY_VISIBLE = 0.5  # BERT's recipe leaves a tenth of its targets as they are.


def teacher_forced(samples: Samples) -> Measurement | None:
    """A loss or a token accuracy is rightly teacher-forced. A text stands for what the model would write."""
    # Where one line has the loss and generates too, the texts that are read are the generated ones.
    generating = {test.last.source for test in samples.evaluated if test.last.is_generation}
    tests = [test for test in samples.evaluated if test.last.is_read_as_text and test.last.source not in generating]
    test = next((test for test in tests if test.last.targets >= _LEAST_TOKENS * test.last.samples > 0), None)
    if test is None or not samples.has_training or not samples.writes_text:
        return None
    finding = samples.finding(
        test.split,
        f"The texts that are read from the pass{at_line(test.last.source)} are teacher-forced: each token is "
        "predicted from the right answer's earlier ones, so a score of them is better than the model is.",
        "Score what generate writes. With Seq2SeqTrainer, set predict_with_generate=True.",
        severity="note" if any(other.last.is_generation for other in samples.evaluated) else "warning",
        basis=EXACT,
    )
    return Measurement(1 - test.last.samples / test.last.targets, finding)


def unmasked_targets(samples: Samples) -> Measurement | None:
    """A masked language model hides some tokens behind one mask token, and must be scored on those alone."""
    if not samples.has_training or samples.training.info.input_kind != "tokens" or not samples.is_masked_language_model:
        return None
    rows = samples.training.labelled_rows
    pairs = [
        np.stack([row["input"], row["target"]])[:, row["target"] >= 0]
        for row in rows
        if row["input"].shape == row["target"].shape
    ]
    given, wanted = np.concatenate([np.zeros((2, 0), int), *pairs], 1)
    hidden = given[given != wanted]
    if not len(hidden) or np.bincount(hidden).max() < len(hidden) / 2 or np.mean(given == wanted) < _MOSTLY_VISIBLE:
        return None
    finding = samples.finding(
        samples.training,
        f"{np.mean(given == wanted):.0%} of the targets aren't masked, so the loss mostly rewards copying.",
        "Set the labels of the tokens that aren't masked to -100.",
        basis=EXACT,
    )
    return Measurement(float(np.mean(given == wanted)), finding)
