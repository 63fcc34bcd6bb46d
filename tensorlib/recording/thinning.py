"""Which saves to drop so that a recording stays within its bound."""

from collections.abc import Collection, Sequence

from tensorlib.recording.folder import Save


def protected(saves: Sequence[Save], needed: Collection[str] = ()) -> set[str]:
    """The first of each mode, those at faults, and those that hold a tensor for one of these or for the next save."""
    firsts = {save.mode: save for save in reversed(saves)}.values()
    kept = [*firsts, *(save for save in saves if save.is_fault)]
    return {save.path for save in kept}.union(needed, *(save.needs for save in kept))


def next_to_drop(saves: Sequence[Save], needed: Collection[str], coming_step: int) -> Save | None:
    """The save whose loss leaves the smallest gap, so the rest stay evenly spread. `saves` are in step order."""
    kept = protected(saves, needed).union(*(save.needs for save in saves))
    gaps = []
    for mode in {save.mode for save in saves}:
        own = [save for save in saves if save.mode == mode]
        for at, save in enumerate(own):
            if save.path not in kept:
                is_latest = save is own[-1]
                after = coming_step if is_latest else own[at + 1].step
                gaps.append((is_latest, after - own[at - 1].step, save.step, save.path, save))
    return min(gaps)[-1] if gaps else None
