"""See what is inside a neural network's saved tensors, and what is wrong with them."""

from typing import TYPE_CHECKING, Any

from tensorlib.comparing import compare
from tensorlib.health import check
from tensorlib.model import TensorlibError
from tensorlib.reduce.summaries import summarize, summarize_channels
from tensorlib.sources import open_run as open

if TYPE_CHECKING:
    from tensorlib.recorder import Recorder

__all__ = ["Recorder", "TensorlibError", "check", "compare", "open", "summarize", "summarize_channels"]


def __getattr__(name: str) -> Any:
    if name != "Recorder":
        raise AttributeError(f"module 'tensorlib' has no attribute {name!r}")
    try:
        from tensorlib.recorder import Recorder  # Imports torch, which takes seconds and may be absent.
    except TensorlibError as error:
        missing = error

        def unavailable(*args: object, **kwargs: object) -> None:
            raise missing

        return unavailable  # So that `from tensorlib import *` works without torch.
    return Recorder
