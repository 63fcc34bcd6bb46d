"""Opens a path, a URL, uploads or a mapping as a `Run`."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import SourceError, TensorlibError
from tensorlib.core.run import Contents, Run
from tensorlib.core.tensor import Frame
from tensorlib.core.text import natural_key
from tensorlib.semantics import roles
from tensorlib.sources.discovery import config, folders
from tensorlib.sources.io import memory
from tensorlib.sources.io.blobs import MemoryBlob
from tensorlib.sources.io.trees import HeldTree, LocalTree, Permit, Tree

DEMO_RUNS = ("demo:faulty", "demo:healthy")
_PHASE = re.compile(r"train(ing)?|val(id(ation)?)?|eval|test")  # Keras logs each into a folder of its own.


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def without_file_scheme(location: str) -> str:
    return unquote(urlsplit(location).path) if location.startswith("file://") else location


def existing(path: str) -> str | None:
    # TensorFlow names a checkpoint by what its files' names start with.
    candidates = (path, f"{path}.index") if path else ()
    return next((found for found in candidates if os.path.exists(os.path.expanduser(found))), None)  # noqa: PTH110, PTH111


def open_run(path: str | os.PathLike[str] | Mapping[str, Any]) -> Run:
    """Open a file, a folder or a URL, reading headers only; or a mapping of names to arrays, such as a state dict."""
    if isinstance(path, Mapping):
        frame = Frame(partial(list, list(memory.entries(path))))
        return _run("The mapping", Contents([frame]), HeldTree("", {}))
    if not isinstance(path, str | os.PathLike):
        raise TensorlibError(f"A {type(path).__name__} can't be opened. Pass a path, a URL or a mapping of arrays.")
    return open_location(os.fspath(path))


def as_run(source: Run | str | os.PathLike[str] | Mapping[str, Any]) -> Run:
    return source if isinstance(source, Run) else open_run(source)


def open_location(location: str, permit: Permit | None = None) -> Run:
    tree = _tree(location, permit)
    return _run(location, folders.contents_of(tree), tree)


def open_uploads(title: str, files: Mapping[str, tuple[str, bytes]]) -> Run:
    """Open files held in memory, given by relative path, each with a stamp of its own."""
    tree = HeldTree("", {path: partial(MemoryBlob, path, content, stamp) for path, (stamp, content) in files.items()})
    if len(files) == 1 and "/" not in (only := next(iter(files))):
        tree.only = only
    return _run(title, folders.contents_of(tree), tree)


def runs_in(location: str, permit: Permit | None = None) -> list[str]:
    """The locations of the separate runs in a folder; none where it is one run itself."""
    tree = _tree(location, permit)
    return [tree.name_of(path) for path in folders.runs_in(tree)]


def parts_of(run: Run) -> dict[str, Run]:
    """The separate runs in a run's folder, by their relative paths. Under "" is whatever lies outside them all."""
    tree = run.files
    roots = folders.runs_in(tree) if isinstance(tree, Tree) else []
    if not isinstance(tree, Tree) or all(_PHASE.fullmatch(root) for root in roots):
        return {}
    paths: dict[str, list[str]] = {}
    for path in tree.paths:
        paths.setdefault(max((root for root in roots if path.startswith(f"{root}/")), key=len, default=""), []).append(
            path
        )
    parts = {}
    for root in sorted(paths, key=natural_key):
        part = copy.copy(tree)
        part.paths, part.unlisted = paths[root], []
        with suppress(SourceError):  # The whole run lists what can't be read.
            own = _run(tree.name_of(root), folders.contents_of(part), part)
            parts[root] = own.corrected(run.corrections.within(f"{root}/"))
    return parts if len(parts) > 1 else {}


def _tree(location: str, permit: Permit | None) -> Tree:
    if location in DEMO_RUNS:
        location, permit = str(Path(__file__).parents[1] / "demo" / location.removeprefix("demo:")), None
    location = without_file_scheme(location)
    if is_url(location):
        from tensorlib.sources.io.remote import RemoteTree

        return RemoteTree(location, permit)
    if path := existing(location):
        return LocalTree(path, permit)
    raise SourceError(f"{location or 'The empty path'} does not exist. Check the path.")


def _with_roles(load: Callable[[], Iterable[Entry | Skipped]]) -> Iterator[Entry | Skipped]:
    for item in load():
        if isinstance(item, Entry):
            roles.settle(item)
        yield item


def _run(location: str, contents: Contents, tree: Tree) -> Run:
    facts = cache(partial(config.facts_in, tree))
    for frame in contents.frames:
        frame.load, frame.model_facts = partial(_with_roles, frame.load), facts
    run = Run(location, contents, tree)
    if any(frame.entries for frame in reversed(run.frames)) or run.logged_names():
        return run
    reasons = list(dict.fromkeys(item.reason for item in run.skipped))
    if not reasons:
        raise SourceError(f"{run.location} holds no tensors. Choose a checkpoint, a trial, or a folder of arrays.")
    raise SourceError(" ".join(reasons[:3]) + (f" ({len(reasons) - 3:,} more like these.)" if len(reasons) > 3 else ""))
