"""Samples of one batch that affect each other."""

from collections.abc import Iterator, Sequence

from tensorlib.core.facts import Dependence
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import at_line
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.tensor_statistics import RECORDING, MissingData, NotProbed


def output_name(evidence: Evidence) -> str:
    return next((series[0].name for series in evidence.series(Role.PREDICTION)), "loss")


@rule(
    "batch-mixing",
    RuleKind.CAUSE,
    "the model mixes the samples of a batch",
    signal="affected_samples",
    proof=proofs.Shown("mixing"),
)
def batch_mixing(evidence: Evidence) -> Iterator[Measurement]:
    """Count the other samples of a batch that one sample's output depends on.

    One sample's output has a gradient at other samples. Graphs and similarity matrices are fine. It needs a recording.
    """
    probes = [probe for _, _, probe in evidence.training.by_module(lambda facts: facts.dependence)]
    shifted = next(
        (batch.alignment for _, batch in evidence.batches if batch.alignment and batch.alignment.shift), None
    )
    # The batch may be the first or the second axis. Unless a loader tells which, either may keep its samples apart.
    is_known = (
        evidence.samples.has_training and bool(evidence.inputs) and evidence.samples.training.index_of(0) is not None
    )
    sample = evidence.samples.training.info.shape if is_known else None
    other_axis = (
        1
        if is_known and sample and evidence.inputs[0][1].shape[1:2] == sample[:1] != evidence.inputs[0][1].shape[:1]
        else -1
    )
    judged = [
        (probe, min(axes, key=lambda mixing: mixing.affected))
        for probe in probes
        if (
            axes := [
                mixing for mixing in probe.mixing if mixing.axis not in (other_axis, shifted.axis if shifted else -1)
            ]
        )
    ]
    mixed = [(probe, mixing) for probe, mixing in judged if mixing.affected]
    if mixed and not evidence.training.is_adversarial:  # A discriminator may look at its whole batch on purpose.
        probe, mixing = mixed[0]
        suspect = probe.suspect
        advice = "Look for a view where a permute is meant, a missing batch_first, or a softmax or mean over axis 0."
        finding = warning(
            f"activations/{suspect.layer}" if suspect and suspect.layer else output_name(evidence),
            evidence.training.audits[0].step,
            f"The samples of a batch affect each other: a sample's output depends on {mixing.affected:,} of the "
            f"{mixing.others:,} others that were tried.",
            f"Look at {suspect.what}{at_line(suspect.source)}." if suspect else advice,
            basis=EXACT,
            source=(suspect and suspect.source) or probe.source,
            evidence={"others": mixing.others},
        )
        yield Measurement(mixing.affected, finding)
        return
    require_probe(probes, [probe for probe, _ in judged], f"{RECORDING} whose model could be probed")


def require_probe(probes: Sequence[Dependence], measured: Sequence[Dependence], requirement: str) -> None:
    """Raise unless a whole model was probed, since finding nothing would otherwise mean little."""
    if any(not probe.obstacle for probe in measured):
        return
    obstacle = next((probe.obstacle for probe in reversed(probes) if probe.obstacle), None)
    raise NotProbed(obstacle) if obstacle else MissingData(requirement)
