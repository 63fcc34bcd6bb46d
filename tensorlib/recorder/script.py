"""Records a whole script, from the moment that it has imported torch."""

import atexit
import os
import sys
from collections.abc import Mapping
from typing import Any

from tensorlib.core.credentials import settings_in_arguments
from tensorlib.core.errors import NO_STEP
from tensorlib.recorder.live_check import how_to_check
from tensorlib.recorder.options import Options
from tensorlib.recorder.session import Session
from tensorlib.recorder.trainings.script_routing import ScriptRouter
from tensorlib.recording.notes import tell


class RecordedScript:
    def __init__(self, folder: str, options: Mapping[str, Any]) -> None:
        chosen = Options(config=settings_in_arguments(sys.argv[1:]) or None, **options)
        self._session = Session(folder, None, chosen, finds_steps=True)
        self._folder, self._process, self._may_stop = folder, os.getpid(), chosen.stop_on is not None
        self._session.between_steps = self._stop_if_due if self._may_stop else None
        self._has_failed = False
        atexit.register(self._finish)

    def _stop_if_due(self) -> None:
        if self._session.should_stop():
            self._session.close()
            if self._session.live_check:
                tell(self._session.stop_text)
            raise SystemExit(1)  # A loop that skips bad batches with `except Exception` doesn't catch this.

    def script_ended(self, error: BaseException | None) -> None:
        """A short script may end before its finding is known, and an exit handler can't change the status."""
        self._has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if self._may_stop and not self._has_failed:
            self._session.close()
            if self._session.live_check and self._session.live_check.reason_to_stop:
                raise SystemExit(1)

    def _finish(self) -> None:
        if os.getpid() != self._process:
            return
        session = self._session
        session.close()
        assert isinstance(session.router, ScriptRouter)
        folders, live_check = session.router.folders, session.live_check
        if (last := folders.last_step()) is None:
            tell("The script failed before its first step, so nothing was recorded." if self._has_failed else NO_STEP)
        elif session.training.writer.folder.worker == "worker_0":
            recorded = f"{len(folders):,} trainings" if len(folders) > 1 else f"up to step {last:,}"
            tell(f"Recorded {recorded}. {live_check.verdict_text if live_check else how_to_check(self._folder)}")
