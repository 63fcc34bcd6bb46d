"""Detects outputs and targets whose shapes are broadcast against each other."""

import math
from collections.abc import Iterator
from itertools import pairwise

from tensorlib.core.facts import LossPath
from tensorlib.core.text import at_line, shape_text
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.loss.paths import judged_by_graph, judged_by_values, line_of


def _broadcast(path: LossPath) -> str:
    for index, (later, earlier) in enumerate(pairwise(path)):
        wide, narrow, above = later.shape, earlier.shape, [node.operation for node in path[:index]]
        count = narrow[0] if narrow else 0
        if (
            count < 2
            or wide[:2] != [count, count]
            or math.prod(wide) != count * math.prod(narrow)
            or not later.has_one_grad_input
        ):
            continue
        # A product with a matrix of pairs is meant where its rows are summed and worked on further.
        is_only_averaged = set(above) <= {"mean", "sum", "neg", "add", "sub", "rsub", "mul", "div", "minimum"}
        is_of_all = all(node.shape in ([], wide) for node in path[:index])
        if is_of_all and (later.operation in ("sub", "expand") or (later.operation == "mul" and is_only_averaged)):
            return f"An output of {shape_text(narrow)} meets its targets as {shape_text(wide)}"
    return ""


@rule(
    "loss-broadcast",
    RuleKind.CAUSE,
    "the loss compares every output with every target",
    signal="path_share",
    proof=proofs.Shown("loss-graph"),
)
def loss_broadcast(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the autograd graph's paths from the model on which (N, 1) is broadcast to (N, N).

    Shapes such as (N, 1) and (N,) are broadcast, so every output is compared with every target. It needs a recording;
    or the saved output, target and loss.
    """
    if match := judged_by_graph(evidence, _broadcast):
        step, line, shapes = match.step, line_of(match.path), match.mistake
    elif saved := judged_by_values(evidence, "broadcast"):
        (step, _, output, target), line = saved, None
        shapes = f"An output of {shape_text(output.shape)} meets targets of {shape_text(target.shape)}"
    else:
        return
    finding = warning(
        evidence.loss.name if evidence.loss else "loss",
        step,
        f"{shapes}{at_line(line)}. Broadcasting compares every output with every target, so the model can only learn "
        "their mean.",
        "Give the output and the target one shape, with squeeze(-1) or unsqueeze(-1).",
        basis=EXACT,
        source=line,
    )
    yield Measurement(match.share if match else 1, finding)
