"""Runs a command, and turns its outcome into an exit status."""

import os
import sys
from collections.abc import Sequence

from tensorlib.cli import arguments
from tensorlib.cli.output import warn
from tensorlib.core.errors import TensorlibError


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments.parse(sys.argv[1:] if argv is None else argv)
    options.owns_process = argv is None
    try:
        status = int(options.command(options))
        sys.stdout.flush()
        return status
    except TensorlibError as error:
        warn(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
