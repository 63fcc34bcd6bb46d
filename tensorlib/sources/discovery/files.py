"""Tells what one file is, by its content, and lists its tensors."""

from collections.abc import Iterator
from dataclasses import replace

from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import CutShortError, DamagedError, SourceError
from tensorlib.sources.discovery import shards
from tensorlib.sources.discovery.steps import without_extension
from tensorlib.sources.formats import known
from tensorlib.sources.io import archives, limits
from tensorlib.sources.io.blobs import blaming
from tensorlib.sources.io.trees import File, HeldTree, Tree


class NothingToShowError(SourceError):
    """A file is sound but holds no tensors. In a folder, that is not worth a mention."""


def listed(file: File, depth: int = 0) -> list[Entry | Skipped]:
    """A file's tensors, and what of it was left out. Whatever precedes a fault is kept."""
    items: list[Entry | Skipped] = []
    try:
        with blaming(file.name):
            for item in _read(file, depth):
                items.append(item)
                limits.check(file.name, "tensors in a file", len(items), limits.TENSORS_PER_FILE)
    except NothingToShowError:
        raise
    except SourceError as error:
        items.append(file.tree.skipped(file.path, error))
    if not items:
        raise NothingToShowError(f"{file.name} holds no tensors. Choose a file that has arrays or weights in it.")
    return items


def zipped_folder(file: File) -> Tree | None:
    """The members of a zip that is a folder rather than one file's format."""
    if file.path.lower().endswith(known.ARRAY_SUFFIXES) or not _head(file).startswith(archives.MAGIC):
        return None
    members = archives.members(file.blob)
    return None if any(kind.holds(members) for kind in known.ZIPS) else members


def _head(file: File) -> bytes:
    return file.blob.read(0, min(file.blob.size, 64))


def _read(file: File, depth: int) -> Iterator[Entry | Skipped]:
    limits.check(file.name, "archives within archives", depth, limits.ARCHIVE_NESTING)
    head = _head(file)
    if head.startswith(b"version https://git-lfs"):
        raise DamagedError(f"{file.name} is a Git LFS pointer, not the data. Fetch that with: git lfs pull")
    if head.startswith(b"\0\5\x16\7"):
        raise NothingToShowError(f"{file.name} is a macOS sidecar. Open the file of the same name without the ._")
    if shards.is_index(file.path):
        return (item for shard in shards.listed_in(file) for item in listed(shard, depth + 1))
    if head.startswith(archives.MAGIC):
        members = archives.members(file.blob)
        kind = next((kind for kind in known.ZIPS if kind.holds(members)), None)
        return kind.read(file, members) if kind else _keyed_members(members, depth + 1)
    for recogniser in known.FILES if head else ():
        if recogniser.matches(file.path, head):
            return recogniser.read(file)
    expected = file.path.lower().endswith((*known.SUFFIXES, ".zip")) or known.is_log(file.path)
    if len(head) < 12:
        raise (CutShortError if expected else NothingToShowError)(
            f"{file.name} is {'cut short' if head else 'empty (0 bytes)'}. "
            "If it is still being written, wait; otherwise copy it again."
        )
    raise (SourceError if expected else NothingToShowError)(
        f"{file.name} is in no format that Tensorloupe reads, or its start is damaged. "
        "Save it with numpy.save, torch.save or safetensors."
    )


def _keyed_members(members: HeldTree, depth: int) -> Iterator[Entry | Skipped]:
    """An npz: its keys stay as they were written."""
    for path in members.every_path:
        key = without_extension(path)
        try:
            items = listed(File(members, path), depth)
        except NothingToShowError:
            continue
        for item in items:
            if isinstance(item, Skipped):
                yield replace(item, path=item.path.removesuffix(".npy"))
            else:
                item.name = f"{key}/{item.name}" if item.name else key
                yield item
