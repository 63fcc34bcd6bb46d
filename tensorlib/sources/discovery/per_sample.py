"""Folders with a numbered file for each sample, such as images/0000.npy, whose numbers would pass for steps."""

import posixpath
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from tensorlib.core.data import Data
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.meaning import Role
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
    numbers = sorted({number for own in numbered.values() for number in own})
    gaps = [later - earlier for earlier, later in pairwise(numbers)]
    is_periodic = bool(gaps) and gaps[0] > 1 and len(set(gaps[:-1])) < 2
    folders = {folder: [own[number] for number in sorted(own)] for folder, own in numbered.items()}
    firsts = [item for own in folders.values() for item in listed(own[0])[:1] if isinstance(item, Entry)]
    return {} if is_periodic or _hold_batches([entry.content.shape or () for entry in firsts]) else folders


def _hold_batches(shapes: list[tuple[int, ...]]) -> bool:
    """Then each file is a step. Pictures share their height too, but also their width."""
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1 or not shapes or shapes[0][0] == 1:
        return False
    ranks = set(map(len, shapes))
    return max(ranks) > 3 or (1 in ranks and len(ranks) > 1)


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
