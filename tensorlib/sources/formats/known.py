"""The list of formats, and all that follows from their records."""

import re

from tensorlib.sources.formats import (
    events,
    gguf,
    hdf5,
    npy,
    onnx,
    projector,
    pytorch,
    recording,
    safetensors,
    smdebug,
    tensorflow,
)
from tensorlib.sources.formats.record import Format

# Those with a magic number come before those that go by a likeness.
_MODULES = (npy, hdf5, gguf, events, safetensors, projector, tensorflow, pytorch, onnx, smdebug, recording)
FORMATS: tuple[Format, ...] = tuple(module.FORMAT for module in _MODULES)

FILES = tuple(one.as_file for one in FORMATS if one.as_file)
ZIPS = tuple(one.as_zip for one in FORMATS if one.as_zip)
FOLDERS = tuple(one.as_folder for one in FORMATS if one.as_folder)

MODEL_SUFFIXES = tuple(suffix for one in FORMATS for suffix in one.model_suffixes)
ARRAY_SUFFIXES = tuple(suffix for one in FORMATS for suffix in one.array_suffixes)
SUFFIXES = (*MODEL_SUFFIXES, *ARRAY_SUFFIXES, *(suffix for one in FORMATS for suffix in one.other_suffixes))
_LOG = re.compile("|".join(f"{re.escape(marker)}[^/]*$" for one in FORMATS for marker in one.log_markers))
_WITHOUT_TENSORS = re.compile(
    "|".join(f"{pattern}$" for one in FORMATS for pattern in (*one.companion_patterns, *one.clutter_patterns)),
    re.IGNORECASE,
)


def is_log(path: str) -> bool:
    """Whether a file holds steps of its own, whatever its path says."""
    return _LOG.search(path) is not None


def is_accessory(path: str) -> bool:
    """Whether a file belongs to a format without listing any tensors itself."""
    return _WITHOUT_TENSORS.search(path) is not None
