"""Wraps what happens outside a step: drawing batches, saving and loading weights, schedules and generation."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tensorlib.recorder.pytorch import timm_schedulers
from tensorlib.recorder.pytorch.patches import Function, Patches, subclasses_of

_MODEL_LIBRARIES = ("transformers.", "peft.", "diffusers.", "huggingface_hub.", "sentence_transformers.")
# These import safetensors' function by its name, perhaps before a callback starts recording.
_IMPORTERS_OF_SAVE_FILE = ("transformers.modeling_utils", "peft.peft_model", "accelerate.utils.other", "__main__")


class Listener(Protocol):
    def batch_drawn(self, iterator: Any, indices: Any, batch: Any) -> None: ...

    def pretrained_loaded(self, module: nn.Module, name: object) -> None: ...

    def saved(self, contents: Any, file: object, is_a_folder: bool) -> None: ...

    def embeddings_resized(self, module: nn.Module, old_rows: int, new_rows: int) -> None: ...

    def scheduler_stepped(self, scheduler: Any, metric: Any) -> None: ...

    def generated(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None: ...


Notify = Callable[[Callable[[Listener], None]], None]


class _Thread(threading.local):
    is_generating = False
    saved: list[Any] | None = None  # While `save_pretrained` runs, the contents of its files.


thread = _Thread()


def install(patches: Patches, notify: Notify) -> None:
    _watch_loaders(patches, notify)
    _watch_saves(patches, notify)
    _watch_schedulers(patches, notify)
    _watch_model_classes(patches, notify)


def _watch_loaders(patches: Patches, notify: Notify) -> None:
    # Workers prefetch, so each batch's indices wait under the number that torch gives its task.
    waiting: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()

    def watched_next_index(next_index: Function) -> Function:
        def watched(iterator: Any) -> Any:
            indices = waiting.setdefault(iterator, {})[getattr(iterator, "_send_idx", 0)] = next_index(iterator)
            return indices

        return watched

    def watched_next(draw: Function) -> Function:
        def watched(iterator: Any) -> Any:
            batch = draw(iterator)
            if not getattr(iterator, "_in_order", True):
                waiting.pop(iterator, None)
            indices = waiting.get(iterator, {}).pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
            notify(lambda listener: listener.batch_drawn(iterator, indices, batch))
            return batch

        return watched

    patches.wrap(_BaseDataLoaderIter, "_next_index", watched_next_index)
    patches.wrap(_BaseDataLoaderIter, "__next__", watched_next)


def _watch_saves(patches: Patches, notify: Notify) -> None:
    def watched_save(save: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = save(*args, **kwargs)
            contents, file = (*args, *kwargs.values(), None)[:2]
            if thread.saved is None:
                notify(lambda listener: listener.saved(contents, file, False))
            else:
                thread.saved.append(contents)
            return result

        return watched

    save_file = safetensors.torch.save_file
    patches.wrap(torch, "save", watched_save)
    patches.wrap(safetensors.torch, "save_file", watched_save)
    for module in filter(None, map(sys.modules.get, _IMPORTERS_OF_SAVE_FILE)):
        for name in [name for name, value in vars(module).items() if value is save_file]:
            patches.wrap(module, name, watched_save)


def _watch_schedulers(patches: Patches, notify: Notify) -> None:
    # Wrapping `step` itself would change the line that torch's warning about the order of steps points at.
    def watched_enter(enter: Function) -> Function:
        def watched(context: Any) -> Any:
            if not torch.compiler.is_compiling():
                notify(lambda listener: listener.scheduler_stepped(context.o, None))
            return enter(context)

        return watched

    def watched_plateau(step: Function) -> Function:
        def watched(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            result = step(scheduler, *args, **kwargs)
            notify(lambda listener: listener.scheduler_stepped(scheduler, (*args, *kwargs.values())[0]))
            return result

        return watched

    patches.wrap(lr_scheduler._enable_get_lr_call, "__enter__", watched_enter)
    patches.wrap(lr_scheduler.ReduceLROnPlateau, "step", watched_plateau)
    watch_timm(patches, notify)


def watch_timm(patches: Patches, notify: Notify) -> None:
    timm_schedulers.watch(patches, lambda view: notify(lambda listener: listener.scheduler_stepped(view, None)))


def _watch_model_classes(patches: Patches, notify: Notify) -> None:
    """Hugging Face's libraries are mostly imported after torch, so their classes are wrapped as they are defined."""

    def watched_loading(load: Function) -> Function:
        def watched(kind: type, *args: Any, **kwargs: Any) -> Any:
            model = load(kind, *args, **kwargs)
            if isinstance(model, nn.Module):
                name = next((argument for argument in args if not isinstance(argument, nn.Module)), None)
                notify(lambda listener: listener.pretrained_loaded(model, name))
            return model

        return watched

    def watched_saving(save: Function) -> Function:
        def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
            if thread.saved is not None:
                return save(model, *args, **kwargs)
            thread.saved = contents = list[Any]()
            try:
                result = save(model, *args, **kwargs)
            finally:
                thread.saved = None
            notify(lambda listener: listener.saved(contents, args[0] if args else kwargs.get("save_directory"), True))
            return result

        return watched

    def watched_generation(generate: Function) -> Function:
        def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or thread.is_generating:
                return generate(model, *args, **kwargs)
            thread.is_generating = True
            try:
                output = generate(model, *args, **kwargs)
            finally:
                thread.is_generating = False
            notify(lambda listener: listener.generated(model, args, kwargs, output))
            return output

        return watched

    def watched_resizing(resize: Function) -> Function:
        def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
            old_rows = getattr(model.get_input_embeddings(), "num_embeddings", 0)
            embedding = resize(model, *args, **kwargs)
            notify(
                lambda listener: listener.embeddings_resized(model, old_rows, getattr(embedding, "num_embeddings", 0))
            )
            return embedding

        return watched

    def watch(kind: type) -> None:
        for base in kind.__mro__:
            if patches and str(base.__module__).startswith(_MODEL_LIBRARIES):
                patches.wrap(base, "from_pretrained", watched_loading)
                patches.wrap(base, "save_pretrained", watched_saving)
                patches.wrap(base, "generate", watched_generation)
                patches.wrap(base, "resize_token_embeddings", watched_resizing)

    def defined(kind: Any, /, **kwargs: Any) -> None:
        super(nn.Module, kind).__init_subclass__(**kwargs)
        watch(kind)

    patches.set(nn.Module, "__init_subclass__", classmethod(defined))
    for kind in subclasses_of(nn.Module):
        watch(kind)
