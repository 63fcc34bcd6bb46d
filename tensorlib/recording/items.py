"""The tensors of one save, and how they are made to fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from tensorlib.core.data import Array
from tensorlib.core.meaning import Role
from tensorlib.reduce.summaries import of_data
from tensorlib.sources.formats import recording
from tensorlib.sources.io.arrays import Held

SAMPLES_PREFIX = recording.FIXED_SAMPLES
_SUMMARY_BINS, _SMALL_SUMMARY_BINS = 256, 48
_SUMMARY_BYTES = 2048  # About what a small summary takes, so a tensor below this gains nothing by one.


@dataclass(eq=False)
class Item:
    """A tensor that the writer may keep. Items that share one array are stored once."""

    name: str
    values: Array | None
    role: Role
    about: dict[str, Any] = field(default_factory=dict)  # Further keys of its entry in the file.
    layer: str | None = None  # The path of its module.
    by_sample: bool = False  # Whether its first axis is the batch, of which fewer samples would do.

    @property
    def size(self) -> int:
        return 0 if self.values is None else self.values.nbytes

    @property
    def is_state(self) -> bool:
        return self.role in (Role.WEIGHT, Role.BIAS, Role.BUFFER)

    def entry(self) -> dict[str, Any]:
        return {"name": self.name, "role": self.role.value, **self.about}


def summarise(items: Iterable[Item], small: bool = False) -> None:
    """Put statistics and a histogram in place of their values."""
    for group in sharing(items):
        values = cast(Array, group[0].values)
        summary = of_data(Held(values), _SMALL_SUMMARY_BINS if small else _SUMMARY_BINS, sketch=True)
        kept = ("count", "nan", "posinf", "neginf", "zeros", "min", "max", "mean", "std")
        statistics = {key: getattr(summary, key) for key in kept} | {"abs_mean": summary.mean_abs, "l2": summary.norm}
        described = {"shape": list(values.shape), "dtype": values.dtype.name, "figures": statistics}
        for item in group:
            item.about["summary"] = described | {"edges": summary.edges.tolist(), "counts": summary.counts.tolist()}
            item.values = None


def sharing(items: Iterable[Item]) -> list[list[Item]]:
    """The items that have values, grouped by their array."""
    groups: dict[int, list[Item]] = {}
    for item in items:
        if item.values is not None:
            groups.setdefault(id(item.values), []).append(item)
    return list(groups.values())


def bytes_of(items: Iterable[Item]) -> int:
    return sum(group[0].size for group in sharing(items))


def fit_flows(items: Sequence[Item], most_bytes: float) -> bool:
    """Fits what flowed through the model: first by keeping one sample, then by summaries. Says whether it had to."""
    flows = [item for item in items if item.role in (Role.INPUT, Role.ACTIVATION, Role.PREDICTION)]
    if bytes_of(flows) <= most_bytes:
        return False
    for group in sharing(item for item in flows if item.by_sample):
        first_sample = cast(Array, group[0].values)[:1]
        for item in group:
            item.values = first_sample

    def importance(group: list[Item]) -> tuple[int, ...]:
        # Whole blocks tell more than their parts, and the ends of the model tell most unless they are huge.
        is_huge = group[0].size > most_bytes / 2
        return is_huge, min(-1 if item.layer is None else item.layer.count(".") for item in group), group[0].size

    _keep_while_room(sorted(sharing(flows), key=importance), most_bytes)
    return True


def fit_all(items: Sequence[Item], most_bytes: float) -> bool:
    """Fits a save by summaries of its largest tensors, and of gradients before weights. Says whether it had to."""
    if bytes_of(items) <= most_bytes:
        return False
    _keep_while_room(sorted(sharing(items), key=lambda group: (group[0].size, not group[0].is_state)), most_bytes)
    return True


def _keep_while_room(groups: Sequence[list[Item]], room: float) -> None:
    for group in groups:
        if group[0].size <= max(room, _SUMMARY_BYTES):
            room -= group[0].size
        else:
            summarise(group, small=True)
