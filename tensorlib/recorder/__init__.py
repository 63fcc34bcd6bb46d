"""Gets tensors out of a PyTorch training loop. The only part of the library that imports torch."""

from tensorlib.model import require

require("torch", "record", "Recording")

from tensorlib.recorder.recorder import Recorder  # noqa: E402

__all__ = ["Recorder"]
