"""Detects targets that there is nothing to learn from."""

import math
from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.data import Array, is_integer
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import evenly_spaced
from tensorlib.core.text import number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.loss_curve import STANDARD_ERRORS
from tensorlib.health.rule import RuleKind, at_line, rule, warning
from tensorlib.health.rules.data.boxes import faulty_boxes
from tensorlib.health.rules.data.pairing import mispaired
from tensorlib.health.rules.data.scanned import labels_out_of_range
from tensorlib.health.rules.data.text_rows import LEAST_ROWS, MOST_ROWS
from tensorlib.health.samples import Samples, real_rows
from tensorlib.health.saved_batches import is_readable, values_of
from tensorlib.health.tensor_statistics import LEAST_SAVES, MissingData

_LEAST_SAMPLES, _MOST_SAMPLES, _MOST_BATCHES = 64, 1024, 16
_NEAR_CHANCE = 0.95
_LEAST_MATCHES = 2  # Where chance gives fewer, related labels may give none either.
_MANY_ROWS = 0.1
_FIRST_AUDITS, _MASKED_LOSS, _USUAL_LOSS = 3, 200, 20
TARGETS = "targets, and the loss that they give"
_IGNORE_INDEX = -100  # This is the default of `nn.CrossEntropyLoss`.


@rule(
    "bad-labels",
    RuleKind.CAUSE,
    "the labels are faulty",
    proof=proofs.Shown("samples", proofs.by("histogram")),
)
def bad_labels(evidence: Evidence) -> Iterator[Finding]:
    """Measure whether the targets carry information: they vary, are in range, and follow the inputs.

    Labels are all ignored, all alike or out of range; a class is the `ignore_index`; only prompts are trained, or rows
    have no answer or label; a transcript holds CTC's blank or outnumbers its frames; files are paired in two orders; a
    mask or points don't move with their picture; boxes are inverted, outside or in other units; or the model does no
    better than chance, and similar inputs share a label no more often than chance. It needs saved inputs, targets and
    loss.
    """
    if (of_boxes := faulty_boxes(evidence)) is not None:
        yield from of_boxes
        return
    targets = evidence.targets
    name = next((series[0].name for series in evidence.series(Role.TARGET)), "target")
    exact = (
        labels_out_of_range(evidence)
        or _all_ignored(evidence)
        or _all_masked(evidence)
        or _beyond_ctc(evidence)
        or _out_of_reach(evidence)
        or _class_is_ignored(evidence)
        or _prompts_alone(evidence.samples)
        or _whole_rows_ignored(evidence.samples)
    )
    if finding := exact or _without_answers(evidence.samples) or mispaired(evidence.samples):
        yield finding
        return
    if not targets:
        raise MissingData(TARGETS)
    step, first = targets[0]
    if (
        evidence.training.is_adversarial
        or evidence.training.is_weighted_by_rewards
        or any(batch.terms > 1 for _, batch in evidence.batches)
    ):
        return
    low, high = min(target.min for _, target in targets), max(target.max for _, target in targets)
    means = {labels.mean for _, labels in evidence.label_statistics}
    count = sum(target.count for _, target in targets)
    if (
        low == high
        and len(means) <= 1
        and count >= _LEAST_SAMPLES
        and len(targets) >= LEAST_SAVES
        and (first.kind in ("classes", "binary") or low == 0)
    ):
        message = (
            f"Every target is {number(low)}, in all {count:,} that were looked at. The loss falls, and nothing is "
            "learnt."
        )
        advice = (
            "Check how the labels are made: a cast that rounds them down, a wrong column, or a comparison that is "
            "never true."
        )
        yield warning(name, step, message, advice, basis=EXACT, evidence={"target": low, "targets": count})
    elif first.kind == "binary" and (low < 0 or high > 1):
        message = f"The targets run from {number(low)} to {number(high)}, and a binary cross-entropy wants 0 to 1."
        yield warning(name, step, message, "Map them to 0 and 1.", basis=EXACT, evidence={"min": low, "max": high})
    elif finding := _unrelated_to_the_inputs(evidence, name):
        yield finding


def _unrelated_to_the_inputs(evidence: Evidence, name: str) -> Finding | None:
    """Similar inputs have similar labels, unless the two were shuffled apart."""
    loss, held_out = evidence.loss, evidence.evaluation_loss
    if not (loss and loss.chance) or evidence.learning.is_inert:
        return None
    # A model can memorise wrong labels, and is then no better than chance on others.
    is_memorised = (
        held_out is not None and len(held_out.values) > 2 and held_out.values.min() > _NEAR_CHANCE * loss.chance
    )
    samples = _labelled_samples(evidence) if evidence.learning.has_stalled or is_memorised else None
    if samples is None:
        return None
    step, inputs, labels = samples
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + np.finfo(np.float32).tiny)
    squares = np.sum(inputs**2, 1)
    distances = squares[:, None] + squares - 2 * inputs @ inputs.T
    np.fill_diagonal(distances, np.inf)
    agreement, chance = np.mean(labels[distances.argmin(1)] == labels), np.mean(labels[:, None] == labels)
    if chance * len(labels) < _LEAST_MATCHES or agreement > chance + STANDARD_ERRORS * math.sqrt(
        chance * (1 - chance) / len(labels)
    ):
        return None
    return warning(
        name,
        step,
        f"The labels seem unrelated to the inputs. Of {len(labels):,} samples, {agreement:.0%} have the label of "
        f"the most similar other one, where chance gives {chance:.0%}, and the model does no better than chance.",
        "Look at a few samples beside their labels. Check that both are shuffled, sorted and split together.",
        evidence={"neighbour_agreement": float(agreement), "chance_agreement": float(chance), "samples": len(labels)},
    )


