"""Makes logs of the histories that training frameworks leave in a folder."""

import posixpath
from functools import cache

from tensorlib.core.entry import Skipped
from tensorlib.core.errors import SourceError
from tensorlib.core.log import Log, Logged
from tensorlib.core.run import Contents
from tensorlib.core.tensor import Frame
from tensorlib.sources.discovery import steps
from tensorlib.sources.formats import histories
from tensorlib.sources.io.blobs import blaming
from tensorlib.sources.io.trees import Tree


def add(contents: Contents, tree: Tree, paths: list[str]) -> None:
    """Each checkpoint has a copy of the history up to itself, so only the one that reaches furthest is read."""
    places = steps.places(paths)
    copies: dict[str, list[str]] = {}
    for path in sorted(paths, key=lambda path: (places[path].step is not None, -(places[path].step or 0))):
        copies.setdefault(places[path].stem, []).append(path)
    folders = [posixpath.dirname(stem) for stem in copies]
    for (stem, own), folder in zip(copies.items(), folders, strict=True):
        prefix = "" if len(copies) == 1 else posixpath.join(folder if folders.count(folder) == 1 else stem, "")
        # The one outside the checkpoints may be left from an earlier training.
        _add_one(contents, tree, own, 2 if places[own[0]].step is None else 1, prefix)


def _add_one(contents: Contents, tree: Tree, paths: list[str], candidates: int, prefix: str) -> None:
    failed: list[Skipped] = []
    read: dict[str, bytes] = {}
    for path in paths[:candidates]:  # The bytes are taken at once, since the file may grow.
        try:
            read[path] = tree.growing_contents(path)
        except SourceError as error:
            failed.append(tree.skipped(path, error))

    @cache
    def parsed() -> tuple[Logged, list[Skipped]]:
        logs, left_out = {}, list(failed)
        for path, content in read.items():
            try:
                with blaming(tree.name_of(path)):
                    logs[path] = histories.parse(tree.name_of(path), content)
            except SourceError as error:
                left_out.append(tree.skipped(path, error))
        chosen = max(logs, key=lambda path: max(map(max, logs[path].values.values()), default=-1), default="")
        earlier = [path for path in [*logs, *paths[candidates:]] if path != chosen]
        left_out += [tree.counted_apart(path, "is an earlier copy of the history") for path in earlier]
        return logs.get(chosen, Logged({})), left_out

    contents.logs.append(Log("", lambda: parsed()[0], prefix))
    contents.frames.append(Frame(lambda: parsed()[1]))
