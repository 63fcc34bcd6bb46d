"""The events of a training that observers subscribe to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorlib.analysis.samples.collecting import SampleBatch
from tensorlib.core.facts import Fault
from tensorlib.core.samples import SplitInfo
from tensorlib.recorder.network.forward import ForwardPass, Inputs
from tensorlib.recorder.network.known_optimizers import KnownOptimizer
from tensorlib.recorder.network.pass_tracker import PassWatcher
from tensorlib.recorder.network.steps import Gradients, Phase, Step
from tensorlib.recorder.pytorch.graph import Node
from tensorlib.recorder.pytorch.loss_sums import LossTerm
from tensorlib.recorder.pytorch.source_lines import Site, chosen_source
from tensorlib.recorder.samples.target_search import Match, TargetSearch
from tensorlib.recorder.saving.pending import PendingSave


@dataclass(frozen=True, slots=True)
class Event:
    """The base class of all events."""


@dataclass(frozen=True, slots=True)
class TrainingState:
    """The state of the training when an event is published."""

    steps: int  # This process has seen this many steps end.
    last_step: int | None
    expected_step: int  # The number that the step under way is likely to get.
    phase: Phase
    may_be_saved: bool
    is_audited: bool
    has_several_optimizers: bool


@dataclass(frozen=True, slots=True)
class ForwardStarted(Event):
    now: TrainingState
    forward: ForwardPass
    inputs: Inputs
    is_new_batch: bool  # Whether it is the first pass of a phase, or the first after a backward.
    watch: Callable[[PassWatcher], None]  # Call this to receive the pass's module and function calls.


@dataclass(frozen=True, slots=True)
class ForwardEnded(Event):
    now: TrainingState
    forward: ForwardPass
    output: Any


@dataclass(frozen=True, slots=True)
class _Use(Event):
    """A use of any model outside training, after the step given."""

    step: int | None
    module: nn.Module
    root: nn.Module  # The whole model, of which the module may be a part.
    is_trained_model: bool
    site: Site
    inputs: Inputs
    search: TargetSearch

    @property
    def source(self) -> str | None:
        return chosen_source(self.site.lines)


@dataclass(frozen=True, slots=True)
class Inferred(_Use):
    """A model has run without gradients, or in eval mode."""

    output: Any
    has_gradients: bool
    # Of a direct call of `forward`, only the module's parts are seen. This then tells which part has run, and where.
    part: tuple[int, Site] | None


@dataclass(frozen=True, slots=True)
class Generated(_Use):
    """A model's `generate` has returned. The passes that it made aren't published as inferences."""

    continuation: torch.Tensor  # Of shape (samples, new tokens).


@dataclass(frozen=True, slots=True)
class Compared(Event):
    """The script has compared something that it computed from an inference with another tensor."""

    match: Match


@dataclass(frozen=True, slots=True)
class Scored(Event):
    """The script has given two arrays of one number for each sample to a metric outside torch, in either order."""

    first: torch.Tensor
    second: torch.Tensor
    are_classes: bool


@dataclass(frozen=True, slots=True)
class SamplesEvaluated(Event):
    info: SplitInfo
    batch: SampleBatch


@dataclass(frozen=True, slots=True)
class EvaluationsEnding(Event):
    """This comes just before the training ends, so that the last evaluation's samples are in time for that."""


@dataclass(frozen=True, slots=True)
class SchedulerStepped(Event):
    scheduler: Any
    metric: Any  # What a plateau scheduler was given.


@dataclass(frozen=True, slots=True)
class WeightsSaved(Event):
    """The script has written a file, which may hold anything."""

    step: int | None
    tensors: Mapping[str, torch.Tensor]
    source: str | None
    file: str | None


@dataclass(frozen=True, slots=True)
class LossEvaluated(Event):
    """A loss module has run without gradients."""

    step: int
    loss: torch.Tensor


@dataclass(frozen=True, slots=True)
class EvaluationReported(Event):
    """The user or a framework has passed an evaluation's results."""

    step: int
    mode: str
    passed: Mapping[str, torch.Tensor]


@dataclass(frozen=True, slots=True)
class BackwardStarted(Event):
    now: TrainingState
    losses: Sequence[torch.Tensor]
    nodes: Sequence[Node]  # These are the autograd nodes nearest the losses, up to the models' outputs.
    sources: Mapping[int, str | None]  # This maps a node's sequence number to its source line.
    terms: Sequence[LossTerm]  # These are known only for a loss that the script adds up.
    optimizers: Sequence[KnownOptimizer]  # In the order in which they were made.


@dataclass(frozen=True, slots=True)
class BackwardEnded(Event):
    now: TrainingState
    may_be_last: bool  # Whether the phase has as many backward passes as the one before had.


@dataclass(frozen=True, slots=True)
class GradientsDiscarded(Event):
    """The gradients were zeroed without an optimizer step."""


@dataclass(frozen=True, slots=True)
class Updating(Event):
    """An optimizer is about to change the weights."""

    now: TrainingState
    optimizer: Optimizer
    gradients: Gradients
    is_in_backward: bool


@dataclass(frozen=True, slots=True)
class Updated(Event):
    """An optimizer has taken its turn in a step."""

    step: int
    optimizer: Optimizer
    index: int  # Optimizers are counted from 0, in the order of their first updates.
    is_due: bool


@dataclass(frozen=True, slots=True)
class PhaseEnded(Event):
    """A phase is over, and the weights are still those that its passes ran with."""

    step: Step
    phase: Phase
    optimizer: KnownOptimizer | None  # Set only where there are several.


@dataclass(frozen=True, slots=True)
class StepEnded(Event):
    step: int
    has_several_optimizers: bool


@dataclass(frozen=True, slots=True)
class AuditStarted(Event):
    """A backward pass has begun in an audited step, one whose parameters and optimizers are measured."""

    optimizers: Sequence[KnownOptimizer]


@dataclass(frozen=True, slots=True)
class AuditEnded(Event):
    """The audited step's update is over, whether an optimizer or the user's own code made it."""

    step: int
    optimizers: Sequence[KnownOptimizer]


@dataclass(frozen=True, slots=True)
class FaultSuspected(Event):
    """The loss or the gradients look faulty. This comes right after backward, before clipping can hide it."""

    phase: Phase


@dataclass(frozen=True, slots=True)
class FaultFound(Event):
    ended: PhaseEnded
    fault: Fault
    is_late: bool  # An accelerator's numbers arrive after the update.
    gradient_norm: float | None


@dataclass(frozen=True, slots=True)
class Saving(Event):
    """Each observer adds its tensors of a phase."""

    save: PendingSave
    ended: PhaseEnded
    fault_event: FaultFound | None


@dataclass(frozen=True, slots=True)
class SavingLastStep(Event):
    """The last step is saved after its update, so only tensors that still exist can be added."""

    save: PendingSave


@dataclass(frozen=True, slots=True)
class Saved(Event):
    step: int


@dataclass(frozen=True, slots=True)
class WeightsLeaving(Event):
    """The trained weights are about to be overwritten or freed, or the training is ending."""

    step: int


@dataclass(frozen=True, slots=True)
class WeightsLoaded(Event):
    key_count: int
    missing: Sequence[str]
    unexpected: Sequence[str]
    source: str | None


@dataclass(frozen=True, slots=True)
class TrainingEnding(Event):
    step: int | None
    has_weights: bool
