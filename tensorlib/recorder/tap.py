"""Copies what flows through one model, without changing what it computes."""

from __future__ import annotations

import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tensorlib.core.data import Array
from tensorlib.core.meaning import Role
from tensorlib.core.text import shape_text
from tensorlib.recorder.attention import Attention, AttentionWatcher
from tensorlib.recorder.copies import copied, dense, is_shard, quietly, tensors_in
from tensorlib.recorder.hooks import Arguments
from tensorlib.recorder.model_state import described
from tensorlib.recorder.models import Model
from tensorlib.recording.items import Item, summarise
from tensorlib.recording.journal import as_json
from tensorlib.recording.writer import Writer

_MOST_HELD_BYTES = 2**31  # Under a bound, what comes after this much is summarised on the spot.
_TARGET_KEYS = ("labels", "label", "targets", "target")
_FUSED_IN_EVALUATION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_ATTENTION_AXES = ["batch", "head", "query", "key"]


@dataclass(frozen=True)
class Keeping:
    """What is kept of a pass, and whom to tell of what can't be."""

    samples: int | None  # None keeps them all.
    wanted: Callable[[str], bool]
    writer: Writer
    is_bounded: bool = False


class Tap:
    """It is told of every module's call. `faults_first` keeps the samples that went wrong rather than the first."""

    def __init__(self, model: Model, keeping: Keeping, is_live: bool, faults_first: bool = False) -> None:
        self.model, self._keeping, self._is_live, self._faults_first = model, keeping, is_live, faults_first
        self.is_blind = False  # Whether compiled code hid the modules inside a call.
        self._inputs: list[Item] = []
        self._inner: list[Item] = []
        self._outputs: list[Item] = []
        self._calls: Counter[str] = Counter()
        self._stack: list[nn.Module] = []
        self._copies: dict[tuple[int, bool], tuple[weakref.ref[torch.Tensor], int, Array]] = {}
        self._early: dict[int, Array] = {}
        self._batch_size: int | None = None
        self._held = 0
        self._watcher = AttentionWatcher(keeping.samples, self._is_in_attention, self._attended, keeping.writer.guarded)
        self._is_watching = False
        self._hidden_in: nn.Module | None = None

    def begin(self, args: Arguments, watch_attention: bool = True) -> None:
        """Before an outermost call, which may change its arguments in place."""
        if not self._inputs:
            for name, value in tensors_in(args, "input"):
                self._batch_size = self._batch_size or (len(value) if value.ndim else None)
                if self._keeping.wanted(name) or self._keeping.wanted("input"):
                    self._early[id(value)] = self._copy(value, by_sample=False)
        self._watch(watch_attention)

    def end(self, args: Arguments, kwargs: Mapping[str, Any], output: Any, is_root: bool) -> None:
        self.stop()
        if not self._inputs:
            for name, value in named_inputs(args, kwargs):
                self._keep(self._inputs, name, value, _role_of_input(name, value), early=self._early.get(id(value)))
        self._early.clear()
        outputs = list(tensors_in(output, "output"))
        # Among a model's parts, a loss or a metric may be called after the one that predicts.
        if is_root or any(value.ndim and value.is_floating_point() for _, value in outputs):
            self._outputs = []
            for name, value in outputs:
                self._keep(self._outputs, name, value, Role.LOSS if name == "output/loss" else Role.PREDICTION)

    @contextmanager
    def watching_attention(self) -> Iterator[None]:
        self._watch(True)
        try:
            yield
        finally:
            self._watch(False)

    def stop(self) -> None:
        self._watch(False)
        self._stack, self._hidden_in = [], None

    def entering(self, module: nn.Module, args: Arguments) -> None:
        self._stack.append(module)
        if self._batch_size is None:  # The outermost call had only keyword arguments, which no hook sees in advance.
            self._batch_size = next((len(value) for _, value in tensors_in(args, "") if value.ndim), None)
        if self._is_live and self._is_watching and _may_run_fused(module):
            # torch takes its slower path when watched, and that rounds differently.
            self._watch(False)
            self._hidden_in = module
            self._keeping.writer.note(
                "Frozen attention layers in eval mode run fused, so their insides aren't recorded."
            )

    def left(self, module: nn.Module, output: Any) -> None:
        while self._stack and self._stack.pop() is not module:
            pass
        if self._hidden_in is module:
            self._hidden_in = None
            self._watch(True)
        member = self.model.member(module)
        if member is None or member.is_wrapper or not member.path:
            return
        name = self._numbered("activations", member.path)
        parts = list(tensors_in(output, name))
        # The first tensor that a module returns is its output. A layer's parts also keep their numbers.
        if parts and parts[0][0] != name:
            parts = [(name, parts[0][1]), *(parts if _is_layer(module) else parts[1:])]
        for part, value in parts:
            self._keep(self._inner, part, value, Role.ACTIVATION, described(module), member.path)

    def items(self, inner_from: Tap | None = None) -> list[Item]:
        """With the model's name in theirs, which is settled only once all models are known."""
        items = [*self._inputs, *(inner_from or self)._inner, *self._outputs]
        if not self.model.name:
            return items
        renamed = []
        for item in items:
            kind, slash, rest = item.name.partition("/")
            separator = slash if item.layer is None else "."
            layer = None if item.layer is None else self.model.full_name(item.layer)
            renamed.append(replace(item, name=f"{kind}/{self.model.name}{separator}{rest}", layer=layer))
        return renamed

    @property
    def has_seen_inside(self) -> bool:
        return bool(self._calls)

    def remark(self, note: str) -> None:
        for item in self._inner:
            item.about["note"] = note

    def _watch(self, on: bool) -> None:
        if on and not self._is_watching:
            self._watcher.__enter__()  # type: ignore[no-untyped-call]
        elif self._is_watching and not on:
            self._watcher.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self._is_watching = on

    def _numbered(self, kind: str, path: str) -> str:
        name = f"{kind}/{path}"
        self._calls[name] += 1
        return name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"

    def _attending_module(self) -> tuple[nn.Module | None, str]:
        members = ((module, self.model.member(module)) for module in reversed(self._stack))
        found = ((module, member.path) for module, member in members if member and not isinstance(module, nn.Softmax))
        return next(found, (None, ""))

    def _is_in_attention(self) -> bool:
        module, path = self._attending_module()
        return re.search("attn|attention", f"{path.rpartition('.')[2]} {type(module).__name__}".lower()) is not None

    def _attended(self, attention: Attention) -> None:
        path = self._attending_module()[1]
        about: dict[str, Any] = {
            "axes": _ATTENTION_AXES,
            "largest_logit": as_json(float(attention.largest_logits.max())),
        }
        about["head_logits"] = [as_json(logit) for logit in attention.largest_logits.tolist()]
        if attention.weights.shape[2] < attention.queries:
            about["note"] = f"These are the first {attention.weights.shape[2]:,} of {attention.queries:,} queries."
            self._keeping.writer.note(
                "Of long sequences, attention is recorded for the first queries only.", warn=False
            )
        self._keep(
            self._inner, self._numbered("attention", path or "model"), attention.weights, Role.ACTIVATION, about, path
        )

    def _keep(
        self,
        items: list[Item],
        name: str,
        value: torch.Tensor,
        role: Role,
        about: dict[str, Any] | None = None,
        layer: str | None = None,
        early: Array | None = None,
    ) -> None:
        if not self._keeping.wanted(name):
            return
        with self._keeping.writer.guarded(f"Copying a tensor of {value.dtype}"):
            about = dict(about or {})
            if is_shard(value):
                about["note"] = f"This is one worker's shard of a tensor of {shape_text(value.shape)}."
            # The model's input and output stay whole, to line up with the targets.
            has_batch = "axes" in about or (value.ndim > 0 and value.size(0) == self._batch_size)
            by_sample = role is Role.ACTIVATION and has_batch
            item = Item(name, self._copy(value, by_sample) if early is None else early, role, about, layer, by_sample)
            if self._keeping.is_bounded and self._held > _MOST_HELD_BYTES and role is Role.ACTIVATION:
                summarise([item], small=True)
                self._copies.clear()
            items.append(item)

    def _copy(self, value: torch.Tensor, by_sample: bool) -> Array:
        """A block's output is often its last layer's very tensor, and is then copied and stored once."""
        samples = self._keeping.samples
        is_cut = by_sample and samples is not None and value.size(0) > samples
        version = -1 if value.is_inference() else value._version
        known = self._copies.get((id(value), is_cut))
        if known and known[0]() is value and known[1] == version != -1:
            return known[2]
        with quietly():
            part = dense(value)
            if is_cut and self._faults_first and part.is_floating_point():
                is_sound = torch.isfinite(part).reshape(len(part), -1).all(1)
                part = part[torch.argsort(is_sound.to(torch.int8), stable=True)[:samples]]
            array = copied(part[:samples] if is_cut else part)
        self._copies[id(value), is_cut] = weakref.ref(value), version, array
        self._held += array.nbytes
        return array


def named_inputs(args: Arguments, kwargs: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    numbered = {str(at): value for at, value in enumerate(args)}
    return tensors_in(args[0] if len(args) == 1 and not kwargs else {**numbered, **kwargs}, "input")


def _role_of_input(name: str, value: torch.Tensor) -> Role:
    key = name.rpartition("/")[2]
    if key in _TARGET_KEYS:
        return Role.TARGET
    return Role.BOOKKEEPING if value.ndim == 0 and "/" in name and not key.isdecimal() else Role.INPUT


def _is_layer(module: nn.Module) -> bool:
    # Attention uses its child's weights without calling it, and parametrisations are part of their layer.
    return isinstance(module, nn.MultiheadAttention) or module._modules.keys() <= {"parametrizations"}


def _may_run_fused(module: nn.Module) -> bool:
    if not isinstance(module, _FUSED_IN_EVALUATION) or module.training:
        return False
    return not torch.is_grad_enabled() or not any(parameter.requires_grad for parameter in module.parameters())
