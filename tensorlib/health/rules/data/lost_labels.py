"""Finds labels that the loss ignores, or that no prediction can meet."""

import math

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import at_line, number, plural
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import MORE_THAN_HALF, Measurement
from tensorlib.health.rule import warning
from tensorlib.health.rules.data.text_rows import LEAST_ROWS, MOST_ROWS
from tensorlib.health.samples import Samples, real_rows

_FIRST_AUDITS, _MASKED_LOSS, _USUAL_LOSS = 3, 200, 20
_MOST_BATCHES = MORE_THAN_HALF
_IGNORE_INDEX = -100  # This is the default of `nn.CrossEntropyLoss`.


def _all_ignored(evidence: Evidence) -> Measurement | None:
    empty = [(step, target.ignored) for step, target in evidence.targets if target.ignored and not target.count]
    saved = [
        tensor
        for tensor, summary in evidence.statistics.items()
        if tensor.role is Role.TARGET and summary.max == summary.min == _IGNORE_INDEX
    ]
    at_first_nan = [
        (tensor.step, evidence[tensor].count) for tensor in saved if tensor.step == evidence.non_finite.first_step
    ]
    if not (at_first_nan or empty):
        return None
    if len(evidence.samples.cut_before_labels) >= LEAST_ROWS:  # The rule on truncation names the reason.
        return None
    step, count = (at_first_nan or empty)[0]
    share = 1 if at_first_nan else len(empty) / len(evidence.targets)
    finding = warning(
        saved[0].name if saved else "target",
        step,
        f"All {plural(count, 'label')} of the batch at step {step:,} equal ignore_index, so its loss is zero or NaN.",
        "Check how labels are masked: the ignore_index, the padding, and whether truncation leaves any of the answer.",
        # Random masking leaves a small batch without a label now and then.
        "warning" if share >= _MOST_BATCHES else "note",
        basis=EXACT,
        evidence={"ignored": count},
    )
    return Measurement(share, finding)


def _all_masked(evidence: Evidence) -> Measurement | None:
    """A script that masks each target's loss itself divides by the sum of that mask."""
    step, culprit = next(iter(evidence.training.noted(lambda facts: facts.culprit)), (0, None))
    if culprit is None or (culprit.operation, culprit.direction, culprit.module) != ("div", "forward", None):
        return None
    is_by_zero = bool(culprit.operands) and all(operand.max == 0 and not operand.shape for operand in culprit.operands)
    if not is_by_zero or not evidence.training.weighs_each_target:
        return None
    finding = warning(
        "loss",
        step,
        f"The targets' losses at step {step:,} are divided by a count of 0{at_line(culprit.source)}, so the mask "
        "leaves no label in the batch.",
        "Check how the mask is made: whether the marker of an answer is found, and whether truncation leaves any of "
        "it.",
        basis=EXACT,
        source=culprit.source,
    )
    return Measurement(1, finding)


def _beyond_ctc(evidence: Evidence) -> Measurement | None:
    noted = [(step, batch, batch.transcripts) for step, batch in evidence.batches if batch.transcripts]
    count, with_blank, too_long = (
        sum(getattr(transcripts, name) for _, _, transcripts in noted) for name in ("count", "with_blank", "too_long")
    )
    if not (with_blank or too_long):
        return None
    step, batch, first = noted[0]
    what, advice = (
        (
            f"hold the label {first.blank}, which the CTC loss takes for its blank",
            "Keep that index for the blank alone.",
        )
        if with_blank >= too_long
        else ("need more frames than their inputs have", "Downsample less, and give CTC the output's lengths.")
    )
    message = f"{max(with_blank, too_long):,} of the {plural(count, 'transcript')} looked at {what}."
    finding = warning("loss", step, message, advice, basis=EXACT, source=batch.source)
    # One that is too long spoils every later batch, unless the loss is told to drop it.
    return Measurement(1 if too_long and evidence.non_finite.is_lasting else max(with_blank, too_long) / count, finding)


def _out_of_reach(evidence: Evidence) -> Measurement | None:
    """No weights give a class such a loss at the first steps. Its logit has been filled with a mask's value."""
    early = [(step, batch, batch.target) for step, batch in evidence.batches[:_FIRST_AUDITS] if batch.target]
    masked = [found for found in early if found[2].kind == "classes" and _MASKED_LOSS < found[2].loss < math.inf]
    loss_of = evidence.samples.training.scored_visits["loss"] if evidence.samples.has_training else np.zeros(0)
    # Weights that are merely too large soon shrink, while a mask stays.
    stays = any(target.loss > _MASKED_LOSS for _, target in evidence.targets[-_FIRST_AUDITS + 1 :])
    if not (masked and stays) or not loss_of.size or np.median(loss_of) > _USUAL_LOSS:
        return None
    step, batch, target = masked[0]
    finding = warning(
        "loss",
        step,
        f"The loss at step {step:,} is {number(target.loss, 3)}, while the typical sample's is "
        f"{number(float(np.median(loss_of)), 3)}: some targets lie at logits that are masked out.",
        "Leave the mask open wherever a label can point, or set those labels to ignore_index.",
        source=batch.source,
        evidence={"loss": target.loss},
    )
    return Measurement(len(masked) / len(early), finding)


