"""Compares the weights that were trained or loaded with those that are used."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from tensorlib.analysis.timeline import weights_events
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.checkpoints import evaluated_weights, saves_and_loads
from tensorlib.health.rules.checkpoints.checkpoint_scores import (
    is_not_the_best,
    is_of_an_earlier_training,
    scores_around_a_load,
    scores_worse,
)
from tensorlib.health.rules.checkpoints.following_copies import average_lags, stale_target_network, without_statistics
from tensorlib.health.rules.forward import experiments
from tensorlib.health.tensor_statistics import MissingData

CHECKPOINTS = "a recording in which weights are saved or loaded"


@rule(
    "weights-lost",
    RuleKind.CAUSE,
    "the weights in use aren't those that were trained or loaded",
    proof=proofs.Shown("weights"),
)
def weights_lost(evidence: Evidence) -> Iterator[Finding]:
    """Follow each tensor's fingerprint from its load or its training to its use.

    A load changes nothing, misses tensors or is undone; a save lacks trained parameters; the model that is evaluated
    has other weights, buffers or scores than the trained one; the checkpoint that is chosen is far from the best, or
    is an earlier training's; an adapter is applied twice; an average hardly moves; or a target network is never
    updated. It needs a recording.
    """
    history = weights_events(evidence.training.log.facts())
    has_round_trip = any(found.round_trip for found in evidence.training.dry_run.experiments.values())
    later = [event for _, event in dropwhile(lambda pair: pair[1].use != "trained", history)]
    has_a_copy = any(event.use == "evaluated" and not event.is_trained_model for event in later)
    if not (has_round_trip or has_a_copy or any(event.use in ("loaded", "saved") for _, event in history)):
        raise MissingData(CHECKPOINTS)
    checks = (
        saves_and_loads.load_is_idle,
        saves_and_loads.load_is_partial,
        saves_and_loads.load_is_undone,
        evaluated_weights.partly_untrained,
        evaluated_weights.adapter_is_applied_twice,
        evaluated_weights.wholly_untrained,
        without_statistics,
        saves_and_loads.save_is_partial,
        saves_and_loads.saves_the_first_weights,
    )
    findings = list(filter(None, (check(history, place) for place in range(len(history)) for check in checks)))
    findings += filter(
        None,
        [
            is_not_the_best(evidence, history),
            is_of_an_earlier_training(history),
            stale_target_network(evidence, history),
            average_lags(evidence, history),
        ],
    )
    findings += experiments.lost_in_a_round_trip(evidence)
    if scores := scores_around_a_load(evidence, history):
        if scores[1].accuracy == scores[2].accuracy:  # Whatever seems to be lost, the model doesn't use it.
            findings = [
                finding if finding.basis == EXACT else replace(finding, severity="note") for finding in findings
            ]
        findings += filter(None, [scores_worse(history, *scores)])
    yield from sorted(findings, key=lambda finding: (finding.severity == "note", finding.basis != EXACT))[:1]
