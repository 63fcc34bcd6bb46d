"""One module for each file format, and the lists that register them."""

from collections.abc import Iterator
from re import Pattern
from typing import Protocol

from tensorlib.model import Entry, Skipped
from tensorlib.run import Contents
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
from tensorlib.sources.trees import File, Tree


class FileFormat(Protocol):
    def matches(self, path: str, head: bytes) -> bool: ...

    def read(self, file: File) -> Iterator[Entry | Skipped]: ...


class ArchiveFormat(Protocol):
    """A zip with a meaning of its own."""

    def holds(self, members: Tree) -> bool: ...

    def read_archive(self, file: File, members: Tree) -> Iterator[Entry | Skipped]: ...


class FolderFormat(Protocol):
    ROOT: Pattern[str]  # Matches a telltale path; its first group is the folder.

    def read_folder(self, tree: Tree, root: str, paths: list[str]) -> Contents | None: ...


# Those with a magic number come before those that go by a likeness.
FILE_FORMATS: list[FileFormat] = [npy, hdf5, gguf, events, safetensors, projector, tensorflow, pytorch, onnx]
ARCHIVE_FORMATS: list[ArchiveFormat] = [pytorch, hdf5]
FOLDER_FORMATS: list[FolderFormat] = [smdebug, recording]


def is_log(path: str) -> bool:
    """Whether a file holds steps of its own, whatever its path says."""
    return events.is_named_so(path) or projector.is_named_so(path)


def is_companion(path: str) -> bool:
    """Whether a file is only ever read through another."""
    return tensorflow.DATA_SHARD.search(path) is not None or path.endswith((".onnx.data", ".onnx_data"))
