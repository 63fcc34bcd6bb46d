"""Experiments on a model, each a forward pass on the side with one thing changed."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensorlib.core.text import shape_text
from tensorlib.recorder import devices, places
from tensorlib.recorder.calls import Call, detached
from tensorlib.recorder.copies import is_finite, tensors_in
from tensorlib.recorder.hooks import Arguments
from tensorlib.recorder.models import unwrapped_module
from tensorlib.recorder.side_pass import undisturbed

Facts = dict[str, Any]

_LAYERS = frozenset("linear conv1d conv2d conv3d matmul __matmul__ mm addmm lstm gru rnn_tanh rnn_relu".split())
_ENDINGS = ("softmax", "log_softmax", "sigmoid", "relu")
_ENDING_MODULES = (nn.Softmax, nn.LogSoftmax, nn.Sigmoid, nn.ReLU)
_MOST_GROUPS = 8


class _Onlooker(TorchFunctionMode):
    """Notes what a pass does, whether through modules or through functions."""

    outermost: nn.Module | None = None
    every_module = True

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._model, self._paths = call.model, [call.path]
        self._entered: nn.Module | None = None
        self.outer_frame: Any = None
        self.functions: set[str] = set()
        self.dropouts: list[Facts] = []
        self.norms: list[Facts] = []
        self.first_layer: Facts = {}
        self.suspects: list[Facts] = []  # What might mix samples.
        self.last_lines: dict[str, Facts] = {}
        self.last_output: torch.Tensor | None = None

    @property
    def routes(self) -> bool:
        return bool({"topk", "argmax"} & self.functions)

    def entering(self, module: nn.Module, args: Arguments) -> None:
        member, self._entered = self._model.member(module), module
        self._paths.append(member.path if member else self._paths[-1])
        if getattr(module, "batch_first", None) is False:
            self.suspects.append(self._here() | {"what": f"the {type(module).__name__} without batch_first=True"})

    def left(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any], output: Any) -> None:
        self._entered = None
        del self._paths[-1:]
        self.last_output = next(iter(_predictions(output)), self.last_output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), kwargs or {}
        self.functions.add(name)
        if name.startswith(("dropout", "alpha_dropout")):
            p, is_on = given.get("p", args[1] if len(args) > 1 else 0.5), given.get("training", args[-1])
            self.dropouts += [self._here() | {"p": float(p), "is_on": bool(is_on)}] if p else []
        elif name == "scaled_dot_product_attention" and given.get("dropout_p"):
            self.dropouts.append(self._here() | {"p": float(given["dropout_p"]), "is_on": True})
        elif name == "batch_norm" and len(args) > 2:
            self._note_norm(args[0], args[1], args[2], given)
        elif name in _LAYERS and not self.first_layer and "embedding" not in self.functions:
            values = args[name == "addmm"].float()
            self.first_layer = {"mean": float(values.mean()), "std": float(values.std(correction=0))}
        elif name in _ENDINGS:
            self.last_lines[name] = self._here() | {"is_module": isinstance(self._entered, _ENDING_MODULES)}
        result = func(*args, **given)
        if name in ("view", "reshape") and _should_be_a_permute(args[0].shape, result.shape):
            shapes = f"{shape_text(args[0].shape)} to {shape_text(result.shape)}"
            self.suspects.append(self._here() | {"what": f"the {name} from {shapes}, which may be meant as a permute,"})
        elif name in ("softmax", "log_softmax", "mean") and given.get("dim", args[1] if len(args) > 1 else None) == 0:
            self.suspects.append(self._here() | {"what": f"the {name} over axis 0"})
        return result

    def _here(self) -> Facts:
        source = places.chosen_source(places.stack_from(sys._getframe(), self.outer_frame))
        return {"layer": self._model.full_name(self._paths[-1] if self._paths else ""), "source": source}

    def _note_norm(self, values: torch.Tensor, mean: Any, variance: Any, settings: Mapping[str, Any]) -> None:
        if settings.get("training"):
            self.functions.add("batch statistics")
        if mean is None or variance is None or values.numel() < 8 * len(mean):
            return
        own_variance, own_mean = torch.var_mean(values.float().transpose(0, 1).flatten(1), 1)
        spread, kept_spread = (own_variance + 1e-5).sqrt(), (variance + 1e-5).sqrt()
        gaps = {
            "mean_gap": float(((own_mean - mean).abs() / torch.minimum(spread, kept_spread)).median()),
            "spread_ratio": math.exp((spread / kept_spread).log().abs().median()),
        }
        self.norms.append(self._here() | gaps | {key: settings.get(key) for key in ("momentum", "training")})


def _should_be_a_permute(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether the first axis has kept its size and changed its place, as a view can't make it do."""
    return (
        len(before) > 1
        and len(after) > 1
        and 1 < before[0] != after[0] > 1
        and before[0] in after[1:]
        and after[0] % before[0] != 0
    )


