"""Arranges a recording's tables of samples for the rules."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorlib.analysis.embeddings import vocabulary
from tensorlib.analysis.samples import review
from tensorlib.core.data import Array
from tensorlib.core.facts import Evaluation
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.samples import AS_LOADED, TRAINING, Split
from tensorlib.core.text import at_line
from tensorlib.health.finding import Finding
from tensorlib.health.tensor_statistics import RECORDING, MissingData

if TYPE_CHECKING:
    from tensorlib.health.evidence import Evidence

EVALUATION = "a recording in which the model is evaluated"
TEXTS = f"{RECORDING} on token ids"
HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test|dev|eval|held|holdout)(?![a-z])", re.IGNORECASE)
_MOST_LISTED = 100
_LATE_SHARE = 1 / 8  # The visits at the end of a training that show what it has learnt.
_LEAST_STEPS_BETWEEN = 4  # Passes that come more often are a teacher's or an agent's.
_LANGUAGE_SHARE = 0.5  # A model whose classes reach this share of its token ids predicts tokens.


@dataclass(frozen=True, eq=False)
class Evaluated:
    """A split that a model was evaluated or prompted on, with each round's step and results."""

    split: Split
    rounds: list[tuple[int, Evaluation]]

    @property
    def last(self) -> Evaluation:
        return self.rounds[-1][1]

    @property
    def where(self) -> str:
        """Return the split's name, with the line of the pass."""
        return self.split.name + at_line(self.last.source)


