"""One model's passes over one data set between two steps, and their running totals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from msgspec.structs import replace

from tensorlib.core.data import Array
from tensorlib.core.facts import Evaluation, PrintedAccuracy
from tensorlib.core.samples import IGNORED, SplitInfo
from tensorlib.recorder.pytorch.devices import ArrayReadout
from tensorlib.recorder.pytorch.source_lines import Site
from tensorlib.recorder.samples.draws import Draw
from tensorlib.recorder.samples.evaluated_batch import EvaluatedBatch
from tensorlib.recorder.samples.evaluation_tensors import EvaluationTensors
from tensorlib.recorder.samples.scores import confusion_of
from tensorlib.recorder.samples.target_search import TargetSearch

ModelKind = Literal["trained", "copy", "other"]

_MOST_CONFUSED_CLASSES, _MOST_PAIRS = 64, 64


@dataclass(eq=False)
class EvaluatedSplit:
    name: str
    prefix: str | None = None  # Of its tensors and curves. The first evaluation with targets has none.
    info: SplitInfo | None = None
    is_due: bool = True
    scored_at: int | None = None  # The last step at which it had targets.
    latest: "Round | None" = None  # While its tensors haven't been saved.


@dataclass(eq=False)
class Round:
    step: int | None
    site: Site
    module: int
    kind: ModelKind
    source: str | None
    search: TargetSearch
    is_followed: bool
    is_generation: bool = False
    has_boxes: bool = False  # Another observer saves those.
    data_name: str = ""  # Of the script's variable that holds its loader.
    iterator: int | None = None
    split: EvaluatedSplit | None = None
    passes: int = 0
    samples: int = 0
    trained_samples: int = 0
    totals: Counter[str] = field(default_factory=Counter)
    tensors: EvaluationTensors | None = None
    # The batches whose targets haven't turned up, and may yet for all of them at once.
    waiting: list[tuple[EvaluatedBatch, Draw | None]] = field(default_factory=list)
    batch: tuple[EvaluatedBatch, Draw | None] | None = None
    first_part: object = None  # In a direct call of `forward`, the part that each batch begins with.
    scored_rows: list[torch.Tensor] = field(default_factory=list)  # The subsets of this batch that have been scored.
    has_subsets: bool = False  # Their rounds then stand for this one.
    has_loss_function: bool = False
    has_reported_loss: bool = False
    has_drawn_targets: bool = False
    is_unrolled: bool = False
    is_in_training_mode: bool = False
    broadcast: list[list[int]] | None = None
    listed_tokens: int = 0
    decoded_rows: int = 0
    printed: Sequence[PrintedAccuracy] = ()
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)

    @property
    def key(self) -> object:
        return self.step, self.site, self.module

    @property
    def is_on_training_data(self) -> bool:
        return self.trained_samples > self.samples / 2

    def add_scores(self, batch: EvaluatedBatch) -> Mapping[str, Array]:
        """Add a batch to the totals, and return what the host needs of its samples."""
        given, answer, scored = batch.given, batch.answer, batch.scores
        tensors = given.small | (scored.tensors if scored else {})
        if answer and (guesses := answer.scores.guesses) is not None:
            tensors |= {"hits": (guesses.reshape(answer.target.shape) == answer.target).sum()}
            if answer.scores.kind != "class" and 1 < (classes := answer.scores.class_count) <= _MOST_CONFUSED_CLASSES:
                tensors["confusion"] = confusion_of(guesses, answer.target, classes)
            tensors |= {} if batch.likeliest_hits is None else {"likeliest_hits": batch.likeliest_hits}
        if answer:
            tensors["counts"] = (answer.target != IGNORED).reshape(given.count, -1).sum(1)
        arrays = ArrayReadout(tensors).arrays()
        for label, guess in np.argwhere(arrays.get("confusion", np.zeros((0, 0)))).tolist():
            self.pairs[label, guess] += int(arrays["confusion"][label, guess])
        if answer:
            counts = arrays["counts"]
            self.totals["targets"] += int(counts.sum())
            if "hits" in arrays:
                likeliest = arrays.get("likeliest_hits", arrays["hits"])
                self.totals.update(hits=int(arrays["hits"]), likeliest_hits=int(likeliest), guesses=int(counts.sum()))
            if "losses" in arrays:
                self.totals.update({"loss": float(arrays["losses"][counts > 0] @ counts[counts > 0])})
        return arrays

    def result(self) -> Evaluation:
        totals = self.totals
        loss = totals["loss"] / totals["targets"] if "loss" in totals and totals["targets"] else None
        accuracy = totals["hits"] / totals["guesses"] if totals["guesses"] else None
        evaluation = Evaluation(
            *(self.source, self.passes, self.samples, self.kind, totals["targets"], loss, accuracy),
            *(self.is_generation, self.step is None, self.is_in_training_mode),
            totals["likeliest_hits"] / totals["guesses"] if totals["likeliest_hits"] != totals["hits"] else None,
            self.broadcast,
            is_unrolled=self.is_unrolled,
        )
        if accuracy is not None:
            is_text = self.decoded_rows >= self.samples or self.listed_tokens >= totals["targets"] > self.samples
            pairs = [(*pair, count) for pair, count in self.pairs.most_common(_MOST_PAIRS)]
            evaluation = replace(evaluation, pairs=pairs, printed=self.printed, is_read_as_text=is_text)
        return evaluation
