"""Models in several files, and the copies that a Hugging Face folder holds beside its model."""

import json
import posixpath
import re
from collections.abc import Iterator

from tensorlib.core.entry import Skipped
from tensorlib.core.errors import SourceError
from tensorlib.sources.discovery.steps import SHARD
from tensorlib.sources.io.blobs import blaming
from tensorlib.sources.io.trees import File, Tree

_MAIN_WEIGHTS = re.compile(r"(.*/|)(model\.safetensors|pytorch_model\.bin)(\.index\.json)?")
_OTHER_FRAMEWORKS = r"tf_model.*\.h5|flax_model.*|rust_model\.ot|model\.onnx|(onnx|openvino|coreml|original)/.*"


def is_index(path: str) -> bool:
    return path.endswith(".index.json")


def listed_in(index: File) -> list[File]:
    with blaming(index.name):
        names = json.loads(index.tree.contents(index.path))["weight_map"].values()
        return [index.sibling(name) for name in sorted(set(names))]


def under_indexes(tree: Tree, paths: list[str]) -> tuple[set[str], list[Skipped]]:
    """The shards that an index will read, and the indexes that can't be used."""
    shards: set[str] = set()
    unusable = []
    for path in filter(is_index, paths):
        try:
            shards.update(shard.path for shard in listed_in(File(tree, path)))
        except SourceError as error:
            shards.add(path)
            unusable.append(tree.skipped(path, error))
    return shards, unusable


def missing(tree: Tree, paths: list[str]) -> Iterator[Skipped]:
    """Gaps in the numbering of shards that have no index."""
    numbered = {
        (path[: found.start()], found[2], path[found.end() :]) for path in paths if (found := SHARD.search(path))
    }
    present = {(path[: found.start()], int(found[1])) for path in paths if (found := SHARD.search(path))}
    for before, total, after in sorted(numbered):
        first = 0 if (before, 0) in present else 1
        absent = [number for number in range(first, int(total) + first) if (before, number) not in present]
        for number in absent[:100]:
            name = tree.name_of(f"{before}-{number:0{len(total)}}-of-{total}{after}")
            yield Skipped(name, f"{name} is missing. Copy or download it to that place.", is_damaged=True)


def other_copies(paths: list[str]) -> set[str]:
    """The same weights again, for other frameworks."""
    copies: set[str] = set()
    present = set(paths)
    for path in paths:
        main = _MAIN_WEIGHTS.fullmatch(path)
        if main and posixpath.join(main[1], "config.json") in present:
            others = _OTHER_FRAMEWORKS + (r"|pytorch_model.*\.bin.*" if "safetensors" in main[2] else "")
            copies.update(filter(re.compile(f"{re.escape(main[1])}(?:{others})").fullmatch, paths))
    return copies
