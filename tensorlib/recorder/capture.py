"""One forward pass, as a run."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.recorder import hooks, model_state
from tensorlib.recorder.model_state import owned_by
from tensorlib.recorder.models import Models, unwrapped_module
from tensorlib.recorder.options import Options
from tensorlib.recorder.replay import Follower
from tensorlib.recorder.session import rank_and_ranks
from tensorlib.recorder.side_pass import undisturbed
from tensorlib.recorder.tap import Keeping, Tap
from tensorlib.recording.items import Item
from tensorlib.recording.writer import Writer
from tensorlib.sources.opening import open_run


def capture(model: nn.Module, inputs: Any, *, path: str | os.PathLike[str] | None = None, tokenizer: Any = None) -> Run:
    """Run a model once without changing it, and keep its weights, each module's output and its attention.

    `inputs` is a tensor, a tuple of arguments or a mapping of keyword arguments. Without a path, the run lasts as
    long as the object that is returned. With one, each capture adds a step to the recording there.
    """
    if not isinstance(model, nn.Module):
        raise TensorlibError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    folder = Path(tempfile.mkdtemp(prefix="tensorloupe-") if path is None else path).expanduser()
    try:
        writer = Writer(folder, *rank_and_ranks())
        try:
            last = writer.folder.last_step()
            items = _one_pass(Models(model), inputs, Keeping(None, lambda name: True, writer))
            Options(tokenizer=tokenizer, classes=_classes_of(model), max_bytes=None).write_settings(writer)
            writer.save(0 if last is None else last + 1, "predict", items)
        finally:
            writer.close()
        run = open_run(folder)
    except BaseException:
        if path is None:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    if path is None:
        weakref.finalize(run.files, shutil.rmtree, folder, ignore_errors=True)
    return run


def _classes_of(model: nn.Module) -> list[str] | None:
    """From a Hugging Face configuration. One without classes has two placeholders."""
    labels = getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(labels, dict) or set(labels) != set(range(len(labels))) or labels.get(0) in (None, "LABEL_0"):
        return None
    return [str(labels[at]) for at in range(len(labels))]


def _one_pass(models: Models, inputs: Any, keeping: Keeping) -> list[Item]:
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = inputs if isinstance(inputs, tuple) else (inputs,), {}
    (model,) = models.all
    tap = Tap(model, keeping, is_live=False)
    follower = Follower(tap)
    # A sharded model runs with the other ranks, and a lazy one is initialised by its first pass in any case.
    runs_as_it_is = model.is_sharded or any(map(nn.parameter.is_lazy, model.parameters()))
    tap.begin(args, watch_attention=False)
    with (
        hooks.heard_only_by([follower]),
        torch.no_grad(),
        nullcontext() if runs_as_it_is else undisturbed(model, [follower]),
        tap.watching_attention(),
    ):
        output = unwrapped_module(cast(nn.Module, model.root))(*args, **kwargs)
    tap.end(args, kwargs, output, is_root=True)
    return model_state.in_forward_order(tap.items(), [one.item() for one in owned_by(models)], [])[0]


class Hook:
    """The first release put hooks of this class on a model. One that was pickled whole with them needs it to load."""

    def __call__(self, *args: object) -> None:
        pass
