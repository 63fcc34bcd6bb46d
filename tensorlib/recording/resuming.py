"""Tells a training that goes on from one that starts afresh or goes back, when its folder is used again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorlib.core.data import Array
from tensorlib.core.meaning import Role
from tensorlib.core.run import Run, evenly
from tensorlib.core.tensor import Tensor
from tensorlib.reduce.passes import as_float

_UNRELATED = 0.9  # A weight this far from the last saved one, over that one's norm, did not come from it.


@dataclass(frozen=True)
class Start:
    step: int
    is_fresh: bool = False


def start_in(run: Run, worker: str, last: int, name: str, weight: Array, updates: int | None) -> Start:
    """By one weight that is being trained, and by how many updates the optimizer has counted, if it counts them."""
    saves = [tensor for tensor in run.history(name, "train", worker) if tensor.has_values]
    if not saves:
        has_other_weights = any(tensor.role is Role.WEIGHT for tensor in run.as_of(None, "train", worker))
        return Start(last + 1, is_fresh=has_other_weights and not run.history(name, "train", worker))
    if saves[-1].shape != weight.shape:
        return Start(last + 1, is_fresh=True)
    # The optimizer's count is the step only if it was so before, which it isn't if step() is called more often.
    counted = run.facts(saves[-1].step, "train", worker).get("updates")
    if updates and updates <= last + 1 and counted == saves[-1].step:
        return Start(updates)
    now, latest = as_float(weight), as_float(saves[-1].data.read())
    for save in reversed(evenly(saves, 200)):
        if save.shape == weight.shape and np.array_equal(now, as_float(save.data.read())):
            has_moved_since = not np.array_equal(now, latest) or (
                save is saves[-1] and len(saves) > 1 and not _is_still(saves)
            )
            if save is saves[0] and not save.step and (has_moved_since or len(saves) == 1) and last > 0:
                return Start(last + 1, is_fresh=True)
            return Start(save.step or 0) if has_moved_since and (save.step or 0) < last else Start(last + 1)
    with np.errstate(all="ignore"):
        is_related = np.linalg.norm(now - latest) < _UNRELATED * max(np.linalg.norm(latest), np.linalg.norm(now))
    # An optimizer with a count was restored, however far the weight has moved since its last save.
    return Start(last + 1, is_fresh=not is_related and not updates)


def _is_still(saves: Sequence[Tensor]) -> bool:
    return bool(np.array_equal(saves[-1].data.read(), saves[-2].data.read()))
