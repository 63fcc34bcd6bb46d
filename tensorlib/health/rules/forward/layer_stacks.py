"""Detects activations that grow with depth before the first update."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule, tensor_finding
from tensorlib.health.tensor_statistics import MissingData
from tensorlib.semantics.name_hints import stack_pattern

DEPTH_GROWTH = Threshold("depth_growth", 10)
_LEAST_BLOCKS = 4
_GROWING_SHARE = 0.7  # Growth is steady if this share of the blocks enlarge their input.
_HALF_STACK_EXPONENT = 0.4  # Each half of the stack must grow by the threshold to this power.


@rule(
    "depth-growth",
    RuleKind.CAUSE,
    "activations multiply with depth",
    signal="growth",
    proof=proofs.by("histogram"),
    thresholds=(DEPTH_GROWTH,),
)
def depth_growth(evidence: Evidence) -> Iterator[Measurement]:
    """Measure how the activations' standard deviation grows along a stack of blocks at the first step.

    At the first step, activations grow from block to block, and the loss starts high or falls little. It needs layer
    outputs and loss.
    """
    outputs = [
        tensor for tensor in evidence.statistics if tensor.role is Role.ACTIVATION and tensor.frame.mode != "eval"
    ]
    stacks: dict[str, dict[str, Tensor]] = {}
    for tensor in outputs:
        if tensor.step == outputs[0].step and evidence[tensor].std:
            stacks.setdefault(stack_pattern(tensor.name), {}).setdefault(tensor.name, tensor)
    deep = [list(stack.values()) for stack in stacks.values() if len(stack) >= _LEAST_BLOCKS]
    loss = evidence.loss
    if not deep or (loss is None and not evidence.non_finite.is_lasting):
        raise MissingData("a loss, and the outputs of a stack of blocks")
    # A model that is already trained may have huge activations by nature, and is known by its low first loss.
    if loss and not (loss.starts_high or evidence.outcome <= Outcome.POOR):
        return
    growing = []
    for stack in deep:
        sizes = np.array([evidence[tensor].std for tensor in stack], float)
        half, limit = len(sizes) // 2, evidence.limits[DEPTH_GROWTH]
        is_steady = (
            np.mean(np.diff(sizes) > 0) >= _GROWING_SHARE
            and min(sizes[half] / sizes[0], sizes[-1] / sizes[half - 1]) > limit**_HALF_STACK_EXPONENT
        )
        growing += [(sizes[-1] / sizes[0], stack)] if is_steady and sizes[-1] > limit * sizes[0] else []
    if growing:
        growth, (first, *_, last) = max(growing, key=lambda pair: pair[0])
        finding = tensor_finding(
            "warning",
            last,
            f"Before any update, the activations' standard deviation grows {number(float(growth), 3)} times "
            f"along the stack: from {number(evidence[first].std, 3)} at {first.label} to "
            f"{number(evidence[last].std, 3)} at {last.label}.",
            advice="Normalise before each block, and scale each residual branch down or start its last layer at zero.",
        )
        yield Measurement(growth, finding)
