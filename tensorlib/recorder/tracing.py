"""Follows NaN and infinity through a pass that is run again, back to the operation that made them."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorlib.recorder import places
from tensorlib.recorder.copies import has_nan, is_finite, quietly, tensors_in
from tensorlib.recorder.places import Culprit
from tensorlib.recorder.side_pass import storage_of

_IN_PLACE = re.compile(r"[^_]_$|^__(i[a-z]+|setitem)__$")
_OPERATORS = {"truediv": "div", "rdiv": "div", "rtruediv": "div", "true_divide": "div", "rpow": "pow"}


class Tracer(TorchFunctionMode):
    """Infinities that are put in on purpose, as masks are, and NaN that is later dropped, are blamed on nothing."""

    def __init__(self, module_path: Callable[[], str], fallback_source: str | None) -> None:
        super().__init__()
        self._module_path, self._fallback_source = module_path, fallback_source
        self.outer_frame: FrameType | None = None
        self.in_backward: Culprit | None = None
        self._blame: dict[int | None, Culprit | None] = {}  # For each storage that holds a value that isn't finite.
        self._hooked: set[Any] = set()

    def culprit_of(self, tensor: torch.Tensor) -> Culprit | None:
        with quietly():
            return self._blame.get(storage_of(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" or "empty" in name:
            return func(*args, **kwargs)
        operands = _floats_in([args, kwargs])
        if _IN_PLACE.search(name) or kwargs.get("inplace"):
            with quietly():
                before = [one.clone() for one in operands]
        else:
            before = operands
        result = func(*args, **kwargs)
        made = _floats_in(args[0] if name == "__setitem__" else result)
        culprit = partial(self._culprit, name, self._module_path(), self._source() if made else None, before)
        for output in made:
            if not is_finite(output):
                has_infinite_literal = any(
                    isinstance(one, float) and math.isinf(one) for one in (*args, *kwargs.values())
                )
                self._pass_blame(output, list(zip(operands, before, strict=True)), has_infinite_literal, culprit)
            self._hook_new_nodes(output.grad_fn, culprit)
        return result

    def _source(self) -> str | None:
        return places.chosen_source(places.stack_from(sys._getframe(), self.outer_frame)) or self._fallback_source

    def _culprit(
        self, name: str, path: str, source: str | None, operands: Sequence[torch.Tensor], direction: Any
    ) -> Culprit:
        plain = re.sub(r"^__i(?=add|sub|mul|truediv|div|pow)", "", name).strip("_")
        return Culprit(
            _OPERATORS.get(plain, plain), direction, path, source, [places.operand(one) for one in operands[:3]]
        )

    def _pass_blame(
        self,
        output: torch.Tensor,
        operands: Sequence[tuple[torch.Tensor, torch.Tensor]],
        has_infinite_literal: bool,
        culprit: Callable[[str], Culprit],
    ) -> None:
        broken = [(self.culprit_of(tensor), has_nan(values)) for tensor, values in operands if not is_finite(values)]
        inherited = [blame for blame, is_nan in broken if is_nan] or [blame for blame, _ in broken if blame]
        if inherited:
            blame = inherited[0]
        elif has_nan(output) or not (broken or has_infinite_literal):
            blame = culprit("forward")
        else:
            blame = None
        with quietly():
            self._blame[storage_of(output)] = blame

    def _hook_new_nodes(self, node: Any, culprit: Callable[[str], Culprit]) -> None:
        """One function may add several nodes to the graph, and all of them are its own."""

        def look(passed_on: Sequence[torch.Tensor | None], received: Sequence[torch.Tensor | None]) -> None:
            if self.in_backward is None and _are_finite(received) and not _are_finite(passed_on):
                self.in_backward = culprit("backward")

        waiting = [node]
        while waiting:
            node = waiting.pop()
            # The nodes of leaves may belong to the training's own graph.
            if node is not None and node not in self._hooked and not hasattr(node, "variable"):
                self._hooked.add(node)
                node.register_hook(look)
                waiting += [earlier for earlier, _ in node.next_functions]


def _floats_in(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in tensors_in(value, "") if tensor.is_floating_point()]


def _are_finite(gradients: Sequence[torch.Tensor | None]) -> bool:
    return all(is_finite(gradient) for gradient in gradients if gradient is not None)
