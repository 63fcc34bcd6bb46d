"""What the graph behind a loss tells: its targets, and which operation outside the model broke it.

The code between a model and its loss can't be run again, so its risky operations are noted at each step.
This reads attributes that torch doesn't promise, and what has moved is only lost.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, cast

import torch

from tensorlib.recorder import places
from tensorlib.recorder.copies import has_nan, is_finite, quietly, tensors_in
from tensorlib.recorder.places import Culprit

NEAR = 48  # So many nodes from the loss are looked at in an ordinary step.
_MOST_KEPT_VALUES = 2**20
_MOST_LESSONS = 20
_MODEL_OUTPUT = "tensorloupe: a model's output"


def _of_its_operand(function: str, saved: Mapping[str, Any]) -> Any:
    return getattr(torch, function)(saved["self"])


# Each of these can make NaN or infinity of finite values. With it is the way to its result, unless it saves that.
_RISKY: dict[str, Callable[[dict[str, Any]], torch.Tensor] | None] = {
    **{name: partial(_of_its_operand, name) for name in ("log", "log2", "log10", "log1p", "acos", "asin", "atanh")},
    **dict.fromkeys(["sqrt", "rsqrt", "exp", "reciprocal", "std", "linalg_vector_norm"]),
    "pow": lambda saved: saved["self"] ** saved["exponent"],
    "div": lambda saved: saved.get("self", 1) / saved["other"],
    "nll_loss": lambda saved: 1 / saved["total_weight"],
}
# These only show whether the values were broken before a later operation got them.
_WITNESSES = ("mul", "abs", "mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits")


@lru_cache(maxsize=1024)
def _operation_named(node_name: str) -> str:
    words = re.sub(r"Backward[0-9]*$", "", node_name.rpartition("::")[2]).replace("2D", "")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words).lower()


def operation_of(node: Any) -> str:
    return _operation_named(node.name())


def is_built_in_loss(node: Any) -> bool:
    return "Loss" in node.name() or "Entropy" in node.name()


def is_model_output(node: Any) -> bool:
    return node is not None and _MODEL_OUTPUT in node.metadata


def mark_as_model_output(output: Any) -> None:
    for _, tensor in tensors_in(output, ""):
        if tensor.grad_fn is not None:
            cast(dict[str, Any], tensor.grad_fn.metadata)[_MODEL_OUTPUT] = True


def nodes_behind(losses: Sequence[torch.Tensor], most: float, into_models: bool) -> list[Any]:
    found: dict[Any, None] = {}
    waiting: deque[Any] = deque(loss.grad_fn for loss in losses)
    while waiting and len(found) < most:
        node = waiting.popleft()
        if node is not None and node not in found and (into_models or not is_model_output(node)):
            found[node] = None
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return list(found)


def saved_by(node: Any, name: str) -> Any:
    """None also for what a checkpoint has put away, since getting that back would run its code."""
    try:
        if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
            return None
        value = getattr(node, f"_saved_{name}", None)
    except RuntimeError:  # It has been freed, or changed in place.
        return None
    return value.detach() if isinstance(value, torch.Tensor) else value


def leaves_of(losses: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [node.variable for node in nodes_behind(losses, math.inf, True) if hasattr(node, "variable")]


def target_of(losses: Sequence[torch.Tensor]) -> torch.Tensor | None:
    return _first_target(nodes_behind(losses, NEAR, into_models=True))


def _first_target(nodes: Sequence[Any]) -> torch.Tensor | None:
    targets = (saved_by(node, "target") for node in nodes if is_built_in_loss(node))
    return next((target for target in targets if target is not None), None)


@dataclass
class _Suspect:
    operation: str
    order: int
    saved: dict[str, Any]
    source: str | None
    gradients: tuple[Sequence[Any], Sequence[Any]] = ((), ())  # Those that it passed on, and those that it received.

    def keep_gradients(self, passed_on: Sequence[Any], received: Sequence[Any]) -> None:
        self.gradients = passed_on, received

    @property
    def operands(self) -> list[torch.Tensor]:
        return [
            self.saved[name] for name in ("self", "other", "target") if isinstance(self.saved.get(name), torch.Tensor)
        ]

    def has_broken_its_result(self) -> bool:
        if self.operation not in _RISKY:
            return False
        compute = _RISKY[self.operation]
        with suppress(KeyError), quietly():
            return not is_finite(torch.as_tensor(self.saved["result"] if compute is None else compute(self.saved)))
        return False

    def has_broken_its_gradients(self) -> bool:
        passed_on, received = ([one for one in gradients if one is not None] for gradients in self.gradients)
        return all(map(is_finite, received)) and not all(map(is_finite, passed_on))


@dataclass
class LossCode:
    """The operations between the models' outputs and one loss."""

    suspects: list[_Suspect]
    target: torch.Tensor | None
    sources: dict[int, str | None]  # The line of each operation, by its node's sequence number.

    def culprit(self, direction: Literal["forward", "backward"], files: Iterable[str]) -> Culprit | None:
        in_order = sorted(self.suspects, key=lambda suspect: suspect.order, reverse=direction == "backward")
        for suspect in in_order:
            if direction == "forward" and any(map(has_nan, suspect.operands)):
                return None
            if suspect.has_broken_its_result() if direction == "forward" else suspect.has_broken_its_gradients():
                source = suspect.source or places.only_call_of(suspect.operation, files)
                remark = "The line is the only one that calls such a function." if source != suspect.source else ""
                return Culprit(suspect.operation, direction, None, source, _ranges(suspect), remark)
        return None


