"""Detects a call in the forward pass that has no effect, because it doesn't work in place."""

from collections.abc import Iterator

from tensorlib.core.text import at_line
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.forward.batch_mixing import output_name
from tensorlib.health.tensor_statistics import RECORDING, MissingData


@rule(
    "result-dropped",
    RuleKind.CAUSE,
    "the result of a call is thrown away",
    signal="calls",
    proof=proofs.Shown("dropped"),
)
def result_dropped(evidence: Evidence) -> Iterator[Measurement]:
    """Count the calls that make a new tensor, and stand alone as statements.

    A line of your forward pass calls a function that makes a new tensor, such as `masked_fill`, and throws it away. It
    needs a recording.
    """
    passes = evidence.training.by_module(lambda facts: facts.operations)
    if not passes:
        raise MissingData(RECORDING)
    calls = [(step, call) for step, _, operations in passes for call in operations.dropped]
    for step, call in calls[:1]:
        finding = warning(
            output_name(evidence),
            step,
            f"The {call.function}{at_line(call.source)} makes a new tensor, which is thrown away, so the call has no "
            "effect.",
            "Assign its result, or delete the line.",
            basis=EXACT,
            source=call.source,
        )
        yield Measurement(len(calls), finding)
