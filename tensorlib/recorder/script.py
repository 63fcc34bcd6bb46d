"""Records a whole script, from the moment that it has imported torch."""

import atexit
import os
import re
import shlex
import sys

from tensorlib.core.errors import TensorlibError
from tensorlib.recorder.options import Options
from tensorlib.recorder.session import Session
from tensorlib.recording.writer import tell
from tensorlib.sources.io.remote import without_secrets
from tensorlib.sources.opening import is_url

_SECRET = re.compile(r"(token|secret|password|passwd|(api|access|auth|private)[-_]?key|credentials?)$", re.IGNORECASE)


def start(folder: str, every: int) -> None:
    try:
        session = Session(folder, None, Options(every=every, config=_settings_in(sys.argv[1:]) or None), automatic=True)
    except (TensorlibError, OSError) as error:
        tell(f"Nothing is recorded: {error}")
        return
    atexit.register(_finish, session, folder, os.getpid())


def _settings_in(words: list[str]) -> dict[str, str | bool]:
    """A script's arguments tell its runs apart. Those that are named like secrets, and a URL's, are left out."""
    values: dict[str, list[str]] = {}
    key = "arguments"
    for word in words:
        if named := re.fullmatch(r"--?([A-Za-z][\w.-]*)(?:=(.*))?|\+*([A-Za-z][\w.]*)=(.*)", word, re.DOTALL):
            key, word = named[1] or named[3], named[2] or named[4] or ""
        values.setdefault(key, []).append(without_secrets(word) if is_url(word) else word)
    return {key: " ".join(own).strip() or True for key, own in values.items() if not _SECRET.search(key)}


def _finish(session: Session, folder: str, process: int) -> None:
    if os.getpid() != process:
        return
    session.close()
    if session.numbering.last is None:
        tell("No training step was seen. If the script trains in child processes, start it with torchrun.")
    elif session.writer.folder.worker == "worker_0":
        command = f"tensorloupe check {shlex.quote(folder)}"
        tell(f"Recorded up to step {session.numbering.last:,}. For findings, run: {command}")