def _class_is_ignored(evidence: Evidence) -> Measurement | None:
    noted = [(step, batch) for step, batch in evidence.batches if batch.ignored_class is not None]
    if not noted:
        return None
    step, batch = noted[0]
    message = (
        f"The loss's ignore_index is {batch.ignored_class}, which is one of the classes, so that class is never learnt."
    )
    advice = "Give this loss an ignore_index that no class has, such as the default of -100."
    finding = warning("loss", step, message, advice, basis=EXACT, source=batch.source)
    return Measurement(len(noted) / len(evidence.batches), finding, _MOST_BATCHES)


def _writes_with_a_decoder(samples: Samples) -> bool:
    return samples.has_training and samples.training.info.architecture == "decoder" and samples.writes_text


def _prompts_alone(evidence: Evidence) -> Measurement | None:
    """A mask that is the wrong way round trains the start of each row, and leaves the rest of its text out."""
    if not _writes_with_a_decoder(samples := evidence.samples):
        return None
    texts = samples.training
    rows = [example for example in texts.examples if (example.arrays.get("target", np.zeros(0)) >= 0).any()]
    starts_at_once = [example.arrays["target"][0] >= 0 for example in rows]
    # What is left out of a healthy row is its padding, and perhaps its end token.
    is_text = [
        len(set(row["input"][1:][row["target"][: len(row["input"]) - 1] < 0])) > 2
        for row in (example.arrays for example in rows)
        if len(row["target"]) >= len(row["input"]) - 1
    ]
    if len(is_text) < LEAST_ROWS:
        return None
    if any(np.any(np.diff((example.arrays["target"] >= 0).astype(int)) > 0) for example in rows):
        return None
    finding = samples.finding(
        texts,
        f"Each row is trained on its first {np.median(texts.samples['targets']):.0f} tokens or so, of "
        f"{np.median(texts.samples['length']):.0f}, and the labels of the rest of its text are ignored.",
        "Mask the prompt, and keep the answer's labels. The labels must be those of the whole row, in step with it.",
        basis=EXACT,
    )
    return Measurement(float(min(np.mean(starts_at_once), np.mean(is_text))), finding, MOST_ROWS)


def _whole_rows_ignored(evidence: Evidence) -> Measurement | None:
    """Rows that were cut before their labels are left to the rule on truncation."""
    if not _writes_with_a_decoder(samples := evidence.samples):
        return None
    texts = samples.training
    rows = np.setdiff1d(review.rows_without_targets(texts), samples.cut_before_labels)
    rows = rows[texts.samples["length"][rows] > 1]
    if len(rows) < LEAST_ROWS:
        return None
    cut_rows = np.intersect1d(rows, review.cut_rows(texts))
    cut = f"only {len(cut_rows):,} of them were" if len(cut_rows) else "they weren't"
    finding = samples.finding(
        texts,
        f"{len(rows):,} of {plural(len(texts), 'row')} have all their labels ignored, though {cut} cut short.",
        "Check how the answer is found in each row. A marker or a length that doesn't match often masks all of it.",
        rows,
        basis=EXACT,
        evidence={"without_labels": len(rows)},
    )
    return Measurement(len(rows) / len(texts), finding)


def _without_answers(evidence: Evidence) -> Measurement | None:
    """The token that ends every prompt at generation must be followed by an answer in training."""
    samples = evidence.samples
    prompted = (
        test for test in samples.evaluated if test.last.is_generation and test.split.info.architecture == "decoder"
    )
    if (test := next(prompted, None)) is None or not samples.has_training or not samples.writes_text:
        return None
    markers, special = np.unique(test.split.samples["last_token"]), set(samples.special.values())
    rows = [[token for token in row.tolist() if token not in special] for row in real_rows(samples.training, None)]
    ends_there = [row[-1:] == [markers[0]] and markers[0] not in row[:-1] for row in rows]
    if len(markers) > 1 or len(rows) < LEAST_ROWS:
        return None
    finding = samples.finding(
        samples.training,
        f"The prompts{at_line(test.last.source)} end with {samples.word(int(markers[0]))}, and so do training's rows: "
        "they have no answer after it.",
        "Check the function that formats each sample, and the fields that it is given.",
        basis=EXACT,
    )
    return Measurement(float(np.mean(ends_there)), finding, MOST_ROWS)


MEASURES = (
    _all_ignored,
    _all_masked,
    _beyond_ctc,
    _out_of_reach,
    _class_is_ignored,
    _prompts_alone,
    _whole_rows_ignored,
    _without_answers,
)
