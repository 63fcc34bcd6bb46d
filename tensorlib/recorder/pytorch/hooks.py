"""The one way in which training is watched: torch's global hooks, and wrappers around a few of its functions.

Nothing is attached to a model, so it pickles, exports and compiles as it does unwatched. While torch.compile traces a
hook, the hook does nothing. Where compiled code runs one for real, our side of it is kept from being compiled.
"""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tensorlib.recorder.pytorch import functions, library_hooks, loss_scaling, reported_results
from tensorlib.recorder.pytorch.devices import graph_capture
from tensorlib.recorder.pytorch.loss_scaling import Backward, scaling
from tensorlib.recorder.pytorch.patches import Function, Patches, subclasses_of
from tensorlib.recorder.pytorch.tensors import Untracked, local
from tensorlib.recording.journal import THREAD_NAME

Arguments = tuple[Any, ...]


class ModuleListener(Protocol):
    def wants_module(self, module: nn.Module) -> bool: ...

    def is_in_a_pass(self) -> bool: ...

    def module_entered(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any]) -> None: ...

    def module_left(self, module: nn.Module, output: Any) -> None: ...


class Listener(ModuleListener, library_hooks.Listener, Protocol):
    finds_steps: bool  # Otherwise the user says where each step ends.

    def backward_started(self, backward: Backward) -> None: ...

    def backward_ended(self) -> None: ...

    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def unscaling(self, optimizer: Optimizer) -> None: ...

    def updating(self, optimizer: Optimizer) -> None: ...

    def loading(self, module: nn.Module) -> None: ...

    def loaded(self, module: nn.Module, state_dict: Any, outcome: Any) -> None: ...

    def freed(self, module: nn.Module, can_work: bool) -> None: ...

    def capturing_graph(self) -> None: ...

    def scored(self, targets: Any, predictions: Any, are_classes: bool) -> None: ...


class _Process:
    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        self.followed = 0  # How many passes of our own are running.
        self.registrations = 0  # Counts new modules and parameters anywhere, so that listeners know when to look again.
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # These threads have run our hooks.
        self.patches, self.lock = Patches(), threading.RLock()


class _Thread(threading.local):
    is_working = False  # Whether our own code is running, whose calls no listener should hear.
    is_repeating = False  # Whether an optimizer is calling its closure again within one update.
    tracker: ModuleListener | None = None

    def __init__(self) -> None:
        process.threads.add(threading.current_thread())


class _SavedTensorHooks:
    """Checkpointing and offloading use them. What they have packed can't be read without running their code."""

    entries = 0
    depth = 0

    def are_active(self) -> bool:
        top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # It came with torch 2.8.
        return self.depth > 0 if top is None else top(True) is not None


process, saved_tensor_hooks = _Process(), _SavedTensorHooks()
_thread = _Thread()


def attach(listener: Listener) -> None:
    with process.lock:
        process.listeners += (listener,)
        _sync_patches()


def detach(listener: Listener) -> None:
    with process.lock:
        process.listeners = tuple(other for other in process.listeners if other is not listener)
        _sync_patches()


@contextmanager
def working() -> Iterator[None]:
    was_working, _thread.is_working = _thread.is_working, True
    try:
        yield
    finally:
        _thread.is_working = was_working


@contextmanager
def tracked_by(tracker: ModuleListener | None) -> Iterator[None]:
    """Send an extra pass's module calls to this tracker alone."""
    with process.lock:
        process.followed += 1
        _sync_patches()
    before, _thread.tracker = _thread.tracker, tracker
    try:
        with working():
            yield
    finally:
        _thread.tracker = before
        with process.lock:
            process.followed -= 1
            _sync_patches()


def _sync_patches() -> None:
    if process.listeners or process.followed:
        if not process.patches:
            _install(process.patches)
        _watch_deepspeed()
        return
    # Torch may be going through its hooks in another thread, which would fail if one were removed.
    others = (thread for thread in list(process.threads) if thread is not threading.current_thread())
    if not any(thread.is_alive() and not thread.daemon and thread.name != THREAD_NAME for thread in others):
        process.patches.remove()


def watch_reported_results() -> None:
    with process.lock:
        if process.patches:
            reported_results.watch(process.patches, lambda *call: _notify(lambda listener: listener.scored(*call)))


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _listeners() -> tuple[Listener, ...]:
    if _thread.is_working or graph_capture.depth:
        return ()
    if _thread.is_repeating:
        return tuple(listener for listener in process.listeners if not listener.finds_steps)
    return process.listeners


@torch._disable_dynamo
def _notify(event: Callable[[Listener], None]) -> None:
    listeners = _listeners()
    with working():
        for listener in listeners:
            event(listener)


# Modules.


