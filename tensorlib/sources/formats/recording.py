"""Our own recordings, as docs/recording.md describes them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from tensorlib.core.credentials import without_credentials
from tensorlib.core.data import Data, SavedStatistics
from tensorlib.core.entry import Entry, Skipped
from tensorlib.core.errors import DamagedError, SourceError
from tensorlib.core.roles_and_axes import AxisKind, Layout, Role, Subrole
from tensorlib.core.run import LATER_TRAINING, MODES, Contents
from tensorlib.core.tensor import Frame
from tensorlib.core.text import natural_key
from tensorlib.semantics.names import unwrapped
from tensorlib.sources.formats import recording_log, recording_samples, safetensors
from tensorlib.sources.formats.file_format import FolderRecogniser, Format, Recogniser
from tensorlib.sources.formats.recording_samples import SAMPLES_FILE
from tensorlib.sources.io.arrays import checked_shape
from tensorlib.sources.io.blobs import parsing
from tensorlib.sources.io.trees import File, Tree

FORMAT_NAME = "tensorloupe-recording"
VERSION = 3
MANIFEST, VOCABULARY = "recording.json", "vocab.json"
# A script's first training lies in the recording's own folder, and each later one in a folder within that.
FIRST_TRAINING = "training_1"
_ROOT = re.compile(rf"(.*/|){re.escape(MANIFEST)}")
STEP_FILE = re.compile(rf"({'|'.join(MODES)})/step_([0-9]+)\.([^/]+)\.safetensors")
LOG_FILE = re.compile(r"log/([^/]+)\.jsonl")
_RECORDING_FILE = re.compile(
    "|".join(
        [
            re.escape(MANIFEST),
            STEP_FILE.pattern,
            LOG_FILE.pattern,
            SAMPLES_FILE.pattern,
            r"log/[^/]+\.(lock|ending)|vocab\.json",
        ]
    )
)
METADATA_KEY = "tensorloupe"
FIXED_SAMPLES = "samples/"
_LAYOUTS = {"out_in": Layout.OUT_IN, "in_out": Layout.IN_OUT}


def step_file(step: int, mode: str, worker: str) -> str:
    return f"{mode}/step_{step:09}.{worker}.safetensors"


def log_file(worker: str) -> str:
    return f"log/{worker}.jsonl"


def later_trainings(root: str, folders: Iterable[str]) -> list[str]:
    """Picks the folders that hold the later trainings of the script whose first training lies in the root."""
    inside = (folder.removesuffix("/") for folder in folders if folder.startswith(root))
    return sorted((folder for folder in inside if LATER_TRAINING.fullmatch(folder, len(root))), key=natural_key)


def manifest(name: str, content: bytes) -> dict[str, Any] | None:
    """Returns a manifest's settings, or None if the file only shares its name."""
    with parsing(name):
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
    # Earlier releases let some credentials through.
    contents.settings = settings | ({"config": without_credentials(settings["config"])} if "config" in settings else {})
    for path in paths:
        if named := STEP_FILE.fullmatch(path, len(root)):
            contents.frames.append(
                Frame(partial(_entries, File(tree, path), root), int(named[2]), named[1], named[3], (path,))
            )
        elif named := LOG_FILE.fullmatch(path, len(root)):
            recording_log.add(contents, File(tree, path), named[1])
    if tables := [
        (File(tree, path), int(named[1])) for path in paths if (named := SAMPLES_FILE.fullmatch(path, len(root)))
    ]:
        splits = cache(partial(recording_samples.read, tables))
        contents.logs = [replace(log, splits=splits) for log in contents.logs]
    if later := later_trainings(root, (path.removesuffix(MANIFEST) for path in tree.paths if path.endswith(MANIFEST))):
        contents.notes.append(
            f"The script trained {len(later) + 1:,} models one after another, and each is a run of its own. Names "
            f"without a folder are of the first, which opens alone as {tree.name_of(root + FIRST_TRAINING)}."
        )
    contents.notes = list(dict.fromkeys(contents.notes))
    return contents


_FACTS: dict[str, Callable[[Any], Any]] = {"scale": float, "head_logits": lambda values: list(map(float, values))}


class _TensorMetadata(NamedTuple):
    name: str
    role: Role | None
    module: str
    label: str
    layer: str
    layout: Layout | None
    axes: tuple[AxisKind, ...] | None
    note: str
    summary: Any
    same_as: Any
    facts: Mapping[str, Any]


