"""Records a whole script, from the moment that it has imported torch."""

import atexit
import os
import shlex

from tensorlib.core.errors import TensorlibError
from tensorlib.recorder.options import Options
from tensorlib.recorder.session import Session
from tensorlib.recording.writer import tell


def start(folder: str, every: int) -> None:
    try:
        session = Session(folder, None, Options(every=every), automatic=True)
    except (TensorlibError, OSError) as error:
        tell(f"Nothing is recorded: {error}")
        return
    atexit.register(_finish, session, folder, os.getpid())


def _finish(session: Session, folder: str, process: int) -> None:
    if os.getpid() != process:
        return
    session.close()
    if session.numbering.last is None:
        tell("No training step was seen. If the script trains in child processes, start it with torchrun.")
    elif session.writer.folder.worker == "worker_0":
        command = f"tensorloupe check {shlex.quote(folder)}"
        tell(f"Recorded up to step {session.numbering.last:,}. For findings, run: {command}")
