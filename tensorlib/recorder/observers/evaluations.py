"""Follows every pass without gradients: its samples, its targets, and how well the model did on them all."""

import math
from collections import Counter
from itertools import count

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensorlib.analysis.samples.collecting import Identities
from tensorlib.core.facts import Facts
from tensorlib.recorder import events
from tensorlib.recorder.network.forward import Inputs
from tensorlib.recorder.network.state import weights_size
from tensorlib.recorder.observers.modes import depends_on_its_mode
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.observers.repeated_use import is_worth_following
from tensorlib.recorder.pytorch import hooks, source_lines
from tensorlib.recorder.pytorch.devices import ArrayReadout
from tensorlib.recorder.pytorch.reported_results import reports
from tensorlib.recorder.pytorch.source_lines import Site
from tensorlib.recorder.pytorch.tensors import tensors_in
from tensorlib.recorder.samples.boxes import has_boxes
from tensorlib.recorder.samples.draws import Draw, signature_of
from tensorlib.recorder.samples.evaluated_batch import (
    EvaluatedBatch,
    predictions_among,
    take_drawn_targets,
    without_broadcast,
)
from tensorlib.recorder.samples.evaluation_round import EvaluatedSplit, ModelKind, Round
from tensorlib.recorder.samples.evaluation_tensors import EvaluationTensors
from tensorlib.recorder.samples.given import Given, main_among
from tensorlib.recorder.samples.target_search import Match, match_by_values
from tensorlib.recorder.saving.fused_heads import FusedOutput

_MOST_BYTES, _SHARE_OF_MAX_BYTES = 2**25, 1 / 200
_MOST_SPLITS, _MOST_BEFORE_TRAINING = 7, 16
_MOST_UNSCORED_PASSES = 256  # Of one round. The rest are only counted.
_MOST_WAITING_VALUES = 2**24
_SAME_SHAPES = 0.8
_MOST_PRINTED = 8


def _key_of(event: events.Inferred | events.Generated) -> object:
    return event.step, event.site, id(event.module)