def _labelled_samples(evidence: Evidence) -> tuple[int | None, Array, Array] | None:
    """Return the first step, distinct inputs of shape (samples, features), and their labels of shape (samples,)."""
    table = evidence.samples.training if evidence.samples.has_training else None
    # The table has far more samples than the saves do, but only a few values of a picture.
    if (
        table
        and table.info.target_kind == "class"
        and len(table.random.get("labels", ())) == len(table.values) >= _LEAST_SAMPLES
    ):
        inputs, first = np.unique(table.values[:, 0].astype(np.float64), axis=0, return_index=True)
        if len(inputs) >= _LEAST_SAMPLES and np.isfinite(inputs).all():
            return int(table.samples["first_step"].min()), inputs, table.random["labels"][first]
    targets = {tensor.step: tensor for series in evidence.series(Role.TARGET)[:1] for tensor in series}
    pairs = [
        (tensor, target)
        for series in evidence.series(Role.INPUT)[:1]
        for tensor in evenly_spaced(series, _MOST_BATCHES)
        if (target := targets.get(tensor.step)) and is_readable(tensor) and is_readable(target)
        if tensor.shape[1:] == series[0].shape[1:]
        and target.data.size == tensor.shape[0]
        and not is_integer(tensor.dtype)
    ]
    if not pairs:
        return None
    inputs = np.concatenate([values_of(tensor).reshape(tensor.shape[0], -1) for tensor, _ in pairs])[:_MOST_SAMPLES]
    labels = np.concatenate([values_of(target).ravel() for _, target in pairs])
    inputs, first = np.unique(inputs, axis=0, return_index=True)
    is_enough = len(inputs) >= _LEAST_SAMPLES and np.isfinite(inputs).all() and np.all(labels % 1 == 0)
    return (pairs[0][0].step, inputs, labels[first]) if is_enough else None


def _all_ignored(evidence: Evidence) -> Finding | None:
    empty = [(step, target.ignored) for step, target in evidence.targets if target.ignored and not target.count]
    saved = [
        tensor
        for tensor, summary in evidence.statistics.items()
        if tensor.role is Role.TARGET and summary.max == summary.min == _IGNORE_INDEX
    ]
    at_first_nan = [
        (tensor.step, evidence[tensor].count) for tensor in saved if tensor.step == evidence.non_finite.first_step
    ]
    if not at_first_nan and len(empty) <= len(evidence.targets) / 2:
        return None
    if len(evidence.samples.cut_before_labels) >= LEAST_ROWS:  # The rule on truncation names the reason.
        return None
    step, count = (at_first_nan or empty)[0]
    return warning(
        saved[0].name if saved else "target",
        step,
        f"All {plural(count, 'label')} of the batch at step {step:,} equal ignore_index, so its loss is zero or NaN.",
        "Check how labels are masked: the ignore_index, the padding, and whether truncation leaves any of the answer.",
        basis=EXACT,
        evidence={"ignored": count},
    )


def _all_masked(evidence: Evidence) -> Finding | None:
    """A script that masks each target's loss itself divides by the sum of that mask."""
    step, culprit = next(iter(evidence.training.noted(lambda facts: facts.culprit)), (0, None))
    if culprit is None or (culprit.operation, culprit.direction, culprit.module) != ("div", "forward", None):
        return None
    is_by_zero = bool(culprit.operands) and all(operand.max == 0 and not operand.shape for operand in culprit.operands)
    if not is_by_zero or not evidence.training.weighs_each_target:
        return None
    return warning(
        "loss",
        step,
        f"The targets' losses at step {step:,} are divided by a count of 0{at_line(culprit.source)}, so the mask "
        "leaves no label in the batch.",
        "Check how the mask is made: whether the marker of an answer is found, and whether truncation leaves any of "
        "it.",
        basis=EXACT,
        source=culprit.source,
    )


def _beyond_ctc(evidence: Evidence) -> Finding | None:
    noted = [(step, batch, batch.transcripts) for step, batch in evidence.batches if batch.transcripts]
    count, with_blank, too_long = (
        sum(getattr(transcripts, name) for _, _, transcripts in noted) for name in ("count", "with_blank", "too_long")
    )
    # One that is too long makes the loss infinite, unless the loss is told to drop it.
    if max(with_blank, too_long) <= _MANY_ROWS * count and not (too_long and evidence.non_finite.is_lasting):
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
    return warning("loss", step, message, advice, basis=EXACT, source=batch.source)


