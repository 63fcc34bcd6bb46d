"""The public names that are slow to import. Some need torch, which may be absent."""

import importlib
from types import ModuleType
from typing import Any

from tensorlib.core.errors import TensorlibError, require

_MODULES = {"Recorder": "tensorlib.recorder.recorder", "capture": "tensorlib.recorder.capture"}
_FOR_NOTEBOOKS = {"figure": "tensorlib.notebook.drawing", "show": "tensorlib.notebook.embedding"}
_INTEGRATIONS = ("transformers", "lightning")


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module("tensorlib.integrations")
    if name in _FOR_NOTEBOOKS:
        return getattr(importlib.import_module(_FOR_NOTEBOOKS[name]), name)
    if name not in _MODULES:
        raise AttributeError(f"module 'tensorlib' has no attribute {name!r}")
    try:
        require("torch", "Recording")
    except TensorlibError as error:
        missing = error

        def unavailable(*args: object, **kwargs: object) -> None:
            raise missing

        return unavailable  # Raising only on use lets `from tensorlib import *` work without torch.
    return getattr(importlib.import_module(_MODULES[name]), name)


def integration(name: str) -> ModuleType:
    if name not in _INTEGRATIONS:
        raise AttributeError(f"module 'tensorlib.integrations' has no attribute {name!r}")
    return importlib.import_module(f"tensorlib.integrations.{name}")