def _predictions(output: Any) -> list[torch.Tensor]:
    return [one for _, one in tensors_in(output, "") if one.is_floating_point() and one.numel() > 1]


@dataclass(frozen=True)
class _Pass:
    seen: _Onlooker
    outputs: list[torch.Tensor]

    @property
    def prediction(self) -> torch.Tensor | None:
        """A model that returns only its loss has still computed one."""
        return next(iter(_predictions(self.outputs)), self.seen.last_output)


def _run(
    call: Call,
    as_evaluated: bool,
    changed: tuple[torch.Tensor, torch.Tensor] | None = None,
    stand_ins: Mapping[int, torch.Tensor] | None = None,
) -> _Pass:
    """`changed` is one of the call's inputs, and what takes its place."""
    module, seen = unwrapped_module(call.module), _Onlooker(call)
    args, kwargs = (detached(_swapped(one, changed), copy=True) for one in (call.args, call.kwargs))
    with undisturbed(call.model, [seen], stand_ins):
        for one in module.modules():
            # A class's own eval() may do more, as merging LoRA's factors. The user's hooks may keep what they see.
            one.training, one._forward_hooks = one.training and not as_evaluated, {}
        devices.set_random_state(call.device, call.random_state)
        with torch.autocast(call.device.type, call.autocast, call.autocast is not None, cache_enabled=False), seen:
            seen.outer_frame = sys._getframe()
            output = module(*args, **kwargs)
    return _Pass(seen, [one for _, one in tensors_in(output, "") if one.is_floating_point()])


def _swapped(value: Any, changed: tuple[torch.Tensor, torch.Tensor] | None) -> Any:
    if changed is None or value is changed[0]:
        return value if changed is None else changed[1]
    if type(value) in (tuple, list):
        return type(value)(_swapped(item, changed) for item in value)
    return {key: _swapped(item, changed) for key, item in value.items()} if type(value) is dict else value


def as_trained(call: Call) -> Facts:
    seen = _run(call, as_evaluated=False).seen
    return {
        "dropouts": seen.dropouts[:64],
        "norms": seen.norms,
        "first_layer": seen.first_layer,
        "lines": seen.last_lines,
    }


def as_evaluated(call: Call, given: torch.Tensor, alignment: Mapping[str, int] | None) -> Facts:
    """Whether samples affect each other, and later tokens earlier ones. A key is absent where that can't be told."""
    plain = _run(call, as_evaluated=True)
    facts: Facts = {"dropouts_in_evaluation": [one for one in plain.seen.dropouts if one["is_on"]][:8]}
    facts["suspect"] = next(iter(plain.seen.suspects), None)
    output = plain.prediction
    if output is None or given.ndim < 2 or given.layout is not torch.strided or not is_finite(output):
        return facts
    if output.ndim == 2 and len(output) == given.shape[0] * given.shape[1] != len(given):
        output = output.reshape(*given.shape[:2], -1)
    # Rounding differs with the shapes of products, which a router may change.
    floor = 8 * torch.finfo(call.autocast or output.dtype).eps * float(max(output.max(), -output.min())) + 1e-30

    def effect(axis: int, part: slice, output_axis: int) -> torch.Tensor | None:
        """The largest change of each slice of the output, when a part of the input is replaced by another."""
        other = given.clone()
        donor = given.roll(1, axis) if part.start == 0 else given.flip(axis).roll(1, 1 - axis)
        other.movedim(axis, 0)[part] = donor.movedim(axis, 0)[part]
        changed = _run(call, as_evaluated=True, changed=(given, other)).prediction
        if changed is None or changed.numel() != output.numel():
            return None
        gaps = (changed.reshape(output.shape) - output).abs_()  # Logits may be too large for more copies.
        rest = [other for other in range(gaps.ndim) if other != output_axis]
        gaps = (gaps.amax(rest) if rest else gaps).float()
        return gaps if float(gaps.max()) > floor else None

    if not _may_mix_by_design(call, given, output, plain.seen):
        facts |= _mixing(given, output, alignment, effect, floor, plain.seen.routes)
    if alignment:
        axis = alignment["axis"]
        length = given.shape[axis]
        own_axis = axis if output.shape[axis : axis + 1] == (length,) else output.ndim - 1
        first, middle = alignment["first_scored"], (alignment["first_scored"] + length + 1) // 2
        if output.shape[own_axis] == length and (gaps := effect(axis, slice(middle, None), own_axis)) is not None:
            earlier = float(gaps[first:middle].max())
            share = earlier / float(gaps.max()) if earlier > floor else 0.0
            facts["future"] = {"from": middle, "change": earlier, "share": share}
    return facts


