"""Detects padding that changes what a model makes of a sample."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.samples import Split
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.forward import experiments
from tensorlib.health.samples import Samples

PADDING_SHARE = Threshold("padding_share", 0.2)
_ATTENTION_SENSITIVITY = 4  # Padding that is attended to changes every other token.
_FORGETTING_RUN = 10
# Without a tokenizer, a token that fills the ends of the rows is taken for padding only if it is most of the targets.
_LEAST_VOCABULARY, _GUESSED_SHARE = 10, 0.5


class _Use(NamedTuple):
    """One thing that is done with a split's tokens, and how much of what it takes is padding."""

    share: float
    least: float  # The share from which that does harm.
    message: str
    advice: str
    is_doubtful: bool = False  # Whether the script may deal with it out of sight.
    basis: str = EXACT
    rows: Sequence[int] = ()

    def finding(self, samples: Samples, split: Split) -> Finding:
        severity = "note" if self.is_doubtful else "warning"
        return samples.finding(
            split, self.message, self.advice, np.array(self.rows, int), severity=severity, basis=self.basis
        )


@rule(
    "padding",
    RuleKind.CAUSE,
    "padding is taken for part of the text",
    signal="padding_share",
    proof=proofs.Shown("samples"),
    thresholds=(PADDING_SHARE,),
)
def padding(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of padding in the tokens that are continued, attended to, scored, pooled or read last.

    A mask is missing or inverted, prompts are padded on the right, padding is scored or pooled, or a recurrent
    classifier that learns little reads a long run of it. It needs a recording.
    """
    samples, limit, splits = evidence.samples, evidence.limits[PADDING_SHARE], []
    if not any(found.padding for found in evidence.training.dry_run.experiments.values()) or samples.has_texts:
        splits = [samples.texts, *(test.split for test in samples.evaluated if test.split.info.input_kind == "tokens")]
    measurements = [
        Measurement(use.share, use.finding(samples, split), use.least)
        for split in splits
        if split.examples
        for measure in (_continued, _attended, _scored, _pooled, _read_last)
        for use in measure(samples, split, limit)
    ]
    yield from first_fault([*measurements, *experiments.changed_by_padding(evidence, limit)])


def _is_trailing(tokens: Array, pad: int | None) -> Array:
    """Mark a row's last run of pad tokens, except for the first of them, which may be the text's real end."""
    return np.asarray(np.logical_and.accumulate(tokens[::-1] == pad)[::-1] & (np.roll(tokens, 1) == pad))


def _continued(samples: Samples, split: Split, limit: float) -> Iterator[_Use]:
    pad, eos = samples.special.get("pad"), samples.special.get("eos")

    def ends_in_padding(row: Mapping[str, Array]) -> bool:
        run = 2 if pad == eos else 1
        return not row["mask"][-1] if "mask" in row else row["input"][-run:].tolist() == [pad] * run

    if split.info.is_generated and split.info.architecture == "decoder":
        rows = [example.row for example in split.examples if ends_in_padding(example.arrays)]
        message = (
            f"The prompts{at_line(split.info.source)} are padded on the right, so {len(rows):,} of the "
            f"{plural(len(split.examples), 'row')} looked at are continued from a pad token."
        )
        advice = 'Set tokenizer.padding_side = "left" for generation.'
        yield _Use(len(rows) / len(split.examples), 0, message, advice, rows=rows)


def _attended(samples: Samples, split: Split, limit: float) -> Iterator[_Use]:
    pad, info, rows = samples.special.get("pad"), split.info, [example.arrays for example in split.examples]
    where, has_mask = f"{split.name}{at_line(info.source)}", "mask" in rows[0]
    if has_mask and all(np.all(row["input"][row["mask"]] == pad) for row in rows if "mask" in row):
        message = f"The attention mask of {where} hides every real token, and shows only padding."
        yield _Use(1, 0, message, "Invert it: Hugging Face's models take 1 for a real token.")
    is_on_the_left = any(row["input"][:2].tolist() == [pad] * 2 for row in rows)
    # A decoder never sees what follows a token, and `generate` makes a mask of its own unless padding is also the end.
    is_seen = info.architecture in ("encoder", "seq2seq") or (info.architecture == "decoder" and is_on_the_left)
    if is_seen and (has_mask or not info.is_generated or pad == samples.special.get("eos")):
        is_padding = [
            (_is_trailing(row["input"], pad) | _is_trailing(row["input"][::-1], pad)[::-1]) & row.get("mask", True)
            for row in rows
        ]
        share = float(np.concatenate(is_padding).mean())
        how = "its attention mask doesn't hide them" if has_mask else "the model is given no attention mask"
        message = f"{share:.0%} of the tokens of {where} are padding, and {how}."
        advice = "Pass the tokenizer's attention_mask to the model."
        yield _Use(share, limit / _ATTENTION_SENSITIVITY, message, advice, info.may_mask_itself and not has_mask)


def _scored(samples: Samples, split: Split, limit: float) -> Iterator[_Use]:
    pad, info, rows = samples.special.get("pad"), split.info, split.labelled_rows
    is_scored = info.is_training or any(test.split is split and test.last.loss for test in samples.evaluated)
    if not (is_scored and info.target_kind == "tokens" and rows):
        return
    if is_guessed := pad is None and "mask" not in rows[0] and info.class_count >= _LEAST_VOCABULARY:
        pad, limit = Counter(int(row["target"][-1]) for row in rows).most_common(1)[0][0], max(limit, _GUESSED_SHARE)

    def is_padding(row: Mapping[str, Array]) -> Array:
        targets = row["target"]
        if is_guessed:
            return _is_trailing(targets, pad)
        if samples.predicts_tokens and not (pad is None and "mask" in row and samples.target_offset == 1):
            return np.asarray((targets == pad) & (np.roll(targets, 1) == pad))
        return np.asarray(~row["mask"] if "mask" in row else row["input"] == pad)[: len(targets)]

    padded = sum(int(np.sum(row["target"][np.flatnonzero(is_padding(row))] >= 0)) for row in rows)
    share = padded / max(sum(int(np.sum(row["target"] >= 0)) for row in rows), 1)
    where = "" if info.is_training else f" on {split.name}{at_line(info.source)}"
    effect = "looks better than the model is" if info.is_training else "doesn't measure the text"
    message = f"{share:.0%} of the targets that the loss counts{where} are padding, so it {effect}."
    advice = "Set the labels of padding to -100, or pass ignore_index to the loss."
    yield _Use(share, limit, message, advice, samples.evidence.training.weighs_each_target)


def _pooled(samples: Samples, split: Split, limit: float) -> Iterator[_Use]:
    """A mask keeps attention from padding, and not whatever sums up the states after it."""
    for _, source, reading in samples.evidence.training.readings if split.info.is_training else ():
        if reading.has_mask and not reading.is_partial:
            message = (
                f"The output for a text{at_line(source)} changes with its padding: {reading.padding_share:.0%} of its "
                "gradient lies at positions that the attention mask hides."
            )
            advice = (
                "Pool by the mask: average the real tokens, or take the first or the last real one. Check that the "
                "mask reaches the encoder."
            )
            yield _Use(reading.padding_share, limit, message, advice)


def _read_last(samples: Samples, split: Split, limit: float) -> Iterator[_Use]:
    """A recurrent layer that reads a long run of padding has forgotten the text by its last state."""
    evidence, rows = samples.evidence, [example.arrays["input"] for example in split.examples]
    is_recurrent = any("weight_hh" in series[0].name for series in evidence.series(Role.WEIGHT))
    if (
        split.info.is_training
        and is_recurrent
        and split.info.target_kind == "class"
        and evidence.outcome <= Outcome.POOR
    ):
        pad = Counter(int(row[-1]) for row in rows).most_common(1)[0][0]
        run = float(np.median([np.logical_and.accumulate(row[::-1] == pad).sum() for row in rows]))
        message = (
            f"The typical row ends in {run:.0f} times {samples.word(pad)}, which a recurrent layer reads after the "
            "text, and the model learns little."
        )
        advice = "Take the state at each row's last real token, with pack_padded_sequence, or pad on the left."
        yield _Use(min(run / _FORGETTING_RUN, 1), 1, message, advice, basis=LIKELY)