class Evaluations(Observer):
    activity = "Following an evaluation"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._round: Round | None = None
        self._paused: dict[object, Round] = {}  # Several models or lines may take turns on one loader's batches.
        self._splits: dict[object, EvaluatedSplit] = {}  # By data set, and by site with its turn in the step.
        self._turns: Counter[tuple[int | None, Site]] = Counter()
        self._unscored: dict[Site, tuple[int, int]] = {}  # How many rounds have had no targets, and the last's step.
        self._kinds = WeakIdKeyDictionary()
        self._shapes: dict[int, Counter[torch.Size]] = {}  # A script may free its model before it loads a copy.
        self._saved_at: tuple[int, dict[str, Round]] = (-1, {})
        self._was_training = False
        self._before_training = 0

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        for model in self.models.all if event.now.is_audited else ():
            if (root := model.root) is not None and model.root_id not in self._shapes:
                self._shapes[model.root_id] = _values_by_shape(root)
        self._was_training = any(forward.training for forward in event.now.phase.last_passes)
        if self._round and self._round.batch and self._round.batch[0].has_gradients:
            self._round, self._paused = None, {}  # It was training after all.
        self._finish()

    def on_inferred(self, event: events.Inferred) -> None:
        # Not everyone turns gradients off to evaluate.
        if (event.has_gradients and not self._was_training) or (main := main_among(event.inputs)) is None:
            return
        outputs, current = dict(tensors_in(event.output, "output")), self._round
        if current and current.batch and current.key == _key_of(event) and event.part != current.first_part:
            current.batch[0].answer = None  # What a `forward` compares on its way is no target.
            self._look_for_targets(current, current.batch[0], event, outputs)
            return
        if current and current.batch and current.step == event.step and event.search.is_derived(main[1]):
            if not current.batch[0].answer:  # The script calls the parts of its model one after another.
                self._look_for_targets(current, current.batch[0], event, outputs)
            return
        if current and current.batch and self._is_a_later_time_step(current, event):
            current.is_unrolled = True
            self._look_for_targets(current, current.batch[0], event, outputs)
            return
        taken = self._take_batch(event, event.inputs, is_generation=False)
        if taken:
            taken[0].first_part = event.part
            taken[0].has_boxes, taken[1].has_gradients = has_boxes(outputs), event.has_gradients
            self._look_for_targets(*taken, event, outputs)

    def _is_a_later_time_step(self, current: Round, event: events.Inferred) -> bool:
        """A recurrent cell is called on one batch again and again, and is given the state that it has returned."""
        assert current.batch
        batch, draw = current.batch
        is_the_same_batch = not batch.answer and (draw is None or draw is self.context.draws.latest)
        return (
            current.key == _key_of(event)
            and is_the_same_batch
            and any(map(event.search.is_derived, event.inputs.values()))
        )

    def on_generated(self, event: events.Generated) -> None:
        if taken := self._take_batch(event, event.inputs, is_generation=True):
            taken[1].given.small["generated"] = event.continuation

    def _take_batch(
        self, event: events.Inferred | events.Generated, inputs: Inputs, is_generation: bool
    ) -> tuple[Round, EvaluatedBatch] | None:
        current = self._round
        if current is None or current.key != _key_of(event):
            if not self._is_in_the_same_loop(event):
                self._finish()
            self._pause()
            current = self._round = self._paused.pop(_key_of(event), None) or self._open(event, is_generation)
        self._close_batch(current)
        reports.clear()
        is_endless = current.passes >= _MOST_UNSCORED_PASSES and not current.totals and current.iterator is None
        is_sequence_first = self.context.task.is_sequence_first
        given = Given.of(inputs, is_sequence_first) if current.is_followed and not is_endless else None
        if given is None:
            main = main_among(inputs)
            current.passes += 1
            current.samples += len(main[1]) if main and main[1].ndim > 1 else 1
            return None
        draws, draw = self.context.draws, None
        if candidates := draws.candidates():
            signature = ArrayReadout({"signature": given.small["signature"]}).arrays()["signature"]
            draw = draws.take(candidates, given.count, [signature])
        if draw and current.iterator not in (None, draw.iterator):
            self._finish()
            current = self._open(event, is_generation)
        current.iterator = draw.iterator if draw else current.iterator
        current.data_name = draw.dataset.name if draw else current.data_name
        current.split = current.split or self._split_of(current, draw)
        current.passes, current.samples = current.passes + 1, current.samples + given.count
        current.batch = EvaluatedBatch(given, event.module, self.context.task.ignored), draw
        return current, current.batch[0]

    def _is_in_the_same_loop(self, event: events.Inferred | events.Generated) -> bool:
        latest, rounds = self.context.draws.latest, [*self._paused.values(), *filter(None, [self._round])]
        # Without a loader, a script slices its batches itself, and only the step says that the loop is over.
        iterators = {other.iterator for other in rounds}
        is_drawing = iterators == {None} or (latest is not None and latest.iterator in iterators)
        return is_drawing and rounds[0].step == event.step and len(rounds) <= _MOST_SPLITS

    def _open(self, event: events.Inferred | events.Generated, is_generation: bool) -> Round:
        site, step = event.site, event.step
        kind: ModelKind = "trained" if event.is_trained_model else self._kind_of(event.module, step)
        rounds, last = self._unscored.get(site, (0, 0))
        is_seldom = is_worth_following(rounds, (step or 0) - last)
        is_followed = step is not None and kind != "other" and is_seldom
        source = event.source
        if is_followed:
            hooks.watch_reported_results()
        self._round = Round(step, site, id(event.module), kind, source, event.search, is_followed, is_generation)
        self._round.is_in_training_mode = is_followed and kind == "copy" and _runs_in_training_mode(event.module)
        return self._round

    def _kind_of(self, module: nn.Module, step: int | None) -> ModelKind:
        if step is not None and module not in self._kinds:
            theirs = _values_by_shape(module)
            is_alike = any(
                (theirs & ours).total() > _SAME_SHAPES * max(theirs.total(), ours.total())
                for ours in self._shapes.values()
            )
            self._kinds[module] = "copy" if is_alike else "other"
        return "copy" if module in self._kinds and self._kinds[module] == "copy" else "other"

    def _split_of(self, current: Round, draw: Draw | None) -> EvaluatedSplit:
        self._turns = Counter({key: turns for key, turns in self._turns.items() if key[0] == current.step})
        self._turns[current.step, current.site] += 1
        by_site = current.site, self._turns[current.step, current.site] if draw else 1
        by_data = (draw.dataset.serial, current.is_generation, current.kind) if draw else by_site
        split = self._splits.get(by_data) or self._splits.get(by_site)
        if split is None:
            # One function often evaluates several data sets, so the outermost line tells them apart.
            line = next((number for file, number in reversed(current.site.lines) if source_lines.is_the_users(file)), 0)
            plain = "generation" if current.is_generation else "evaluation"
            wanted = [draw.dataset.name if draw else "", plain, f"{plain}_at_line_{line}"]
            taken = {"", "train", *(other.name for other in self._splits.values())}
            numbered = (f"{wanted[-1]}_{number}" for number in count(2))
            name = next((name for name in wanted if name not in taken), None) or next(
                name for name in numbered if name not in taken
            )
            split = EvaluatedSplit(name, f"{name}/" if draw and draw.dataset.is_trained_on else None)
        if len(self._splits) < 1024:
            self._splits[by_data] = self._splits[by_site] = split
        return split

    # Targets.

    def _look_for_targets(self, current: Round, batch: EvaluatedBatch, event: events.Inferred, outputs: Inputs) -> None:
        predictions = predictions_among(outputs, batch.given.count)
        labels = batch.labels_among(event.inputs, returns_a_loss=any(not tensor.ndim for tensor in outputs.values()))
        current.has_reported_loss |= labels is not None
        if fused := FusedOutput.among(outputs, event.inputs, event.module):
            batch.take_fused(fused)
        elif labels is not None:
            answers = (batch.fitted(name, prediction.detach(), labels) for name, prediction in predictions.items())
            batch.answer = next(filter(None, answers), None)
        if batch.answer:
            batch.reduce_answer()
            if batch.answer.scores.kind == "tokens":
                event.search.start(outputs)
        elif labels is not None and batch.given.geometry.kind == "tokens" and labels.ndim == 2:
            batch.keep_targets(labels)
        else:
            batch.keep_outputs(outputs)
            event.search.start(outputs, 0 if self.context.task.labels_of_some_rows is None else batch.given.count)

    def on_compared(self, event: events.Compared) -> None:
        current, match = self._round, event.match
        if current is None or current.batch is None:
            return
        if match.rows is not None:
            self._compare_rows(current, match, match.rows)
            return
        if match.is_broadcast(current.batch[0].given.count):
            current.broadcast = [list(match.prediction.shape), list(match.target.shape)]
        if current.batch[0].answer:
            return
        match = match.with_positions_put_back(current.batch[0].given.count)
        if (current.waiting and self._compare_all(current, match)) or current.batch[0].compare(match):
            current.has_loss_function |= match.use not in ("equality", "difference")
            current.batch[0].reduce_answer()
            if current.batch[0].given.geometry.kind != "tokens":
                current.search.stop()

    def _compare_rows(self, current: Round, match: Match, rows: torch.Tensor) -> None:
        """Each set of a graph's nodes that the script scores after one pass is an evaluation of its own."""
        assert current.batch
        if len(current.scored_rows) >= _MOST_SPLITS or any(map(rows.equal, current.scored_rows)):
            return
        part = current.batch[0].of_rows(rows)
        if not part.compare(match):
            return
        part.reduce_answer()
        turn = len(current.scored_rows)
        site = Site(current.site.lines, (*current.site.columns, turn))
        fresh = Round(current.step, site, current.module, current.kind, current.source, current.search, True)
        subset = self._paused.setdefault(fresh.key, fresh)
        subset.split = subset.split or (self._split_of(subset, None) if turn else current.split)
        subset.passes, subset.samples = subset.passes + 1, subset.samples + len(rows)
        subset.has_loss_function |= match.use not in ("equality", "difference")
        trained = self.context.task.labels_of_some_rows
        subset.trained_samples += len(rows) * (trained is not None and signature_of(match.target).equal(trained))
        current.scored_rows.append(rows)
        current.has_subsets = True
        self._add(subset, part, None)

    def on_scored(self, event: events.Scored) -> None:
        current = self._round
        if current is None or current.batch is None or current.batch[0].answer or not current.batch[0].outputs:
            return
        name = next(iter(current.batch[0].outputs))
        parts = [batch.outputs.get(name) for batch, _ in (*current.waiting, current.batch)]
        outputs = [part.cpu() for part in parts if part is not None]
        if len(outputs) == len(parts) and (
            match := match_by_values(name, outputs, event.first, event.second, event.are_classes)
        ):
            self._compare_all(current, match)

    def _compare_all(self, current: Round, match: Match) -> bool:
        """Some scripts join all their predictions, and compare them with the targets only then."""
        batches = [batch for batch, _ in (*current.waiting, *filter(None, [current.batch]))]
        sizes, target = [batch.given.count for batch in batches], without_broadcast(match.target)
        if not (match.prediction.shape[:1] == target.shape[:1] == (sum(sizes),)):
            return False
        parts = zip(batches, match.prediction.split(sizes), target.split(sizes), strict=True)
        fits = [batch.compare(match._replace(prediction=ours, target=theirs)) for batch, ours, theirs in parts]
        return all(fits)

    def on_loss_evaluated(self, event: events.LossEvaluated) -> None:
        if self._round:
            self._round.has_reported_loss = True

    # Ends.

    def _close_batch(self, current: Round, is_last: bool = False) -> None:
        if current.batch and not current.scored_rows:
            batch, draw = current.batch
            if draw and not batch.answer:
                batch.keep_drawn(draw)
            current.waiting.append(current.batch)
        current.batch, current.scored_rows = None, []
        is_settled = bool(current.waiting) and (current.waiting[-1][0].answer is not None or current.is_generation)
        if is_last or is_settled or sum(batch.size for batch, _ in current.waiting) > _MOST_WAITING_VALUES:
            waiting, current.waiting = current.waiting, []
            is_whole = is_last and current.tensors is None
            batches = [batch for batch, _ in waiting]
            current.has_drawn_targets |= take_drawn_targets(batches, self.context.task, is_whole)
            for batch, draw in waiting:
                self._add(current, batch, draw)

    def _add(self, current: Round, batch: EvaluatedBatch, draw: Draw | None) -> None:
        assert current.split
        assert current.step is not None
        given, scored, arrays = batch.given, batch.scores, current.add_scores(batch)
        identities = draw.identities if draw else None
        if identities is None:  # A sample's place in the evaluation stands for its index.
            done = current.tensors.seen if current.tensors else 0
            identities = Identities(
                -1 - current.step % 2**30, np.arange(done, done + given.count), np.zeros(given.count, np.uint64)
            )
        samples = given.batch(
            current.step, arrays, scored.shown if scored else None, identities, self.context.special_tokens.get("pad")
        )
        if (info := current.split.info) is None or (scored and not info.target_kind):
            info = current.split.info = given.info(current.split.name, current.source, scored, draw, batch.module)
        self.context.publish(events.SamplesEvaluated(replace(info, is_generated=current.is_generation), samples))
        if self.context.task.labels_of_some_rows is None:
            current.trained_samples += sum(map(self.context.contents.trained.__contains__, samples.contents.tolist()))
        if current.tensors is None:
            room = min(_MOST_BYTES, self.writer.space.bound() * _SHARE_OF_MAX_BYTES)
            is_saved = self.context.finds_steps and not (current.is_generation or current.has_boxes)
            current.tensors = EvaluationTensors(room if is_saved else 0)
        current.tensors.add(batch)

    def _pause(self) -> None:
        current, self._round = self._round, None
        if current is not None:
            current.listed_tokens += current.search.listed_integers
            current.printed, current.decoded_rows = reports.accuracies()[-_MOST_PRINTED:], reports.decoded_rows
            current.search.forget()
            self._paused[current.key] = current

    def _finish(self) -> None:
        self._pause()
        rounds, self._paused = self._paused.values(), {}
        for current in rounds:
            self._close_batch(current, is_last=True)
        # The first to end gets the plain names, which belong to held-out data.
        for current in sorted(rounds, key=lambda current: current.is_on_training_data):
            if not current.has_subsets:
                self._end(current)

    def _end(self, current: Round) -> None:
        if current.split and current.totals:
            current.split.scored_at = current.step
        elif current.split and current.split.scored_at == current.step is not None:
            return  # Features that are then taken from the same data don't replace its evaluation.
        rounds, last = self._unscored.pop(current.site, (0, 0))
        is_seldom = is_worth_following(rounds, (current.step or 0) - last)
        if not current.totals and len(self._unscored) < 1024:
            self._unscored[current.site] = rounds + 1, current.step or 0
        if current.is_followed or is_seldom:
            self._log(current)
        if (split := current.split) and current.tensors and current.tensors.count and current.step is not None:
            split.latest = current
            if split.is_due:
                self._save(split)

    def _log(self, current: Round) -> None:
        evaluation, split = current.result(), current.split
        facts = Facts(evaluated={split.name if split else f"at {current.source}": evaluation})
        if current.step is None:
            self._before_training += 1
            if self._before_training <= _MOST_BEFORE_TRAINING:
                self.report(lambda: facts, mode="eval")
            return
        values: dict[str, float] = {}
        if split and current.totals and self.context.finds_evaluation_loss:
            has_own_loss = current.has_loss_function and not current.has_reported_loss
            named = {"accuracy": evaluation.accuracy, "loss": evaluation.loss if has_own_loss else None}
            values = {self._prefix(split, True) + name: value for name, value in named.items() if value is not None}
        self.writer.log(current.step, "eval", values, facts)

    def _prefix(self, split: EvaluatedSplit, has_targets: bool) -> str:
        is_taken = any(other.prefix == "" for other in self._splits.values())
        if split.prefix is None and (has_targets or is_taken):
            split.prefix = f"{split.name}/" if is_taken else ""
        # Until an evaluation with targets comes, the first without any has the plain names.
        is_first = split is next(iter(self._splits.values()))
        return split.prefix if split.prefix is not None else "" if is_first else f"{split.name}/"

    def on_saved(self, event: events.Saved) -> None:
        for split in self._splits.values():
            split.is_due = True

    def on_weights_saved(self, event: events.WeightsSaved) -> None:
        self._finish()

    def on_weights_loaded(self, event: events.WeightsLoaded) -> None:
        self._finish()

    def on_evaluations_ending(self, event: events.EvaluationsEnding) -> None:
        self._finish()
        waiting = {split: latest.step or 0 for split in self._splits.values() if (latest := split.latest)}
        for split in sorted(waiting, key=waiting.__getitem__):
            self._save(split)

    def _save(self, split: EvaluatedSplit) -> None:
        """A step's file holds all the evaluations of that step, so it is written again for each."""
        current, split.latest, split.is_due = split.latest, None, False
        assert current
        assert current.step is not None
        if current.step < self._saved_at[0] or not self.writer.save_budget(weights_size(self.models)):
            return
        rounds = self._saved_at[1] if self._saved_at[0] == current.step else {}
        self._saved_at = current.step, rounds | {self._prefix(split, bool(current.totals)): current}
        spool, items = self.writer.spool(), []
        for prefix, saved in sorted(self._saved_at[1].items(), key=lambda pair: bool(pair[0])):
            assert saved.tensors
            about = f"This is the evaluation at {saved.source}" if saved.source else "This is an evaluation"
            about += f", of {saved.data_name}" if saved.data_name else ""
            about += ", with the data loader's labels" if saved.has_drawn_targets else ""
            items += [
                item
                for item in saved.tensors.items(prefix, about, spool)
                if self.context.policy.is_wanted(item.name.removeprefix(prefix))
            ]
        if items:
            self.writer.save(current.step, "eval", items)


def _values_by_shape(module: nn.Module) -> Counter[torch.Size]:
    """A model is the same one after its adapters have been merged into it."""
    values: Counter[torch.Size] = Counter()
    for name, parameter in module.named_parameters():
        if "lora_" not in name and not nn.parameter.is_lazy(parameter):
            values[parameter.shape] += math.prod(parameter.shape)
    return values


def _runs_in_training_mode(module: nn.Module) -> bool:
    return module.training and any(layer.training and depends_on_its_mode(layer) for layer in module.modules())
