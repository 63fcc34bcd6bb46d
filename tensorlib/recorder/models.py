"""The models that are recorded: their modules by path, and how they are found when nobody names them."""

import gc
import itertools
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from tensorlib.recorder import devices, hooks
from tensorlib.semantics.names import unwrapped

_MOST_SEARCHES = 20  # Each looks through every object of the process.
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def unwrapped_module(module: nn.Module) -> nn.Module:
    """The user's own module, beneath torch.compile and data parallelism."""
    while "_orig_mod" in module._modules or isinstance(module, _PARALLEL):
        module = cast(nn.Module, module._modules["_orig_mod" if "_orig_mod" in module._modules else "module"])
    return module


def clean_path(path: str) -> str:
    return unwrapped(f"{path}.").removesuffix(".")


class Member(NamedTuple):
    module: weakref.ref[nn.Module]
    path: str
    is_wrapper: bool  # It only passes on what another module of the same path does.


class Model:
    """It doesn't keep its module alive, so that a script may train one model after another."""

    def __init__(self, root: nn.Module) -> None:
        self._root = weakref.ref(root)
        self.name = ""  # Set where there are several models.
        self.members: dict[int, Member] = {}
        self.is_named = self.is_opaque = self.is_sharded = self.is_flat = False
        self._first_parameter: weakref.ref[torch.Tensor] | None = None
        self.look()

    @property
    def root(self) -> nn.Module | None:
        return self._root()

    @property
    def device(self) -> torch.device:
        first = self._first_parameter() if self._first_parameter else None
        if first is None and self.root is not None:
            first = next(self.root.parameters(), None)
            self._first_parameter = None if first is None else weakref.ref(first)
        return devices.HOST if first is None else first.device

    def full_name(self, path: str) -> str:
        return ".".join(filter(None, [self.name, path]))

    def look(self) -> None:
        """Modules may be added, wrapped or compiled at any time."""
        self._first_parameter = None
        named = list(self.root.named_modules()) if self.root is not None else []
        innermost = {clean_path(path): module for path, module in named}
        self.members = {
            id(module): Member(weakref.ref(module), clean_path(path), innermost[clean_path(path)] is not module)
            for path, module in named
            if "parametrizations" not in path.split(".")
        }
        for _, module in named:
            hooks.watch_from_outside(module)
        self.is_opaque = any(runs_out_of_sight(module) for _, module in named)
        kinds = {kind.__name__ for _, module in named for kind in type(module).__mro__}
        self.is_flat = "FullyShardedDataParallel" in kinds
        has_dtensors = any(hasattr(parameter, "placements") for parameter in self.parameters())
        self.is_sharded = self.is_flat or "FSDPModule" in kinds or has_dtensors

    def member(self, module: nn.Module) -> Member | None:
        found = self.members.get(id(module))
        return found if found and found.module() is module else None

    def parameters(self) -> list[torch.Tensor]:
        return list(self.root.parameters()) if self.root is not None else []


def runs_out_of_sight(module: nn.Module) -> bool:
    is_compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    has_compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return is_compiled or has_compiled_forward or (isinstance(module, nn.DataParallel) and len(module.device_ids) > 1)


