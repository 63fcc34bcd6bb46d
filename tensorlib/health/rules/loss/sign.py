"""Detects a loss that training would have to raise."""

from collections.abc import Iterator

from tensorlib.core.facts import LossOperation, LossPath
from tensorlib.core.text import at_line, number
from tensorlib.health import proofs
from tensorlib.health.evidence import Evidence
from tensorlib.health.finding import EXACT
from tensorlib.health.loss_curve import LEAST_POINTS
from tensorlib.health.measurement import Measurement
from tensorlib.health.rule import RuleKind, rule, warning
from tensorlib.health.rules.loss.paths import LINEAR_OPERATIONS
from tensorlib.health.tensor_statistics import MissingData

_LIKELIHOODS = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "mse_loss", "smooth_l1_loss", "huber_loss")
_EPSILON_GUARDS = ("add", "clamp", "clamp_min")
_NEGATIVE_GROWTH = 1.2  # A negative loss must grow by this factor in magnitude.
_FIRST_AUDITS = 4
_UPHILL_COSINE = 0.3  # An update with this cosine to the gradient is gradient ascent.
_UNBOUNDED_RATIO = 100  # An unbounded loss falls below zero by this multiple of its first magnitude,
_UNBOUNDED_GROWTH = 1.5  # and still grows by this factor after the middle of the run.


def _direction(path: LossPath) -> int:
    """Return 1 if the loss falls as the targets become likelier, -1 if it rises, and 0 if the path doesn't tell."""
    sign = 1
    for index, node in enumerate(path):
        # A small constant often keeps a probability from zero.
        following = next(
            (child for child in path[index + 1 :] if child.operation not in _EPSILON_GUARDS), LossOperation("", [])
        )
        operation, after = node.operation, following.operation
        if operation in _LIKELIHOODS or (
            operation in ("pow", "abs") and after == "sub" and following.has_one_grad_input
        ):
            return sign
        if operation in ("log_softmax", "log_sigmoid") or (operation == "log" and after in ("softmax", "sigmoid")):
            return -sign
        if operation == "logsumexp" and after in LINEAR_OPERATIONS:
            return sign
        sign *= node.sign
    return 0


@rule("loss-sign", RuleKind.CAUSE, "the loss has the wrong sign", signal="ascent", proof=proofs.Shown("loss-graph"))
def loss_sign(evidence: Evidence) -> Iterator[Measurement]:
    """Measure the cosine of the update with the gradient. It is taken as 1 where the loss itself has the wrong sign.

    The update makes the targets less likely, or the loss falls without bound. It needs a loss.
    """
    loss, training = evidence.loss, evidence.training
    if loss is None:
        raise MissingData("a training loss")
    if loss.has_moving_target:
        return
    is_maximised = any(
        group.maximize for audit in training.audits[:1] for optimizer in audit.optimizers for group in optimizer.groups
    )
    trend = f"It has gone from {number(loss.first, 3)} to {number(loss.late, 3)}."
    for step, paths in training.loss_paths:
        directions = {_direction(path) * (-1 if is_maximised else 1) for path in paths} - {0}
        if directions == {-1} and (
            loss.late > loss.first if is_maximised else loss.late < min(_NEGATIVE_GROWTH * loss.first, 0)
        ):
            line = next((node.source for path in paths for node in path if node.source), None)
            advice = (
                "Leave out the optimizer's maximize=True" if is_maximised else f"Flip the loss's sign{at_line(line)}"
            )
            message = f"The loss rewards wrong answers: the update makes the targets less likely. {trend}"
            finding = warning(
                loss.name, step, message, f"{advice}.", basis=EXACT, source=line, evidence={"last_loss": loss.late}
            )
            yield Measurement(1, finding)
            return
    uphill = [
        stats.uphill
        for audit in training.audits[:_FIRST_AUDITS]
        for stats in audit.parameters.values()
        if stats.uphill is not None
    ]
    if (
        uphill
        and min(uphill) > _UPHILL_COSINE
        and not is_maximised
        and loss.first > 0
        and any(_direction(path) > 0 for _, paths in training.loss_paths for path in paths)
    ):
        message = f"The updates go along the gradient, so they raise the loss. {trend}"
        finding = warning(
            loss.name, int(loss.steps[0]), message, "Subtract the gradient instead of adding it.", basis=EXACT
        )
        yield Measurement(min(uphill), finding)
    elif not training.loss_paths and any(saved.mistake == "sign" for _, saved in evidence.saved_batches):
        message = f"The loss is the likelihood itself, so the update makes the targets less likely. {trend}"
        finding = warning(loss.name, int(loss.steps[0]), message, "Flip its sign.", basis=EXACT)
        yield Measurement(1, finding)
    elif (
        len(loss.values) >= LEAST_POINTS
        and loss.late < -_UNBOUNDED_RATIO * max(abs(loss.first), 1)
        and loss.late < _UNBOUNDED_GROWTH * loss.middle
    ):
        message = f"The loss falls without bound, as one of the wrong sign does. {trend}"
        finding = warning(
            loss.name,
            int(loss.steps[0]),
            message,
            "Check the sign of each of its terms.",
            evidence={"last_loss": loss.late},
        )
        yield Measurement(1, finding)
