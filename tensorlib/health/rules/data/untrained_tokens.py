"""Detects tokens whose embeddings have never been trained, and can't be."""

import re
from collections.abc import Iterator

import numpy as np

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import at_line, listing, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.data.text_rows import token_count
from tensorlib.health.samples import Samples
from tensorlib.reduce import reductions

_BLANK = 0.01  # Of the median row's size.
_EMBEDDING_PARTS = re.compile(r"embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared\.")


@rule(
    "untrained-tokens",
    RuleKind.CAUSE,
    "untrained tokens have frozen embeddings",
    signal="tokens",
    proof=proofs.Shown("samples"),
)
def untrained_tokens(evidence: Evidence) -> Iterator[Measurement]:
    """Count the tokens that are used, and whose rows have never been trained and can't be.

    Tokens are used whose rows were added, are blank or are copies of each other, and are frozen. It needs a
    recording.
    """
    samples, resize = evidence.samples, evidence.training.last(lambda facts: facts.resize)
    texts = samples.texts
    if resize is None:
        yield from filter(None, [_blank_rows(samples)])
        return
    fed, predicted = (
        [
            token
            for token in range(resize.old_rows, resize.new_rows)
            if token_count(texts, kind, token) and token != samples.special.get("pad")
        ]
        for kind in ("input", "target")
    )
    frozen = {
        "output layer": predicted * (not resize.output_is_trained),
        "embedding": fed * (not resize.input_is_trained),
    }
    if parts := [part for part, tokens in frozen.items() if tokens]:
        tokens = frozen[parts[0]]
        finding = samples.finding(
            texts,
            f"{plural(len(tokens), 'token')} added{at_line(resize.source)} "
            f"({listing([samples.word(token) for token in tokens], 3)}) "
            f"occur in training, and their new rows of the {' and the '.join(parts)} are frozen.",
            "Train those layers too, as with modules_to_save or trainable_token_indices in the LoRA config.",
            basis=EXACT,
            source=resize.source,
        )
        yield Measurement(len(tokens), finding)


def _blank_rows(samples: Samples) -> Measurement | None:
    """A base model ships the rows of its reserved tokens as zeros, or nearly so, or as copies of one placeholder."""
    counts, latest = samples.texts.totals.get("input_tokens", np.zeros(0)), samples.evidence.training.latest
    weights = (series[-1] for series in samples.evidence.series(Role.WEIGHT))
    table = next((weight for weight in weights if _is_a_token_embedding(weight) and weight.has_values), None)
    if table is None or latest is None or not samples.predicts_tokens:
        return None
    if any(_EMBEDDING_PARTS.search(name) for name in latest.parameters):
        return None
    rows = reductions.channels(table, 0)
    statistics = np.stack([rows.min, rows.max, rows.mean, rows.std], 1)
    _, kinds, copies = np.unique(statistics, axis=0, return_inverse=True, return_counts=True)
    is_blank, is_used = rows.rms < _BLANK * np.median(rows.rms), counts[: len(statistics)] > 0
    untrained = np.flatnonzero(is_used & (is_blank | (copies[kinds.ravel()] > 1))[: len(is_used)]).tolist()
    if not (tokens := [token for token in untrained if token != samples.special.get("pad")]):
        return None
    finding = samples.finding(
        samples.texts,
        f"Training uses {listing([samples.word(token) for token in tokens], 3)}, whose rows of {table.name} are "
        f"{'blank' if is_blank[tokens[0]] else 'copies of other rows,'} and frozen.",
        "Train the embedding and the output layer too, as with modules_to_save in the LoRA config.",
        basis=EXACT,
    )
    return Measurement(len(tokens), finding)


def _is_a_token_embedding(weight: Tensor) -> bool:
    return len(weight.shape) == 2 and _EMBEDDING_PARTS.search(weight.name) is not None
