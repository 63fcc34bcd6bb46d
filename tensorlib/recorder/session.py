"""A recording in progress, which routes each call of torch's hooks to the training that it belongs to."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.loss import _Loss
from torch.optim import Optimizer

from tensorlib.core.credentials import text_without_credentials
from tensorlib.core.facts import Resize
from tensorlib.core.text import file_name, plural
from tensorlib.recorder import events
from tensorlib.recorder.extra_passes.samples import FixedSamples
from tensorlib.recorder.live_check import LiveCheck
from tensorlib.recorder.network.fingerprints import state_tensors
from tensorlib.recorder.network.forward import Inputs, named_inputs
from tensorlib.recorder.network.models import Model
from tensorlib.recorder.observers.unmarked_evaluation import UnmarkedEvaluation
from tensorlib.recorder.options import Options
from tensorlib.recorder.passes import RunningPass, is_transparent
from tensorlib.recorder.pytorch import hooks, library_hooks, source_lines
from tensorlib.recorder.pytorch.hooks import Arguments
from tensorlib.recorder.pytorch.loss_lines import LossLines
from tensorlib.recorder.pytorch.loss_scaling import Backward, with_scale_of
from tensorlib.recorder.pytorch.loss_sums import LossSums
from tensorlib.recorder.pytorch.source_lines import Site, calling_line
from tensorlib.recorder.pytorch.tensors import Untracked, all_tensors, tensors_in
from tensorlib.recorder.samples.draws import Draws
from tensorlib.recorder.samples.given import main_among
from tensorlib.recorder.samples.scores import is_seq2seq
from tensorlib.recorder.samples.target_search import Match, TargetSearch
from tensorlib.recorder.stopping import StopAgreement
from tensorlib.recorder.trainings.routing import ModuleLocation, Router
from tensorlib.recorder.trainings.script_routing import ScriptRouter
from tensorlib.recorder.trainings.timeline import Schedule
from tensorlib.recorder.trainings.training import Plan, Training
from tensorlib.recording.notes import tell
from tensorlib.recording.ranks import ranks_in_environment
from tensorlib.recording.writer import Writer

_SHARED = "Several threads work out the model's gradients at once"
_MOST_SAVED = 100_000

_open_sessions: weakref.WeakValueDictionary[tuple[str, int], Session] = weakref.WeakValueDictionary()


def rank_and_ranks() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return ranks_in_environment()


_Use = tuple[Training, int | None, nn.Module, nn.Module, bool, Site, Inputs, TargetSearch]


class _Call(NamedTuple):
    """An outermost call that may be an inference, while it runs."""

    module: nn.Module
    location: ModuleLocation | None
    inputs: Inputs
    site: Site
    has_gradients: bool
    part: tuple[int, Site] | None = None


class _Thread(threading.local):
    def __init__(self, compared: Callable[[Match], None]) -> None:
        self.running: RunningPass | None = None
        self.unknown_module: int | None = None  # The id of the outermost running module, if no model contains it.
        self.call: _Call | None = None
        self.loss_lines, self.loss_sums, self.search = LossLines(), LossSums(), TargetSearch(compared)

    def pause(self) -> None:
        """Stop listening to the functions between passes."""
        self.loss_lines.pause()
        self.loss_sums.pause()
        self.search.stop()

    def resume(self, follows_a_pass: bool) -> None:
        self.loss_lines.resume(follows_a_pass)
        self.loss_sums.resume(follows_a_pass, self.loss_lines.is_tracing)


class Session:
    # Under `tensorloupe test`, a script's own recorder must not replace the run that it recorded for real.
    diverted_to: ClassVar[Path | None] = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module | None,
        options: Options,
        *,
        finds_steps: bool,
        first_step: int | None = None,
        last_step: int | None = None,
        listeners: Sequence[Callable[[events.Event, Writer], None]] = (),
    ) -> None:
        """Without a model, discover the script's own. Unless `finds_steps`, the caller ends each step."""
        self.finds_steps, self._options, self.is_closed = finds_steps, options, False
        folder, (rank, ranks) = Path(path).expanduser().absolute(), rank_and_ranks()
        if self.diverted_to:
            folder, options = self.diverted_to / file_name(str(folder)), _unchecked(options)
        is_sampled = options.dataset is not None and options.extra_passes
        fixed = FixedSamples(options.dataset, options.samples, options.predict) if is_sampled else None
        # In a notebook, running a cell again makes a new recorder while the old one is still open.
        if earlier := _open_sessions.get((os.path.realpath(folder), rank)):
            earlier.close()
        schedule = Schedule(options.every, finds_steps, model is None, last_step)
        self.live_check = LiveCheck(folder, options) if options.live_check and rank == 0 else None
        draws = Draws()
        listeners = [
            *listeners,
            self._count_steps,
            UnmarkedEvaluation(draws).note,
            *([self.live_check.note] if self.live_check else []),
        ]
        self.steps = self._steps_at_boundary = 0  # Of all the trainings together.
        self._stop_agreement = StopAgreement() if options.stop_on else None
        self.between_steps: Callable[[], None] | None = None  # It is called before a step's first pass, and may raise.
        self.plan = plan = Plan(options, schedule, rank, ranks, model is None, fixed, listeners, draws)
        self.router = ScriptRouter(folder, plan) if model is None else Router(Training(folder, plan, first_step))
        self.training = self.router.first
        if model is not None:
            self.training.add(Model(model))
        if options.optimizer is not None:
            self.training.timeline.optimizers.add(hooks.innermost_optimizer(options.optimizer), is_ours=True)
        if options.dataset is not None and not is_sampled:
            self.training.writer.notes.add("The model isn't run on the fixed samples, as extra passes are turned off.")
        compared = weakref.WeakMethod(self._compared)

        def weak_compared(match: Match) -> None:
            if report := compared():
                report(match)

        self._thread, self._lock, self._process = _Thread(weak_compared), threading.RLock(), os.getpid()
        self._in_backward: dict[int, Training] = {}  # The key is the thread that called backward.
        self._shared: weakref.WeakSet[Training] = weakref.WeakSet()  # Several threads train these at once.
        self._freed: list[tuple[Training, Model, nn.Module]] = []  # They are kept until their weights have been saved.
        self._container: nn.Module | None = None
        _open_sessions[os.path.realpath(folder), rank] = self
        hooks.attach(self)

    @contextmanager
    def working(self, activity: str) -> Iterator[None]:
        """Run our own code, turning any failure into a note so that training goes on."""
        with self._lock, hooks.working():
            training = self.router.current() or next(iter(self.router.trainings), self.training)
            with training.writer.notes.guarded(activity), Untracked():
                while self._freed:
                    self._release_model(*self._freed.pop(0))
                yield

    # The boundary between steps.

    def _count_steps(self, event: events.Event, writer: Writer) -> None:
        self.steps += isinstance(event, events.StepEnded)

    def _at_boundary(self) -> None:
        """A step ends just before its update, so the boundary is where the next one's first pass begins."""
        if self.between_steps and self.steps > self._steps_at_boundary and not hooks.is_in_backward():
            self._steps_at_boundary = self.steps
            self.between_steps()

    def should_stop(self) -> bool:
        """Return whether `stop_on` ends the training here. Every rank must ask after each step."""
        if self._stop_agreement is None:
            return False
        if self.live_check:
            self.live_check.wait_if_broken()
        wants_to_stop = self.live_check is not None and self.live_check.reason_to_stop is not None
        return self._stop_agreement.is_reached(self.steps, wants_to_stop)

    @property
    def stop_text(self) -> str:
        reason = self.live_check and self.live_check.reason_to_stop
        cause = f"the {reason.severity} {reason.rule}" if reason else "a finding"
        return f"Training is stopped after {plural(self.steps, 'step')}, because of {cause}."

    # Forward passes.

    def wants_module(self, module: nn.Module) -> bool:
        running = self._thread.running
        return running is None or running.wants_module(module)

    def is_in_a_pass(self) -> bool:
        return self._thread.running is not None

    def module_entered(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any]) -> None:
        thread = self._thread
        if thread.running:
            thread.running.module_entered(module)
        elif not is_transparent(module) and not (isinstance(module, _Loss) and not torch.is_grad_enabled()):
            has_gradients, location = torch.is_grad_enabled(), None
            if has_gradients and module.training and thread.unknown_module is None:
                self._at_boundary()
                if self.is_closed:
                    return
            with self.working("Watching a forward pass"):
                tensors = all_tensors([args, kwargs])
                if not any(tensor.is_meta for tensor in tensors):
                    follows_a_pass = any(tensor.grad_fn is not None for tensor in tensors)
                    location = self.router.of_pass(module, has_gradients, follows_a_pass, thread.unknown_module is None)
            if location or (thread.unknown_module is None and (len(module._modules) or len(module._parameters))):
                thread.pause()
                thread.unknown_module = thread.unknown_module if location else id(module)
                is_inference = not has_gradients or (location and not module.training)
                thread.call = None
                if is_inference and not library_hooks.thread.is_generating:
                    thread.call = _Call(module, location, named_inputs(args, kwargs), _site(), has_gradients)
                    if location is None or location.path:
                        with self.working("Following an evaluation"):
                            thread.call = self._as_part_of_direct_forward(thread.call)
            if location:
                self._begin(RunningPass(location, module), args, kwargs)

    def _as_part_of_direct_forward(self, call: _Call) -> _Call:
        if (direct := source_lines.direct_forward(call.module)) is None:
            return call
        owner, caller = direct
        location, part = self.router.find(owner), (id(call.module), call.site)
        if call.location and not location:  # A wrapper is known by the trained layers in it.
            return call
        return call._replace(module=owner, location=location, site=source_lines.site_of(caller), part=part)

    def _begin(self, running: RunningPass, args: Arguments, kwargs: dict[str, Any]) -> None:
        self._thread.running = running
        with self.working("Watching a forward pass"):
            self._hide_if_shared(running.training)
            running.begin(args, kwargs)
        running.follow()

    def module_left(self, module: nn.Module, output: Any) -> None:
        thread, running = self._thread, self._thread.running
        if running is None:
            if isinstance(module, _Loss) and isinstance(output, torch.Tensor) and not torch.is_grad_enabled():
                self._loss_evaluated(output)
            if thread.unknown_module == id(module):
                thread.unknown_module = None
                thread.resume(follows_a_pass=False)
                self._inferred(output)
        elif running.module_left(module, output):
            thread.running = None
            with self.working("Watching a forward pass"):
                running.end(output)
            if thread.unknown_module is None:
                thread.resume(running.has_gradients)
            self._inferred(output)

    def _inferred(self, output: Any) -> None:
        call, self._thread.call = self._thread.call, None
        if call and output is not None:
            with self.working("Following an evaluation"):
                if use := self._use(call):
                    use[0].publish(events.Inferred(*use[1:], output, call.has_gradients, call.part))

    def _use(self, call: _Call) -> _Use | None:
        """Return the training that a call belongs to, and what the events of a model's uses have in common."""
        # A part may outlive its model, as the base does when an adapter is merged into it.
        location = call.location if call.location and call.location.model.root is not None else None
        training, root = (location.training, location.model.root) if location else (self.router.current(), call.module)
        if training is None or root is None or next(root.parameters(), None) is None:
            return None
        is_trained = location is not None and location.model.is_trainable
        step = training.numbering.last
        return training, step, call.module, root, is_trained, call.site, call.inputs, self._thread.search

    def _compared(self, match: Match) -> None:
        with self.working("Following an evaluation"):
            for training in self.router.trainings:
                training.publish(events.Compared(match))

    def scored(self, targets: Any, predictions: Any, are_classes: bool) -> None:
        with self.working("Following an evaluation"):
            first, second = (np.asarray(values) for values in (targets, predictions))
            if first.size == len(first) == second.size and {first.dtype.kind, second.dtype.kind} <= set("biuf"):
                tensors = [torch.from_numpy(values.ravel().astype(np.float32)) for values in (first, second)]
                for training in self.router.trainings:
                    training.publish(events.Scored(tensors[0], tensors[1], are_classes))

    def generated(self, module: nn.Module, args: Arguments, kwargs: dict[str, Any], output: Any) -> None:
        with self.working("Following an evaluation"):
            prompt = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
            sequences = output.get("sequences") if isinstance(output, Mapping) else output
            inputs = named_inputs((), kwargs | ({} if prompt is None else {"input_ids": prompt}))
            if (main := main_among(inputs)) is None or not isinstance(sequences, torch.Tensor):
                return
            call = _Call(module, self.router.find(module), inputs, _site(), False)
            # A decoder returns its prompt with the continuation, and perhaps several sequences for each prompt.
            start = 0 if prompt is None or is_seq2seq(module) else prompt.shape[-1]
            if use := self._use(call):
                use[0].publish(events.Generated(*use[1:], sequences[:: len(sequences) // len(main[1]), start:].clone()))

    def batch_drawn(self, iterator: Any, indices: Any, batch: Any) -> None:
        with self.working("Following the samples"):
            self.plan.draws.add(iterator, indices, batch)

    def scheduler_stepped(self, scheduler: Any, metric: Any) -> None:
        with self.working("Watching the schedule"):
            if training := self.router.current():
                training.publish(events.SchedulerStepped(scheduler, metric))

    def _loss_evaluated(self, loss: torch.Tensor) -> None:
        with self.working("Recording an evaluation"):
            if (training := self.router.current()) and training.numbering.last is not None:
                training.publish(events.LossEvaluated(training.numbering.last, loss))

    def interrupt(self) -> None:
        """Reset the running pass, since no hook fires when an interrupt cuts one short."""
        thread = self._thread
        if thread.running:
            thread.running.stop()
        thread.running = thread.unknown_module = thread.call = None
        thread.pause()

    # Backward passes and updates.

    def backward_started(self, backward: Backward) -> None:
        self._at_boundary()  # This is for a training whose passes aren't seen, or are made in eval mode.
        if self.is_closed:
            return
        with self.working("Watching a backward pass"):
            self.interrupt()
            self.plan.draws.note_training()
            training = self.router.of_backward(backward.losses)
            if training:
                self._in_backward[threading.get_ident()] = training
                self._hide_if_shared(training)
                backward = replace(backward, unreadable_reason=_SHARED) if training in self._shared else backward
                backward = backward if backward.scale is not None else with_scale_of(self._options.scaler, backward)
                training.timeline.backward_started(
                    backward,
                    *self._thread.loss_lines.read(backward.losses),
                    self._thread.loss_sums.read(backward.losses),
                )

    def backward_ended(self) -> None:
        with self.working("Watching a backward pass"):
            if training := self._in_backward.pop(threading.get_ident(), None):
                training.timeline.backward_ended()

    def _hide_if_shared(self, training: Training) -> None:
        """Reading a gradient while another thread's backward replaces it would crash the process."""
        others = (other for thread, other in self._in_backward.items() if thread != threading.get_ident())
        if training in self._shared or (training in others and not hooks.is_in_backward()):
            self._shared.add(training)
            training.timeline.phase.gradients.unreadable_reason = _SHARED

    def optimizer_made(self, optimizer: Optimizer) -> None:
        with self.working("Watching an optimizer"):
            self.router.optimizer_made(optimizer)

    def unscaling(self, optimizer: Optimizer) -> None:
        with self.working("Watching the scaler"):
            if routed := self.router.of_update(optimizer):
                routed[0].timeline.unscaling(optimizer)

    def updating(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer) or "param_groups" not in vars(optimizer):
            return
        with self.working("Watching an update"):
            self._thread.pause()
            routed = self.router.of_update(optimizer)
            # On an accelerator, backward and its hooks run in a thread of torch's own.
            if routed is None and hooks.is_in_backward() and self._in_backward:
                routed = [*self._in_backward.values()][-1], False
            if routed:
                self._hide_if_shared(routed[0])
                routed[0].timeline.updating(optimizer, is_ours=routed[1])

    def capturing_graph(self) -> None:
        if self._thread.running is None and not hooks.is_in_backward():  # Otherwise it is one part of a compiled pass.
            with self.working("Watching a graph's capture"):
                self._thread.pause()
                self.training.writer.notes.add(
                    "Whatever is replayed from a CUDA graph runs no Python, so it isn't seen and isn't recorded."
                )

    # Weights that come and go.

    def loading(self, module: nn.Module) -> None:
        with self.working("Watching weights being loaded"):
            if (location := self.router.find(module)) and location.model.is_trainable:
                self.router.weights_leaving(location)

    def loaded(self, module: nn.Module, state_dict: Any, outcome: Any) -> None:
        with self.working("Watching weights being loaded"):
            event = events.WeightsLoaded(len(state_dict), outcome.missing_keys, outcome.unexpected_keys, calling_line())
            self.router.loaded(module, event)
            self._note_load(module, all_tensors(state_dict), None)

    def pretrained_loaded(self, module: nn.Module, name: object) -> None:
        with self.working("Watching weights being loaded"):
            self._note_load(module, [], _file_name(name))

    def _note_load(self, module: nn.Module, given: list[torch.Tensor], file: str | None) -> None:
        training = self.router.current()
        self.plan.ledger.loaded(module, given, calling_line(), training.numbering.last if training else None, file)

    def embeddings_resized(self, module: nn.Module, old_rows: int, new_rows: int) -> None:
        with self.working("Watching weights being loaded"):
            self.plan.ledger.resized(module, Resize(old_rows, new_rows, calling_line()))

    def saved(self, contents: Any, file: object, is_a_folder: bool) -> None:
        with self.working("Watching weights being saved"):
            if is_a_folder and (folder := _file_name(file)):
                self.plan.ledger.note_folder(folder, dict(tensors_in(contents)))
            if training := self.router.current():
                tensors = (
                    state_tensors(contents)[0]
                    if isinstance(contents, nn.Module)
                    else dict(islice(tensors_in(contents), _MOST_SAVED))
                )
                training.publish(
                    events.WeightsSaved(training.numbering.last, tensors, calling_line(), _file_name(file))
                )

    def freed(self, module: nn.Module, can_work: bool) -> None:
        for training in tuple(self.router.trainings):
            for model in (model for model in training.models.all if model.root_id == id(module)):
                self._freed.append((training, model, module))
        if self._freed and can_work and self._lock.acquire(blocking=False):
            try:
                with self.working("Saving the last step"):
                    pass
            finally:
                self._lock.release()

    def _release_model(self, training: Training, model: Model, module: nn.Module) -> None:
        model.bind(module)  # The garbage collector may already have cleared our weak references.
        if type(self.router) is Router and not training.has_stepped and not training.timeline.backwards:
            self._container = module  # The user has put several models into a container, only to name them to us.
            return
        try:
            if (
                training in self.router.trainings
                and model.is_trainable
                and (model.is_named or len(training.models.all) == 1)
            ):
                training.timeline.finish_step()
                self.router.weights_leaving(ModuleLocation(training, model, ""))
        finally:
            model.unbind()

    def close(self) -> None:
        if self.is_closed or os.getpid() != self._process:
            return
        self.is_closed = True
        hooks.detach(self)
        if self.live_check:
            self.live_check.pause()
        with self.working("Finishing the recording"):
            self.interrupt()
            self.router.end()
        self._container = None
        if self.live_check and self.training.has_stepped:
            is_a_script = isinstance(self.router, ScriptRouter)
            self.live_check.conclude(is_always_checked=is_a_script)
            if self.live_check.headline and not is_a_script:  # The command has a last line of its own.
                tell(self.live_check.verdict_text)


def _site() -> Site:
    return source_lines.site_of(sys._getframe(1))


def _unchecked(options: Options) -> Options:
    return replace(options, live_check=False, stop_on=None, on_finding=None)


def _file_name(file: object) -> str | None:
    """Return a path's last two parts, which name a checkpoint or a model on a hub without the user's folders."""
    return text_without_credentials("/".join(Path(file).parts[-2:])) if isinstance(file, str | Path) else None
