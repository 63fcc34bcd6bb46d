"""Our own recordings, as docs/recording.md describes them."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from tensorlib.core.data import Saved
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import SourceError
from tensorlib.core.meaning import Layout, Role, Subrole
from tensorlib.core.run import MODES, Contents
from tensorlib.core.tensor import Frame
from tensorlib.sources.formats import safetensors
from tensorlib.sources.formats.record import FolderRecogniser, Format
from tensorlib.sources.io.arrays import checked_shape
from tensorlib.sources.io.blobs import blaming
from tensorlib.sources.io.trees import File, Tree

FORMAT_NAME = "tensorloupe-recording"
VERSION = 1
MANIFEST = "recording.json"
_ROOT = re.compile(rf"(.*/|){re.escape(MANIFEST)}")
STEP_FILE = re.compile(rf"({'|'.join(MODES)})/step_([0-9]+)\.([^/]+)\.safetensors")
METADATA_KEY = "tensorloupe"
FIXED_SAMPLES = "samples/"
_LAYOUTS = {"out_in": Layout.OUT_IN, "in_out": Layout.IN_OUT}


def step_file(step: int, mode: str, worker: str) -> str:
    return f"{mode}/step_{step:09}.{worker}.safetensors"


def manifest(name: str, content: bytes) -> dict[str, Any] | None:
    """A manifest's settings, or None if the file only shares its name."""
    with blaming(name):
        settings = json.loads(content)
        if not isinstance(settings, dict) or settings.get("format") != FORMAT_NAME:
            return None
        if settings["version"] > VERSION:
            raise SourceError(
                f"{name} is of format version {settings['version']}, and this release reads up to {VERSION}. "
                "Upgrade Tensorloupe."
            )
        return settings


def read_folder(tree: Tree, root: str, paths: list[str]) -> Contents | None:
    contents = Contents()
    try:
        settings = manifest(tree.name_of(root + MANIFEST), tree.contents(root + MANIFEST))
    except SourceError as error:
        contents.frames.append(Frame(partial(list, [tree.skipped(root + MANIFEST, error)])))
        if error.__cause__ is None:  # Newer than we are, not merely damaged: the steps may mean something else.
            return contents
        settings = {}
    if settings is None:
        return None
    contents.settings = settings
    for path in paths:
        if named := STEP_FILE.fullmatch(path, len(root)):
            contents.frames.append(Frame(partial(_entries, File(tree, path)), int(named[2]), named[1], named[3]))
    return contents


def _entries(file: File) -> Iterator[Entry | Skipped]:
    try:
        with blaming(file.name):
            items, metadata = safetensors.read_with_metadata(file)
            found = {item.name if isinstance(item, Entry) else item.path: item for item in items}
            described = _described(metadata.get(METADATA_KEY, "[]"))
            for position, (name, role, module, layout, summary) in enumerate(described):
                item = Entry(name, _saved(file, summary)) if summary else found.pop(name, None)
                if isinstance(item, Entry):
                    item.role, item.module, item.layout, item.position = role, module, layout, position
                    item.subrole = Subrole.FIXED_SAMPLE if name.startswith(FIXED_SAMPLES) else None
                    yield item
            yield from found.values()
    except SourceError as error:
        yield file.tree.skipped(file.path, error)


@lru_cache(maxsize=8)
def _described(text: str) -> list[tuple[str, Role | None, str, Layout | None, Any]]:
    return [
        (
            str(item["name"]),
            Role(item["role"]) if "role" in item else None,
            str(item.get("module", "")),
            _LAYOUTS.get(item.get("layout")),
            item.get("summary"),
        )
        for item in json.loads(text)
    ]


def _saved(file: File, summary: dict[str, Any]) -> Saved:
    statistics = {key: float(value) for key, value in summary["figures"].items() if value is not None}
    edges, counts = (tuple(map(float, summary[key])) for key in ("edges", "counts"))
    if counts and len(edges) != len(counts) + 1:
        raise ValueError("a summary's edges don't fit its counts")
    return Saved(
        file.blob, checked_shape(file.name, summary["shape"]), str(summary["dtype"]), statistics, edges, counts
    )


FORMAT = Format(as_folder=FolderRecogniser(_ROOT, read_folder))
