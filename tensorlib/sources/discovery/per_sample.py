"""Folders with a numbered file for each sample, such as images/0000.npy, whose numbers would pass for steps."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from tensorlib.core.data import Data
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.meaning import Role
from tensorlib.semantics.ends import hold_batches
from tensorlib.semantics.roles import guess_role
from tensorlib.sources.discovery import sorting, steps
from tensorlib.sources.io.arrays import stacked

Lister = Callable[[str], list[Entry | Skipped]]
_NUMBERED = re.compile(r"(.+)/([0-9]{1,18})\.npy")


def folders_in(paths: list[str], listed: Lister) -> dict[str, list[str]]:
    """Their files, in the order of their numbers. There are none unless all that is numbered is an end of a model."""
    numbered: dict[str, dict[int, str]] = {}
    for path in paths:
        if found := _NUMBERED.fullmatch(path):
            numbered.setdefault(found[1], {})[int(found[2])] = path
    are_ends = (sorting.is_of_samples(folder) or guess_role(folder).is_at_an_end for folder in numbered)
    if len(numbered) < 2 or not all(are_ends) or any(guess_role(folder) is Role.LOSS for folder in numbered):
        return {}
    if any(place.step is not None for place in steps.places([f"{folder}/" for folder in numbered]).values()):
        return {}
    is_periodic = _is_periodic({number for own in numbered.values() for number in own})
    folders = {folder: [own[number] for number in sorted(own)] for folder, own in numbered.items()}
    firsts = [item for own in folders.values() for item in listed(own[0])[:1] if isinstance(item, Entry)]
    return {} if is_periodic or hold_batches([entry.content.shape or () for entry in firsts]) else folders


def _is_periodic(numbers: Iterable[int]) -> bool:
    gaps = [later - earlier for earlier, later in pairwise(sorted(numbers))]
    return bool(gaps) and gaps[0] > 1 and len(set(gaps[:-1])) < 2


def archives_in(paths: list[str], listed: Lister) -> list[str]:
    """Numbered files that each hold one sample's prediction and target, and nothing else of a model."""
    numbered = {int(found[1]): path for path in paths if (found := re.fullmatch(r"([0-9]{1,18})\.npz", path))}
    if len(numbered) < 2 or _is_periodic(numbered):
        return []
    ordered = [numbered[number] for number in sorted(numbered)]
    entries = [item for item in listed(ordered[0]) if isinstance(item, Entry)]
    are_ends = all(guess_role(entry.name).is_at_an_end or sorting.is_of_samples(entry.name) for entry in entries)
    shapes = [entry.content.shape or () for entry in entries]
    is_one_sample = (
        len(entries) > 1 and any(len(shape) > 1 or not shape for shape in shapes) and not hold_batches(shapes)
    )
    return ordered if are_ends and is_one_sample else []


def read_archives(paths: list[str], found: list[list[Entry | Skipped]]) -> Iterator[Entry | Skipped]:
    """Each tensor gets its file's number after its name."""
    for path, items in zip(paths, found, strict=True):
        for item in items:
            if isinstance(item, Entry):
                item.name = f"{item.name}/{path.removesuffix('.npz')}"
            yield item


def read(
    folders: dict[str, list[str]], listed: Callable[[list[str]], list[list[Entry | Skipped]]]
) -> Iterator[Entry | Skipped]:
    """One tensor for each folder. Where a file is odd or missing, each keeps its number, so that none is shifted."""
    are_aligned = len({tuple(int(posixpath.basename(path)[:-4]) for path in own) for own in folders.values()}) == 1
    for folder, paths in folders.items():
        found = listed(paths)
        parts = [own[0].content for own in found if len(own) == 1 and isinstance(own[0], Entry) and not own[0].name]
        alike = [
            part
            for part in parts
            if isinstance(part, Data) and (part.shape, part.dtype) == (parts[0].shape, parts[0].dtype)
        ]
        if are_aligned and len(alike) == len(paths) and alike[0].size:
            yield Entry(folder, stacked(alike), note=f"One sample from each of {len(paths):,} files.")
            continue
        for path, items in zip(paths, found, strict=True):
            for item in items:
                if isinstance(item, Entry):
                    item.name = posixpath.join(path.removesuffix(".npy"), item.name).rstrip("/")
                yield item
