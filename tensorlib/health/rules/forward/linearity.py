"""Detects a stack of layers that amounts to one."""

from collections.abc import Iterator

from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.forward.batch_mixing import output_name
from tensorlib.health.tensor_statistics import RECORDING, MissingData

_FEW_LAYERS = 3


@rule(
    "no-activation",
    RuleKind.CAUSE,
    "there is no activation between the layers",
    signal="layers",
    proof=proofs.Shown("layers"),
)
def no_activation(evidence: Evidence) -> Iterator[Measurement]:
    """Count a model's layers, if only linear functions lie between its first and its last.

    Only linear functions lie between the layers, and the model learns little or has more than three. It needs a
    recording.
    """
    passes = evidence.training.by_module(lambda facts: facts.operations)
    if not passes:
        raise MissingData(RECORDING)
    step, _, operations = passes[0]
    layers = operations.linear_stack
    # Two layers may be a factorisation on purpose.
    is_hurt = evidence.learning.underfits or (len(layers) > _FEW_LAYERS and evidence.outcome is Outcome.GOOD)
    if len(passes) == 1 and len(layers) > 1 and is_hurt:
        finding = warning(
            output_name(evidence),
            step,
            f"Nothing but linear functions lies between the model's {len(layers)} layers, from {layers[0].layer} to "
            f"{layers[-1].layer}, so together they can learn no more than one.",
            "Put an activation, such as a ReLU, between the layers, and use its result.",
            source=layers[1].source,
        )
        yield Measurement(len(layers), finding)
