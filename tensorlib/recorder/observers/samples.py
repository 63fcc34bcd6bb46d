"""Keeps a table of the samples of training and of each evaluation, and writes them now and then."""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from msgspec.structs import replace

from tensorlib.analysis.samples.collecting import BYTES_PER_SAMPLE, Collector, SampleBatch
from tensorlib.core.data import Array
from tensorlib.core.samples import IGNORED, TRAINING, SplitInfo
from tensorlib.recorder import events
from tensorlib.recorder.network.forward import ForwardPass, Inputs
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.pytorch import devices, loss_terms
from tensorlib.recorder.pytorch.devices import ArrayReadout
from tensorlib.recorder.samples import scores
from tensorlib.recorder.samples.draws import Draw, signature_of
from tensorlib.recorder.samples.file_digests import FileDigests
from tensorlib.recorder.samples.given import Given, follows_down_the_rows, main_among
from tensorlib.recorder.samples.scores import Scores
from tensorlib.recorder.saving.fused_heads import FusedOutput

_MOST_TRAINING_SAMPLES, _MOST_EVALUATION_SAMPLES, _MOST_SPLITS = 2**17, 2**16, 8
_MOST_EXAMPLE_BYTES = 2**24
_MOST_PASSES, _MOST_WAITING = 4, 16
_GROUP, _MOST_GROUPED_VALUES = 8, 2**16
_GROWTH = 1.25  # The tables are written again at a save once they have had so many times the visits.


class _Waiting(NamedTuple):
    """A training batch whose numbers are still to be worked out, or to arrive from a device."""

    given: Given
    numbers: Callable[[], tuple[Scores | None, ArrayReadout]]
    draws: tuple[Draw, ...]
    forward: ForwardPass
    step: int