def _out_of_reach(evidence: Evidence) -> Finding | None:
    """No weights give a class such a loss at the first steps. Its logit has been filled with a mask's value."""
    early = [(step, batch, batch.target) for step, batch in evidence.batches[:_FIRST_AUDITS] if batch.target]
    masked = [found for found in early if found[2].kind == "classes" and _MASKED_LOSS < found[2].loss < math.inf]
    loss_of = evidence.samples.training.scored_visits["loss"] if evidence.samples.has_training else np.zeros(0)
    # Weights that are merely too large soon shrink, while a mask stays.
    stays = any(target.loss > _MASKED_LOSS for _, target in evidence.targets[-_FIRST_AUDITS + 1 :])
    if not (masked and stays) or not loss_of.size or np.median(loss_of) > _USUAL_LOSS:
        return None
    step, batch, target = masked[0]
    return warning(
        "loss",
        step,
        f"The loss at step {step:,} is {number(target.loss, 3)}, while the typical sample's is "
        f"{number(float(np.median(loss_of)), 3)}: some targets lie at logits that are masked out.",
        "Leave the mask open wherever a label can point, or set those labels to ignore_index.",
        source=batch.source,
        evidence={"loss": target.loss},
    )


def _class_is_ignored(evidence: Evidence) -> Finding | None:
    noted = [(step, batch) for step, batch in evidence.batches if batch.ignored_class is not None]
    if len(noted) <= len(evidence.batches) / 2:
        return None
    step, batch = noted[0]
    message = (
        f"The loss's ignore_index is {batch.ignored_class}, which is one of the classes, so that class is never learnt."
    )
    advice = "Give this loss an ignore_index that no class has, such as the default of -100."
    return warning("loss", step, message, advice, basis=EXACT, source=batch.source)


def _prompts_alone(samples: Samples) -> Finding | None:
    """A mask that is the wrong way round trains the start of each row, and leaves the rest of its text out."""
    if not samples.has_training or samples.training.info.architecture != "decoder" or not samples.writes_text:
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
    if len(is_text) < LEAST_ROWS or min(np.mean(starts_at_once), np.mean(is_text)) < MOST_ROWS:
        return None
    if any(np.any(np.diff((example.arrays["target"] >= 0).astype(int)) > 0) for example in rows):
        return None
    return samples.finding(
        texts,
        f"Each row is trained on its first {np.median(texts.samples['targets']):.0f} tokens or so, of "
        f"{np.median(texts.samples['length']):.0f}, and the labels of the rest of its text are ignored.",
        "Mask the prompt, and keep the answer's labels. The labels must be those of the whole row, in step with it.",
        basis=EXACT,
    )


def _whole_rows_ignored(samples: Samples) -> Finding | None:
    """Rows that were cut before their labels are left to the rule on truncation."""
    if not samples.has_training or samples.training.info.architecture != "decoder" or not samples.writes_text:
        return None
    texts = samples.training
    rows = np.setdiff1d(review.rows_without_targets(texts), samples.cut_before_labels)
    rows = rows[texts.samples["length"][rows] > 1]
    if len(rows) < max(LEAST_ROWS, _MANY_ROWS * len(texts)):
        return None
    cut_rows = np.intersect1d(rows, review.cut_rows(texts))
    cut = f"only {len(cut_rows):,} of them were" if len(cut_rows) else "they weren't"
    return samples.finding(
        texts,
        f"{len(rows):,} of {plural(len(texts), 'row')} have all their labels ignored, though {cut} cut short.",
        "Check how the answer is found in each row. A marker or a length that doesn't match often masks all of it.",
        rows,
        basis=EXACT,
        evidence={"without_labels": len(rows)},
    )


def _without_answers(samples: Samples) -> Finding | None:
    """The token that ends every prompt at generation must be followed by an answer in training."""
    prompted = (
        test for test in samples.evaluated if test.last.is_generation and test.split.info.architecture == "decoder"
    )
    if (test := next(prompted, None)) is None or not samples.has_training or not samples.writes_text:
        return None
    markers, special = np.unique(test.split.samples["last_token"]), set(samples.special.values())
    rows = [[token for token in row.tolist() if token not in special] for row in real_rows(samples.training, None)]
    ends_there = [row[-1:] == [markers[0]] and markers[0] not in row[:-1] for row in rows]
    if len(markers) > 1 or len(rows) < LEAST_ROWS or np.mean(ends_there) < MOST_ROWS:
        return None
    return samples.finding(
        samples.training,
        f"The prompts{at_line(test.last.source)} end with {samples.word(int(markers[0]))}, and so do training's rows: "
        "they have no answer after it.",
        "Check the function that formats each sample, and the fields that it is given.",
        basis=EXACT,
    )
