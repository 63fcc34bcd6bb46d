"""Boxes in COCO's JSON: a file of annotations, or a list of results."""

import msgspec
import numpy as np

from tensorlib.core.entry import Entry
from tensorlib.core.errors import SourceError
from tensorlib.core.roles_and_axes import Role
from tensorlib.sources.formats.file_format import Format, Items
from tensorlib.sources.io import delimited, limits
from tensorlib.sources.io.arrays import InMemory
from tensorlib.sources.io.blobs import Blob
from tensorlib.sources.io.trees import File

_SAMPLE_BYTES = 2**16


class _Box(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float | None = None
    iscrowd: int | bool = 0


class _Image(msgspec.Struct):
    id: int | str
    file_name: str = ""
    width: float = 0
    height: float = 0


class _Category(msgspec.Struct):
    id: int
    name: str = ""


class _Annotations(msgspec.Struct):
    annotations: list[_Box]
    images: list[_Image] = []
    categories: list[_Category] = []


def holds_boxes(path: str, blob: Blob) -> bool:
    if not path.lower().endswith(".json"):
        return False
    # The annotations often come after a long list of images, and before a short one of categories.
    size = min(blob.size, _SAMPLE_BYTES)
    ends = (blob.read(0, size) + blob.read(blob.size - size, size)).replace(b"\0", b"")
    return all(key in ends for key in (b'"bbox"', b'"image_id"', b'"category_id"'))


def read(file: File) -> Items | None:
    return _entries(file) if holds_boxes(file.path, file.blob) else None


def _entries(file: File) -> Items:
    limits.check(file.name, "bytes of a table in text", file.blob.size, limits.UNPACKED_BYTES)
    try:
        text = delimited.decoded(file.name, file.blob.read(0, file.blob.size))
        parsed = msgspec.json.decode(text, type=_Annotations | list[_Box], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SourceError(f"{file.name} isn't in COCO's form: {error}. Fix that entry, or write it again.") from None
    content = _Annotations(parsed) if isinstance(parsed, list) else parsed
    boxes, images = content.annotations, {image.id: image for image in content.images}
    places = {key: place for place, key in enumerate(dict.fromkeys([*images, *(box.image_id for box in boxes)]))}
    facts = {
        "form": "xywh",
        "images": [msgspec.structs.astuple(images.get(key) or _Image(key)) for key in places],
        "classes": {category.id: category.name for category in content.categories},
    }
    has_scores = bool(boxes) and all(box.score is not None for box in boxes)
    is_predicted = isinstance(parsed, list) or (has_scores and len({box.score for box in boxes}) > 1)
    columns = {
        "labels": [box.category_id for box in boxes],
        "image_id": [places[box.image_id] for box in boxes],
        **({"scores": [box.score for box in boxes]} if has_scores and is_predicted else {}),
        **({} if is_predicted else {"iscrowd": [bool(box.iscrowd) for box in boxes]}),
    }
    corners = InMemory(np.array([box.bbox for box in boxes], np.float64).reshape(-1, 4), (file.blob,))
    yield Entry("boxes", corners, Role.PREDICTION if is_predicted else Role.TARGET, facts=facts)
    for name, values in columns.items():
        yield Entry(name, InMemory(np.array(values), (file.blob,)), Role.BOOKKEEPING)


FORMAT = Format(fallback=read)
