"""Detects a dropout that zeroes too much."""

from collections.abc import Iterator
from itertools import pairwise

from tensorlib.core.facts import Dropout
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.text import at_line, listing
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import RECORDING, MissingData
from tensorlib.semantics.name_hints import is_dropout_output
from tensorlib.semantics.network import layer_name

DROPOUT_HIGH = Threshold("dropout_high", 0.75)
_POOR_RUN_DISCOUNT = 0.1  # A run that learns poorly is flagged this far below the threshold.
_LEAST_VALUES = 100


@rule(
    "dropout",
    RuleKind.CAUSE,
    "dropout removes nearly everything",
    signal="p",
    proof=proofs.by("histogram"),
    thresholds=(DROPOUT_HIGH,),
)
def dropout(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the dropout probability.

    Dropout's probability reaches the threshold, or comes within 0.1 of it in a run that learns little. It needs a
    recording, or layer outputs.
    """
    probes = evidence.training.by_module(lambda facts: facts.operations)
    calls = [(step, call) for step, _, operations in probes for call in operations.dropouts if call.is_on]
    if not probes:
        calls = list(_zeroed_shares(evidence))
    limit = evidence.limits[DROPOUT_HIGH] - (_POOR_RUN_DISCOUNT if evidence.outcome <= Outcome.POOR else 0)
    if high := [(step, call) for step, call in calls if call.p >= limit]:
        step, worst = max(high, key=lambda pair: pair[1].p)
        layers = list(dict.fromkeys(call.layer for _, call in high if call.layer))
        finding = warning(
            f"activations/{worst.layer}" if worst.layer else "loss",
            step,
            f"Dropout zeroes {worst.p:.0%} of the "
            f"values{f' in {listing(layers, 3)}' if layers else at_line(worst.source)}.",
            f"In PyTorch, p is the share to drop, not the share to keep. You may have meant {1 - worst.p:.2g}.",
            basis=EXACT if probes else LIKELY,
            source=worst.source,
        )
        yield Measurement(worst.p, finding)


def _zeroed_shares(evidence: Evidence) -> Iterator[tuple[int, Dropout]]:
    """Estimate each dropout's probability from the zeros that it adds to the saved output before it."""
    outputs = [series[0] for series in evidence.series(Role.ACTIVATION)]
    pairs = [
        (before, after)
        for before, after in pairwise(outputs)
        if is_dropout_output(after) and before.shape == after.shape
    ]
    if not pairs:
        raise MissingData(f"{RECORDING}, or the outputs of a dropout and of the layer before it")
    for before, after in pairs:
        alive, kept = (evidence[tensor].count - evidence[tensor].zeros for tensor in (before, after))
        if alive >= _LEAST_VALUES:
            yield after.step or 0, Dropout(layer_name(after), None, 1 - kept / alive)
