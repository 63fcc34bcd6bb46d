"""Which tensors are a model's input, its target and its prediction."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tensorlib.core.data import Shape, is_integer
from tensorlib.core.meaning import KEPT_CHANCES, KEPT_IDS, AxisKind, Role, Subrole
from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor
from tensorlib.semantics.axes import Axes, Basis, axes_of
from tensorlib.semantics.names import words_of

_PART = re.compile(
    r"((?:batch|rank|shard|chunk|sample|^preds?|^gt|^labels?|^logits|^targets?|^masks?)[_-]?)[0-9]+(?![a-z])"
)
_LEAST_VOCABULARY = 50
_SETS = {"train": "train", "training": "train", "test": "test", **dict.fromkeys(["val", "valid", "validation"], "val")}
# Such names could be anything, but beside a prediction they are its other ends.
_LIKELY = {
    Role.TARGET: re.compile(
        r"(\w+ )?(?<!attention )(?<!attn )(masks?|depths?|seg|segmentations?|annotations?|truth|true)"
    ),
    Role.INPUT: re.compile(r"(\w+ )?(rgbs?|photos?|volumes?|scans?)"),
    Role.PREDICTION: re.compile(r"(\w+ )?(outputs?|scores|recon|reconstructions?)"),
}


@dataclass(frozen=True)
class End:
    """One tensor, or a folder of them: several that are numbered, each with a sample or a batch."""

    name: str
    tensors: tuple[Tensor, ...]
    of_batches: bool = False  # Whether each of several tensors has many samples.

    @property
    def first(self) -> Tensor:
        return self.tensors[0]

    @property
    def is_a_folder(self) -> bool:
        return self.name != self.first.name

    @property
    def has_one_to_a_file(self) -> bool:
        return self.is_a_folder and not self.of_batches

    @property
    def shape(self) -> Shape:
        """Apart from the count of samples, that of the first file."""
        if self.has_one_to_a_file:
            return len(self.tensors), *self.first.shape
        return (sum(t.shape[0] for t in self.tensors), *self.first.shape[1:]) if self.is_a_folder else self.first.shape

    @property
    def axes(self) -> Axes | None:
        if self.first.name not in self.first.frame.entries:  # It is a list of strings.
            return None
        own = axes_of(self.first)
        if not self.has_one_to_a_file:
            return own
        return None if AxisKind.BATCH in own.kinds else Axes((AxisKind.BATCH, *own.kinds), own.basis)

    @property
    def digest(self) -> tuple[Tensor, Tensor] | None:
        return digest_of(self.first)

    @property
    def words(self) -> list[str]:
        return re.findall("[0-9]+", self.name) + words_of(self.name).split()

    @property
    def sample_count(self) -> int:
        axes = self.axes
        batch = axes.find(AxisKind.BATCH) if axes and axes.basis is Basis.USER else 0
        return 1 if batch is None or not self.shape else self.shape[batch]

    def has_role(self, role: Role) -> bool:
        return self.first.role is role

    def is_likely(self, role: Role) -> bool:
        is_free = self.first.role in (Role.UNKNOWN, Role.BUFFER) or (
            self.is_a_folder and not self.first.role.is_at_an_end
        )
        return is_free and _LIKELY[role].fullmatch(words_of(self.name)) is not None


@dataclass(frozen=True)
class Triplet:
    """By name, so that it holds from step to step."""

    prediction: str
    target: str | None = None
    input: str | None = None
    rivals: tuple[str, ...] = ()  # Other targets that fit as well.


def digest_of(logits: Tensor) -> tuple[Tensor, Tensor] | None:
    """The ids and the log probabilities that were kept in place of their values."""
    ids, chances = (
        None if logits.has_values else logits.beside(f"{logits.name}/{part}") for part in (KEPT_IDS, KEPT_CHANCES)
    )
    return (ids, chances) if ids and chances and ids.has_values and chances.has_values else None


def ends_among(run: Run, tensors: Sequence[Tensor]) -> dict[str, End]:
    """All that could be one, with the lists of strings that were saved along with them."""
    places = dict.fromkeys((tensor.step, tensor.frame.mode, tensor.frame.worker) for tensor in tensors)
    texts = [text for place in places or [(None, None, None)] for text in run.texts(*place)]
    readable = [
        t
        for t in (*tensors, *texts)
        if ((t.has_values and t.data.size) or digest_of(t)) and not t.role.is_parameter_shaped
    ]
    return _folders_among(readable) | {tensor.name: End(tensor.name, (tensor,)) for tensor in readable}


def _folders_among(tensors: Sequence[Tensor]) -> dict[str, End]:
    groups: dict[str, list[Tensor]] = {}
    for tensor in (tensor for tensor in tensors if tensor.entry.position is None):  # A recording numbers outputs.
        folder, _, leaf = tensor.name.rpartition("/")
        if folder and re.search("[0-9]", leaf):
            groups.setdefault(f"{folder}/", []).append(tensor)
        elif tensor.role.is_at_an_end and _PART.search(tensor.name):
            groups.setdefault(_PART.sub(r"\1*", tensor.name, 1), []).append(tensor)
    groups = {
        name: own for name, own in groups.items() if len(own) > 1 and len({(len(t.shape), t.role) for t in own}) == 1
    }
    numbers = Counter(tuple(number_in(t.name) for t in own) for own in groups.values())
    are_batches = hold_batches([own[0].shape for own in groups.values() if own[0].role.is_at_an_end])
    ends = {}
    for name, own in groups.items():
        has_own_files = name.endswith("/") and len({t.entry.file or t.files[0].name for t in own}) == len(own)
        # Numbered predictions beside one target are several models' answers.
        if has_own_files or numbers[tuple(number_in(t.name) for t in own)] > 1:
            is_named = re.search("batch|rank|shard|chunk", own[0].name.lower()) is not None
            ends[name] = End(name, tuple(own), bool(own[0].shape) and (is_named or are_batches))
    return ends


def number_in(name: str) -> tuple[str, ...]:
    """What the files of one sample have in common."""
    leaf = name.rpartition("/")[2]
    return tuple(digits.lstrip("0") for digits in re.findall("[0-9]+", leaf if re.search("[0-9]", leaf) else name))


def hold_batches(shapes: Sequence[Shape]) -> bool:
    """Of one tensor from each end. Pictures share their height too, but also their width."""
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1 or shapes[0][0] == 1:
        return False
    ranks = set(map(len, shapes))
    return max(ranks) > 3 or (1 in ranks and len(ranks) > 1)


def ends_beside(run: Run, tensor: Tensor) -> dict[str, End]:
    """Those of a tensor's own step, mode and worker, and those that have no step."""
    frame = tensor.frame
    tensors = run.tensors(None, frame.step, frame.mode, frame.worker)
    return ends_among(run, [one for one in tensors if one.step in (frame.step, None)])