def _before_module(module: nn.Module, args: Arguments, kwargs: dict[str, Any] | None = None) -> None:
    if torch.compiler.is_compiling():
        return
    for listener in (_thread.tracker,) if _thread.tracker else _listeners():
        if listener.wants_module(module):
            # Torch gives a global hook no keywords before the call, but the frame that calls the hook has them.
            if kwargs is None and not listener.is_in_a_pass():
                kwargs = sys._getframe(1).f_locals.get("kwargs")
            _notify_of_module(listener.module_entered, module, args, kwargs or {})


def _after_module(module: nn.Module, args: Arguments, output: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for listener in (_thread.tracker,) if _thread.tracker else _listeners():
        if listener.wants_module(module):
            _notify_of_module(listener.module_left, module, output)


@torch._disable_dynamo
def _notify_of_module(event: Callable[..., None], *details: Any) -> None:
    # Under jit.trace and torch.func, tensors are stand-ins. In backward, checkpointing is running the module again.
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or is_in_backward():
        if torch._C._is_tracing():
            functions.stop_all()
        return
    was_working, tracker = _thread.is_working, _thread.tracker
    _thread.is_working, _thread.tracker = True, None
    try:
        event(*details)
    finally:
        _thread.is_working, _thread.tracker = was_working, tracker


def watch_from_outside(module: nn.Module) -> None:
    """After `module.compile()`, even the module's own hooks run inside the compiled code."""
    compiled = module._compiled_call_impl
    if compiled is None or hasattr(compiled, "is_watched"):
        return

    def watched(*args: Any, **kwargs: Any) -> Any:
        _before_module(module, args, kwargs)
        output = None
        try:
            output = compiled(*args, **kwargs)
        finally:
            _after_module(module, args, output)
        return output

    watched.is_watched = True  # type: ignore[attr-defined]
    module._compiled_call_impl = watched


def _watched_compile(compile_in_place: Function) -> Function:
    def watched(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        compile_in_place(module, *args, **kwargs)
        watch_from_outside(module)

    return watched


def _watched_loading(load: Function) -> Function:
    def watched(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        _notify(lambda listener: listener.loading(module))
        outcome = load(module, state_dict, *args, **kwargs)
        _notify(lambda listener: listener.loaded(module, state_dict, outcome))
        return outcome

    return watched


def _on_freeing(module: nn.Module, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """A model that is local to a function is gone before the script exits, and its last weights with it."""
    if is_finalizing():
        return
    # The garbage collector may call this anywhere.
    is_elsewhere = threading.current_thread().name == THREAD_NAME or torch.compiler.is_compiling() or is_in_backward()
    can_work = not (_thread.is_working or graph_capture.depth or is_elsewhere)
    with working():
        for listener in process.listeners:
            listener.freed(module, can_work)


def _count_registration(*details: object) -> None:
    if not torch.compiler.is_compiling():
        process.registrations += 1


# Backward passes and updates.


def _watched_backward(backward: Function) -> Function:
    @torch._disable_dynamo
    def watched(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        roots = [tensors] if isinstance(tensors, torch.Tensor) else tensors if isinstance(tensors, list | tuple) else []
        losses = [loss for loss in roots if isinstance(loss, torch.Tensor)]
        # Reentrant checkpointing calls backward again from within.
        if not losses or not _listeners() or is_in_backward():
            return backward(tensors, grad_tensors, *args, **kwargs)
        try:
            with Untracked():
                weights = grad_tensors if isinstance(grad_tensors, list | tuple) else [grad_tensors]
                call = loss_scaling.backward_call(losses, weights)
        except Exception:  # Torch has its own words for what is wrong with these arguments.
            call = Backward(losses, None, None)
        _notify(lambda listener: listener.backward_started(call))
        result = backward(tensors, grad_tensors, *args, **kwargs)
        _notify(lambda listener: listener.backward_ended())
        return result

    return watched


def _before_update(optimizer: Optimizer, args: Arguments, kwargs: dict[str, Any]) -> tuple[Arguments, Any] | None:
    if torch.compiler.is_compiling() or not _listeners():
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _watched_closure(optimizer, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _watched_closure(optimizer, args[1]), *args[2:]), kwargs
    _notify_of_update(optimizer)
    return None


def _notify_of_update(optimizer: Any) -> None:
    _notify(lambda listener: listener.updating(innermost_optimizer(optimizer)))
    functions.sync_mode_stack()


def innermost_optimizer(optimizer: Any) -> Any:
    """Accelerate, Lightning and DeepSpeed hand out wrappers, which pass each update on to the optimizer inside."""
    while "param_groups" not in getattr(optimizer, "__dict__", ()) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _watched_closure(optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
    """Lightning and L-BFGS run forward and backward inside the update. The first time that they do is the step's."""
    calls = itertools.count()

    def watched() -> Any:
        if not next(calls):
            loss = closure()
            _notify_of_update(optimizer)
            return loss
        was_repeating, _thread.is_repeating = _thread.is_repeating, True
        try:
            return closure()
        finally:
            _thread.is_repeating = was_repeating

    return watched


def _preceded_by(announce: Function) -> Callable[[Function], Function]:
    """Make a decorator that first calls `announce` with the call's arguments."""

    def wrapper_of(function: Function) -> Function:
        def announced(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                announce(*args, **kwargs)
            return function(*args, **kwargs)

        return announced

    return wrapper_of


def _watched_scale(scale: Function) -> Function:
    def watched(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(scaler, *args, **kwargs)
        if not torch.compiler.is_compiling() and _listeners():
            loss_scaling.note_scaled(scaler, next(iter([*args, *kwargs.values()])), scaled)
        return scaled

    return watched


def _watch_scalers(kind: type) -> None:
    def unscaling(scaler: Any, optimizer: Any = None, *args: Any, **kwargs: Any) -> None:
        _notify(lambda listener: listener.unscaling(innermost_optimizer(optimizer)))

    with process.lock:
        for scaler in (base for base in kind.__mro__ if process.patches and issubclass(base, torch.amp.GradScaler)):
            process.patches.wrap(scaler, "scale", _watched_scale)
            process.patches.wrap(scaler, "unscale_", _preceded_by(unscaling))
            # A scaler that finds an overflow never calls the optimizer, and the step counts all the same.
            process.patches.wrap(
                scaler, "step", _preceded_by(lambda _, optimizer, *a, **k: _notify_of_update(optimizer))
            )


def deepspeed_is_running() -> None:
    scaling.has_engine = True
    _watch_deepspeed()


def _watch_deepspeed() -> None:
    """Patch DeepSpeed's engine, which scales the loss itself and skips the optimizer on overflow."""
    kind = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    if kind is None:
        return

    def watched_backward(backward: Function) -> Function:
        def watched(engine: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            parts = engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
            with Untracked():
                scaling.given_to_engine = local(loss).float() / parts if isinstance(loss, torch.Tensor) else None
            try:
                return backward(engine, loss, *args, **kwargs)
            finally:
                scaling.given_to_engine = None

        return watched

    def updating(engine: Any, *args: Any, **kwargs: Any) -> None:
        _notify_of_update(engine.optimizer)

    with process.lock:
        if process.patches:
            process.patches.wrap(kind, "backward", watched_backward)
            process.patches.wrap(kind, "scale", _watched_scale)
            process.patches.wrap(kind, "_take_model_step", _preceded_by(updating))


def _count_capture(change: int) -> None:
    with graph_capture.lock:
        graph_capture.depth = max(graph_capture.depth + change, 0)


def _capture_begins(*args: Any, **kwargs: Any) -> None:
    _notify(lambda listener: listener.capturing_graph())
    _count_capture(1)


def _watched_capture_end(end: Function) -> Function:
    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            _count_capture(-1)

    return watched


def _count_saved_tensor_hooks(change: int) -> None:
    saved_tensor_hooks.entries += 1
    saved_tensor_hooks.depth = max(saved_tensor_hooks.depth + change, 0)


def _install(patches: Patches) -> None:
    handles = [
        modules.register_module_forward_pre_hook(_before_module),
        modules.register_module_forward_hook(_after_module, always_call=True),
        modules.register_module_module_registration_hook(_count_registration),
        modules.register_module_parameter_registration_hook(_count_registration),
        register_optimizer_step_pre_hook(_before_update),
    ]
    for handle in handles:
        patches.on_removal(handle.remove)

    def has_other_hooks() -> bool:
        """torch.compile warns of global hooks, and ours give it no cause."""
        kinds = ("forward_pre", "forward", "backward_pre", "backward")
        return sum(len(getattr(modules, f"_global_{kind}_hooks")) for kind in kinds) > 2

    def made(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        _watch_deepspeed()
        library_hooks.watch_timm(patches, _notify)
        _notify(lambda listener: listener.optimizer_made(optimizer))

    patches.wrap(modules, "_has_any_global_hook", lambda _: has_other_hooks)
    patches.wrap(torch.autograd, "backward", _watched_backward)
    patches.wrap(nn.Module, "compile", _watched_compile)
    patches.wrap(nn.Module, "load_state_dict", _watched_loading)
    patches.set(nn.Module, "__del__", _on_freeing)
    patches.wrap(Optimizer, "__init__", _preceded_by(made))
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _preceded_by(_capture_begins))
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", _watched_capture_end)
    packing = torch.autograd.graph.saved_tensors_hooks
    patches.wrap(packing, "__enter__", _preceded_by(lambda *a: _count_saved_tensor_hooks(1)))
    patches.wrap(packing, "__exit__", _preceded_by(lambda *a: _count_saved_tensor_hooks(-1)))
    patches.wrap(torch.amp.GradScaler, "__init__", _preceded_by(lambda scaler, *a, **k: _watch_scalers(type(scaler))))
    for scaler in subclasses_of(torch.amp.GradScaler):
        _watch_scalers(scaler)
    library_hooks.install(patches, _notify)


def _forget_all() -> None:
    process.listeners, process.lock, graph_capture.lock = (), threading.RLock(), threading.Lock()
    _sync_patches()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)  # A data loader's workers must not record.