def _may_mix_by_design(call: Call, given: torch.Tensor, output: torch.Tensor, seen: _Onlooker) -> bool:
    """As the nodes of a graph do, the rows of a matrix of similarities, and batch norms without running statistics."""
    count = len(given)
    module = unwrapped_module(call.module)
    others = [one for one in (*call.inputs, *module.buffers()) if one is not given and one.ndim == 2]
    others += [
        one for part in module.modules() for one in vars(part).values() if torch.is_tensor(one) and one.ndim == 2
    ]
    has_edges = any(
        one.layout is not torch.strided
        or (one.shape == (count, count) and given.ndim == 2 and given.is_floating_point())
        or (2 in one.shape and count not in one.shape and not one.is_floating_point())
        for one in others
    )
    is_similarity = output.shape == (count, count) and count != given.shape[1] and len(call.inputs) > 1
    gathers_neighbours = bool({"index_add_", "scatter_add_"} & seen.functions) and not seen.routes
    return has_edges or is_similarity or gathers_neighbours or "batch statistics" in seen.functions


def _mixing(
    given: torch.Tensor,
    output: torch.Tensor,
    alignment: Mapping[str, int] | None,
    effect: Callable[[int, slice, int], torch.Tensor | None],
    floor: float,
    routes: bool,
) -> Facts:
    """The batch may be the first or the second axis. It is enough that one of them keeps its samples apart."""
    if output.shape[:2] == given.shape[:2] and output.ndim > 1 and (output.ndim > 2 or not given.is_floating_point()):
        axes = [(1 - alignment["axis"],) * 2] if alignment and alignment["shift"] else [(0, 0), (1, 1)]
    else:
        is_table = given.ndim == 2 and given.is_floating_point()
        axes = [(axis, 0) for axis in ((0,) if is_table else (0, 1)) if given.shape[axis] == len(output)]
    found = []
    for axis, output_axis in axes:
        count = given.shape[axis]
        # The earlier samples are changed, since a recurrent layer along the batch passes that on to later ones.
        middle = count // 2
        gaps = effect(axis, slice(0, middle), output_axis) if count > 1 else None
        if gaps is None:
            return {}
        affected = int((gaps[middle:] > max(floor, 1e-3 * float(gaps.max()))).sum())
        # Where experts have a capacity, one sample may crowd out a few of the others.
        if not affected or (routes and affected < count - middle):
            return {"mixing": {"affected": 0}}
        found.append(
            {"changed": middle, "affected": affected, "others": count - middle, "change": float(gaps[middle:].max())}
        )
    return {"mixing": found[0]} if found else {"mixing": None}


def influential(call: Call, parameters: Mapping[str, torch.Tensor]) -> list[str]:
    """Those of the parameters that the call's output depends on, told apart in a few groups of neighbours."""
    names = list(parameters)
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in names))
    each = -(-len(layers) // _MOST_GROUPS)
    plain, found = _run(call, as_evaluated=False), []
    for start in range(0, len(layers), each):
        own = [name for name in names if name.rpartition(".")[0] in layers[start : start + each]]
        changed = _run(call, False, stand_ins={id(parameters[name]): _shaken(parameters[name]) for name in own})
        found += [] if _are_alike(plain.outputs, changed.outputs) else own
    return found


def _shaken(parameter: torch.Tensor) -> torch.Tensor:
    wave = torch.arange(parameter.numel(), device=parameter.device).mul(2.4).sin().reshape(parameter.shape)
    return (parameter.detach() + 0.1 * wave).to(parameter.dtype)


def _are_alike(before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]) -> bool:
    return all(
        a.shape == b.shape and torch.allclose(a, b, 1e-6, 1e-8, True) for a, b in zip(before, after, strict=False)
    )
