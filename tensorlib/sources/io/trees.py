"""Sets of files: a folder on disk, or files held in memory."""

from __future__ import annotations

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from tensorlib.core.entry import Skipped
from tensorlib.core.errors import CutShortError, DamagedError, SourceError
from tensorlib.sources.io import limits
from tensorlib.sources.io.blobs import Blob, LocalBlob

_ATTEMPTS = 4

Item = TypeVar("Item")
Result = TypeVar("Result")
Permit = Callable[[str], bool]  # Whether a resolved path or a URL may be read.


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.endswith(".tmp") or name in ("__MACOSX", "__pycache__", "node_modules")


class Tree(ABC):
    """Files by relative path. `only` is set where the user chose one file of the folder."""

    remote = False
    only: str | None = None

    def __init__(self, location: str) -> None:
        self.location = location
        self.unlisted: list[Skipped] = []
        self._blobs: dict[str, Blob] = {}

    @abstractmethod
    def _list(self) -> list[str]: ...

    @abstractmethod
    def _find(self, path: str) -> Blob | None: ...

    @cached_property
    def paths(self) -> list[str]:
        return [self.only] if self.only else self._list()

    def beside(self) -> Sequence[str]:
        return self._list() if self.only else self.paths

    def changed(self) -> bool:
        relisted = self.only is None and self._list() != self.paths
        return relisted or any(blob.changed() for blob in list(self._blobs.values()))

    def name_of(self, path: str) -> str:
        return posixpath.join(self.location, path)

    def blob(self, path: str) -> Blob:
        blob = self._blobs.get(path) or self._find(path)
        if blob is None:
            raise DamagedError(f"{self.name_of(path)} is missing. Copy or download it to that place.")
        self._blobs[path] = blob
        return blob

    def contents(self, path: str, limit: int = limits.HEADER_BYTES) -> bytes:
        blob = self.blob(path)
        limits.check(blob.name, "bytes in such a file", blob.size, limit)
        return blob.read(0, blob.size)

    def growing_contents(self, path: str, limit: int) -> bytes:
        """Of a file that is being appended to, and so may change between being found and being read."""
        for _ in range(_ATTEMPTS - 1):
            with suppress(SourceError):
                return self.contents(path, limit)
            self._blobs.pop(path, None)
        return self.contents(path, limit)

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Do something that reads files for each item; side by side where that means waiting on a network."""
        if not self.remote:
            return [work(item) for item in items]
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(work, items))

    def skipped(self, path: str, error: Exception) -> Skipped:
        blob = self._blobs.get(path)
        cut_at = blob.modified if blob and isinstance(error, CutShortError) else None
        return Skipped(self.name_of(path), str(error), cut_at, isinstance(error, DamagedError))


@dataclass(frozen=True, slots=True)
class File:
    tree: Tree
    path: str

    @property
    def blob(self) -> Blob:
        return self.tree.blob(self.path)

    @property
    def name(self) -> str:
        return self.tree.name_of(self.path)

    def sibling(self, named: str) -> File:
        """A file that this one names. It must lie in this one's folder, or below."""
        relative = posixpath.normpath(named.replace("\\", "/"))
        if relative.startswith("/") or relative.split("/")[0] == ".." or relative[1:2] == ":" or "\0" in relative:
            raise SourceError(
                f"{self.name} refers to {named!r}, which is outside its folder and is not followed. "
                "Put that file beside it, and refer to it by a relative path."
            )
        return File(self.tree, posixpath.join(posixpath.dirname(self.path), relative))

    def without(self, tensor: str, cause: Exception | str) -> Skipped:
        """The notice that one of this file's tensors is left out."""
        reason = f"{self.name}: {tensor} {cause}" if isinstance(cause, str) else str(cause)
        return Skipped(
            f"{self.name}/{tensor}",
            reason,
            self.blob.modified if isinstance(cause, CutShortError) else None,
            isinstance(cause, DamagedError),
        )


class LocalTree(Tree):
    def __init__(self, location: str, permit: Permit | None = None) -> None:
        path = Path(location).expanduser()
        if not os.path.isdir(path):  # noqa: PTH112 (it returns False where Path.is_dir raises)
            self.only, path = path.name, path.parent
        super().__init__("" if self.only and path == Path() else path.as_posix())
        self._root, self._permit = os.path.realpath(path), permit

    def _list(self) -> list[str]:
        self.unlisted = []
        paths = []
        for path in self._walk(self._root, "", (self._root,)):
            paths.append(path)
            if len(paths) > limits.FILES:
                raise SourceError(f"{self.location} holds over {limits.FILES:,} files. Open one of its folders.")
        return sorted(paths)

    def _walk(self, folder: str, prefix: str, linked: tuple[str, ...]) -> Iterator[str]:
        try:
            with os.scandir(folder) as found:
                items = [item for item in found if not is_hidden(item.name)]
        except OSError as error:
            name = self.name_of(prefix)
            self.unlisted.append(Skipped(name, f"{name} can't be listed: {error.strerror}. Check its permissions."))
            return
        for item in items:
            target = os.path.realpath(item.path) if item.is_symlink() else None
            if target and self._permit and not self._permit(target):
                continue
            if not (os.path.isdir(target) if target else item.is_dir()):  # noqa: PTH112
                if target or item.is_file():
                    yield prefix + item.name
            elif self.only or prefix.count("/") >= limits.NESTING:
                continue
            elif not target:
                yield from self._walk(item.path, f"{prefix}{item.name}/", linked)
            elif not any(Path(visited).is_relative_to(target) for visited in (*linked, folder)):
                yield from self._walk(target, f"{prefix}{item.name}/", (*linked, folder))

    def _find(self, path: str) -> Blob | None:
        full = f"{self._root.rstrip('/')}/{path}"
        if self._permit and not self._permit(os.path.realpath(full)):
            return None
        return LocalBlob(self.name_of(path), full) if os.path.isfile(full) else None  # noqa: PTH113


class HeldTree(Tree):
    """Files that are at hand already: uploads, or an archive's members."""

    def __init__(self, location: str, files: Mapping[str, Callable[[], Blob]]) -> None:
        super().__init__(location)
        self._files = files
        self.every_path = list(files)  # With the hidden ones.

    def _list(self) -> list[str]:
        return [path for path in self._files if not any(map(is_hidden, path.split("/")))]

    def _find(self, path: str) -> Blob | None:
        return self._files[path]() if path in self._files else None
