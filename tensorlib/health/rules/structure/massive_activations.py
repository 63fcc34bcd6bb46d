"""Reports the few very large values in hidden states."""

from collections.abc import Iterator

from tensorlib.analysis import massive_activations
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Thresholds
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import plural
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import Finding
from tensorlib.health.measurement import Measurement
from tensorlib.health.proofs import Proof
from tensorlib.health.rule import RuleKind, rule, tensor_finding
from tensorlib.semantics.network import network_of


def _at_the_massive_value(finding: Finding, tensor: Tensor) -> Proof:
    peak = massive_activations.largest_in(tensor, Thresholds((("massive_size", 0), ("massive_ratio", 0))))
    return Proof("grid", index=peak.index if peak else ())


@rule(
    "massive-activations",
    RuleKind.MECHANISM,
    "a few activations are massive",
    signal="ratio",
    advice="Trained transformers often have these, and they do no harm in float32 or bfloat16. "
    "They overflow float16 above 65,504, and spoil the quantisation of activations with one scale.",
    proof=_at_the_massive_value,
    thresholds=(massive_activations.MASSIVE_SIZE, massive_activations.MASSIVE_RATIO),
)
def find_massive_activations(evidence: Evidence) -> Iterator[Measurement]:
    """Measure a hidden state's largest magnitude against its median.

    A value in a hidden state is large, and very many times its sample's median magnitude. It names the layer, token and
    channel. It needs hidden states of tokens. It is always a note.
    """
    states = [
        series
        for series in evidence.series(Role.ACTIVATION, Role.UNKNOWN)
        if massive_activations.is_a_hidden_state(series[-1])
    ]
    lasts = [series[-1] for series in evidence.needs(states, "hidden states of tokens")]
    large = {tensor: peak for tensor in lasts if (peak := massive_activations.largest_in(tensor, evidence.limits))}
    if large:
        first, (worst, peak) = next(iter(large)), max(large.items(), key=lambda pair: abs(pair[1].value))
        others = [tensor.name for tensor in large if tensor is not worst]
        message = f"{worst.label} has a massive activation: {massive_activations.described(evidence.run, worst, peak)}."
        message += f" They also occur in {plural(len(others), 'other tensor')}." if others else ""
        message += f" They begin in {first.label}." if first is not worst and network_of(first).order_known else ""
        numbers = {"value": peak.value, "sample": peak.sample, "token": peak.token, "channel": peak.channel}
        finding = tensor_finding("note", worst, message, [peak.channel], evidence=numbers, others=others)
        yield Measurement(peak.ratio, finding)
