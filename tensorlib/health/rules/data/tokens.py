"""Compares the tokens that a language model must produce with those that it is trained to."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from tensorlib.analysis.samples import review
from tensorlib.core.samples import Split
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import MORE_THAN_HALF, Measurement, first_fault, share_of
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.data.text_rows import LEAST_ROWS, MOST_ROWS, has_answers, token_count, usual_ending
from tensorlib.health.samples import Samples, real_rows
from tensorlib.health.tensor_statistics import MissingData

UNKNOWN_SHARE = Threshold("unknown_share", 0.15)


@rule(
    "special-tokens",
    RuleKind.CAUSE,
    "a special token is missing or misused",
    signal="misused_share",
    proof=proofs.Shown("samples"),
    thresholds=(UNKNOWN_SHARE,),
)
def special_tokens(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the rows whose start or end token is misused, or of the tokens that are unknown.

    The end token is never a target, generation runs past the token that ends an answer, rows start twice, or many
    tokens are unknown. Plain text in blocks needs no end. It needs a recording with a tokenizer.
    """
    samples = evidence.samples
    if samples.training.info.architecture == "seq2seq" and samples.training.info.input_kind != "tokens":
        yield from _captions_never_end(samples)
        return
    if samples.texts and not samples.special.keys() - {"pad"}:
        raise MissingData("a tokenizer, to know the special tokens")
    measures = _end_is_masked, _end_is_missing, _end_is_passed, _start_is_repeated, _unknown
    yield from first_fault(chain.from_iterable(measure(samples) for measure in measures))


def _untrained_end(samples: Samples) -> int | None:
    """Return the end token, if a model that predicts tokens never has it as a target."""
    texts, eos = samples.texts, samples.special.get("eos")
    has_targets = samples.predicts_tokens and texts.totals.get("target_tokens", np.zeros(0)).any()
    return eos if eos is not None and has_targets and not token_count(texts, "target", eos) else None


def _end_is_masked(samples: Samples) -> Iterator[Measurement]:
    texts = samples.texts
    if (eos := _untrained_end(samples)) is None or texts.info.architecture == "seq2seq":
        return
    word, share = samples.word(eos), float(np.mean(texts.samples["last_token"] == eos))
    is_padding = eos == samples.special.get("pad")
    finding = samples.finding(
        texts,
        f"{word} ends {share:.0%} of the rows and is never a target, so the model never learns to stop."
        + " It is also the pad token, and padding is masked by its id." * is_padding,
        "Give the tokenizer a pad token of its own, or mask labels by the attention mask."
        if is_padding
        else f"Keep {word} among the labels of each answer.",
        basis=EXACT,
        evidence={"eos_targets": 0, "rows": len(texts)},
    )
    yield Measurement(share, finding, MORE_THAN_HALF)


def _end_is_missing(samples: Samples) -> Iterator[Measurement]:
    texts, pad = samples.texts, samples.special.get("pad")
    if (eos := _untrained_end(samples)) is None or _has_its_own_ending(samples):
        return
    # Plain text in blocks needs no end, but an answer does.
    are_answers, is_padded = has_answers(texts), np.ptp(texts.samples["length"]) > 0
    runs_on = [test for test in samples.evaluated if test.last.is_generation and _runs_on(test.split, eos)]
    if not (are_answers or is_padded or runs_on) or len(review.cut_rows(texts)) > len(texts) / 2:
        return
    word = samples.word(eos)
    generation = f" No generation{at_line(runs_on[0].last.source)} stops by itself." if runs_on else ""
    finding = samples.finding(
        texts,
        f"{word} is never a target in {plural(len(texts), 'row')}, so the model isn't taught to stop.{generation}",
        f"End each text with {word}, and keep it among the labels"
        + (": it is also the pad token." if eos == pad else "."),
        severity="warning" if are_answers or (is_padded and runs_on) else "note",
        evidence={"eos_targets": 0, "rows": len(texts)},
    )
    yield Measurement(1 - share_of(eos != pad and eos in row[1:] for row in real_rows(texts, pad)), finding, 1)


