"""One training and its run: a timeline whose events go to the observers, which write into one folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorlib.core.facts import NO_FACTS, Facts
from tensorlib.recorder import events
from tensorlib.recorder.extra_passes.samples import FixedSamples
from tensorlib.recorder.network.fingerprints import Ledger
from tensorlib.recorder.network.models import Model, Models
from tensorlib.recorder.observers.observer import Context, Observers
from tensorlib.recorder.observers.registry import OBSERVERS
from tensorlib.recorder.options import Options, tokens_of
from tensorlib.recorder.samples.draws import Draws
from tensorlib.recorder.samples.tokenizers import special_tokens, tokenizer_of
from tensorlib.recorder.saving.policy import SavePolicy
from tensorlib.recorder.trainings.numbering import Numbering
from tensorlib.recorder.trainings.timeline import Schedule, Timeline
from tensorlib.recording.writer import Writer


@dataclass(frozen=True)
class Plan:
    """The settings that all the trainings of one script share."""

    options: Options
    schedule: Schedule
    rank: int
    ranks: int
    finds_evaluation_loss: bool
    fixed_samples: FixedSamples | None
    listeners: Sequence[Callable[[events.Event, Writer], None]]  # They hear every training's events.
    draws: Draws
    ledger: Ledger = field(default_factory=Ledger)


class Training:
    def __init__(
        self, path: Path, plan: Plan, first_step: int | None = None, used_by_others: Callable[[], int] = lambda: 0
    ) -> None:
        options, schedule = plan.options, plan.schedule
        self.path, self.models, self._plan, self.draws = path, Models(), plan, plan.draws
        self.writer = Writer(path, plan.rank, plan.ranks, options.max_bytes, used_by_others, schedule.finds_steps)
        self._settings: Mapping[str, Any] = {}
        self._tokens: list[str] | None = None
        self.special_tokens: dict[str, int] = {}
        self._has_sought_tokenizer = False
        with self.writer.notes.guarded("Reading the settings"):
            self._settings = options.settings()
        with self.writer.notes.guarded("Reading the vocabulary"):
            self._tokens = options.tokens()
        self.numbering = Numbering(self.writer, first_step, self._begin)
        self.timeline = Timeline(self.models, self.numbering, schedule, self.publish)
        self._observers = Observers(self.writer.notes)
        policy = SavePolicy(self.writer, options.layer_samples, options.wants, options.summarises)
        context = Context(
            *(self.models, self.writer, policy, self.publish),
            *(schedule.finds_steps, plan.finds_evaluation_loss, options.extra_passes, plan.fixed_samples),
            *(plan.draws, plan.ledger, self.special_tokens),
        )
        for kind in OBSERVERS:
            self._observers.add(kind(context))

    @property
    def has_stepped(self) -> bool:
        return self.numbering.last is not None

    def _begin(self) -> None:
        self._find_tokenizer()
        settings = {**self._settings, "special_tokens": self.special_tokens or None, "last_step": None}
        self.writer.begin(settings, self._tokens, self._plan.options.oov_buckets)

    def _find_tokenizer(self) -> None:
        if self.models.all and not self._has_sought_tokenizer:
            self._has_sought_tokenizer, tokenizer = True, self._plan.options.tokenizer
            with self.writer.notes.guarded("Reading the vocabulary"):
                if self._tokens is None and self._plan.schedule.finds_steps:
                    self._tokens = tokens_of(tokenizer := tokenizer_of(self.models))
                self.special_tokens |= special_tokens(tokenizer, self.models)

    def add(self, model: Model) -> None:
        self.models.add(model)
        self.timeline.optimizers.read(
            again=True, awaits_new_models=self._plan.schedule.finds_models and not self.timeline.steps
        )

    def publish(self, event: events.Event) -> None:
        if isinstance(event, events.FaultSuspected):
            event.phase.is_suspect = True
        elif isinstance(event, events.BackwardStarted):
            self._find_tokenizer()
        self._observers.publish(event)
        if isinstance(event, events.StepEnded | events.TrainingEnding) and event.step is not None:
            self._log_reports(event.step)
        for listener in self._plan.listeners:
            listener(event, self.writer)

    def _log_reports(self, step: int) -> None:
        facts: dict[tuple[int, str], Facts] = {}
        for observer in self._observers.all:
            while observer.reports:
                report = observer.reports.pop(0)
                with self.writer.notes.guarded(observer.activity):
                    key = step if report.step is None else report.step, report.mode
                    if (made := report.make()) is not NO_FACTS:
                        facts[key] = facts.get(key, NO_FACTS).merged(made)
        for (number, mode), merged in facts.items():
            self.writer.log(number, mode, facts=merged)

    def end(self, has_weights: bool = True) -> None:
        """`has_weights` is false once the script has initialised the model again."""
        with self.writer.notes.guarded("Finishing the recording"):
            self.timeline.end(has_weights)
        if self.has_stepped:
            self.writer.write_settings({"last_step": self.numbering.last})
        self.writer.close()
