"""Records one forward pass as a run."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tensorlib.core.errors import TensorlibError
from tensorlib.core.run import Run
from tensorlib.recorder.extra_passes.isolation import PassRefused, Sandbox, in_a_sandbox
from tensorlib.recorder.network.forward import named_inputs
from tensorlib.recorder.network.graph_tracing import GraphTracer
from tensorlib.recorder.network.models import Model, Models
from tensorlib.recorder.network.pass_tracker import PassTracker
from tensorlib.recorder.network.state import state_of, weights_size
from tensorlib.recorder.options import Options
from tensorlib.recorder.pytorch import functions, hooks
from tensorlib.recorder.pytorch.functions import autocast_on
from tensorlib.recorder.pytorch.tensors import Untracked, tensors_in
from tensorlib.recorder.samples.scores import label_names
from tensorlib.recorder.saving.activation_capture import ActivationCapture
from tensorlib.recorder.saving.pending import PendingSave
from tensorlib.recorder.saving.policy import SavePolicy
from tensorlib.recorder.saving.weights import StateCopier
from tensorlib.recorder.session import rank_and_ranks
from tensorlib.recording.writer import Writer
from tensorlib.sources.opening import open_run


def capture_module(model: nn.Module, inputs: Any, path: str | os.PathLike[str] | None, tokenizer: Any) -> Run:
    if not isinstance(model, nn.Module):
        raise TensorlibError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module or an ONNX file.")
    folder = Path(tempfile.mkdtemp(prefix="tensorloupe-") if path is None else path).expanduser()
    try:
        writer = Writer(folder, *rank_and_ranks())
        try:
            last, options = writer.folder.last_step(), Options(tokenizer=tokenizer, classes=label_names(model) or None)
            tracer = GraphTracer()
            save = _captured(Model(model), inputs, 0 if last is None else last + 1, SavePolicy(writer), tracer)
            writer.begin(options.settings(), options.tokens())
            writer.write_graph(tracer.graph())
            with Untracked():
                writer.save(save.step, "predict", save.items())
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


def _captured(model: Model, inputs: Any, step: int, policy: SavePolicy, tracer: GraphTracer) -> PendingSave:
    models, writer, autocast = Models(), policy.writer, autocast_on(model.device)
    models.add(model)
    if (budget := writer.save_budget(weights_size(models))) is None:
        raise TensorlibError(f"The disk of {writer.folder.path} is nearly full. Free some space, or give another path.")
    arguments = (
        ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs if isinstance(inputs, tuple) else (inputs,), {})
    )

    def run_and_capture(
        copy: Callable[[Any], Any],
        original_of: Callable[[nn.Module], nn.Module],
        running: Callable[[PassTracker], AbstractContextManager[Any]],
    ) -> ActivationCapture:
        module, (args, kwargs) = copy((model.root, arguments))
        activations = ActivationCapture(model, policy, budget)
        tracker = PassTracker(lambda part: model.member(original_of(part)), "", writer.notes, is_real=False)
        tracker.watchers += [activations, tracer]
        tracer.begin(model, "", named_inputs(args, kwargs))
        activations.begin(named_inputs(args, kwargs))
        with running(tracker), torch.autocast(model.device.type, autocast, autocast is not None, cache_enabled=False):
            tracker.start()
            output = module(*args, **kwargs)
        activations.end(dict(tensors_in(output, "output")), is_whole_model=True)
        tracer.end(output)
        return activations

    def on_a_copy(sandbox: Sandbox) -> ActivationCapture:
        return run_and_capture(sandbox.copier.copy, sandbox.copier.original_of, sandbox.running)

    save = PendingSave(step, budget, writer.spool())
    with Untracked():
        # A sharded model runs with the other ranks, and a lazy one is initialised by its first pass in any case.
        if model.is_sharded or any(map(nn.parameter.is_lazy, model.parameters())):
            save.captures = [run_and_capture(lambda value: value, lambda module: module, _tracked_in_place)]
        else:
            try:
                save.captures = [in_a_sandbox(on_a_copy, is_strict=False)]
            except PassRefused as reason:
                raise TensorlibError(f"The model can't be run without being changed, as {reason}.") from None
        save.weights = StateCopier(state_of(models), policy, budget).weights()
    return save


def _tracked_in_place(tracker: PassTracker) -> ExitStack:
    contexts = ExitStack()
    contexts.enter_context(hooks.tracked_by(tracker))
    contexts.enter_context(functions.without_other_modes())
    return contexts


class Hook:
    """The first release put hooks of this class on a model. One that was pickled whole with them needs it to load."""

    def __call__(self, *args: object) -> None:
        pass
