"""Layers that act differently in training: a model in the wrong mode, and a dropout that zeroes too much."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise

from tensorlib.core.facts import Dropout
from tensorlib.core.roles_and_axes import Role
from tensorlib.core.selection import Threshold
from tensorlib.core.text import listing, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, LIKELY, Finding
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import RuleKind, at_line, rule, warning
from tensorlib.health.rules.forward import experiments
from tensorlib.health.tensor_statistics import RECORDING, MissingData
from tensorlib.semantics.name_hints import is_dropout_output
from tensorlib.semantics.network import layer_name

DROPOUT_HIGH = Threshold("dropout_high", 0.75)
_POOR_RUN_DISCOUNT = 0.1  # A run that learns poorly is flagged this far below the threshold.
_LEAST_VALUES = 100


@rule(
    "wrong-mode",
    RuleKind.CAUSE,
    "dropout or batch norm runs in the wrong mode",
    proof=proofs.Shown("modes"),
)
def wrong_mode(evidence: Evidence) -> Iterator[Finding]:
    """Compare the `training` flag of dropout and batch norm with what each forward pass is for.

    Dropout or batch norm is trained in eval mode, or evaluated in training mode. A norm that is frozen on its own is
    fine, and Monte Carlo dropout is a note. It needs a recording.
    """
    evidence.audits(with_parameters=False)
    if not evidence.training.is_adversarial:
        yield from _trained_in_eval_mode(evidence)
        checks = _evaluated_in_training_mode, _copy_in_training_mode, _unmarked_evaluation, experiments.unrepeatable
        yield from islice(chain.from_iterable(check(evidence) for check in checks), 1)


def _trained_in_eval_mode(evidence: Evidence) -> Iterator[Finding]:
    training, latest = evidence.training, evidence.training.latest
    # An average of the weights moves too, and is rightly kept in eval mode.
    learning = {name for audit in training.audits for name, stats in audit.parameters.items() if stats.gradient}
    updated = (
        [name for name, stats in latest.parameters.items() if stats.moved and (name in learning or not learning)]
        if latest
        else []
    )
    dropouts = {name: operations.dropouts for _, name, operations in training.by_module(lambda facts: facts.operations)}
    changes = training.noted(lambda facts: facts.in_eval_mode)
    end_steps = [step for step, _ in changes[1:]] + [latest.step + 1 if latest else 0]
    for (step, in_eval_mode), end in zip(changes, end_steps, strict=False):
        layers = [
            module
            for module in in_eval_mode.layers
            if _holds_any(module.block, updated) and (not module.is_norm or _holds_any(module.layer, updated))
        ]
        by_function = [
            dropout
            for call in in_eval_mode.calls
            for dropout in dropouts.get(call, ())
            if _holds_any(dropout.layer, updated)
        ]
        if end - step > 1 and (layers or by_function):
            has_norm = any(module.is_norm for module in layers)
            layers = [module for module in layers if module.is_norm == has_norm]
            named = list(
                dict.fromkeys(
                    [module.layer for module in layers] or [dropout.source or "the model" for dropout in by_function]
                )
            )
            effect = "batch norm uses old statistics and stops updating them" if has_norm else "dropout is off"
            after = (
                "after each evaluation"
                if step > training.audits[0].step
                else "before the loop. A loaded model may come in eval mode"
            )
            yield warning(
                "loss",
                step,
                f"The model is trained in eval mode from step {step:,} to {end - 1:,}, so {effect}: "
                f"{listing(named, 3)}.",
                f"Call model.train() {after}.",
                basis=EXACT,
                source=in_eval_mode.source,
                evidence={"layers": len(named)},
            )
            return


def _holds_any(module: str, parameters: Sequence[str]) -> bool:
    return any(not module or name.startswith(f"{module}.") for name in parameters)


def _evaluated_in_training_mode(evidence: Evidence) -> Iterator[Finding]:
    training, latest = evidence.training, evidence.training.latest
    if latest is None or training.is_weighted_by_rewards:
        return
    trained = {name: operations for _, name, operations in training.by_module(lambda facts: facts.operations)}
    still_on = {name: dropouts for _, name, dropouts in training.by_module(lambda facts: facts.evaluation_dropouts)}
    rounds = training.last(lambda facts: facts.evaluation_rounds) or {}
    for step, name, evaluation in training.by_module(lambda facts: facts.evaluations):
        if name not in trained or name not in rounds:
            continue
        wrong, right = rounds[name].in_training_mode, rounds[name].in_eval_mode
        # A pass at nearly every step makes targets or actions, and is no evaluation.
        if evidence.evaluation_loss is None and wrong + right > latest.counts.steps / 2:
            continue
        active = [module.layer for module in evaluation.active] or [
            dropout.source or "the model" for dropout in trained[name].dropouts if dropout.is_on
        ]
        if evaluation.is_training and wrong > right and active:
            has_norm = any(module.is_norm for module in evaluation.active)
            effect = "batch norm learns from the held-out data" if has_norm else "dropout spoils the scores"
            yield warning(
                "loss",
                step,
                f"The model is evaluated in training mode{at_line(evaluation.source)}, so {effect}: "
                f"{listing(list(dict.fromkeys(active)), 3)}. That holds for {wrong:,} of "
                f"{plural(wrong + right, 'evaluation')}.",
                "Call model.eval() before evaluating, and model.train() after. no_grad alone doesn't switch the mode.",
                "note" if not has_norm and _is_sampled_repeatedly(evidence, evaluation.source) else "warning",
                basis=EXACT,
                source=evaluation.source,
                evidence={"in_training_mode": wrong, "in_eval_mode": right},
            )
            return
        if right and (stuck := still_on.get(name)):
            yield warning(
                "loss",
                step,
                f"A dropout of {stuck[0].p:g}{at_line(stuck[0].source)} stays on in eval mode, and spoils the scores.",
                "Pass training=self.training to a functional dropout, or a dropout_p of 0 when evaluating.",
                "note" if _is_sampled_repeatedly(evidence, evaluation.source) else "warning",
                basis=EXACT,
                source=stuck[0].source,
                evidence={"p": stuck[0].p},
            )
            return


def _copy_in_training_mode(evidence: Evidence) -> Iterator[Finding]:
    samples = evidence.samples
    for test in samples.evaluated if samples.has_training else ():
        # An average's batch norm is brought up to date in training mode, on training's data.
        is_training_data = samples.is_mostly_training(test.split)
        is_at_the_end = evidence.training.latest is not None and test.rounds[-1][0] >= evidence.training.audits[-1].step
        if (
            test.last.is_in_training_mode
            and is_at_the_end
            and not (is_training_data or _is_sampled_repeatedly(evidence, test.last.source))
        ):
            yield warning(
                "loss",
                test.rounds[0][0],
                f"A copy of the model is evaluated in training mode{at_line(test.last.source)}, so its dropout or "
                "batch norm spoils the predictions.",
                "Call eval() on it. A model that was just made is in training mode, whatever is loaded into it.",
                basis=EXACT,
                source=test.last.source,
            )


def _unmarked_evaluation(evidence: Evidence) -> Iterator[Finding]:
    for step, evaluation in evidence.training.noted(lambda facts: facts.unmarked_evaluation):
        layers = [layer.layer for layer in evaluation.active]
        yield warning(
            "loss",
            step,
            f"Held-out batches go through the model in training mode{at_line(evaluation.source)}, with no backward "
            f"pass after them. These layers spoil the predictions: {listing(layers, 3)}.",
            "Call model.eval() before evaluating, and evaluate under torch.no_grad().",
            basis=EXACT,
            source=evaluation.source,
        )


def _is_sampled_repeatedly(evidence: Evidence, source: str | None) -> bool:
    """Monte Carlo dropout runs the same inputs many times in training mode, to see how the outputs vary."""
    splits = (test.split for test in evidence.samples.evaluated if test.last.source == source and test.last.passes > 4)
    return any(
        len(set(split.samples["content"])) * 4 < split.samples["visits"].sum() / len(set(split.visits["step"]))
        for split in splits
    )


@rule(
    "dropout",
    RuleKind.CAUSE,
    "dropout removes nearly everything",
    proof=proofs.by("histogram"),
    thresholds=(DROPOUT_HIGH,),
)
def dropout(evidence: Evidence) -> Iterator[Finding]:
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
        yield warning(
            f"activations/{worst.layer}" if worst.layer else "loss",
            step,
            f"Dropout zeroes {worst.p:.0%} of the "
            f"values{f' in {listing(layers, 3)}' if layers else at_line(worst.source)}.",
            f"In PyTorch, p is the share to drop, not the share to keep. You may have meant {1 - worst.p:.2g}.",
            basis=EXACT if probes else LIKELY,
            source=worst.source,
            evidence={"p": worst.p},
        )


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
