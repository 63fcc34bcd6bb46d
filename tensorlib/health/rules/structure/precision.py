"""Reports values that float16 can't represent."""

from collections.abc import Iterator

from tensorlib.core.data import is_integer
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.summary import Summary
from tensorlib.core.tensor import Tensor
from tensorlib.core.text import number, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, tensor_finding
from tensorlib.reduce import reductions

FLUSHED_SHARE = Threshold("flushed_share", 0.25)

FLOAT16_MAX = 65504
FLOAT16_FLUSH = 2.0**-25  # Anything smaller rounds to zero.
_MASK_VALUE = -1e38  # Masks hold the lowest float on purpose.


@rule(
    "precision",
    RuleKind.MECHANISM,
    "values wouldn't fit float16",
    signal="tensors",
    advice="This matters only in float16. Use bfloat16, keep these tensors in float32, or scale the loss.",
    proof=proofs.by("histogram", magnitudes=True),
    thresholds=(FLUSHED_SHARE,),
)
def precision(evidence: Evidence) -> Iterator[Measurement]:
    """Count the tensors whose magnitudes lie outside the range of float16.

    Values would overflow float16, or many gradients would flush to zero in it. It is always a note.
    """
    roles = (Role.INPUT, Role.WEIGHT, Role.BIAS, Role.ACTIVATION, Role.PREDICTION, Role.GRADIENT, Role.UNKNOWN)
    too_large = []
    for series in evidence.needs(evidence.series(*roles), "weights, activations or gradients"):
        reaching = (
            tensor
            for tensor in series
            if not is_integer(tensor.dtype) and not tensor.is_scalar and (evidence[tensor].min or 0) > _MASK_VALUE
        )
        too_large += [tensor for tensor in reaching if (evidence[tensor].max_abs or 0) > FLOAT16_MAX][:1]
    if too_large:
        first = min(too_large, key=lambda tensor: tensor.step or 0)
        reach = f"{first.label} reaches {number(evidence[first].max_abs)}, beyond float16's {FLOAT16_MAX}"
        finding = tensor_finding(
            "note", first, reach + _likewise(too_large), evidence={"largest": evidence[first].max_abs}
        )
        yield Measurement(len(too_large), finding)
    shares = {series[-1]: _flushed_share(series[-1], evidence[series[-1]]) for series in evidence.weight_gradients}
    if flushed := [tensor for tensor, share in shares.items() if share > evidence.limits[FLUSHED_SHARE]]:
        worst = max(flushed, key=shares.__getitem__)
        message = (
            f"{shares[worst]:.0%} of {worst.label} would flush to zero in float16 (limit "
            f"{evidence.limits[FLUSHED_SHARE]:.0%})"
        )
        finding = tensor_finding("note", worst, message + _likewise(flushed), evidence={"flushed_share": shares[worst]})
        yield Measurement(len(flushed), finding)


def _flushed_share(gradient: Tensor, summary: Summary) -> float:
    if not gradient.has_values or summary.zeros == summary.count:
        return 0.0
    tiny = int(reductions.bars(gradient, (-FLOAT16_FLUSH, FLOAT16_FLUSH), 1).counts.sum())
    return (tiny - summary.zeros) / (summary.count - summary.zeros)


def _likewise(tensors: list[Tensor]) -> str:
    return f"; likewise {plural(len(tensors) - 1, 'other tensor')}." if len(tensors) > 1 else "."
