"""Compares the weights that were trained or loaded with those that are used."""

from collections.abc import Iterator
from itertools import dropwhile

from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.measurement import Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule
from tensorlib.health.rules.checkpoints import checkpoint_scores, evaluated_weights, following_copies, saves_and_loads
from tensorlib.health.rules.forward import experiments
from tensorlib.health.tensor_statistics import MissingData

CHECKPOINTS = "a recording in which weights are saved or loaded"
_AT_EACH_USE = (
    saves_and_loads.load_is_idle,
    saves_and_loads.load_is_partial,
    saves_and_loads.load_is_undone,
    evaluated_weights.partly_untrained,
    evaluated_weights.adapter_is_applied_twice,
    evaluated_weights.wholly_untrained,
    following_copies.without_statistics,
    saves_and_loads.save_is_partial,
    saves_and_loads.saves_the_first_weights,
)
_AT_THE_END = (
    checkpoint_scores.is_not_the_best,
    checkpoint_scores.is_of_an_earlier_training,
    following_copies.stale_target_network,
    following_copies.average_lags,
)


@rule(
    "weights-lost",
    RuleKind.CAUSE,
    "the weights in use aren't those that were trained or loaded",
    signal="lost_share",
    proof=proofs.Shown("weights"),
)
def weights_lost(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the trained or loaded weights that is missing at each later use, by their fingerprints.

    A save or a load misses tensors, or is undone; or the model in use has other weights or buffers than the trained
    one, or an earlier training's. Where fingerprints can't tell, the share is of the score: a checkpoint is far from
    the best or does worse once it is loaded. It needs a recording.
    """
    history = evidence.training.weights_history
    has_round_trip = any(found.round_trip for found in evidence.training.dry_run.experiments.values())
    later = [event for _, event in dropwhile(lambda pair: pair[1].use != "trained", history)]
    has_a_copy = any(event.use == "evaluated" and not event.is_trained_model for event in later)
    if not (has_round_trip or has_a_copy or any(event.use in ("loaded", "saved") for _, event in history)):
        raise MissingData(CHECKPOINTS)
    measurements = [measure(history, place) for place in range(len(history)) for measure in _AT_EACH_USE]
    measurements += [measure(evidence, history) for measure in _AT_THE_END]
    measurements += experiments.lost_in_a_round_trip(evidence)
    scores = checkpoint_scores.scores_around_a_load(evidence, history)
    measurements.append(scores and checkpoint_scores.scores_worse(history, *scores))
    exact_first = sorted(filter(None, measurements), key=lambda measurement: measurement.finding.basis != EXACT)
    for fault in first_fault(exact_first):
        # Whatever seems to be lost, a model that scores the same doesn't use it.
        is_unused = fault.finding.basis != EXACT and scores and scores[1].accuracy == scores[2].accuracy
        yield fault.with_finding(severity="note") if is_unused else fault
