"""The public names that need torch, which takes seconds to import and may be absent."""

from typing import Any

from tensorlib.core.errors import TensorlibError, require


def __getattr__(name: str) -> Any:
    if name != "Recorder":
        raise AttributeError(f"module 'tensorlib' has no attribute {name!r}")
    try:
        require("torch", "record", "Recording")
    except TensorlibError as error:
        missing = error

        def unavailable(*args: object, **kwargs: object) -> None:
            raise missing

        return unavailable  # Raising only on use lets `from tensorlib import *` work without torch.
    from tensorlib.recorder.recorder import Recorder

    return Recorder