def _entries(file: File, root: str | None = None) -> Iterator[Entry | Skipped]:
    try:
        with parsing(file.name):
            items, metadata = safetensors.read_with_metadata(file)
            in_file = _by_name(items)
            stored = cache(
                lambda path: _by_name(safetensors.read(File(file.tree, f"{root}{path}"))) if path else in_file
            )
            tensors = _parse_metadata(metadata.get(METADATA_KEY, "[]"))
            for position, tensor in enumerate(tensors):
                if root is None and "file" in (tensor.same_as or ()):
                    elsewhere = (
                        f"hasn't changed since {tensor.same_as['file']}, which holds it. Open the recording's folder."
                    )
                    yield file.without(tensor.name, elsewhere)
                    continue
                try:
                    content = _content(file, tensor, stored)
                except SourceError as error:
                    yield file.without(tensor.name, error)
                    continue
                if content:
                    subrole = Subrole.FIXED_SAMPLE if tensor.name.startswith(FIXED_SAMPLES) else None
                    known: dict[str, Any] = {
                        "module": tensor.module,
                        "note": tensor.note,
                        "axes": tensor.axes,
                        "subrole": subrole,
                        "facts": tensor.facts,
                        "label": tensor.label,
                        "layer": tensor.layer or _module_of(tensor.name),
                    }
                    yield Entry(tensor.name, content, tensor.role, tensor.layout, position=position, **known)
            names = {tensor.name for tensor in tensors}
            yield from (item for name, item in in_file.items() if name not in names)
    except SourceError as error:
        yield file.tree.skipped(file.path, error)


def _module_of(name: str) -> str:
    """Returns the module that made an activation. A guess would strip a module called "output", as BERT's are."""
    folder, _, path = name.partition("/")
    return unwrapped(path) if folder == "activations" and "/" not in path else ""


def _by_name(items: Iterable[Entry | Skipped]) -> dict[str, Entry | Skipped]:
    return {item.name if isinstance(item, Entry) else item.path: item for item in items}


def _content(
    file: File, tensor: _TensorMetadata, stored: Callable[[str], Mapping[str, Entry | Skipped]]
) -> Data | SavedStatistics | None:
    """Returns a tensor's data or statistics, or None if it is damaged and so is reported with the file."""
    if tensor.summary:
        return _saved_statistics(file, tensor.summary)
    path, name = (
        (tensor.same_as.get("file", ""), tensor.same_as.get("name", tensor.name))
        if tensor.same_as
        else ("", tensor.name)
    )
    with parsing(file.name):
        if path and not STEP_FILE.fullmatch(path):
            raise ValueError("a tensor refers to a file that is not a step file")
        item = stored(path).get(name)
    if tensor.same_as and not isinstance(item, Entry):
        raise DamagedError(
            f"{file.name} keeps {tensor.name} in {path or 'itself'}, where it can't be read. Copy that again."
        )
    return item.content if isinstance(item, Entry) else None


@lru_cache(maxsize=8)
def _parse_metadata(text: str) -> list[_TensorMetadata]:
    return [
        _TensorMetadata(
            str(item["name"]),
            Role(item["role"]) if "role" in item else None,
            str(item.get("module", "")),
            str(item.get("label", "")),
            str(item.get("layer", "")),
            _LAYOUTS.get(item.get("layout")),
            tuple(map(AxisKind, item["axes"])) if "axes" in item else None,
            str(item.get("note", "")),
            item.get("summary"),
            item.get("same_as"),
            {key: _FACTS[key](item[key]) for key in _FACTS.keys() & item.keys()},
        )
        for item in json.loads(text)
    ]


def _saved_statistics(file: File, summary: dict[str, Any]) -> SavedStatistics:
    statistics = {key: float(value) for key, value in summary["figures"].items() if value is not None}
    edges, counts = (tuple(map(float, summary[key])) for key in ("edges", "counts"))
    if counts and len(edges) != len(counts) + 1:
        raise ValueError("a summary's edges don't fit its counts")
    return SavedStatistics(
        file.blob, checked_shape(file.name, summary["shape"]), str(summary["dtype"]), statistics, edges, counts
    )


def _is_a_save(path: str, head: bytes) -> bool:
    return safetensors.matches(path, head) and head.startswith(f'{{"__metadata__":{{"{METADATA_KEY}'.encode(), 8)


FORMAT = Format(
    as_file=Recogniser(_is_a_save, _entries), as_folder=FolderRecogniser(_ROOT, read_folder, _RECORDING_FILE)
)
