"""Opens a path, a URL, uploads or a mapping as a `Run`."""

import copy
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tensorlib.core.entry import Entry, Omission, Skipped, entry_in
from tensorlib.core.errors import NO_STEP, AbsentError, NeedsLayoutError, NoTensorsError, SourceError, TensorlibError
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.run import LATER_TRAINING, Contents, Run
from tensorlib.core.tensor import Frame
from tensorlib.core.text import displayable, natural_key
from tensorlib.semantics import optimizer_state, roles
from tensorlib.sources.discovery import config, folders, separate_runs
from tensorlib.sources.formats import raw_binary, recording, registry
from tensorlib.sources.io import memory
from tensorlib.sources.io.blobs import Blob, MemoryBlob
from tensorlib.sources.io.remote import RemoteTree, without_secrets
from tensorlib.sources.io.trees import LocalTree, MemoryTree, Permit, RawLayout, Tree, on_disk
from tensorlib.sources.quantised import marking

DEMO_RUNS = ("demo:faulty", "demo:healthy", "demo:language")
RAW_DTYPES, raw_layout = raw_binary.DTYPES, raw_binary.layout


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location) is not None


def without_file_scheme(location: str) -> str:
    return unquote(urlsplit(location).path) if location.startswith("file://") else location


def as_shown(location: str) -> str:
    return without_secrets(location) if is_url(location) else displayable(location)


def existing(path: str) -> str | None:
    # TensorFlow names a checkpoint by what its files' names start with.
    path = on_disk(os.path.expanduser(path))  # noqa: PTH111
    candidates = (path, f"{path}.index") if path else ()
    match = next((candidate for candidate in candidates if os.path.exists(candidate)), None)  # noqa: PTH110
    return path if match is None and _is_a_first_training(path) else match


def _is_a_first_training(path: str) -> bool:
    return Path(path).name == recording.FIRST_TRAINING and Path(path).with_name(recording.MANIFEST).is_file()


def is_named_as_a_file(path: str) -> bool:
    return path.endswith(registry.SUFFIXES)


def open_run(
    path: str | os.PathLike[str] | Mapping[str, Any],
    *,
    dtype: object = None,
    shape: str | int | Sequence[int] | None = None,
) -> Run:
    """Open a file, a folder or a URL, reading headers only; or a mapping of names to arrays, such as a state dict.

    `dtype` and `shape` describe raw dumps, which have no header.
    """
    if isinstance(path, Mapping):
        frame = Frame(partial(list, list(memory.entries(path))))
        return _run("The mapping", Contents([frame]), MemoryTree("", {}))
    if not isinstance(path, str | os.PathLike):
        raise TensorlibError(f"A {type(path).__name__} can't be opened. Pass a path, a URL or a mapping of arrays.")
    return open_location(os.fspath(path), raw=raw_layout(dtype, shape))


def as_run(source: Run | str | os.PathLike[str] | Mapping[str, Any]) -> Run:
    """Opens a source if needed, and returns its run with quantised weights dequantised."""
    return (source if isinstance(source, Run) else open_run(source)).dequantised()


def open_location(
    location: str, permit: Permit | None = None, raw: RawLayout | None = None, earlier: Run | None = None
) -> Run:
    """Opens a path or a URL. Given an `earlier` run of it, only new or changed steps are listed again."""
    tree = _tree(location, permit)
    tree.raw = raw
    return _run(as_shown(location), folders.contents_of(tree), tree, earlier)


def open_uploads(
    title: str,
    files: Mapping[str, tuple[str, bytes]],
    raw: RawLayout | None = None,
    folder: str = "",
    lost: Sequence[str] = (),
) -> Run:
    """Opens files held in memory. `files` maps each relative path to its stamp and its content."""

    def blob(path: str) -> Blob:
        name = posixpath.join(folder, path)
        if path not in files:
            raise SourceError(f"{name} didn't arrive, and is probably too large to drop. Open it by its path.")
        stamp, content = files[path]
        return MemoryBlob(name, content, stamp)

    paths = sorted([*files, *lost])
    tree = MemoryTree(folder, {path: partial(blob, path) for path in paths})
    tree.raw = raw
    if len(paths) == 1 and "/" not in paths[0] and not folder:
        tree.only = paths[0]
    return _run(title, folders.contents_of(tree), tree)


def runs_in(location: str, permit: Permit | None = None) -> list[str]:
    """Lists the locations of the separate runs in a folder, or none if it is one run itself."""
    tree = _tree(location, permit)
    return [tree.name_of(path) for path in separate_runs.runs_in(tree)]


def parts_of(run: Run) -> dict[str, Run]:
    """Returns the separate runs in a run's folder, by relative path. Under "" is whatever lies outside them all."""
    tree = run.files
    roots = separate_runs.runs_in(tree) if isinstance(tree, Tree) else []
    if not isinstance(tree, Tree) or not roots:
        return _logged_trainings(run)
    # A script's first training has no folder of its own.
    names = {root: root for root in roots}
    for root in (root for root in roots if posixpath.basename(root) == recording.FIRST_TRAINING):
        if not any(path.startswith(f"{root}/") for path in tree.paths):
            names[posixpath.dirname(root)] = names.pop(root)
    paths: dict[str, list[str]] = {}
    for path in tree.paths:
        innermost = max((root for root in names if path.startswith(f"{root}/")), key=len, default="")
        paths.setdefault(innermost, []).append(path)
    parts = {}
    for root in sorted(paths, key=natural_key):
        part = copy.copy(tree)
        part.paths, part.unlisted, part.part = paths[root], [], posixpath.join(root, "")
        with suppress(SourceError):  # The whole run lists what can't be read.
            part_run = _run(tree.name_of(root), folders.contents_of(part), part)
            parts[names.get(root, root)] = part_run.dequantised().corrected(run.corrections.within(part.part))
    return parts if len(parts) > 1 else _logged_trainings(run)


