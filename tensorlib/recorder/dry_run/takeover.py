"""Records a script's first steps, takes over its process for the experiments, and then waits to be killed."""

import math
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from msgspec.structs import replace

from tensorlib.core.credentials import settings_in_arguments
from tensorlib.core.errors import NO_STEP
from tensorlib.core.text import listing, plural
from tensorlib.recorder import events
from tensorlib.recorder.dry_run.file_guard import FileGuard
from tensorlib.recorder.dry_run.fitting import Fitting
from tensorlib.recorder.dry_run.inspection import Inspection
from tensorlib.recorder.dry_run.loaders import Loaders
from tensorlib.recorder.dry_run.round_trip import Constructions
from tensorlib.recorder.dry_run.witness import Witness
from tensorlib.recorder.options import Options
from tensorlib.recorder.pytorch import hooks
from tensorlib.recorder.pytorch.patches import Patches
from tensorlib.recorder.session import Session
from tensorlib.recorder.trainings.training import Training
from tensorlib.recording.endings import Ending, endings_in
from tensorlib.recording.journal import THREAD_NAME
from tensorlib.recording.notes import tell
from tensorlib.recording.writer import Writer

_MAX_BYTES = 10**9
_SCAN_SHARE = 0.5  # Of the time that the script has taken so far.
_LEAST_FIT_SECONDS = 10
_SPARE_STEPS = 2  # Fitting stays so far from the script's end, where it would save its model.
_WATCH_SECONDS, _GRACE_SECONDS = 0.2, 1.0
_OWN_RANKS = "start ranks of its own, which can't be tested. Start it with torchrun --no-python tensorloupe test"


