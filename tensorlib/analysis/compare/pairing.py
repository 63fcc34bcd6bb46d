"""Which tensor of one run goes with which of the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorlib.core.run import Run
from tensorlib.core.tensor import Tensor, matching
from tensorlib.core.text import Pattern
from tensorlib.semantics.names import unwrapped
from tensorlib.semantics.network import in_computation_order


@dataclass(frozen=True)
class Side:
    """A run, or one step or worker of it."""

    run: Run
    step: int | None = None
    worker: str | None = None


@dataclass(frozen=True)
class Rules:
    match: str | None = None
    renames: Sequence[tuple[str, str]] = ()  # Regular expressions and replacements, for A's names.
    by_order: bool = False
    mode: str | None = None


@dataclass
class Pairing:
    pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    only_in_a: dict[str, None] = field(default_factory=dict)
    only_in_b: dict[str, None] = field(default_factory=dict)
    steps_only_in_a: list[int] = field(default_factory=list)
    steps_only_in_b: list[int] = field(default_factory=list)


def pair(a: Side, b: Side, rules: Rules) -> Pairing:
    pairing = Pairing()
    steps_a, steps_b = _steps(a, rules), _steps(b, rules)
    common = sorted(set(steps_a) & set(steps_b))
    moments: list[tuple[int | None, int | None]] = [(step, step) for step in common]
    if not common:
        moments = [(steps_a[-1] if steps_a else None, steps_b[-1] if steps_b else None)]
    elif a.step is None and b.step is None:
        pairing.steps_only_in_a, pairing.steps_only_in_b = (
            sorted(set(own) - set(common)) for own in (steps_a, steps_b)
        )
    renames = [(Pattern(pattern), replacement) for pattern, replacement in rules.renames]
    renamed: dict[str, str] = {}
    for at, (step_a, step_b) in enumerate(moments):
        # What has no step is compared once.
        ours, theirs = (
            [t for t in side.run.tensors(None, step, rules.mode, side.worker) if not at or t.step is not None]
            for side, step in ((a, step_a), (b, step_b))
        )
        for name in {tensor.name for tensor in ours} - renamed.keys():
            renamed[name] = unwrapped(name)
            for pattern, replacement in renames:
                renamed[name] = pattern.replace(replacement, renamed[name])
        _pair_moment(pairing, ours, theirs, renamed, rules)
    return pairing


def _steps(side: Side, rules: Rules) -> list[int]:
    if side.worker is not None and side.worker not in side.run.workers():
        raise side.run.no_such_worker(side.worker)
    steps = side.run.listed_steps(rules.mode, side.worker)
    if side.step is not None and side.step not in steps:
        raise side.run.no_such_step(side.step)
    return steps if side.step is None else [side.step]


def _pair_moment(
    pairing: Pairing, ours: list[Tensor], theirs: list[Tensor], renamed: dict[str, str], rules: Rules
) -> None:
    # Modes and workers pair with their like, where both sides have several.
    by_mode = bool({t.frame.mode for t in ours} & {t.frame.mode for t in theirs} - {None})
    by_worker = bool({t.frame.worker for t in ours} & {t.frame.worker for t in theirs} - {None})

    def place(tensor: Tensor) -> tuple[str | None, str | None]:
        return tensor.frame.mode if by_mode else None, tensor.frame.worker if by_worker else None

    partners: dict[Tensor, Tensor] = {}
    keys: list[tuple[Callable[[Tensor], object], Callable[[Tensor], object]]] = [
        (lambda t: t.name, lambda t: t.name),
        (lambda t: unwrapped(t.name), lambda t: unwrapped(t.name)),
        (lambda t: renamed[t.name], lambda t: unwrapped(t.name)),
    ]
    for our_key, their_key in [*keys, *([(_sizes, _sizes)] if rules.by_order else [])]:
        free: dict[object, list[Tensor]] = {}
        taken = set(partners.values())
        for tensor in reversed(theirs):
            if tensor not in taken:
                free.setdefault((place(tensor), their_key(tensor)), []).append(tensor)
        for tensor in ours:
            if tensor not in partners and (waiting := free.get((place(tensor), our_key(tensor)))):
                partners[tensor] = waiting.pop()
    wanted = set(matching(ours + theirs, rules.match))
    for tensor in in_computation_order(ours):
        if tensor in partners and (tensor in wanted or partners[tensor] in wanted):
            pairing.pairs.append((tensor, partners[tensor]))
        elif tensor in wanted:
            pairing.only_in_a[tensor.name] = None
    taken = set(partners.values())
    pairing.only_in_b.update({tensor.name: None for tensor in theirs if tensor not in taken and tensor in wanted})


def _sizes(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(tensor.shape))  # In any order, so that layouts may differ.
