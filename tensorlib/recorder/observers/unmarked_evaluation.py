"""Finds an evaluation that calls neither `eval()` nor `no_grad()`, and so looks like training until the script ends."""

from tensorlib.core.facts import EvaluationPass, Facts
from tensorlib.recorder import events
from tensorlib.recorder.observers.modes import layers_in
from tensorlib.recorder.samples.draws import Draw, Draws
from tensorlib.recording.writer import Writer

_LEAST_BATCHES = 2


class UnmarkedEvaluation:
    """It hears all of a script's trainings, since a reloaded copy with gradients begins one of its own."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._writer: Writer | None = None  # Of the training that had the last backward pass.
        self._batches = 0
        self._last_draw: Draw | None = None
        self._found: EvaluationPass | None = None

    def note(self, event: events.Event, writer: Writer) -> None:
        if isinstance(event, events.BackwardStarted):
            self._writer, self._batches, self._found, self._last_draw = writer, 0, None, None
        elif isinstance(event, events.ForwardStarted) and event.forward.has_gradients and event.forward.training:
            draw = self._draws.latest
            if draw and draw is not self._last_draw and not draw.dataset.is_trained_on:
                self._batches, self._last_draw = self._batches + 1, draw
                if self._batches == _LEAST_BATCHES:
                    self._found = EvaluationPass(event.forward.source, True, layers_in(event.forward, training=True))
        elif isinstance(event, events.TrainingEnding) and writer is self._writer and event.step is not None:
            if self._found and self._found.active:
                writer.log(event.step, "eval", facts=Facts(unmarked_evaluation=self._found))
            self._writer = None
