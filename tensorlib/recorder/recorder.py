"""Decides what is saved, and when."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import TASKS, Role
from tensorlib.core.run import MODES
from tensorlib.core.text import Pattern, listing
from tensorlib.recorder import model_state, watch
from tensorlib.recorder.capture import Batch, Captured, Hook, Tap, copied, tensors_in, undisturbed
from tensorlib.recorder.samples import FixedSamples, Predict
from tensorlib.recorder.writer import Writer
from tensorlib.semantics.roles import guess_role

MOST_FAULTS = 10  # Unscheduled saves, lest a loss that flickers fill the disk.
MOST_KEPT_BATCHES = 64


@dataclass
class _Step:
    number: int
    batches: list[Batch]
    passed: dict[str, torch.Tensor]
    due: bool
    is_finite: Callable[[], bool]


class Recorder:
    """Saves a model's tensors every so many steps, and at the step where the loss turns non-finite.

    Call `step` after `backward` and before the optimizer's update. docs/recording.md describes the options.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        every: int = 100,
        include: str | None = None,
        exclude: str | None = None,
        summary_only: str | None = None,
        layer_samples: int = 4,
        dataset: Any = None,
        samples: int | Sequence[int] = 8,
        predict: Predict | None = None,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        classes: Sequence[str] | None = None,
        task: str | None = None,
        vocabulary: Sequence[str] | None = None,
        oov_buckets: int = 0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TensorlibError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
        if every < 1 or layer_samples < 1:
            raise TensorlibError(f"every is {every} and layer_samples is {layer_samples}. Both must be at least 1.")
        if task not in (None, *TASKS):
            raise TensorlibError(f"There is no task {task!r}. Choose from {listing(TASKS)}.")
        self._every, self._layer_samples = every, layer_samples
        self._outer, self._model = _wrapped(model)
        included, excluded, summarised = (_finder(pattern) for pattern in (include, exclude, summary_only))
        self._wanted = cache(lambda name: name == "loss" or ((not include or included(name)) and not excluded(name)))
        self._find_device()
        self._fixed = None
        if dataset is not None:
            with self._side_pass():
                self._fixed = FixedSamples(dataset, samples, predict)

        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if distributed else 0
        self._writer = Writer(Path(path).expanduser(), f"worker_{self._rank}", summarised)
        last = self._writer.last_step()
        if distributed:
            torch.distributed.barrier()  # No rank may write a step before all have seen where the folder ends.
        self._next = 0 if last is None else last + 1
        given = {"mean": mean, "std": std, "classes": classes}
        self._settings: dict[str, Any] = {
            key: np.atleast_1d(value).tolist() for key, value in given.items() if value is not None
        }
        self._settings |= {"task": task} if task else {}
        if vocabulary is not None:
            self._settings["vocabulary"] = {"file": "vocab.json", "size": len(vocabulary), "oov_buckets": oov_buckets}
        if self._rank == 0:
            if vocabulary is not None:
                self._writer.write_text("vocab.json", json.dumps([str(token) for token in vocabulary]))
            self._writer.write_settings(self._settings)

        self._batches: list[Batch] = []
        self._tap: Tap | None = None
        self._tapping = self._aside = self._closed = False
        self._unjudged: _Step | None = None
        self._snapshot = watch.Snapshot(self._model)
        self._finite, self._faults = True, 0
        self._evaluations: dict[tuple[int, str], tuple[int, dict[str, torch.Tensor]]] = {}
        self._before = Hook(self._before_forward)
        self._hooks = [
            self._outer.register_forward_pre_hook(self._before, with_kwargs=True),
            self._outer.register_forward_hook(Hook(self._after_forward), always_call=True),
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def step(
        self,
        tensors: Mapping[str, Any] | None = None,
        *,
        loss: Any = None,
        step: int | None = None,
        mode: str = "train",
    ) -> None:
        """Count one step, and save it if it is due. Other modes than "train" add to the last training step."""
        if self._closed:
            raise TensorlibError("This recorder is closed. Make a new one to go on recording into its folder.")
        if mode not in MODES or (step is not None and step < 0):
            raise TensorlibError(
                f"mode is {mode!r} and step is {step}. Choose from {listing(MODES)}, and count from 0."
            )
        passed = _as_tensors({**(tensors or {}), **({} if loss is None else {"loss": loss})})
        if mode != "train":
            self._evaluate(max(self._next - 1, 0) if step is None else int(step), mode, passed)
            return
        if self._evaluations:
            self._write_evaluations()
        number = self._next if step is None else int(step)
        is_finite = watch.fetch(passed["loss"]) if "loss" in passed else lambda: self._finite
        current = _Step(number, self._batches, passed, self._is_due(number), is_finite)
        tap, self._tap, self._batches, self._next = self._tap, None, [], number + 1
        self._judge_last_step()
        if "loss" in passed and not current.due and not watch.is_immediate(passed["loss"]):
            self._snapshot.take()
            self._unjudged = current
        elif self._has_turned(current):
            self._save(current, self._replay(current.batches, faults=True))
        elif current.due:
            self._save(current, tap or self._replay(current.batches[-1:]))

    def close(self) -> None:
        """Finish writing, and take the hooks off the model."""
        if self._closed:
            return
        self._closed = True
        for hook in self._hooks:
            hook.remove()
        self._judge_last_step()
        self._write_evaluations()
        if self._rank == 0:
            self._writer.write_settings(self._settings | {"last_step": self._next - 1})
        self._writer.close()

    def _is_due(self, number: int) -> bool:
        return number % self._every == 0

    def _find_device(self) -> None:
        self._device = next((tensor.device for tensor in self._model.parameters()), torch.device("cpu"))

    def _before_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._aside or not torch.is_grad_enabled():  # Evaluation is no part of a training step.
            return
        due = self._is_due(self._next)
        if due:
            self._find_device()
        batch = Batch.of(self._model, self._device, args, kwargs)
        # A GPU's verdict on the loss comes steps later, when the loader may have used this memory again.
        self._batches = [
            *self._batches[-MOST_KEPT_BATCHES + 1 :],
            batch.detached() if self._device.type == "cuda" else batch,
        ]
        if due and not self._is_compiled():
            self._tap, self._tapping = Tap(self._model, batch, self._layer_samples, self._wanted, faults=False), True

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._tapping and self._tap:
            self._tapping = False
            self._tap.finish(output)

    def _is_compiled(self) -> bool:
        modules = self._outer.modules()
        return self._before.traced or any(hasattr(m, "_orig_mod") or m._compiled_call_impl is not None for m in modules)

    @contextmanager
    def _side_pass(self) -> Iterator[None]:
        self._aside = True
        try:
            with undisturbed(self._model, self._device, compiled="torch._dynamo" in sys.modules):
                yield
        finally:
            self._aside = False

    def _replay(self, batches: list[Batch], faults: bool = False) -> Tap | None:
        """Layer outputs from a side pass. Of accumulated batches, the first that goes wrong."""
        tap = None
        for batch in batches:
            with self._side_pass():
                if self._model.training != batch.training:
                    self._model.train(batch.training)
                tap, output = Tap(self._model, batch, self._layer_samples, self._wanted, faults), None
                try:
                    output = batch.detached().run(self._model)
                except Exception as error:  # Such as a model that checks for NaN itself.
                    warnings.warn(
                        f"Running the batch again failed, so later layers aren't recorded: {error}", stacklevel=1
                    )
                finally:
                    tap.finish(output)
            if not all(torch.isfinite(value).all() for _, value in tensors_in(output, "")):
                break
        return tap

    def _has_turned(self, step: _Step) -> bool:
        was_finite, self._finite = self._finite, step.is_finite()
        turned = was_finite and not self._finite
        self._faults += turned
        return turned and self._faults <= MOST_FAULTS

    def _judge_last_step(self) -> None:
        step, self._unjudged = self._unjudged, None
        if step and self._has_turned(step):
            with self._snapshot.in_place():
                known = self._snapshot.fits
                self._save(step, self._replay(step.batches if known else [], faults=True), known, with_gradients=False)

    def _save(self, step: _Step, tap: Tap | None, with_state: bool = True, with_gradients: bool = True) -> None:
        inputs = (pair for batch in step.batches[-1:] for pair in batch.inputs())
        flowed = tap.captured if tap else [Captured(name, copied(value), Role.INPUT) for name, value in inputs]
        own, gradients = model_state.of(self._model, self._wanted) if with_state else ([], [])
        ordered, gradients = model_state.in_forward_order(flowed, own, gradients if with_gradients else [])
        captured = [*ordered, *self._passed(step.passed), *gradients]
        if self._fixed and with_state:
            with self._side_pass():
                captured += self._fixed.run(self._model, self._device)
        by_name = {item.name: item for item in captured if self._wanted(item.name)}
        self._writer.write_step(step.number, "train", list(by_name.values()))

    def _passed(self, passed: dict[str, torch.Tensor]) -> list[Captured]:
        return [Captured(name, copied(value), guess_role(name)) for name, value in passed.items() if self._wanted(name)]

    def _evaluate(self, number: int, mode: str, passed: dict[str, torch.Tensor]) -> None:
        """An evaluation comes in batches: numbers are averaged over them, and other tensors are the first one's."""
        count, kept = self._evaluations.get((number, mode), (0, {}))
        for name, value in passed.items():
            if value.ndim == 0 and name in kept and count:
                kept[name] = (kept[name] * count + value) / (count + 1)
            elif name not in kept:
                kept[name] = value.clone()
        if not count:
            self._write_evaluations()
            self._writer.write_step(number, mode, self._passed(kept))
        self._evaluations[number, mode] = count + 1, kept

    def _write_evaluations(self) -> None:
        for (number, mode), (count, kept) in self._evaluations.items():
            if count > 1:
                self._writer.write_step(number, mode, self._passed(kept))
        self._evaluations = {}


def _wrapped(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The module whose calls can be seen from outside compiled code, and the user's own beneath all wrappers."""
    outer = model
    while hasattr(model, "_orig_mod") or isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    return outer, model


def _finder(pattern: str | None) -> Any:
    if pattern:
        Pattern(pattern)
    return cache(lambda name: bool(pattern and Pattern(pattern).finds(name)))


def _as_tensors(values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {}
    for key, value in values.items():
        if isinstance(value, torch.Tensor):
            tensors[str(key)] = value.detach()
        elif nested := dict(tensors_in(value, str(key))):
            tensors.update({name: tensor.detach() for name, tensor in nested.items()})
        elif isinstance(value, Mapping):
            tensors.update(_as_tensors({f"{key}/{inner}": item for inner, item in value.items()}))
        else:
            try:
                tensors[str(key)] = torch.from_numpy(np.array(value))
            except (TypeError, ValueError) as error:
                raise TensorlibError(
                    f"{key!r} can't be recorded: {error}. Pass a tensor, an array or a number."
                ) from error
    return tensors