class Takeover:
    def __init__(self, folder: str, options: Mapping[str, Any], guard: FileGuard) -> None:
        self._folder, self._steps, self._scan_seconds = Path(folder), options["steps"], options["data_seconds"]
        self._start, self._process, self._parent = options["start"], os.getpid(), os.getppid()
        self._patches, self._loaders, self._constructions = Patches(), Loaders(), Constructions()
        self._guard = guard
        self._witness = Witness(self._loaders)
        self._lock = threading.RLock()  # The thread that holds it inspects the script, or ends it.
        self._training: Training | None = None
        self._inspection: Inspection | None = None
        self._fitting: Fitting | None = None
        self._is_ending, self._deadline = False, math.inf
        guard.torch_imported(self._patches, self._end_before)
        for part in self._loaders, self._constructions, self._witness:
            part.install(self._patches)
        self._refuse_own_ranks()
        settings = Options(
            every=-(-self._steps // 2),
            max_bytes=_MAX_BYTES,
            live_check=False,
            config=settings_in_arguments(sys.argv[1:]) or None,
        )
        listeners = [self._note, self._witness.note]
        self._session = Session(
            folder, None, settings, finds_steps=True, last_step=self._steps - 1, listeners=listeners
        )
        self._session.between_steps = self._between_steps
        self._session.training.writer.announces_first_save = False
        Session.diverted_to = Path(options["scratch"])
        threading.Thread(target=self._watch, name=THREAD_NAME, daemon=True).start()

    def _refuse_own_ranks(self) -> None:
        """They would train to the end, unguarded."""
        is_a_rank = "LOCAL_RANK" in os.environ

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "subprocess.Popen" and not is_a_rank and "LOCAL_RANK" in (arguments[3] or ()):
                self._end_before(_OWN_RANKS)

        sys.addaudithook(audit)
        for module in torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]:
            self._patches.wrap(module, "start_processes", lambda _: lambda *a, **k: self._end_before(_OWN_RANKS))

    def _note(self, event: events.Event, writer: Writer) -> None:
        if isinstance(event, events.BackwardStarted):
            if self._training is None:
                self._guard.training_begins(self._patches)
            self._training = self._session.router.current() or self._training

    def _between_steps(self) -> None:
        if self._session.steps < self._steps:
            return
        with self._lock:
            inspection = self._inspect()
            kept = next(iter(self._witness.passes.values()), None)
            steps = self._steps
            if inspection.length:
                steps = min(steps, inspection.length.updates - self._witness.steps - _SPARE_STEPS)
            reasons = {
                "no forward pass was seen": kept is None,
                "it takes one optimizer": len(self._witness.optimizers) != 1,
                "the loss isn't finite": kept
                and not all(weight.isfinite().all() for weight in kept.module.parameters()),
                "too few steps were left": steps <= 0,
            }
            if kept is None or any(reasons.values()):
                inspection.skip("loss", "fitting one batch", next(reason for reason in reasons if reasons[reason]))
                self._end(Ending())
            self._loaders.repeat_last_batches()
            self._fitting = Fitting(kept.module, steps, self._session.plan.ranks > 1, lambda: self._end(Ending()))
            # An evaluation that runs over the repeating loader would never end.
            self._deadline = time.time() + max(_LEAST_FIT_SECONDS, time.time() - self._start)
            hooks.attach(self._fitting)

    def _inspect(self, is_quick: bool = False) -> Inspection:
        """Make the experiments that need no further steps, and close the recording."""
        if self._inspection is not None:
            return self._inspection
        session, training = self._session, self._training or self._session.training
        self._inspection = inspection = Inspection(training, self._witness)
        seconds = self._scan_seconds or _SCAN_SHARE * (time.time() - self._start)
        if not is_quick:
            tell(f"Took {plural(session.steps, 'step')}. Testing the model, and the data for up to {seconds:,.0f} s.")
            with hooks.working():
                session.interrupt()
                training.timeline.finish_step()
                training.publish(events.EvaluationsEnding())
                inspection.scan_data(self._loaders, seconds)
                if training.has_stepped:
                    inspection.experiment_on_models(self._constructions)
        session.close()
        if training.has_stepped and not is_quick:
            inspection.run_schedule_ahead()
        return inspection

    def script_ended(self, error: BaseException | None) -> NoReturn:
        """The script's exit handlers don't run, as this never returns."""
        has_failed = error is not None and not (isinstance(error, SystemExit) and error.code in (0, None))
        if self._inspection is not None:  # The experiments have changed its course, so an error may not be its own.
            self._end(Ending())
        if isinstance(error, SystemExit) and has_failed:
            print(error.code if isinstance(error.code, str) else f"Exit status {error.code}", file=sys.stderr)
        elif error is not None and has_failed:
            sys.__excepthook__(type(error), error, error.__traceback__)
        with self._lock:
            inspection = self._inspect()
            inspection.results = replace(inspection.results, is_cut_short=has_failed)
            inspection.skip("loss", "fitting one batch", f"the script {'failed' if has_failed else 'ended'} first")
            if has_failed:
                self._end(Ending(f"The script failed after {plural(self._session.steps, 'step')}.", has_failed=True))
            self._end(Ending() if self._session.steps else Ending(NO_STEP, has_failed=True))

    def _end_before(self, harm: str) -> NoReturn:
        steps = self._session.steps
        ending = Ending(f"The test ended after {plural(steps, 'step')}, as the script was about to {harm}.", not steps)
        if os.getpid() != self._process:  # A loader's worker can't reach the recording.
            ending.write(self._folder, self._session.plan.rank)
            _wait_to_be_killed()
        with self._lock:
            if self._inspection is None:
                self._inspect(is_quick=not steps).skip("loss", "fitting one batch", "the test ended first")
            self._end(Ending() if self._fitting else ending)

    def _end(self, ending: Ending) -> NoReturn:
        with self._lock:
            try:
                if not self._is_ending:
                    self._is_ending = True
                    self._write_results(ending)
            finally:
                for stream in sys.stdout, sys.stderr:
                    with suppress(OSError, ValueError):
                        stream.flush()
                ending.write(self._folder, self._session.plan.rank)
                _wait_to_be_killed()

    def _write_results(self, ending: Ending) -> None:
        inspection, plan = self._inspect(is_quick=True), self._session.plan
        if self._fitting:
            fit = inspection.attempt("loss", "fitting one batch", self._fitting.result)
            inspection.results = replace(inspection.results, fit=fit)
        training = self._training or self._session.training
        writer = Writer(training.path, plan.rank, plan.ranks)
        writer.log(training.numbering.last or 0, "train", facts=inspection.facts)
        if removed := [shlex.quote(os.path.relpath(path)) for path in self._guard.remove_checkpoints()]:
            writer.notes.add(f"The checkpoints that the test saved were removed: {listing(removed, 3)}.", warn=False)
        if ending.reason:
            writer.notes.add(ending.reason, warn=False)
        writer.begin()
        writer.close()

    def _watch(self) -> None:
        """End with the command, should it be killed, and with the other ranks, and when fitting takes too long."""
        follower = threading.Thread(target=self._end_from_outside, name=THREAD_NAME, daemon=True)
        while os.getppid() == self._parent:
            time.sleep(_WATCH_SECONDS)
            has_another_ended = self._session.plan.ranks > 1 and endings_in(self._folder)
            if follower.ident is None and (has_another_ended or time.time() > self._deadline):
                follower.start()
        os.killpg(0, signal.SIGKILL)

    def _end_from_outside(self) -> None:
        time.sleep(_GRACE_SECONDS)  # This rank may be about to end by itself.
        self._end(Ending())


def _wait_to_be_killed() -> NoReturn:
    while True:
        time.sleep(60)
