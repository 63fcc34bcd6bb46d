"""A model that can see the tokens which it is to predict."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.roles_and_axes import AxisKind, Role
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import Area, RuleKind, rule, warning
from tensorlib.health.rules.forward.batch_mixing import output_name, require_probe
from tensorlib.health.saved_batches import is_readable, values_of
from tensorlib.health.tensor_statistics import RECORDING, MissingData


@rule(
    "sees-future",
    RuleKind.CAUSE,
    "the model sees the tokens that it is to predict",
    signal="future_gradient_share",
    area=Area.MODEL,
    proof=proofs.Shown("lookahead"),
)
def sees_future(evidence: Evidence) -> Iterator[Measurement]:
    """Measure how much the output at one position depends on later inputs.

    The targets are the next inputs, and an output has a gradient at later inputs. It needs a recording.
    """
    probes, requirement = evidence.lookahead_probes, f"{RECORDING} of next tokens"
    if not any(batch.alignment and batch.alignment.shift for _, batch in evidence.batches):
        raise MissingData(requirement)
    if leaks := [(probe, lookahead) for probe, lookahead in probes if lookahead and lookahead.share]:
        (probe, lookahead), unmasked = leaks[0], _non_causal_attention(evidence)
        finding = warning(
            next(iter(unmasked), output_name(evidence)),
            evidence.training.audits[0].step,
            "The targets are the next inputs, and the model can see them: the output at position "
            f"{lookahead.position:,} depends on later inputs.",
            "Give every attention a causal mask, and check its direction. A convolution must be padded on the left "
            "only, and a recurrent layer run one way.",
            basis=EXACT,
            source=probe.source,
            others=unmasked[1:],
            evidence={"position": lookahead.position},
        )
        yield Measurement(lookahead.share, finding)
        return
    require_probe([probe for probe, _ in probes], [probe for probe, lookahead in probes if lookahead], requirement)


def _non_causal_attention(evidence: Evidence) -> list[str]:
    firsts = (series[0] for series in evidence.series(Role.ACTIVATION))
    square = [
        tensor
        for tensor in firsts
        if AxisKind.QUERY in (tensor.entry.axes or ()) and tensor.shape[-1] == tensor.shape[-2]
    ]
    return [tensor.name for tensor in square if is_readable(tensor) and np.triu(values_of(tensor), 1).any()]
