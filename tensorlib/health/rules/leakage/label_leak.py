"""Detects targets that leak into the inputs."""

from collections.abc import Iterator

from tensorlib.core.facts import Batch
from tensorlib.core.selection import Threshold
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY
from tensorlib.health.measurement import MORE_THAN_HALF, Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.data.targets import TARGETS
from tensorlib.health.rules.leakage.visible_tokens import teacher_forced, unmasked_targets
from tensorlib.health.tensor_statistics import MissingData

LEAK_CORRELATION = Threshold("leak_correlation", 0.999)
_LEAKING_SHARE = 0.8  # A leak shows in at least this share of the batches.
_COLLAPSED_RATIO = 10  # A model that copies its input gets this many times below chance level.


@rule(
    "label-leak",
    RuleKind.CAUSE,
    "the model is given its targets",
    signal="leaked_share",
    proof=proofs.Shown("samples"),
    thresholds=(LEAK_CORRELATION,),
)
def label_leak(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the batches or tokens whose targets can be read off the model's input.

    A feature correlates with the target; each token's target is that token; a masked language model is scored on what
    it sees; or texts are decoded from a teacher-forced evaluation. Autoencoders and models that shift their labels are
    fine. It needs saved inputs, targets and loss.
    """
    if visible := unmasked_targets(evidence.samples) or teacher_forced(evidence.samples):
        yield visible
    batches = [(step, batch) for step, batch in evidence.batches if batch.target]
    if not batches and not visible:
        raise MissingData(f"inputs, {TARGETS}")
    if evidence.training.is_adversarial:  # A conditional generator is meant to be given its label.
        return
    yield from _through_a_feature(evidence, batches)
    yield from _through_unshifted_tokens(evidence, batches)


def _through_a_feature(evidence: Evidence, batches: list[tuple[int | None, Batch]]) -> Iterator[Measurement]:
    leaks = [(step, batch.leak) for step, batch in batches if batch.leak]
    close = [(step, leak) for step, leak in leaks if leak.correlation > evidence.limits[LEAK_CORRELATION]]
    for step, leak in close[:1]:
        finding = warning(
            leak.input,
            step,
            f"Feature {leak.feature} of {leak.input} gives the target away: their correlation is "
            f"{leak.correlation:.4f}, in {len(close):,} of {len(leaks):,} batches looked at. The scores won't hold "
            "on new data.",
            "Take the target, and whatever is computed from it, out of the features.",
            basis=EXACT,
            evidence={"feature": leak.feature, "correlation": leak.correlation},
        )
        yield Measurement(len(close) / len(leaks), finding, _LEAKING_SHARE)


def _through_unshifted_tokens(evidence: Evidence, batches: list[tuple[int | None, Batch]]) -> Iterator[Measurement]:
    copies = [
        (step, batch, batch.alignment.input) for step, batch in batches if batch.alignment and not batch.alignment.shift
    ]
    if not copies or evidence.targets[0][1].kind != "classes":
        return
    (step, batch, copied), loss = copies[0], evidence.loss
    probed = next((lookahead for _, lookahead in reversed(evidence.lookahead_probes) if lookahead), None)
    # A model that is handed its targets to compute its loss has them as a further input. So has a decoder that is
    # taught with them, and it reads each only after it has predicted it.
    if not (probed.reads_itself if probed else batch.input and copied == batch.input.name):
        return
    is_causal = probed is not None and not probed.share
    has_collapsed = loss is not None and loss.late < (loss.chance or 0) / _COLLAPSED_RATIO
    finding = warning(
        copied,
        step,
        f"Each target is the very token that the model is given at that position, so it learns to copy {copied}.",
        "Unless this is an autoencoder, shift the targets by one: predict tokens[1:] from tokens[:-1].",
        "warning" if is_causal or (has_collapsed and not probed) else "note",
        basis=EXACT if is_causal else LIKELY,
        source=batch.source,
    )
    yield Measurement(len(copies) / len(batches), finding, MORE_THAN_HALF)
