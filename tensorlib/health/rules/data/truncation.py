"""Detects texts that are cut short, in training or in generation."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.data.text_rows import LEAST_ROWS, MOST_ROWS, has_answers, usual_ending
from tensorlib.health.samples import Samples, real_rows

CUT_SHARE = Threshold("cut_share", 0.3)
_FEW_ROWS = 0.05  # Most data sets have up to this share of very long rows.
_LEAST_GENERATED = 4  # Fewer tokens are asked for on purpose, as for a choice.


@rule(
    "truncation",
    RuleKind.CAUSE,
    "rows are cut before their answers end",
    signal="cut_share",
    proof=proofs.Shown("samples"),
    thresholds=(CUT_SHARE,),
)
def truncation(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the rows that stop at the greatest length without their usual ending, or any label.

    Rows stop at the greatest length, without their usual ending or without any label; or generation stops short of
    training's answers. It is a note for plain text. It needs a recording.
    """
    samples, limit = evidence.samples, evidence.limits[CUT_SHARE]
    yield from first_fault(_cut_in_generation(samples, limit))
    if len(samples.texts) >= LEAST_ROWS:
        yield _cut_in_training(samples, limit)


def _cut_in_training(samples: Samples, limit: float) -> Measurement:
    evidence, texts, longest = samples.evidence, samples.texts, int(samples.texts.samples["length"].max())
    empty = samples.cut_before_labels
    rows = np.concatenate([empty, np.setdiff1d(review.cut_rows(texts), empty)])
    ends_in_answers = samples.predicts_tokens and (has_answers(texts) or _follow_a_template(samples))
    is_hurt = ends_in_answers if samples.predicts_tokens else evidence.outcome <= Outcome.MEDIOCRE
    is_harmful = len(empty) >= _FEW_ROWS * len(texts) or (is_hurt and len(rows) >= limit * len(texts))
    unlabelled = f", and {len(empty):,} of them have no label left" if len(empty) else ""
    sources = evidence.training.last(lambda facts: facts.length_limits) or {}
    finding = samples.finding(
        texts,
        f"{len(rows):,} of {plural(len(texts), 'row')} are cut at {longest:,} tokens{unlabelled}.",
        "Raise the maximum length, or shorten the prompts rather than the answers."
        if ends_in_answers
        else "Raise the maximum length, or split long texts into several rows.",
        rows,
        severity="warning" if is_harmful else "note",
        basis=EXACT,
        source=sources.get(longest) or sources.get(0) or texts.info.source,
        evidence={"cut": len(rows), "without_labels": len(empty), "length": longest},
    )
    return Measurement(len(rows) / len(texts), finding, _FEW_ROWS)


def _follow_a_template(samples: Samples) -> bool:
    """Plain text may be cut anywhere. A chat or a form begins alike, or has a marker once in each whole row."""
    special, rows = set(samples.special.values()), real_rows(samples.texts, samples.special.get("pad"))
    longest = max(map(len, rows), default=0)
    starts = Counter(token for row in rows for token in set(row[:2].tolist()))
    whole = [Counter(row.tolist()) for row in rows if len(row) < longest]
    markers = Counter(token for row in whole for token, count in row.items() if count == 1)
    return any(
        count >= max(MOST_ROWS * total, LEAST_ROWS / 2) and token not in special
        for counts, total in ((starts, len(rows)), (markers, len(whole)))
        for token, count in counts.items()
    )


def _cut_in_generation(samples: Samples, limit: float) -> Iterator[Measurement]:
    """A sample of plain text may stop anywhere, but an answer needs as many tokens as training's have."""
    texts = samples.texts
    ending = usual_ending(samples) if samples.predicts_tokens and has_answers(texts) else None
    for test in (test for test in samples.evaluated if test.last.is_generation and ending is not None):
        rows = [example.arrays["generated"] for example in test.split.examples]
        starts = texts.info.architecture == "seq2seq"  # Its decoder's start token may be the end token.
        longest, unfinished = max(map(len, rows), default=0) - starts, sum(ending not in row[starts:] for row in rows)
        longer = float(np.mean(texts.samples["targets"] > longest + 1))
        if longest >= _LEAST_GENERATED:
            finding = samples.finding(
                test.split,
                f"Generation{at_line(test.last.source)} stops at {longest:,} new tokens, before {unfinished:,} of the "
                f"{plural(len(rows), 'answer')} looked at have ended. In training, {longer:.0%} are longer.",
                f"Pass max_new_tokens={texts.samples['targets'].max()} or more.",
                basis=EXACT,
                evidence={"limit": longest, "longer_share": longer},
            )
            yield Measurement(min(longer, unfinished / len(rows)), finding, limit)