class Models:
    def __init__(self, given: nn.Module | None) -> None:
        self._given = given  # This keeps a model that the user named alive.
        self.all = [] if given is None else [Model(given)]
        self.loose: dict[str, torch.Tensor] = {}  # Parameters that belong to no module.
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._registrations, self._searches = -1, 0

    def refresh(self, anyway: bool = False) -> None:
        if anyway or self._registrations != hooks.audience.registrations:
            self._registrations = hooks.audience.registrations
            self.all = [model for model in self.all if model.root is not None]
            for model in self.all:
                model.look()
            every = [*(parameter for model in self.all for parameter in model.parameters()), *self.loose.values()]
            self._parameters = [weakref.ref(parameter) for parameter in {id(one): one for one in every}.values()]

    def parameters(self) -> list[torch.Tensor]:
        self.refresh()
        return [parameter for reference in self._parameters if (parameter := reference()) is not None]

    def find(self, module: nn.Module) -> tuple[Model, str] | None:
        """A module's model, and its path in that."""
        self.refresh()
        for candidate in (module, unwrapped_module(module)) if "_orig_mod" in module._modules else (module,):
            for model in self.all:
                if member := model.member(candidate):
                    return model, member.path
        return None

    def adopt(self, module: nn.Module) -> None:
        """Take on the model of a module that has been called."""
        if not getattr(module, "_is_replica", False) and self._given is None:
            self._adopt_owners_of(list(module.parameters()))

    def adopt_all_of(self, parameters: Sequence[torch.Tensor]) -> None:
        """Take on whatever holds these parameters, or else the parameters themselves."""
        if self._given is not None:
            return
        self._adopt_owners_of(parameters)
        globals_by_id = _names_in_the_script()
        for parameter in self._unknown(parameters):
            self.loose[globals_by_id.get(id(parameter), f"parameter_{len(self.loose)}")] = parameter
        self.refresh(anyway=True)

    def holds_any_of(self, optimizer: Optimizer) -> bool:
        own = parameters_of(optimizer)
        return len(self._unknown(own)) < len(own)

    def _unknown(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        known = {id(parameter) for parameter in self.parameters()}
        return [parameter for parameter in parameters if id(parameter) not in known]

    def _adopt_owners_of(self, parameters: Sequence[torch.Tensor]) -> None:
        """A script may only ever call its model's parts, so the model is the largest module that holds them."""
        unknown = {id(parameter) for parameter in self._unknown(parameters)}
        if not unknown or self._searches >= _MOST_SEARCHES:
            return
        self._searches += 1
        every = [module for module in live(nn.Module) if "_modules" in vars(module)]
        children = {id(child) for module in every for child in module._modules.values()}
        tops = [(top, {id(one) for one in top.parameters()}) for top in every if id(top) not in children]
        for top, own in sorted(tops, key=lambda pair: -len(pair[1])):
            if own & unknown:
                unknown -= own
                # A wrapper that came later may hold a model that is known already.
                self.all = [m for m in self.all if not {id(one) for one in m.parameters()} <= own] + [Model(top)]
        self.refresh(anyway=True)

    def tokenizer(self) -> object:
        """The script's one Hugging Face tokenizer, if its tokens fit an embedding."""
        library = sys.modules.get("transformers.tokenization_utils_base")
        found = live(library.PreTrainedTokenizerBase) if library else []
        modules = [module for model in self.all if model.root is not None for module in model.root.modules()]
        rows = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]
        is_certain = len({(one.name_or_path, len(one)) for one in found}) == 1
        return found[0] if is_certain and any(len(found[0]) <= count < 1.1 * len(found[0]) for count in rows) else None

    def settle_names(self) -> None:
        """A lone model's tensors have their own names. With several, each is named as in the script or by its class."""
        globals_by_id = _names_in_the_script()
        for model in self.all:
            if not model.is_named and model.root is not None:
                inner = unwrapped_module(model.root)
                name = globals_by_id.get(id(model.root)) or globals_by_id.get(id(inner)) or type(inner).__name__
                taken = {other.name for other in self.all}
                numbered = (f"{name}_{count}" if count > 1 else name for count in itertools.count(1))
                # A name holds for good once it has been saved, so a model that was alone keeps none.
                model.name = next(one for one in numbered if one not in taken) if len(self.all) > 1 else ""
                model.is_named = True


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


Found = TypeVar("Found")


def live(kind: type[Found]) -> list[Found]:
    # isinstance would ask each object for its class, and lazy stand-ins warn or import when asked.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _names_in_the_script() -> dict[int, str]:
    variables = vars(sys.modules["__main__"]) if "__main__" in sys.modules else {}
    return {id(value): name for name, value in reversed(list(variables.items())) if not name.startswith("_")}
