"""The one way in which training is watched: torch's global hooks, and wrappers around a few of its public functions.

Nothing is attached to a model, so it pickles, exports and compiles as it does unwatched. While torch.compile traces a
hook, the hook does nothing. Where compiled code runs one for real, our side of it is kept from being compiled.
"""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Protocol, cast

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

Arguments = tuple[Any, ...]


class ModuleListener(Protocol):
    # While a listener is inside this module's call, it hears of other modules only if it asks for every one.
    outermost: nn.Module | None
    every_module: bool

    def entering(self, module: nn.Module, args: Arguments) -> None: ...

    def left(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any], output: Any) -> None: ...


class StepListener(Protocol):
    automatic: bool  # Whether it finds the ends of steps itself.

    @property
    def calls(self) -> ModuleListener: ...

    def before_backward(self, losses: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | None]) -> None: ...

    def after_backward(self) -> None: ...

    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def updating(self, optimizer: Optimizer) -> None: ...

    def loaded(self, given: int, outcome: Any) -> None: ...

    def scaling(self, scaler: Any) -> None: ...

    def unscaling(self, optimizer: Optimizer) -> None: ...


class _Audience:
    def __init__(self) -> None:
        self.sessions: tuple[StepListener, ...] = ()
        self.of_modules: tuple[ModuleListener, ...] = ()
        self.of_steps: tuple[StepListener, ...] = ()
        self.narrowed = 0
        self.registrations = 0  # Counts new modules and parameters anywhere, so that listeners know when to look again.
        self.undo: list[Callable[[], object]] = []


audience = _Audience()


def attach(listener: StepListener) -> None:
    audience.sessions += (listener,)
    _reseat()


def detach(listener: StepListener) -> None:
    audience.sessions = tuple(other for other in audience.sessions if other is not listener)
    _reseat()


@contextmanager
def heard_only_by(of_modules: Sequence[ModuleListener] = (), of_steps: Sequence[StepListener] = ()) -> Iterator[None]:
    before = audience.of_modules, audience.of_steps
    audience.narrowed += 1
    _reseat()
    audience.of_modules, audience.of_steps = tuple(of_modules), tuple(of_steps)
    try:
        yield
    finally:
        audience.narrowed -= 1
        audience.of_modules, audience.of_steps = before
        _reseat()


def _reseat() -> None:
    if not audience.narrowed:
        audience.of_steps = audience.sessions
        audience.of_modules = tuple(session.calls for session in audience.sessions)
    if (audience.sessions or audience.narrowed) and not audience.undo:
        _install()
    while audience.undo and not (audience.sessions or audience.narrowed):
        audience.undo.pop()()


def _before_module(module: nn.Module, args: Arguments) -> None:
    if torch.compiler.is_compiling():
        return
    for listener in audience.of_modules:
        if listener.outermost is None or listener.every_module or listener.outermost is module:
            _tell_of_module(listener.entering, module, args)


def _after_module(module: nn.Module, args: Arguments, *rest: Any) -> None:
    if torch.compiler.is_compiling():
        return
    kwargs, output = rest if len(rest) == 2 else ({}, None)  # When forward has raised, torch passes no keywords.
    for listener in audience.of_modules:
        if listener.outermost is None or listener.every_module or listener.outermost is module:
            _tell_of_module(listener.left, module, args, kwargs, output)


@torch._disable_dynamo
def _tell_of_module(event: Callable[..., None], *details: Any) -> None:
    # Under jit.trace and torch.func, tensors are stand-ins, and the call is no part of a training step.
    if not torch._C._is_tracing() and not torch._C._are_functorch_transforms_active():
        event(*details)


@torch._disable_dynamo
def _tell_of_step(event: str, *details: Any) -> None:
    for listener in audience.of_steps:
        getattr(listener, event)(*details)


def _before_update(
    optimizer: Optimizer, args: Arguments, kwargs: dict[str, Any]
) -> tuple[Arguments, dict[str, Any]] | None:
    if torch.compiler.is_compiling():
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _watched_closure(optimizer, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _watched_closure(optimizer, args[1]), *args[2:]), kwargs
    _tell_of_step("updating", optimizer)
    return None