def _ranges(suspect: _Suspect) -> list[dict[str, Any]]:
    # A root saves only its result. Where that is finite, its square is what the root was given.
    if suspect.operation == "sqrt" and "result" in suspect.saved and is_finite(suspect.saved["result"]):
        return [places.operand(suspect.saved["result"].square())]
    return [places.operand(tensor) for tensor in suspect.operands]


class LossWatcher:
    """Autograd's anomaly mode notes each operation's line, but is slow. It is on for one step of each new loss."""

    def __init__(self) -> None:
        self._sources: dict[tuple[str, ...], list[str | None]] = {}
        self._wants_lesson, self._is_learning, self._lessons = True, False, 0
        self._checked_nan = True

    def outside_models(self) -> None:
        if self._wants_lesson and not torch.is_anomaly_enabled():
            self._checked_nan = torch.is_anomaly_check_nan_enabled()
            torch.set_anomaly_enabled(True, False)
            self._is_learning = True

    def stop_learning(self) -> None:
        if self._is_learning:
            torch.set_anomaly_enabled(False, self._checked_nan)
            self._is_learning = False

    def look(self, losses: Sequence[torch.Tensor], is_broken: bool) -> LossCode:
        """Just before backward, which frees what the nodes have saved."""
        was_learning = self._is_learning
        self.stop_learning()
        nodes = nodes_behind(losses, math.inf if is_broken else NEAR, into_models=False)
        form = tuple(node.name() for node in nodes[:NEAR])
        if was_learning:
            self._sources[form] = [self._source_of(node) for node in nodes[:NEAR]]
            self._lessons += 1
        self._wants_lesson = form not in self._sources and self._lessons < _MOST_LESSONS
        sources, suspects = self._sources.get(form, []), []
        for at, node in enumerate(nodes):
            operation = operation_of(node)
            if operation in _RISKY or operation in _WITNESSES:
                names = (
                    ("total_weight",) if operation == "nll_loss" else ("self", "other", "result", "exponent", "target")
                )
                saved = {name: value for name in names if (value := saved_by(node, name)) is not None}
                if is_broken or all(one.numel() <= _MOST_KEPT_VALUES for _, one in tensors_in(saved, "")):
                    suspect = _Suspect(
                        operation, node._sequence_nr(), saved, sources[at] if at < len(sources) else None
                    )
                    suspects.append(suspect)
                    if operation in _RISKY and operation != "nll_loss":
                        node.register_hook(suspect.keep_gradients)
        lines = {node._sequence_nr(): source for node, source in zip(nodes, sources, strict=False)}
        return LossCode(suspects, _first_target(nodes), lines)

    @staticmethod
    def _source_of(node: Any) -> str | None:
        return places.chosen_source(places.in_traceback(node.metadata.get("traceback_", ())))
