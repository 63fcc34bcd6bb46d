"""The errors that a user can cause."""

import importlib
from collections.abc import Mapping
from types import ModuleType


class TensorlibError(Exception):
    """Base of every error that a user can cause. Its message is fit to show."""


class SourceError(TensorlibError):
    """A file, or a tensor in it, can't be read."""


class AbsentError(SourceError):
    """There is nothing at a path."""


class DamagedError(SourceError):
    """A file is broken or missing, rather than of a kind that isn't read."""


class CutShortError(DamagedError):
    """A file ends early, perhaps because it is still being written."""


class NeedsLayoutError(SourceError):
    """A file may hold raw numbers, whose type and shape haven't been given or don't fit it."""


class NoNumbersError(SourceError):
    """Part of a file is valid, and holds text or the like."""


class NoTensorsError(SourceError):
    """A file is valid, and holds no tensors. In a folder, it is only counted."""


class TrainingStopped(TensorlibError):
    """A finding has ended a training, as `stop_on` asked."""


def require(module: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("sklearn", "scikit-learn").replace("_", "-")
        raise TensorlibError(
            f"{purpose} needs the package {package}. Install it with: pip install {package}"
        ) from error


class UndecidedError(TensorlibError):
    """Two readings give different results, and nothing decides between them."""

    def __init__(self, question: str, option: str, answers: Mapping[str, str]) -> None:
        """`answers` has what each value of the option means."""
        flag = f"--{option.replace('_', '-')}"
        super().__init__(f"{question} Pass {' or '.join(f'{flag} {value}' for value in answers)}.")
        self.question, self.option, self.answers = question, option, answers


NO_STEP = (
    "No training step was seen. Check that backward() is ever reached, and that the data loader gives any batch, as "
    "drop_last may leave none. If the script trains in child processes, start it with torchrun."
)