@dataclass(frozen=True, eq=False)
class Samples:
    evidence: Evidence

    @cached_property
    def _splits(self) -> list[Split]:
        return review.splits_of(self.evidence.run) if self.evidence.training.log.splits else []

    @property
    def has_training(self) -> bool:
        return bool(self._splits) and self._splits[0].info.is_training

    @property
    def training(self) -> Split:
        if not self.has_training:
            raise MissingData(RECORDING)
        return self._splits[0]

    @property
    def has_texts(self) -> bool:
        return self.has_training and self.training.info.input_kind == "tokens"

    @property
    def texts(self) -> Split:
        if not self.has_texts:
            raise MissingData(TEXTS)
        return self.training

    @cached_property
    def evaluated(self) -> list[Evaluated]:
        """List the splits that a model was tested on, leaving out passes that are part of the training."""
        rounds: dict[str, list[tuple[int, Evaluation]]] = {}
        for step, name, evaluation in self.evidence.training.by_module(lambda facts: facts.evaluated):
            rounds.setdefault(name, []).append((step, evaluation))
        tests = [Evaluated(split, rounds[split.name]) for split in self._splits if split.name in rounds]
        return [test for test in tests if test.last.targets or _is_seldom([step for step, _ in test.rounds])]

    @cached_property
    def scanned(self) -> list[Evaluated]:
        """List the sets that `tensorloupe test` read from their loaders, and that no model has been given yet."""
        scans = {scan.split: scan for scan in self.evidence.training.dry_run.scans if not scan.is_training}
        return [
            Evaluated(split, [(split.info.scanned_at, Evaluation(split.info.source, 0, len(split)))])
            for split in self._splits
            if split.name in scans and split.info.scanned_at is not None and self.has_training
        ]

    def training_like(self, split: Split) -> Split:
        """Return training's samples at the same point of their way as a split's: at the model, or at the loader."""
        is_as_loaded = split.name.endswith(AS_LOADED)
        return next(
            (other for other in self._splits if is_as_loaded and other.name == TRAINING + AS_LOADED), self.training
        )

    @property
    def held_out_as_fed(self) -> list[Evaluated]:
        """List the scanned sets that can be compared with what the model is trained on."""
        return [
            test
            for test in self.scanned
            if HELD_OUT.search(test.split.name) and not test.split.name.endswith(AS_LOADED)
        ]

    def require_evaluated(self, others: Sequence[Evaluated] = ()) -> list[Evaluated]:
        if not self.has_training or not (self.evaluated or others):
            raise MissingData(EVALUATION)
        return [*self.evaluated, *others]

    @cached_property
    def special(self) -> dict[str, int]:
        tokens = self.evidence.run.settings.get("special_tokens")
        return tokens if isinstance(tokens, dict) else {}

    @cached_property
    def target_offset(self) -> int | None:
        return review.target_offset_of(self.texts)

    @property
    def predicts_tokens(self) -> bool:
        info, seen = self.texts.info, len(self.texts.totals.get("input_tokens", ()))
        has_a_vocabulary = not info.class_count or info.class_count >= _LANGUAGE_SHARE * seen
        return (
            info.target_kind == "tokens"
            and has_a_vocabulary
            and bool(self.target_offset or info.architecture == "seq2seq")
        )

    @property
    def writes_text(self) -> bool:
        info = self.training.info
        return info.architecture == "seq2seq" or (info.input_kind == "tokens" and self.predicts_tokens)

    @cached_property
    def cut_before_labels(self) -> Array:
        """Return the rows that truncation has left without a label. Masking leaves some without one by chance."""
        info = self.training.info if self.has_training else None
        if info is None or info.input_kind != "tokens" or info.architecture == "encoder":
            return np.zeros(0, int)
        is_masked = info.architecture != "seq2seq" and self.training.samples["targets"].any() and not self.target_offset
        return np.zeros(0, int) if is_masked else review.rows_cut_before_their_labels(self.training)

    @cached_property
    def training_accuracy(self) -> float | None:
        """Return the share of training's samples that were classified rightly at their last visits."""
        if self.training.info.target_kind != "class":
            return None
        visits = self.training.scored_visits
        late = _last_part(visits)
        return float(np.mean(late["prediction"] == self.training.samples["label"][late["row"]]))

    def accuracies_at(self, step: int) -> list[float]:
        """Return the accuracy of each of a step's evaluations, or none if any of them is unknown."""
        found = [result.accuracy for test in self.evaluated for at, result in test.rounds if at == step]
        return [] if None in found else [accuracy or 0 for accuracy in found]

    @cached_property
    def late_loss(self) -> float:
        """Return the mean loss of training's samples at their last visits."""
        losses = self.training.scored_visits["loss"]
        return float(_last_part(losses).mean(dtype=np.float64))

    @cached_property
    def chance(self) -> float | None:
        """Return the chance level of the loss's main term, in the units of an evaluation's loss."""
        chances = [target.chance for _, target in self.evidence.targets if target.chance]
        return float(np.mean(chances)) if chances else None

    def does_far_worse(self, test: Evaluated) -> bool:
        """Return whether an evaluation's loss has given up most of what training gained on chance."""
        if not self.has_training or self.chance is None or test.last.loss is None:
            return False
        return self.late_loss < (self.chance + self.late_loss) / 2 < test.last.loss

    @property
    def is_masked_language_model(self) -> bool:
        info = self.training.info
        has_a_vocabulary = info.class_count >= _LANGUAGE_SHARE * len(self.training.totals.get("input_tokens", ()))
        return (
            info.target_kind == "tokens"
            and has_a_vocabulary
            and info.architecture == "encoder"
            and not self.target_offset
        )

    def is_mostly_training(self, split: Split) -> bool:
        return len(review.copies_across(split, self.training).rows) > len(split) / 2

    def word(self, token: int) -> str:
        words = vocabulary.words_of_run(self.evidence.run)
        return repr(words[token].strip(" ") or words[token]) if 0 <= token < len(words) else f"token {token}"

    def finding(self, split: Split, message: str, advice: str, rows: Array | None = None, **details: Any) -> Finding:
        """Build a warning about a split, whose `rows` are the most suspect samples."""
        name = next((series[0].name for series in self.evidence.series(Role.INPUT)), "loss")
        indices = np.zeros(0, int) if rows is None else split.samples["index"][rows[:_MOST_LISTED]]
        step = int(split.samples["first_step"].min())
        source = next((test.last.source for test in self.evaluated if test.split is split), split.info.source)
        finding = Finding("", "warning", name, step, [], message, advice=advice, source=source)
        return replace(finding, split=split.name, samples=indices[indices >= 0].tolist(), **details)


def _last_part(visits: Array) -> Array:
    return visits[-max(int(_LATE_SHARE * len(visits)), 1) :]


def _is_seldom(steps: list[int]) -> bool:
    return len(steps) <= 2 or steps[2] - steps[0] >= 2 * _LEAST_STEPS_BETWEEN


def real_rows(split: Split, padding: int | None) -> list[Array]:
    """Return the tokens of each sample that was kept, without padding."""
    rows = []
    for example in {example.row: example for example in split.examples}.values():
        tokens, mask = example.arrays["input"], example.arrays.get("mask")
        if mask is None and padding is not None:
            mask = np.logical_or.accumulate(tokens != padding) & (
                np.arange(len(tokens)) < split.samples["length"][example.row]
            )
        rows.append(tokens if mask is None else tokens[mask])
    return [row for row in rows if len(row)]