def triplets_among(ends: dict[str, End]) -> list[Triplet]:
    """One for each prediction, the likeliest first: fixed samples, then those with a target."""
    whole = _whole(ends)
    predictions = [end for end in whole if end.has_role(Role.PREDICTION) and end.shape]
    predictions = predictions or [end for end in whole if end.is_likely(Role.PREDICTION) and end.shape]
    triplets = {end.name: triplet_around(end, ends) for end in predictions}

    def unlikeliness(end: End) -> tuple[bool, ...]:
        is_fixed, is_given_to_loss = end.first.subrole is Subrole.FIXED_SAMPLE, "loss" in end.name.lower()
        return not is_fixed, triplets[end.name].target is None, not is_given_to_loss, _set_of(end) == "train"

    return [triplets[end.name] for end in sorted(predictions, key=unlikeliness)]


def _whole(ends: dict[str, End]) -> list[End]:
    """Without the single files of folders."""
    gathered = {tensor for end in ends.values() if end.is_a_folder for tensor in end.tensors}
    return [end for end in ends.values() if end.is_a_folder or end.first not in gathered]


def are_of_one_batch(a: Tensor, b: Tensor) -> bool:
    """A recording's fixed samples and its training batch may be of one size, and are still other samples."""
    return (a.subrole is Subrole.FIXED_SAMPLE) == (b.subrole is Subrole.FIXED_SAMPLE)


def _set_of(end: End) -> str | None:
    return next((_SETS[word] for word in end.words if word in _SETS), None)


def triplet_around(prediction: End, ends: dict[str, End], target_name: str | None = None) -> Triplet:
    whole = _whole(ends)
    others = [
        end
        for end in (whole if prediction in whole else ends.values())
        if end is not prediction
        and are_of_one_batch(end.first, prediction.first)
        and (end.first.step in (prediction.first.step, None))
    ]

    def best(role: Role, partner: End) -> list[End]:
        def likeness(end: End) -> tuple[int, ...]:
            fits = _extent(end) == _extent(prediction) if role is Role.TARGET else len(end.shape) >= 3
            is_same_set, shared = _set_of(end) == _set_of(partner), len(set(end.words) & set(partner.words))
            return is_same_set, _set_of(end) != "train", fits, end.has_role(role), shared

        fitting = [
            end
            for end in others
            if (end.has_role(role) or end.is_likely(role))
            and (None in (_set_of(end), _set_of(partner)) or _set_of(end) == _set_of(partner))
        ]
        of_its_size = [end for end in fitting if end.sample_count == prediction.sample_count]
        # One sample without a batch axis has its height and width in common with its partners.
        fitting = of_its_size or [end for end in fitting if _may_be_one_sample(end, prediction)]
        most = max(map(likeness, fitting), default=())
        return [end for end in fitting if likeness(end) == most]

    targets = [ends[target_name]] if target_name in ends else best(Role.TARGET, prediction)
    if not targets and len(prediction.shape) == 3 and prediction.shape[2] >= _LEAST_VOCABULARY:
        # A language model that is given no labels still predicts its own input.
        targets = [end for end in others if is_of_tokens(end) and end.shape == prediction.shape[:2]][-1:]
    partner = targets[0] if targets and _set_of(prediction) is None else prediction
    inputs = sorted(best(Role.INPUT, partner), key=lambda end: not is_of_tokens(end))
    inputs = [end for end in inputs if end not in targets[:1] or is_of_tokens(end)]
    rivals = tuple(end.name for end in targets[1:])
    return Triplet(prediction.name, targets[0].name if targets else None, inputs[0].name if inputs else None, rivals)


def is_of_tokens(end: End) -> bool:
    is_ids = end.has_role(Role.INPUT) and is_integer(end.first.dtype) and len(end.shape) == 2
    return is_ids and not {"mask", "position", "type"} & set(end.words)


def _may_be_one_sample(end: End, prediction: End) -> bool:
    small, large = sorted(([size for size in one.shape if size > 1] for one in (end, prediction)), key=len)
    if len(small) < 2:
        return not small and len(large) == 1
    sides = (small[-2:], small[:2])
    return end.is_a_folder == prediction.is_a_folder and (large[-2:] in sides or large[:2] in sides)


def _extent(end: End) -> list[int]:
    """Height and width, wherever the channels are; nothing for what has no such axes."""
    return sorted(end.shape[1:])[-2:] if len(end.shape) >= 3 else []
