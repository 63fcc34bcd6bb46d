"""Copies one model's inputs, activations and outputs, without changing what it computes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from tensorlib.core.roles_and_axes import Role
from tensorlib.core.text import shape_text
from tensorlib.recorder.network.forward import Inputs
from tensorlib.recorder.network.models import Model, is_a_layer
from tensorlib.recorder.network.pass_tracker import PassTracker, PassWatcher
from tensorlib.recorder.network.state import module_metadata
from tensorlib.recorder.pytorch.functions import FunctionCall
from tensorlib.recorder.pytorch.tensors import dense, is_finite, is_shard, storage_of, tensors_in
from tensorlib.recorder.saving import fused_heads, logits
from tensorlib.recorder.saving.activation_budget import Activation, ActivationBudget
from tensorlib.recorder.saving.attention import attention_in
from tensorlib.recorder.saving.fused_heads import FusedOutput
from tensorlib.recorder.saving.policy import SavePolicy
from tensorlib.recorder.saving.streams import Stream
from tensorlib.recording.items import Item
from tensorlib.recording.journal import as_json
from tensorlib.recording.space import SaveBudget

_TARGET_KEYS = ("labels", "label", "targets", "target")
_ATTENTION_AXES = ["batch", "head", "query", "key"]


class ActivationCapture(PassWatcher):
    activity = "Copying layer outputs"

    def __init__(self, model: Model, policy: SavePolicy, budget: SaveBudget, faults_first: bool = False) -> None:
        """`faults_first` keeps the samples that went wrong, rather than the first."""
        self.model, self._policy, self._faults_first = model, policy, faults_first
        self._budget = ActivationBudget(policy, budget)
        self._inputs: list[Item] = []
        self._inner: list[Item] = []
        self._outputs: dict[str, list[Item]] = {}
        self._calls: Counter[str] = Counter()
        self._seen: dict[object, Activation] = {}
        self._batch_size: int | None = None
        self._ids: dict[str, torch.Tensor] = {}  # Inputs that may be the labels.
        self._large_logits: dict[str, torch.Tensor] = {}

    @property
    def has_seen_inside(self) -> bool:
        return bool(self._calls)

    def begin(self, inputs: Inputs) -> None:
        """Where a script calls the parts of its model, the first call's inputs are the model's."""
        if self._batch_size is None:
            self._batch_size = next((tensor.size(0) for tensor in inputs.values() if tensor.ndim), 0)
            self._ids = {name: tensor for name, tensor in inputs.items() if not tensor.is_floating_point()}
            for name, tensor in inputs.items():
                self._keep(self._inputs, Item(name, None, _role_of_input(name, tensor)), tensor)

    def end(self, outputs: Mapping[str, torch.Tensor], is_whole_model: bool) -> None:
        # Among a model's parts, a loss or a metric may be called after the one that predicts.
        if is_whole_model or any(tensor.ndim and tensor.is_floating_point() for tensor in outputs.values()):
            self._outputs, self._large_logits = {name: [] for name in outputs}, {}
            if fused := FusedOutput.among(outputs, self._ids, self.model.root):
                self._keep_fused(fused)
            for name, tensor in outputs.items():
                if fused and tensor.ndim:
                    self._keep(self._outputs[name], Item(name, None, Role.BOOKKEEPING), tensor)
                elif self._policy.writer.space.is_bounded and logits.may_be_large_logits(tensor):
                    self._large_logits[name] = tensor.detach()
                else:
                    self._keep(self._outputs[name], _output(name), tensor)

    def _keep_fused(self, fused: FusedOutput) -> None:
        name, nan = fused_heads.LOGITS, int(fused.log_probabilities.isnan().sum())
        if self._policy.is_wanted(name):
            self._outputs[name] = [
                logits.stand_in(name, [*fused.targets.shape, fused.vocabulary], nan, fused_heads.NOTE)
            ]
            for key, part in fused.likeliest().items():
                self._outputs[name].append(
                    Item(f"{name}/{key}", Stream.of(part).written_to(self._budget.spool), Role.BOOKKEEPING)
                )

    def finish(self, target: torch.Tensor | None = None) -> None:
        """Large logits wait for the loss's targets. They are let go before backward, where memory is scarcest."""
        held, self._large_logits = self._large_logits, {}
        ids, self._ids = self._ids | ({} if target is None else {"target": target}), {}
        for name, tensor in held.items():
            if self._policy.is_wanted(name) and (labels := logits.labels_among(ids, tensor)):
                spool = self._budget.spool
                self._outputs[name].append(self._policy.filled(_output(name), Stream.of(tensor), spool, has_room=False))
                self._outputs[name] += logits.kept_of(name, tensor, labels, spool)
            else:
                self._keep(self._outputs[name], _output(name), tensor)
        self._seen = {}

    def module_entered(self, tracker: PassTracker, module: nn.Module) -> None:
        if tracker.is_fused:
            self._policy.writer.notes.add(
                "Frozen attention layers in eval mode run fused, so their insides aren't recorded."
            )

    def module_left(self, tracker: PassTracker, module: nn.Module, output: Any) -> None:
        member = tracker.member_of(module)
        if member is None or member.is_wrapper or not member.path:
            return
        name = self._numbered("activations", member.path)
        parts = list(tensors_in(output, name))
        # The first tensor that a module returns is its output. A layer's parts also keep their numbers.
        if parts and parts[0][0] != name:
            parts = [(name, parts[0][1]), *(parts if is_a_layer(module) else parts[1:])]
        for part, tensor in parts:
            self._keep(self._inner, Item(part, None, Role.ACTIVATION, module_metadata(module), member.path), tensor)

    def function_called(self, tracker: PassTracker, call: FunctionCall) -> None:
        attention = attention_in(call, self._policy.samples, lambda: _is_attention(*_attending_module(tracker)))
        if attention is None:
            return
        path = _attending_module(tracker)[1]
        item = Item(
            self._numbered("attention", path or "model"), None, Role.ACTIVATION, {"axes": _ATTENTION_AXES}, path
        )
        if not self._policy.is_wanted(item.name):
            return
        self._budget.add(Activation(True, [item]), attention.weights.head(self._policy.samples))
        self._inner.append(item)
        largest = attention.largest_logits
        item.about |= {"largest_logit": as_json(max(largest)), "head_logits": as_json(largest)}
        if (kept := attention.weights.shape[2]) < attention.queries:
            item.about["note"] = f"These are the first {kept:,} of {attention.queries:,} queries."
            text = "Of long sequences, attention is recorded for the first queries only."
            self._policy.writer.notes.add(text, warn=False)

    def remark(self, note: str) -> None:
        for item in self._inner:
            item.about["note"] = note

    def items(self) -> list[Item]:
        """Return the captured tensors, prefixed with the model's name, which is final only once all are known."""
        self.finish()
        return list(map(self._named, [*self._inputs, *self._inner, *chain(*self._outputs.values())]))

    def _named(self, item: Item) -> Item:
        kind, slash, rest = item.name.partition("/")
        if item.layer is not None:
            return replace(item, name=f"{kind}/{self.model.full_name(rest)}", layer=self.model.full_name(item.layer))
        return replace(item, name=f"{kind}/{self.model.label}{slash}{rest}") if self.model.label else item

    def _numbered(self, kind: str, path: str) -> str:
        name = f"{kind}/{path}"
        self._calls[name] += 1
        return name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"

    def _keep(self, items: list[Item], item: Item, tensor: torch.Tensor) -> None:
        if not self._policy.is_wanted(item.name) or tensor.is_meta:
            return
        with self._policy.writer.notes.guarded(f"Copying a tensor of {tensor.dtype}"):
            if is_shard(tensor):
                item.about["note"] = f"This is one worker's shard of a tensor of {shape_text(tensor.shape)}."
            # The model's input and output stay whole, to line up with the targets.
            has_samples = item.role is Role.ACTIVATION and tensor.ndim > 0 and tensor.size(0) == self._batch_size
            stream = self._stream(tensor, self._policy.samples if has_samples else None)
            identity = None if self._policy.is_summarised(item.name) else _identity(tensor, has_samples)
            if identity in self._seen:
                self._budget.add_again(self._seen[identity], item, stream)
            else:
                self._budget.add(activation := Activation(has_samples, [item]), stream)
                self._seen |= {identity: activation} if identity else {}
            items.append(item)

    def _stream(self, tensor: torch.Tensor, samples: int | None) -> Stream:
        if self._faults_first and samples is not None and not is_finite(tensor):
            tensor = dense(tensor)
            order = sorted(range(len(tensor)), key=lambda sample: is_finite(tensor[sample]))
            tensor = tensor[order[:samples]]
        return Stream.of(tensor).head(samples)


def _identity(tensor: torch.Tensor, has_samples: bool) -> object:
    """Return a key that is equal only for the same values, and holds no reference to them."""
    storage = None if tensor.is_inference() else storage_of(tensor)
    if storage is None:
        return None
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version, has_samples


def _output(name: str) -> Item:
    return Item(name, None, Role.LOSS if name == "output/loss" else Role.PREDICTION)


def _role_of_input(name: str, tensor: torch.Tensor) -> Role:
    key = name.rpartition("/")[2]
    if key in _TARGET_KEYS:
        return Role.TARGET
    return Role.BOOKKEEPING if tensor.ndim == 0 and "/" in name and not key.isdecimal() else Role.INPUT


def _attending_module(tracker: PassTracker) -> tuple[nn.Module | None, str]:
    running = ((module, path) for module, path in tracker.running() if tracker.member_of(module))
    return next(((module, path) for module, path in running if not isinstance(module, nn.Softmax)), (None, ""))


def _is_attention(module: nn.Module | None, path: str) -> bool:
    return re.search("attn|attention", f"{path.rpartition('.')[2]} {type(module).__name__}".lower()) is not None
