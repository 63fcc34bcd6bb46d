"""The base class of observers, and the dispatch of events to them."""

import typing
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from tensorlib.analysis.samples.collecting import Contents
from tensorlib.core.facts import Facts
from tensorlib.recorder.events import Event
from tensorlib.recorder.extra_passes.samples import FixedSamples
from tensorlib.recorder.network.fingerprints import Ledger
from tensorlib.recorder.network.models import Models
from tensorlib.recorder.samples.draws import Draws
from tensorlib.recorder.samples.given import TrainingTask
from tensorlib.recorder.saving.policy import SavePolicy
from tensorlib.recording.notes import Notes
from tensorlib.recording.writer import Writer


@dataclass(frozen=True)
class Context:
    models: Models
    writer: Writer
    policy: SavePolicy
    publish: Callable[[Event], None]
    finds_steps: bool  # Otherwise the user says where each step ends.
    finds_evaluation_loss: bool
    may_run_extra_passes: bool
    fixed_samples: FixedSamples | None
    draws: Draws
    ledger: Ledger
    special_tokens: Mapping[str, int]  # It is filled in once the tokenizer has been found.
    task: TrainingTask = field(default_factory=TrainingTask)
    contents: Contents = field(default_factory=Contents)


class Report(NamedTuple):
    make: Callable[[], Facts]
    step: int | None  # None for the step that is under way.
    mode: str


class Observer:
    """Each method named `on_*` receives the events of the type that its `event` parameter is annotated with."""

    activity: str  # This begins the warning if the observer fails, as in "Saving a step".

    def __init__(self, context: Context) -> None:
        self.context = context
        self.models = context.models
        self.writer = context.writer
        self.notes = context.writer.notes
        self.reports: list[Report] = []

    def report(self, make: Callable[[], Facts], step: int | None = None, mode: str = "train") -> None:
        """Queue facts to be built when the step ends, since its number and the models' names are final only then."""
        self.reports.append(Report(make, step, mode))


class Observers:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self.all: list[Observer] = []
        self._handlers: dict[type, list[tuple[Callable[[Any], None], str]]] = defaultdict(list)

    def add(self, observer: Observer) -> None:
        self.all.append(observer)
        for name, event in _events_of(typing.cast(type, type(observer))).items():
            self._handlers[event].append((getattr(observer, name), observer.activity))

    def publish(self, event: Event) -> None:
        """If one observer fails, the run says so and the others go on."""
        for handler, activity in self._handlers[type(event)]:
            try:
                handler(event)
            except Exception as error:
                self._notes.add_failure(activity, error)


@cache
def _events_of(observer: type) -> dict[str, type]:
    handlers = (name for name in dir(observer) if name.startswith("on_"))
    return {name: typing.get_type_hints(getattr(observer, name))["event"] for name in handlers}
