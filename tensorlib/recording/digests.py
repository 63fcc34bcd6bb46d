"""Logits over a vocabulary are too large to keep at every save. A digest has what scores and pages need of them."""

import numpy as np

from tensorlib.core.data import Array, is_integer
from tensorlib.core.meaning import KEPT_CHANCES, KEPT_IDS, Role
from tensorlib.recording.items import SAMPLES_PREFIX, Item, summarise
from tensorlib.reduce.passes import as_float

GUESSES = 5
_LEAST_VOCABULARY, _LEAST_VALUES = 1000, 2**20


def digested(items: list[Item]) -> list[Item]:
    """Large logits of tokens become a summary, with the likeliest tokens and those that may be the labels after it."""
    ids = [item for item in items if item.role in (Role.TARGET, Role.INPUT) and _are_ids(item)]
    kept = []
    for item in items:
        kept.append(item)
        logits = item.values
        if item.role is not Role.PREDICTION or logits is None or logits.ndim != 3 or is_integer(logits.dtype.name):
            continue
        batch, length, vocabulary = logits.shape
        is_fixed = item.name.startswith(SAMPLES_PREFIX)
        own = [one.values for one in ids if one.values is not None and one.name.startswith(SAMPLES_PREFIX) == is_fixed]
        labels = [one for one in own if one.shape in ((batch, length), (batch, length - 1))]
        if labels and vocabulary >= _LEAST_VOCABULARY and logits.size > _LEAST_VALUES:
            kept += _digest(item.name, logits, labels)
            summarise([other for other in items if other.values is logits], small=True)
    return kept


def _are_ids(item: Item) -> bool:
    return item.values is not None and is_integer(item.values.dtype.name) and "mask" not in item.name


def _digest(name: str, logits: Array, labels: list[Array]) -> list[Item]:
    batch, length, vocabulary = logits.shape
    # Whether the model shifts its labels isn't known here, so each is kept both ways.
    padded = [np.pad(one.astype(np.int64), ((0, 0), (0, length + 1 - one.shape[1]))) for one in labels]
    wanted = np.stack([one[:, shift : shift + length] for one in padded for shift in (0, 1)], -1).clip(
        0, vocabulary - 1
    )
    ids, rows = np.zeros((batch * length, GUESSES + wanted.shape[2]), np.int32), logits.reshape(-1, vocabulary)
    ids[:, GUESSES:], chances = wanted.reshape(len(ids), -1), np.zeros(ids.shape, np.float32)
    each = max(2**20 // vocabulary, 1)
    for start in range(0, len(ids), each):
        scores, own = as_float(rows[start : start + each]).copy(), ids[start : start + each]
        with np.errstate(all="ignore"):
            scores -= scores.max(1, keepdims=True)
            scores -= np.log(np.exp(scores).sum(1, keepdims=True, dtype=np.float64))
        places, taken = np.arange(len(own)), np.take_along_axis(scores, own[:, GUESSES:], 1)
        chances[start : start + each, GUESSES:] = taken
        for rank in range(GUESSES):
            own[:, rank] = scores.argmax(1)
            chances[start : start + each, rank], scores[places, own[:, rank]] = scores[places, own[:, rank]], -np.inf
    parts = {KEPT_IDS: ids, KEPT_CHANCES: chances}
    return [
        Item(f"{name}/{part}", values.reshape(batch, length, -1), Role.BOOKKEEPING) for part, values in parts.items()
    ]
