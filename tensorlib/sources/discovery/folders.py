"""Makes one run of a set of files: finds steps, gives names, and keeps one bad file from hiding the rest."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import SourceError
from tensorlib.core.run import Contents
from tensorlib.core.tensor import Frame
from tensorlib.core.text import listing, natural_key
from tensorlib.sources.discovery import files, shards, steps
from tensorlib.sources.formats import known, npy
from tensorlib.sources.formats.record import FolderRecogniser
from tensorlib.sources.io import limits
from tensorlib.sources.io.blobs import blaming
from tensorlib.sources.io.trees import File, Tree

# Notes, code and media aren't opened to see what they are, since a run's folder may hold a great many.
_CLUTTER = re.compile(
    r"\.(txt|md|rst|log|csv|tsv|jsonl?|ya?ml|toml|cfg|ini|xml|html|py|ipynb|sh|png|jpe?g|gif|svg|pdf|wav|mp[34]|lock)$",
    re.IGNORECASE,
)
_LOSS_HISTORIES = ("trainer_state.json", "metrics.csv")


def contents_of(tree: Tree, depth: int = 0) -> Contents:
    if tree.only:
        return _lone_file(File(tree, tree.only))
    found = Contents()
    rest = tree.paths
    nested: list[tuple[str, Contents]] = []
    for root, kind in _folder_roots(tree.paths).items():
        inside = [path for path in rest if path.startswith(root)]
        if contents := kind.read(tree, root, inside):
            nested.append((root, contents))
            rest = [path for path in rest if not path.startswith(root)]
    if copies := shards.other_copies(rest):
        found.notes.append(f"Left out as copies of the model for other frameworks: {listing(sorted(copies), 4)}.")
    if histories := sorted({name for path in rest if (name := posixpath.basename(path)) in _LOSS_HISTORIES}):
        found.notes.append(f"The losses logged in {listing(histories)} aren't read, and so aren't checked.")
    loose = [path for path in rest if path not in copies and _may_hold_tensors(path)]
    for root, contents in reversed(nested):
        _absorb(found, contents, root if loose or len(nested) > 1 else "")
    _Loose(tree, found, depth).add(loose)
    found.frames += [Frame(partial(list, tree.unlisted))] if tree.unlisted else []
    return found


def runs_in(tree: Tree) -> list[str]:
    """The relative paths of the separate runs that a folder holds; none where it is one run itself."""
    roots = _folder_roots(tree.paths)
    if tree.only or "" in roots:
        return []
    runs = {root.rstrip("/") for root in roots}
    folder_runs = tuple(roots)
    for path in tree.paths:
        top, slash, below = path.partition("/")
        if not slash or top in runs or path.startswith(folder_runs) or not _may_hold_tensors(path):
            continue
        # A numbered folder is a step, and attn/000100.npy is a tensor's series: neither is a run.
        is_step = steps.places([f"{top}/x.npy"]).popitem()[1].step is not None
        place = steps.places([below]).popitem()[1]
        is_model = path.endswith(known.MODEL_SUFFIXES) or known.is_log(path)
        if not is_step and top != "variables" and (is_model or (place.step is not None and place.stem)):
            runs.add(top)
    return sorted(runs, key=natural_key) if roots or len(runs) > 1 else []


def _folder_roots(paths: list[str]) -> dict[str, FolderRecogniser]:
    """Inner ones come before those that hold them."""
    telltales = [path for path in paths if not path.endswith(known.SUFFIXES)]
    roots = {found[1]: kind for kind in known.FOLDERS for path in telltales if (found := kind.root.fullmatch(path))}
    return dict(sorted(roots.items(), key=lambda item: natural_key(item[0]), reverse=True))


def _may_hold_tensors(path: str) -> bool:
    if path.endswith(known.SUFFIXES) or shards.is_index(path) or known.is_log(path):
        return True
    return not _CLUTTER.search(path) and not known.is_accessory(path)


def _lone_file(file: File) -> Contents:
    with blaming(file.name):
        members = files.zipped_folder(file)
    if members:
        return contents_of(members, 1)
    stem = steps.without_extension(file.path)
    return Contents(_frames(_named(files.listed(file), "", stem)))


def _named(items: Iterable[Entry | Skipped], prefix: str, lone_name: str) -> Iterator[Entry | Skipped]:
    for item in items:
        if isinstance(item, Entry):
            item.name = prefix + item.name if item.name else lone_name
            item.label = item.label and prefix + item.label
            item.layer = item.layer and prefix + item.layer
        yield item


def _has_many(items: list[Entry | Skipped]) -> bool:
    """Whether a file names its tensors itself."""
    return any(isinstance(item, Entry) and item.name for item in items)


def _frames(items: Iterable[Entry | Skipped]) -> list[Frame]:
    by_step: dict[int | None, list[Entry | Skipped]] = {}
    for item in items:
        by_step.setdefault(item.step if isinstance(item, Entry) else None, []).append(item)
    return [Frame(partial(list, found), step) for step, found in by_step.items()]


def _absorb(run: Contents, part: Contents, prefix: str) -> None:
    def renamed(frame: Frame) -> Iterator[Entry | Skipped]:
        return _named(frame.load(), prefix, prefix)

    run.frames += [Frame(partial(renamed, f), f.step, f.mode, f.worker) for f in part.frames] if prefix else part.frames
    run.notes += part.notes
    run.logs += [replace(log, prefix=prefix + log.prefix) for log in part.logs]
    if not prefix:
        run.settings = part.settings


class _Loose:
    """Files that only their paths relate to each other."""

    def __init__(self, tree: Tree, found: Contents, depth: int) -> None:
        self._tree, self._found, self._depth = tree, found, depth
        self._probed: dict[str, list[Entry | Skipped]] = {}

    def add(self, paths: list[str]) -> None:
        indexed, timeless = shards.under_indexes(self._tree, paths)
        logs = [path for path in paths if known.is_log(path)]
        paths = [path for path in paths if path not in indexed and not known.is_log(path)]
        self._places = steps.places(paths)
        by_step: dict[int | None, list[str]] = {}
        for path, place in self._places.items():
            by_step.setdefault(place.step, []).append(path)
        stepless = [path for path in by_step.pop(None, []) if not self._added_as_folder(path, alone=len(paths) == 1)]
        several = self._several_models(by_step.values())
        for step, group in by_step.items():
            self._found.frames.append(Frame(partial(self._items, group, several), step))
        # A final model beside its checkpoints has the same keys, but no step to tell it by.
        beside_series = any(not npy.is_lone_array(path) for group in by_step.values() for path in group)
        items = [
            *timeless,
            *self._items(stepless, beside_series),
            *self._logged(logs),
        ]
        self._found.frames += _frames(items)

    def _added_as_folder(self, path: str, alone: bool) -> bool:
        if not path.lower().endswith(".zip"):
            return False
        try:
            with blaming(self._tree.name_of(path)):
                members = files.zipped_folder(File(self._tree, path)) if self._depth < limits.ARCHIVE_NESTING else None
        except SourceError:  # Listing it as a file gives the cause.
            return False
        if members:
            _absorb(self._found, contents_of(members, self._depth + 1), "" if alone else f"{self._places[path].stem}/")
        return members is not None

    def _several_models(self, groups: Iterable[list[str]]) -> bool:
        """Whether any step has more than one file of many tensors. Decided once, so that names hold over steps."""
        has_many: dict[str, bool] = {}
        for group in groups:
            stems = {self._places[path].stem: path for path in group if not npy.is_lone_array(path)}
            if len(stems) > 1:
                for stem in stems.keys() - has_many.keys():
                    items = self._probed[stems[stem]] = self._listed(stems[stem])
                    has_many[stem] = _has_many(items)
                if sum(has_many[stem] for stem in stems) > 1:
                    return True
        return False

    def _listed(self, path: str) -> list[Entry | Skipped]:
        try:
            return self._probed.pop(path, None) or files.listed(File(self._tree, path), self._depth)
        except files.NothingToShowError:
            return []

    def _items(self, paths: list[str], several: bool) -> Iterator[Entry | Skipped]:
        paths = sorted(paths, key=lambda path: (natural_key(self._places[path].stem), path))
        folder_name = posixpath.basename(self._tree.location) or "tensor"
        listed = dict(zip(paths, self._tree.each(self._listed, paths), strict=True))
        several |= len({self._places[path].stem for path, items in listed.items() if _has_many(items)}) > 1
        for path, items in listed.items():
            stem = self._places[path].stem
            own_prefix = several or (npy.is_lone_array(path) and len(paths) > 1)
            yield from _named(items, f"{stem}/" if stem and own_prefix else "", stem or folder_name)
        yield from shards.missing(self._tree, [path for path in paths if not npy.is_lone_array(path)])

    def _logged(self, paths: list[str]) -> Iterator[Entry | Skipped]:
        """The event files of one folder continue each other, and the later one counts."""
        several = len({posixpath.dirname(path) for path in paths}) > 1
        latest: dict[object, Entry | Skipped] = {}
        for path in sorted(paths):
            folder = posixpath.dirname(path)
            for item in _named(self._listed(path), f"{folder}/" if several and folder else "", path):
                latest[(item.name, item.step) if isinstance(item, Entry) else item] = item
        return iter(latest.values())
