"""Detects dropout and batch norm that run in the wrong mode."""

from collections.abc import Iterator, Sequence
from itertools import chain

from tensorlib.core.text import at_line, listing, plural
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT, Finding
from tensorlib.health.measurement import MORE_THAN_HALF, Measurement, first_fault
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.forward.experiments import unrepeatable

_MOST_PASSES = MORE_THAN_HALF  # A first look at the untrained model, or an update of batch norm, is in the minority.
_MANY_DRAWS = 4


@rule(
    "wrong-mode",
    RuleKind.CAUSE,
    "dropout or batch norm runs in the wrong mode",
    signal="wrong_mode_share",
    proof=proofs.Shown("modes"),
)
def wrong_mode(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the share of the steps, or of the evaluations, in which dropout or batch norm is in the wrong mode.

    Dropout or batch norm is trained in eval mode, or evaluated in training mode. A norm that is frozen on its own is
    fine, and Monte Carlo dropout is a note. It needs a recording.
    """
    evidence.audits(with_parameters=False)
    if not evidence.training.is_adversarial:
        evaluations = _evaluated_in_training_mode, _copy_in_training_mode, _unmarked_evaluation, unrepeatable
        for measures in [_trained_in_eval_mode], evaluations:
            yield from first_fault(chain.from_iterable(measure(evidence) for measure in measures))


def _finding(
    step: int, source: str | None, message: str, advice: str, is_meant: bool = False, **numbers: float
) -> Finding:
    severity = "note" if is_meant else "warning"
    return warning("loss", step, message, advice, severity, basis=EXACT, source=source, evidence=numbers)


def _trained_in_eval_mode(evidence: Evidence) -> Iterator[Measurement]:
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
            message = (
                f"The model is trained in eval mode from step {step:,} to {end - 1:,}, so {effect}: "
                f"{listing(named, 3)}."
            )
            finding = _finding(step, in_eval_mode.source, message, f"Call model.train() {after}.", layers=len(named))
            yield Measurement((end - step) / (end_steps[-1] - training.audits[0].step), finding)


def _holds_any(module: str, parameters: Sequence[str]) -> bool:
    return any(not module or name.startswith(f"{module}.") for name in parameters)


def _evaluated_in_training_mode(evidence: Evidence) -> Iterator[Measurement]:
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
        is_sampled = _is_sampled_repeatedly(evidence, evaluation.source)
        if evaluation.is_training and wrong and active:
            has_norm = any(module.is_norm for module in evaluation.active)
            effect = "batch norm learns from the held-out data" if has_norm else "dropout spoils the scores"
            message = (
                f"The model is evaluated in training mode{at_line(evaluation.source)}, so {effect}: "
                f"{listing(list(dict.fromkeys(active)), 3)}. That holds for {wrong:,} of "
                f"{plural(wrong + right, 'evaluation')}."
            )
            advice = (
                "Call model.eval() before evaluating, and model.train() after. no_grad alone doesn't switch the mode."
            )
            counts = {"in_training_mode": wrong, "in_eval_mode": right}
            finding = _finding(step, evaluation.source, message, advice, is_sampled and not has_norm, **counts)
            yield Measurement(wrong / (wrong + right), finding, _MOST_PASSES)
        for stuck in still_on.get(name, ())[:1] if right else ():
            message = f"A dropout of {stuck.p:g}{at_line(stuck.source)} stays on in eval mode, and spoils the scores."
            advice = "Pass training=self.training to a functional dropout, or a dropout_p of 0 when evaluating."
            yield Measurement(1, _finding(step, stuck.source, message, advice, is_sampled, p=stuck.p))


def _copy_in_training_mode(evidence: Evidence) -> Iterator[Measurement]:
    samples = evidence.samples
    for test in samples.evaluated if samples.has_training else ():
        # An average's batch norm is brought up to date in training mode, on training's data.
        is_training_data = samples.is_mostly_training(test.split)
        is_at_the_end = evidence.training.latest is not None and test.rounds[-1][0] >= evidence.training.audits[-1].step
        if test.last.is_in_training_mode and is_at_the_end and not is_training_data:
            source = test.last.source
            message = (
                f"A copy of the model is evaluated in training mode{at_line(source)}, so its dropout or batch norm "
                "spoils the predictions."
            )
            advice = "Call eval() on it. A model that was just made is in training mode, whatever is loaded into it."
            finding = _finding(test.rounds[0][0], source, message, advice, _is_sampled_repeatedly(evidence, source))
            yield Measurement(sum(result.is_in_training_mode for _, result in test.rounds) / len(test.rounds), finding)


def _unmarked_evaluation(evidence: Evidence) -> Iterator[Measurement]:
    for step, evaluation in evidence.training.noted(lambda facts: facts.unmarked_evaluation):
        layers = [layer.layer for layer in evaluation.active]
        message = (
            f"Held-out batches go through the model in training mode{at_line(evaluation.source)}, with no backward "
            f"pass after them. These layers spoil the predictions: {listing(layers, 3)}."
        )
        advice = "Call model.eval() before evaluating, and evaluate under torch.no_grad()."
        yield Measurement(1, _finding(step, evaluation.source, message, advice))


def _is_sampled_repeatedly(evidence: Evidence, source: str | None) -> bool:
    """Monte Carlo dropout runs the same inputs many times in training mode, to see how the outputs vary."""
    splits = (
        test.split
        for test in evidence.samples.evaluated
        if test.last.source == source and test.last.passes > _MANY_DRAWS
    )
    return any(
        len(set(split.samples["content"])) * _MANY_DRAWS
        < split.samples["visits"].sum() / len(set(split.visits["step"]))
        for split in splits
    )
