"""The command that runs a script and records it."""

import os
import shlex
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from tensorlib.cli.output import warn
from tensorlib.core.errors import TensorlibError
from tensorlib.core.text import plural
from tensorlib.recording.folder import Folder
from tensorlib.recording.ranks import ranks_in_environment

_BOOTSTRAP = Path(__file__).parents[1] / "recorder" / "bootstrap.py"


def record(options: Namespace) -> int:
    words = options.module or options.script
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise TensorlibError("There is nothing to run. Give a script and its arguments, or -m and a module.")
    if not options.module and not Path(words[0]).exists():
        hint = "Leave out python, and give the script alone." if words[0].startswith("python") else "Check the path."
        raise TensorlibError(f"{words[0]} does not exist. {hint}")
    folder, rank = Path(options.out).expanduser().absolute(), ranks_in_environment()[0]
    try:
        Folder(folder, f"worker_{rank}").release()  # A folder that is in use is refused before the script starts.
    except OSError as error:
        raise TensorlibError(f"{folder} can't be written: {error.strerror}. Choose another folder.") from error
    if rank == 0:
        warn(
            f"Recording into {folder}: numbers at every step, and tensors every {plural(options.every, 'step')}. "
            f"To look, run: tensorloupe {shlex.quote(str(folder))}"
        )
    # -P keeps the bootstrap's own folder off the path, where its neighbours could shadow the script's modules.
    command = [
        sys.executable,
        "-P",
        str(_BOOTSTRAP),
        str(folder),
        str(options.every),
        "module" if options.module else "script",
        *words,
    ]
    if options.owns_process and os.name == "posix":
        sys.stderr.flush()
        os.execv(sys.executable, command)  # Signals and the exit status are then the script's own.
    return subprocess.run(command, check=False).returncode