class Samples(Observer):
    activity = "Following the samples"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._collectors: dict[str, Collector] = {}
        self._digests = FileDigests()
        self._waiting: deque[_Waiting] = deque()
        self._first_step: int | None = None
        self._last_batch: tuple[int, bytes] | None = None
        self._has_loader = False
        self._is_shifted: bool | None = None
        self._visits = self._visits_written = 0

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        passes, draws = event.now.phase.last_passes, self.context.draws.candidates()
        if (chosen := _pass_of_the_data(passes[:_MOST_PASSES], draws)) is None:
            return
        forward, inputs, main = chosen
        terms = loss_terms.built_in_terms(event.nodes)
        if [term.kind for term in terms] != ["classes"]:  # The usual loss spares the walk into the model's graph.
            outputs = [output for last in passes[-2:] for output in last.outputs().values()]
            terms = loss_terms.terms_of(event.losses, outputs, may_wait=not devices.is_deferred(main.device))
        term = next((term for term in terms if term.target.numel() in main.shape[:2]), next(iter(terms), None))
        task = self.context.task
        if (
            term
            and term.kind == "classes"
            and main.ndim > 1
            and main.shape[0] != main.shape[1]
            and not self._collectors
        ):
            task.is_sequence_first = term.target.numel() == main.shape[1] and not any(
                draw.size == len(main) for draw in draws
            )
            if main.ndim == 2 and term.target.numel() == main.numel() and not devices.is_deferred(main.device):
                arrays = ArrayReadout({"tokens": main, "targets": term.target.reshape(main.shape)}).arrays()
                task.is_sequence_first = follows_down_the_rows(arrays["tokens"], arrays["targets"])
        if (given := Given.of(inputs, task.is_sequence_first)) is None:
            return
        if term and term.target.ndim and len(term.target) < given.count and not self._collectors:
            task.labels_of_some_rows = signature_of(term.target)
        # Each step empties the processor's caches, so small batches cost much less if several are handled in a row.
        is_small, is_late = given.shown.numel() <= _MOST_GROUPED_VALUES, devices.is_deferred(main.device)
        given = given.detached() if is_late or is_small else given
        score = self._scoring(given, term, forward, inputs)
        signature = signature_of(term.target) if term and draws and term.target.numel() == given.count else None

        @cache
        def numbers() -> tuple[Scores | None, ArrayReadout]:
            tensors = given.small | (scored.tensors if (scored := score()) else {})
            if signature is not None and scored and scored.kind == "class":
                tensors["label_signature"] = signature
            return scored, ArrayReadout(tensors)

        if is_late:
            numbers()
        self._waiting.append(_Waiting(given, numbers, draws, forward, event.now.expected_step))
        if is_late or not is_small or len(self._waiting) >= _GROUP or not self._collectors:
            self._take_arrived(wait=not is_late or len(self._waiting) > _MOST_WAITING)

    def _scoring(
        self, given: Given, term: loss_terms.Term | None, forward: ForwardPass, inputs: Inputs
    ) -> Callable[[], Scores | None]:
        """Take now what the script may free or change. The function that is returned does the rest."""
        is_text = given.geometry.kind == "tokens"
        if is_text and (fused := FusedOutput.among(forward.outputs(), inputs, forward.module)):
            scored: Scores | None = scores.of_fused(fused)
        elif term is None or term.output is None or term.kind == "shares":
            scored = self._of_labels_alone(given, forward, inputs)
        elif term.kind != "classes":
            scored = scores.of_values(term.kind, term.output, term.target, given.count)
        elif (size := term.target.numel()) == given.count or size % given.count:
            scored = scores.of_classes(term.output, term.target, given.count, term.ignored, is_text)
        else:
            self.context.task.ignored = term.ignored
            target = term.target.to(term.output.device, torch.int64, copy=True)
            logs = scores.of_the_targets(term.output, target)
            if self.context.task.is_sequence_first and term.output.ndim == 2:
                logs, target = (values.reshape(-1, given.count).T for values in (logs, target))
            return partial(scores.of_positions, logs, target, given.count, term.classes, term.ignored, is_text)
        copied = scored and scored.detached()
        return lambda: copied

    def _of_labels_alone(self, given: Given, forward: ForwardPass, inputs: Inputs) -> Scores | None:
        """A fused or chunked loss has no graph to read, and the model's labels are all that is known."""
        if self._is_shifted is None and forward.module is not None:
            self._is_shifted = scores.shifts_its_labels(forward.module)
        labels = scores.labels_among(inputs, bool(self._is_shifted))
        if labels is not None and given.geometry.kind == "tokens" and labels.ndim == 2 and len(labels) == given.count:
            return Scores("tokens", {"token_targets": labels.long().masked_fill(labels < 0, IGNORED)})
        return None

    def _take_arrived(self, wait: bool) -> None:
        while self._waiting and (wait or self._waiting[0].numbers()[1].has_arrived()):
            given, numbers, draws, forward, step = self._waiting.popleft()
            scored, readout = numbers()
            arrays = readout.arrays()
            signatures = [arrays[key] for key in ("signature", "label_signature") if key in arrays]
            draw = self.context.draws.take(draws, given.count, signatures)
            identities = draw.identities if draw else None
            self._learn_the_task(scored, draw, arrays.get("label_signature"))
            # Beside a loader's samples, other batches are made up: a generator's noise, or an attack's pictures.
            self._has_loader |= identities is not None
            if self._has_loader and identities is None:
                continue
            batch = given.batch(
                step, arrays, scored.shown if scored else None, identities, self.context.special_tokens.get("pad")
            )
            # SAM and its like go through a batch twice in one step.
            this = step, (batch.contents if identities is None else identities.indices).tobytes()
            if this != self._last_batch:
                self._last_batch = this
                self._add(
                    self._collectors[TRAINING].info
                    if TRAINING in self._collectors
                    else _info(given, scored, draw, forward),
                    batch,
                )

    def _learn_the_task(self, scored: Scores | None, draw: Draw | None, labels: Array | None) -> None:
        task = self.context.task
        if scored:
            task.class_count = scored.class_count if scored.kind == "class" else task.class_count or 0
        if draw and labels is not None and draw.signatures and not task.takes_the_loaders_labels:
            task.takes_the_loaders_labels = labels.tobytes() in draw.signatures.values()

    def on_samples_evaluated(self, event: events.SamplesEvaluated) -> None:
        self._take_arrived(wait=True)
        self._add(event.info, event.batch)

    def _add(self, info: SplitInfo, batch: SampleBatch) -> None:
        if info.name not in self._collectors:
            if len(self._collectors) >= _MOST_SPLITS:
                self.notes.add(f"Samples are followed for only {_MOST_SPLITS} data sets.", warn=False)
                return
            # Each split gets half of what the earlier ones have left, and gives half of that to its examples.
            room = min(self.writer.space.room_for_samples(None), 2**40) / 2 ** (len(self._collectors) + 2)
            most = min(
                _MOST_TRAINING_SAMPLES if info.is_training else _MOST_EVALUATION_SAMPLES, room // BYTES_PER_SAMPLE
            )
            self._collectors[info.name] = Collector(
                info, max(int(most), 0), min(max(room, 0), _MOST_EXAMPLE_BYTES), self.context.contents
            )
        collector = self._collectors[info.name]
        if collector.info.target_kind is None and info.target_kind:
            collector.info = replace(collector.info, target_kind=info.target_kind, class_count=info.class_count)
        if info.scanned_at != collector.info.scanned_at is None:
            collector.info = replace(collector.info, scanned_at=info.scanned_at)
        if (batch.tokens is not None) == (collector.info.input_kind == "tokens"):
            collector.add(batch)
            self._visits += len(batch.contents)

    def on_step_ended(self, event: events.StepEnded) -> None:
        self._first_step = event.step if self._first_step is None else self._first_step

    def on_saved(self, event: events.Saved) -> None:
        if self._visits > _GROWTH * self._visits_written:
            self._write(event.step)

    def on_training_ending(self, event: events.TrainingEnding) -> None:
        if event.step is not None:
            self._write(event.step)

    def _write(self, step: int) -> None:
        self._take_arrived(wait=True)
        splits = [split for collector in self._collectors.values() if len(split := collector.split())]
        if splits and self._visits > self._visits_written:
            self._visits_written = self._visits
            self._digests.give_to(splits)
            self.writer.save_samples(step if self._first_step is None else self._first_step, splits)
        for split in (split for split in splits if split.info.unfollowed_visits):
            self.notes.add(f"Of {split.name}, only the first {len(split):,} samples are followed.", warn=False)


def _pass_of_the_data(
    passes: list[ForwardPass], draws: tuple[Draw, ...]
) -> tuple[ForwardPass, Inputs, torch.Tensor] | None:
    """Choose the first pass whose input is as large as a loader's, or else the first of all."""
    first = None
    for forward in passes:
        if main := main_among(inputs := forward.inputs()):
            if not draws or any(main[1].numel() in draw.sizes for draw in draws):
                return forward, inputs, main[1]
            first = first or (forward, inputs, main[1])
    return first


def _info(given: Given, scored: Scores | None, draw: Draw | None, forward: ForwardPass) -> SplitInfo:
    return replace(given.info(TRAINING, forward.source, scored, draw, forward.module), is_training=True)
