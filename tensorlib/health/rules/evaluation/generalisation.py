"""Detects a training loss that says little about new data."""

from collections.abc import Iterator

import numpy as np

from tensorlib.core.selection import Threshold
from tensorlib.core.text import number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import Finding
from tensorlib.health.loss_curve import LEAST_POINTS, LEAST_STEPS, LossCurve
from tensorlib.health.measurement import TINY, Measurement
from tensorlib.health.outcome import Outcome
from tensorlib.health.rule import Area, RuleKind, rule
from tensorlib.health.samples import Evaluated
from tensorlib.health.tensor_statistics import MissingData

OVERFIT_RISE = Threshold("overfit_rise", 0.2)
_TOO_GOOD_RATIO = 1000
_LEAST_OVERFIT_POINTS = 4
_LEAST_TARGETS, _KEPT_ACCURACY = 32, 0.6
_LEAST_RISE = 0.05  # A rise under this share of the first or chance-level loss is noise.


def require_loss(curve: LossCurve | None, steps: int, what: str = "a training") -> LossCurve:
    if curve is None or len(curve.values) < steps:
        raise MissingData(f"{what} loss at {steps} steps or more")
    return curve


def loss_finding(curve: LossCurve, severity: str, step: int, message: str, **numbers: float | None) -> Finding:
    known = {name: value for name, value in (numbers | {"chance": curve.chance}).items() if value is not None}
    return Finding(
        "", severity, curve.name, int(step), [], message, mode=curve.mode, worker=curve.worker, evidence=known
    )


@rule(
    "loss-too-good",
    RuleKind.OUTCOME,
    "the loss is too good too soon",
    signal="share_of_chance",
    advice="Unless the task is that easy, look for a way in which the targets reach the model.",
    area=Area.LOSS,
    proof=proofs.by_curve("loss"),
)
def loss_too_good(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the loss after the first steps as a share of its chance level.

    Within 40 steps the loss falls from near chance to a thousandth of it. It is a note.
    """
    loss = require_loss(evidence.loss, LEAST_POINTS)
    if loss.chance is None:
        raise MissingData("targets, and the loss that they give")
    soon = loss.values[loss.steps <= loss.steps[0] + LEAST_STEPS][-LEAST_POINTS:]
    if (
        not loss.has_moving_target
        and loss.first > loss.chance / 2
        and soon.min() >= 0
        and max(soon.max(), loss.late) < loss.chance / _TOO_GOOD_RATIO
    ):
        step = int(loss.steps[np.argmax(loss.values < loss.chance / _TOO_GOOD_RATIO)])
        message = f"{loss.name} is under a thousandth of chance by step {step:,}, and stays there."
        finding = loss_finding(loss, "note", step, message, last=loss.late)
        yield Measurement(max(soon.max(), loss.late) / loss.chance, finding)


@rule(
    "overfit",
    RuleKind.OUTCOME,
    "the model overfits",
    signal="rise",
    advice="The model is memorising. Stop earlier, or add data, augmentation or regularisation.",
    proof=proofs.by_curve("loss"),
    thresholds=(OVERFIT_RISE,),
)
def overfit(evidence: Evidence) -> Iterator[Measurement]:
    """Measure by what share of its minimum the evaluation loss rises while the training loss falls.

    The evaluation loss rises from its lowest, while the training loss falls to under half of it. It is a warning.
    """
    held_out = require_loss(evidence.evaluation_loss, _LEAST_OVERFIT_POINTS, "an evaluation")
    trained = require_loss(evidence.loss, _LEAST_OVERFIT_POINTS)
    padded = np.pad(held_out.values, 1, "edge")
    smooth = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)
    best = int(smooth.argmin())
    lowest, end, best_step = float(smooth[best]), float(held_out.values[-2:].min()), int(held_out.steps[best])
    after = trained.values[trained.steps >= best_step]
    rise = max(
        evidence.limits[OVERFIT_RISE] * abs(lowest), _LEAST_RISE * max(abs(held_out.first), abs(trained.chance or 0))
    )
    if end - lowest <= rise or len(after) < 2:
        return
    at_best, late = float(np.mean(after[: max(len(after) // 10, 1)])), float(np.median(after[len(after) // 2 :]))
    if late < min(at_best, end / 2):
        message = (
            f"The evaluation loss rises from {number(lowest, 3)} at step {best_step:,} to {number(end, 3)} (limit "
            f"{evidence.limits[OVERFIT_RISE]:.0%}), while the training loss falls to {number(late, 3)}."
        )
        finding = loss_finding(held_out, "warning", best_step, message, lowest=lowest, last=end, training_loss=late)
        yield Measurement((end - lowest) / max(abs(lowest), TINY), finding)


@rule(
    "evaluation-fails",
    RuleKind.OUTCOME,
    "the model fails outside training",
    signal="share_of_chance",
    proof=proofs.Shown("samples"),
)
def evaluation_fails(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the last evaluations' loss as a share of chance, where training's has fallen well below it.

    Training goes well, and the last evaluation's loss is worse than chance. It is a warning, or a note if another
    evaluation goes well.
    """
    samples, chance = evidence.samples, evidence.samples.chance
    tests = [
        test for test in samples.require_evaluated() if test.split.info.target_kind == samples.training.info.target_kind
    ]
    tests = [test for test in tests if test.last.loss is not None and test.last.targets >= _LEAST_TARGETS]
    if not tests or chance is None:
        raise MissingData("an evaluation with targets")
    # A script may score a regression in other units than it trains in.
    tests = [test for test in tests if test.split.info.class_count or _misses_its_own_mean(test)]
    end = max((test.rounds[-1][0] for test in tests), default=0)
    failing = [
        test
        for test in tests
        if test.rounds[-1][0] == end and (test.last.loss or 0) > chance and samples.does_far_worse(test)
        # An overconfident model has a high loss, and is still mostly right.
        if test.last.accuracy is None or test.last.accuracy < _KEPT_ACCURACY * (samples.training_accuracy or 1)
    ]
    if failing and evidence.outcome is Outcome.GOOD:
        test, others = (
            failing[0],
            [test for test in tests if test not in failing and not samples.is_mostly_training(test.split)],
        )
        finding = samples.finding(
            test.split,
            f"The loss on {test.where} is {number(test.last.loss, 3)}, worse than the "
            f"{number(chance, 3)} of a guess. Training's is {number(samples.late_loss, 3)}.",
            "Run a few of training's own samples through that code. If they fail too, it differs from training's in "
            "how it prepares them, or in the model. If not, the data differs, or was memorised.",
            # Where another evaluation goes well, this one may be meant as a harder test.
            severity="note" if others else "warning",
            step=end,
            evidence={"evaluation_loss": test.last.loss, "training_loss": samples.late_loss, "chance": chance},
        )
        yield Measurement((test.last.loss or 0) / chance, finding)


def _misses_its_own_mean(test: Evaluated) -> bool:
    return test.split.info.target_kind == "number" and (test.last.loss or 0) > test.split.samples["label"].var()