def _captions_never_end(samples: Samples) -> Iterator[Measurement]:
    """A model that reads pictures or sound has tokens only as its targets."""
    eos, rows = samples.special.get("eos"), [row["target"] for row in samples.training.labelled_rows]
    if eos is not None and len(rows) >= LEAST_ROWS:
        word = samples.word(eos)
        message = f"{word} is never a target in the {len(rows):,} rows looked at, so the model isn't taught to stop."
        finding = samples.finding(
            samples.training, message, f"End each text with {word}, and keep it among the labels."
        )
        yield Measurement(share_of(eos not in row for row in rows), finding, 1)


def _runs_on(prompts: Split, token: int) -> bool:
    return not any(token in example.arrays.get("generated", ()) for example in prompts.examples)


def _is_markup(samples: Samples, token: int) -> bool:
    return samples.word(token)[1:2] in "<["


def _has_its_own_ending(samples: Samples) -> bool:
    """A chat template ends a turn with a token of its own, which `generate` may be told to stop at."""
    ending = usual_ending(samples)
    return ending is not None and _is_markup(samples, ending) and ending != samples.special.get("pad")


def _end_is_passed(samples: Samples) -> Iterator[Measurement]:
    ending, eos = usual_ending(samples) if samples.predicts_tokens else None, samples.special.get("eos")
    if ending is None or not (_has_its_own_ending(samples) or ending == eos):
        return
    fillers = {ending, samples.special.get("pad"), eos}
    for test in (test for test in samples.evaluated if test.last.is_generation):
        rows = [example.arrays["generated"].tolist() for example in test.split.examples]
        runs_on = [ending in row and not fillers.issuperset(row[row.index(ending) :]) for row in rows]
        finding = samples.finding(
            test.split,
            f"Training ends each answer with {samples.word(ending)}, and generation{at_line(test.last.source)} runs "
            f"on after that token in {sum(runs_on):,} of {plural(len(rows), 'row')} looked at.",
            f"Pass eos_token_id={ending} to generate, or set it in the generation config.",
            basis=EXACT,
            evidence={"token": ending, "rows": sum(runs_on)},
        )
        yield Measurement(share_of(runs_on), finding, MORE_THAN_HALF)


def _second_start(samples: Samples, row: list[int], bos: int) -> int | None:
    """A new turn or a packed text rightly starts again, after a token that ends the one before."""
    if row[0] != bos or bos not in row[1:]:
        return None
    position, eos = row.index(bos, 1), samples.special.get("eos")
    has_ended = any(eos in (bos, token) or _is_markup(samples, token) for token in row[1:position])
    return None if has_ended else position


def _start_is_repeated(samples: Samples) -> Iterator[Measurement]:
    bos, pad = samples.special.get("bos", samples.special.get("cls")), samples.special.get("pad")
    if bos is None or bos == pad:
        return
    again = [_second_start(samples, row.tolist(), bos) for row in real_rows(samples.texts, pad) if len(row) > 1]
    word = samples.word(bos)
    message = (
        f"Each training row begins with {word} twice."
        if set(again) <= {1, None}
        else f"Each training row has a second {word} in the middle of its text, where nothing has ended."
    )
    advice = "Tokenise with add_special_tokens=False any text that has that token already, or that continues another."
    yield Measurement(share_of(again), samples.finding(samples.texts, message, advice, basis=EXACT), MOST_ROWS)


def _unknown(samples: Samples) -> Iterator[Measurement]:
    unknown = samples.special.get("unk")
    if unknown is None or list(samples.special.values()).count(unknown) > 1:
        return
    for split in (samples.texts, *(test.split for test in samples.evaluated if test.split.info.input_kind == "tokens")):
        share = token_count(split, "input", unknown) / max(int(split.samples["length"].sum()), 1)
        message = (
            f"{share:.0%} of the tokens of {split.name} are {samples.word(unknown)}, so the model can't read them."
        )
        advice = "Use the tokenizer that fits these texts, with the same casing and cleaning."
        finding = samples.finding(split, message, advice, basis=EXACT)
        yield Measurement(share, finding, samples.evidence.limits[UNKNOWN_SHARE])