def _watched_closure(optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
    """Lightning and L-BFGS run forward and backward inside the update. The first time that they do is the step's."""
    calls = itertools.count()

    def watched() -> Any:
        if next(calls):
            explicit = [listener for listener in audience.of_steps if not listener.automatic]
            with heard_only_by([listener.calls for listener in explicit], explicit):
                return closure()
        loss = closure()
        _tell_of_step("updating", optimizer)
        return loss

    return watched


def _watched_backward(backward: Callable[..., None]) -> Callable[..., None]:
    def watched(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        if audience.of_steps and isinstance(tensors, torch.Tensor | list | tuple):
            weights = grad_tensors if isinstance(grad_tensors, list | tuple) else [grad_tensors]
            _tell_of_step("before_backward", [tensors] if isinstance(tensors, torch.Tensor) else tensors, weights)
        # Checkpointing runs modules, and even backward itself, again in here.
        with heard_only_by():
            backward(tensors, grad_tensors, *args, **kwargs)
        _tell_of_step("after_backward")

    return cast(Callable[..., None], torch._disable_dynamo(wraps(backward)(watched)))


def _announced(event: str, argument: int, keyword: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a method tell of one of its arguments before it runs."""

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def announced(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                _tell_of_step(event, args[argument] if argument < len(args) else kwargs.get(keyword))
            return method(*args, **kwargs)

        return announced

    return wrap


def watch_from_outside(module: nn.Module) -> None:
    """After `module.compile()`, even the module's own hooks run inside the compiled code."""
    compiled = module._compiled_call_impl
    if compiled is None or hasattr(compiled, "is_watched"):
        return

    def watched(*args: Any, **kwargs: Any) -> Any:
        _before_module(module, args)
        output = None
        try:
            output = compiled(*args, **kwargs)
        finally:
            _after_module(module, args, kwargs, output)
        return output

    watched.is_watched = True  # type: ignore[attr-defined]
    module._compiled_call_impl = watched


def _watched_compile(compile_in_place: Callable[..., None]) -> Callable[..., None]:
    @wraps(compile_in_place)
    def watched(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        compile_in_place(module, *args, **kwargs)
        watch_from_outside(module)

    return watched


def _watched_loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def watched(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = load(module, state_dict, *args, **kwargs)
        _tell_of_step("loaded", len(state_dict), outcome)
        return outcome

    return watched


def _count_registration(*details: object) -> None:
    if not torch.compiler.is_compiling():
        audience.registrations += 1


def _wrap(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    if name not in vars(owner):
        return
    original = vars(owner)[name]
    setattr(owner, name, wrapper := wrap(original))

    def undo() -> None:
        # If someone has wrapped ours in turn, it stays, and passes calls on to no listener.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original)

    audience.undo.append(undo)


def _install() -> None:
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
    after = modules.register_module_forward_hook(_after_module, with_kwargs=True, always_call=True)
    handles = [
        after,
        modules.register_module_forward_pre_hook(_before_module),
        modules.register_module_module_registration_hook(_count_registration),
        modules.register_module_parameter_registration_hook(_count_registration),
        register_optimizer_step_pre_hook(_before_update),
    ]
    audience.undo += [handle.remove for handle in handles]
    # The handle leaves this behind, and torch would go on believing that there is a global hook.
    audience.undo.append(lambda: modules._global_forward_hooks_with_kwargs.pop(after.id, None))
    _wrap(torch.autograd, "backward", _watched_backward)
    _wrap(nn.Module, "compile", _watched_compile)
    _wrap(nn.Module, "load_state_dict", _watched_loading)
    _wrap(Optimizer, "__init__", _announced("optimizer_made", 0))
    for scaler in torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__():
        _wrap(scaler, "scale", _announced("scaling", 0))
        _wrap(scaler, "unscale_", _announced("unscaling", 1, "optimizer"))
        # A scaler that finds an overflow never calls the optimizer, and the step counts all the same.
        _wrap(scaler, "step", _announced("updating", 1, "optimizer"))


def _forget_all() -> None:
    audience.sessions = ()
    _reseat()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)  # A data loader's workers must not record.