def _logged_trainings(run: Run) -> dict[str, Run]:
    """Returns the trainings that only logs tell apart, such as the folds in one table or the runs in one database."""
    logs = [log for log in run.logs if log.training and not log.is_superseded and log.curves]
    if len(logs) < 2 or run.log().curves:
        return {}
    parts = {
        log.training: Run(run.location, Contents(logs=[log.alone()]), MemoryTree("", {}), roles.guess_curve_role)
        for log in logs
    }
    if any(frame.entries for frame in run.frames):
        parts[""] = rest = copy.copy(run)
        rest.logs, rest.version = [], f"{run.version}, without logs"
    return parts


def _tree(location: str, permit: Permit | None) -> Tree:
    if location in DEMO_RUNS:
        location, permit = str(Path(__file__).parents[1] / "demo" / location.removeprefix("demo:")), None
    location = without_file_scheme(location)
    if is_url(location):
        return _first_training_at(location, permit) or RemoteTree(location, permit)
    if path := existing(location):
        is_named_only = _is_a_first_training(path) and not Path(path).exists()
        return _first_training(LocalTree(str(Path(path).parent), permit)) if is_named_only else LocalTree(path, permit)
    raise AbsentError(f"{displayable(location) or 'The empty path'} does not exist. Check the path.")


def _first_training(tree: Tree) -> Tree:
    tree.left_out = re.compile(f"{LATER_TRAINING.pattern}/")
    return tree


def _first_training_at(url: str, permit: Permit | None) -> Tree | None:
    folder, _, name = url.rstrip("/").rpartition("/")
    if name == recording.FIRST_TRAINING and (permit is None or permit(folder)):
        with suppress(TensorlibError):
            tree = _first_training(RemoteTree(folder, permit))
            return tree if recording.MANIFEST in tree.paths else None
    return None


def _load_with_roles(load: Callable[[], Iterable[Entry | Skipped]], configs: config.Configs) -> list[Entry | Skipped]:
    items = list(load())
    entries = [item for item in items if isinstance(item, Entry)]
    for entry in filter(None, map(entry_in, items)):
        roles.assign_role(entry)
    optimizer_state.label(entries)
    marking.mark(entries, configs.quantisation_of)
    return items


def _reuse(contents: Contents, tree: Tree, earlier: Run) -> None:
    def key(frame: Frame) -> object:
        return frame.paths, frame.naming, frame.step, frame.mode, frame.worker

    same = tree.take_over(earlier.files) if isinstance(earlier.files, Tree) else set()
    reusable = {
        key(frame): frame
        for frame in earlier.stored_frames
        if frame.loaded and frame.paths and same.issuperset(frame.paths)
    }
    contents.frames = [
        reusable[key(frame)] if key(frame) in reusable and _is_fully_read(reusable[key(frame)]) else frame
        for frame in contents.frames
    ]


def _is_fully_read(frame: Frame) -> bool:
    return not any(item.is_unread for item in frame.skipped)


def _run(location: str, contents: Contents, tree: Tree, earlier: Run | None = None) -> Run:
    configs = config.Configs(tree)
    for frame in contents.frames:
        frame.load, frame.model_facts = partial(_load_with_roles, frame.load, configs), configs.facts
    if earlier:
        _reuse(contents, tree, earlier)
    run = Run(location, contents, tree, roles.guess_curve_role)
    if any(frame.entries for frame in reversed(run.frames)):
        return run
    if run.logged_names():  # Its curves are all the tensors that it has.
        run.logs = [
            log if log.is_superseded else replace(log, listed=frozenset(name for _, name in log.curves))
            for log in run.logs
        ]
        return run
    if any(entry.table or entry.role is Role.PREDICTION for frame in run.frames for entry in frame.texts.values()):
        return run
    causes = run.skipped or (run.without_tensors[:1] if tree.only else [])
    reasons = list(dict.fromkeys(item.reason for item in causes))
    if not reasons and recording.MANIFEST in tree.paths:
        raise NoTensorsError(f"{run.location} is an empty recording. {NO_STEP}")
    if not reasons or reasons == [tree.no_tensors_notice(tree.only or "").reason]:
        raise NoTensorsError(f"{run.location} holds no tensors. Choose a checkpoint, a trial, or a folder of arrays.")
    kinds = {item.kind for item in causes}
    error_type = (
        NeedsLayoutError
        if Omission.NEEDS_LAYOUT in kinds
        else NoTensorsError
        if kinds == {Omission.NO_TENSORS}
        else SourceError
    )
    raise error_type(" ".join(reasons[:3]) + (f" ({len(reasons) - 3:,} more like these.)" if len(reasons) > 3 else ""))
