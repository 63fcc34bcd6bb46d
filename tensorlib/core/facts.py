"""What a recorder measures about a training, besides its curves and tensors.

The recorder writes these records and the rules read them. A log with a key that isn't declared here counts as damaged,
so that a misspelt fact can't pass for an absent one. A `source` is a line of the user's code, such as train.py:34.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

import msgspec

LossKind = Literal["classes", "shares", "binary", "squares", "distances"]  # What a loss does with its targets.
Direction = Literal["forward", "backward"]


class Fact(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The base of every record."""


class Fault(StrEnum):
    """Why a step is saved out of turn."""

    NON_FINITE_LOSS = "non-finite loss"
    NON_FINITE_GRADIENT = "non-finite gradient"
    LOSS_SPIKE = "loss spike"


# Parameters and optimizers.


class ParameterStats(Fact, frozen=True):
    """A trainable parameter. Sizes are roots of mean squares, over about a thousand of its values."""

    size: float
    first_size: float
    moved: float  # Its distance from where it was first seen.
    count: int = 0
    held_by: tuple[int, int] | None = None  # The index of its optimizer, and of its group in that.
    gradient: float | None = None
    update: float | None = None
    uphill: float | None = None  # The cosine between its update and its gradient.
    stuck: float | None = None  # The share of its values that have had gradients and have never changed.
    dtype: str = "float32"
    is_matrix: bool = False
    is_in_eval_mode: bool = msgspec.field(default=False, name="is_evaluating")


class ParameterGroup(Fact, frozen=True):
    lr: float | None = None
    eps: float | list[float | None] | None = None
    weight_decay: float | None = None
    decoupled_weight_decay: bool | None = None
    momentum: float | None = None
    betas: list[float | None] | None = None
    maximize: bool | None = None


class OptimizerStats(Fact, frozen=True):
    """The norms and the source are those of its update, if it made one in this step."""

    kind: str = msgspec.field(name="class")
    groups: list[ParameterGroup] = []
    norm: float | None = None  # Of its parameters' gradients, right after backward.
    norm_at_update: float | None = None
    loss_scale: float | None = None
    source: str | None = None


class Counts(Fact, frozen=True):
    """How often each thing has happened so far."""

    steps: int = 0
    backwards: int = 0
    updates: int = 0
    # How often a backward pass was followed by another optimizer than the one before was.
    optimizer_switches: int = msgspec.field(default=0, name="turns")
    first_updates: int = 0  # The updates that were an optimizer's first.


class FailedLoad(Fact, frozen=True):
    """A state dict whose keys didn't match, loaded with strict=False."""

    given: int
    missing: int
    unexpected: int
    missing_key: str
    unexpected_key: str
    source: str | None = None


# The loss.


class LossOperation(Fact, frozen=True):
    """One operation on a path from the loss back to a layer."""

    operation: str
    shape: list[int]
    dim: int | None = None
    source: str | None = None
    sign: int = 0  # 1 if it rises with the next operation of the path, -1 if it falls, and 0 if that varies.
    has_one_grad_input: bool = msgspec.field(default=False, name="is_alone")
    operand: int = 0  # The place among its arguments of the one that the path goes on through.


LossPath = list[LossOperation]


class Operand(Fact, frozen=True):
    dtype: str
    shape: list[int]
    min: float | None = None
    max: float | None = None


class Culprit(Fact, frozen=True):
    """The operation that made the first NaN or infinity."""

    operation: str
    direction: Direction
    module: str | None  # None outside all modules, and empty in the model's own forward.
    source: str | None
    operands: list[Operand]
    remark: str = ""


# Batches.


class InputStats(Fact, frozen=True):
    """The statistics are NaN unless every value that was looked at is finite."""

    name: str
    shape: list[int]
    is_float: bool
    module: str | None = None  # The one that was given it.
    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    between_samples: float = math.nan  # The typical deviation of one feature over the samples.

    @property
    def is_measured(self) -> bool:
        return not math.isnan(self.mean)


class TargetStats(Fact, frozen=True):
    kind: LossKind
    count: int
    ignored: int
    classes: int
    loss: float  # The mean over the targets, whatever the whole loss makes of it.
    name: str = "target"
    min: float = math.inf
    max: float = -math.inf
    chance: float | None = None  # The mean loss of the best guess that ignores the input.


class Alignment(Fact, frozen=True):
    """The targets repeat an input along an axis. `shift` is 1 if each is the next input, and 0 if it is the same."""

    input: str
    shift: int
    axis: int
    first_scored: int


class ClosestFeature(Fact, frozen=True):
    """The feature of an input that correlates best with the target."""

    input: str
    feature: int
    correlation: float


class Repetition(Fact, frozen=True):
    """The input is that of the audit before."""

    part_of: float  # How many times larger the tensor is that it is a view of.
    loader_batches: int | None  # The fewest batches of any data loader with its batch size.


class Transcripts(Fact, frozen=True):
    """The targets of a CTC loss."""

    count: int
    blank: int
    with_blank: int  # How many have the blank's index among their labels.
    too_long: int  # How many have more labels than their inputs have frames.


class Batch(Fact, frozen=True):
    input: InputStats | None = None
    source: str | None = None
    terms: int = 0  # How many terms of the loss compare an output with targets.
    target: TargetStats | None = None
    alignment: Alignment | None = None
    leak: ClosestFeature | None = None
    repeated: Repetition | None = None
    numbers: InputStats | None = None  # The first floating-point input, where the main one holds ids.
    transcripts: Transcripts | None = None
    ignored_class: int | None = None  # The `ignore_index` of a loss over a few classes, if it is one of the labels.
    decoder_starts: Sequence[int] = ()  # The first tokens of the rows that the script makes for a decoder.
    classes_per_sample: float | None = None  # Where a softmax is compared with rows of zeros and ones.


class LabelStats(Fact, frozen=True):
    """A batch in which each sample has one label."""

    count: int
    mean: float
    std: float


# What forward passes do.


class Dropout(Fact, frozen=True):
    layer: str
    source: str | None
    p: float
    is_on: bool = True


class ActivationCall(Fact, frozen=True):
    layer: str
    source: str | None
    is_module: bool


class LayerCall(Fact, frozen=True):
    layer: str
    source: str | None
    function: str


class Moments(Fact, frozen=True):
    mean: float
    std: float


class StrayLayer(Fact, frozen=True):
    """A trainable layer that a model calls, and that is neither one of its modules nor in any optimizer."""

    kind: str
    source: str | None


class Operations(Fact, frozen=True):
    """What one module does in a training pass."""

    dropouts: list[Dropout]
    last_calls: dict[str, ActivationCall]  # By function: softmax, log_softmax, sigmoid and relu.
    first_layer_input: Moments | None = None
    strays: Sequence[StrayLayer] = ()
    linear_stack: Sequence[LayerCall] = ()  # Its layers, if nothing but linear functions lies between them.
    input: InputStats | None = None
    output_function: str | None = None  # The sigmoid or tanh that its output comes from.
    output_shape: Sequence[int] = ()
    dropped: Sequence[LayerCall] = ()  # The user's calls whose results go nowhere.


class BatchNormGap(Fact, frozen=True):
    """How far a batch norm's running statistics are from the batch's, in the typical channel."""

    layer: str
    source: str | None
    mean_gap: float  # In standard deviations.
    spread_ratio: float
    momentum: float | None
    training: bool | None


class SampleMixing(Fact, frozen=True):
    """How many of the other samples an output depends on, if this axis of the input is the batch."""

    axis: int | None  # None where the recorder has already chosen the axis.
    affected: int
    others: int


class Lookahead(Fact, frozen=True):
    """How much the output at a position depends on later inputs, if this axis of the input is the sequence."""

    axis: int | None  # None where the recorder has already chosen the axis.
    position: int
    share: float  # Beside its largest dependence on any position.
    input: str | None = None
    reads_itself: bool = True  # Whether it depends on the input at its own position.


class MixingSuspect(Fact, frozen=True):
    layer: str
    source: str | None
    what: str


class Reading(Fact, frozen=True):
    """How much the one output for a sequence depends on each of its positions."""

    positions: int
    length: int  # Without padding.
    read: int  # At how many positions of that length there is any gradient.
    spans: list[tuple[int, int]]  # The first and the last of those positions, for the first few runs of them.
    padding_share: float
    has_mask: bool
    shares: list[float]  # Of the gradient, over equal runs of positions.

    @property
    def is_partial(self) -> bool:
        """Return whether most is unread in one piece or two. Max pooling reads a few positions here and there."""
        return self.read <= self.length / 2 and len(self.spans) <= 2


class PositionTable(Fact, frozen=True):
    """The first rows of a table, added along one axis of the activations and repeated along the other."""

    rows: int
    repeats: int
    source: str | None


class Dependence(Fact, frozen=True):
    """Which parts of a module's input its outputs depend on."""

    source: str | None = None
    mixing: Sequence[SampleMixing] = ()
    lookaheads: Sequence[Lookahead] = ()
    suspect: MixingSuspect | None = None
    obstacle: str = ""  # Why it couldn't be measured, or could be for only a part of the module.
    reading: Reading | None = None
    position_table: PositionTable | None = None
    is_experiment: bool = False  # Whether inputs were changed to find out, rather than a gradient taken.


class DetachedParameters(Fact, frozen=True):
    """A module's output depends on these trainable parameters, and no gradient reaches them."""

    parameters: list[str]
    source: str | None
    has_gradients: bool  # Whether the module was called with gradients on.
    obstacle: str = ""  # Why it isn't known whether the output depends on them.


class ModeLayer(Fact, frozen=True):
    """A layer that behaves differently in eval mode."""

    layer: str
    block: str  # Its parent.
    is_norm: bool


class TrainedInEvalMode(Fact, frozen=True):
    calls: list[str]
    layers: list[ModeLayer]
    source: str | None


class EvaluationPass(Fact, frozen=True):
    source: str | None
    is_training: bool
    active: list[ModeLayer]  # Its layers that are in training mode.
    input: InputStats | None = None


class EvaluationRounds(Fact, frozen=True):
    """A round is all of a module's evaluation passes between two steps."""

    in_training_mode: int = 0
    in_eval_mode: int = 0


class PrintedAccuracy(Fact, frozen=True):
    value: float  # A share, or a percentage.
    is_named_held_out: bool

    def distance_to(self, accuracy: float) -> float:
        return min(abs(self.value - accuracy), abs(self.value / 100 - accuracy))


class Evaluation(Fact, frozen=True):
    """One model's passes without gradients over one data set, between two steps."""

    source: str | None
    passes: int
    samples: int
    model: Literal["trained", "copy", "other"] = "trained"  # A copy has parameters of the trained model's shapes.
    targets: int = 0  # How many targets its loss and its accuracy are over.
    loss: float | None = None
    accuracy: float | None = None
    is_generation: bool = False
    is_before_training: bool = False
    is_in_training_mode: bool = False  # Whether a copy runs with its dropout or batch norm still in that mode.
    likeliest_accuracy: float | None = None  # Of the best scores against the loader's labels, if the script's differs.
    broadcast: list[list[int]] | None = None  # The shapes of a prediction and a target that didn't meet one to one.
    printed: Sequence[PrintedAccuracy] = ()  # After it, and before the next pass.
    pairs: Sequence[tuple[int, int, int]] = ()  # Of tags or pixels, the commonest (label, prediction, count).
    is_read_as_text: bool = False  # Whether the script then decoded as many rows, or listed its predicted tokens.
    is_unrolled: bool = False  # Whether the script calls a recurrent cell, whose input is only one time step.


# The weights' history, the schedule and the code.

WeightsUse = Literal["loaded", "trained", "saved", "evaluated"]


class FirstUse(Fact, frozen=True):
    """The use at which some values were first seen."""

    use: WeightsUse
    step: int | None  # None before the first step.
    source: str | None


class TensorGroup(Fact, frozen=True):
    """Parameters or buffers with one history."""

    count: int
    values: int
    names: list[str]  # The first few.
    origin: FirstUse | None = None  # None if their values are new.
    is_trained: bool = False  # Whether the trained model has a trainable parameter of that name.
    is_buffer: bool = False
    is_constant: bool = False  # As a bias or a running mean is before any training.


class WeightsEvent(Fact, frozen=True):
    """A model's parameters and buffers at one use, told by a fingerprint of each."""

    use: WeightsUse
    source: str | None
    model: str  # Its class.
    digest: str  # It is the same for the same values, in any process.
    groups: list[TensorGroup]
    is_trained_model: bool = False
    file: str | None = None
    # At a save, the trained parameters that the file lacks. At a load, the model's that got no values though the
    # checkpoint had unused ones of their size. At the first use after a load, those that have been replaced since.
    left_out: TensorGroup | None = None
    shares_memory: bool = False  # Whether a loaded state dict was the model's own tensors.
    is_before_step: bool = False  # Whether it came before its step's update, rather than after.
    has_optimizer_state: bool = False  # At the start of training, whether its optimizer already had any.
    configured_from: str | None = None  # Then too, the checkpoint that its configuration was read from.


class CopyProgress(Fact, frozen=True):
    """A model of the trained one's form is used, and has come this share of its way from the first weights."""

    share: float
    source: str | None


class SettingDifference(Fact, frozen=True):
    """A layer's setting in the trained model, and in a model with the same layers that is used at the source."""

    layer: str
    setting: str
    trained: str
    used: str
    is_from_a_library: bool
    source: str | None


class Schedule(Fact, frozen=True):
    """A learning rate scheduler. Lengths are in calls of its `step`."""

    kind: str
    source: str | None
    calls: int
    updates: int  # How often its optimizer has stepped over the same time.
    first_position: int  # Its `last_epoch` before the first of those calls.
    length: int | None = None  # The calls after which its plan ends.
    warm_up: int | None = None
    period: int | None = None  # The calls between its decays or restarts.
    mode: str | None = None  # Whether a plateau's metric is to reach a "min" or a "max".
    first_metric: float | None = None
    last_metric: float | None = None


class TermOfLoss(Fact, frozen=True):
    curve: str
    source: str | None
    has_gradient: bool


class Resize(Fact, frozen=True):
    """A call of `resize_token_embeddings`."""

    old_rows: int
    new_rows: int
    source: str | None
    input_is_trained: bool = False
    output_is_trained: bool = False


class Discard(Fact, frozen=True):
    """In one step, earlier batches went through the model and had no part in the update."""

    batches: int
    source: str | None
    had_backward: bool = True  # Then their gradients were cleared.


class Excerpt(Fact, frozen=True):
    """The lines of the user's code around a source."""

    first_line: int
    lines: list[str]


# What `tensorloupe test` finds out. A change is a root mean square, as a share of the output's own.


class BadSamples(Fact, frozen=True):
    count: int
    indices: list[int]  # The lowest few, where they are known.
    detail: str  # What is wrong with the first that was met.
    source: str | None = None


class Scan(Fact, frozen=True):
    """One pass through a data loader."""

    split: str
    source: str | None
    samples: int
    total: int | None
    is_whole: bool
    unloadable: BadSamples | None = None
    non_finite: BadSamples | None = None
    out_of_range: BadSamples | None = None
    is_fed_non_finite: bool = False  # Whether those values go to the model or the loss as they are.
    was_trained_on_non_finite: bool = False  # Whether such values were among the batches of the real steps.
    is_training: bool = False


class Repeat(Fact, frozen=True):
    """Two passes of one input in eval mode."""

    change: float
    keeps_state: bool  # Whether they differ even with the same random numbers.
    dropout: Dropout | None = None


class PaddingEffect(Fact, frozen=True):
    """One row by itself, with its padding and without."""

    change: float  # This one is a share of how much the batch's outputs differ from each other.
    length: int
    padded_length: int
    is_told: bool  # Whether the model is given a mask or the lengths.
    is_on_the_left: bool


class InputEffect(Fact, frozen=True):
    name: str
    change: float  # Of the prediction, when each sample has another's value of this input.
    is_read: bool  # Whether any output changes at all.


class RoundTrip(Fact, frozen=True):
    change: float
    lost: list[str]  # The first few tensors that the model uses, and that its state dict doesn't restore.
    source: str | None
    is_saved_so: bool  # Whether the script speaks of state dicts, or uses a framework that does.


class Experiments(Fact, frozen=True):
    source: str | None
    repeat: Repeat
    padding: PaddingEffect | None = None
    inputs: Sequence[InputEffect] = ()
    round_trip: RoundTrip | None = None
    lone_sample_failure: str = ""  # Where an epoch ends with a batch of one, the error that the model raises on that.


class BatchFit(Fact, frozen=True):
    losses: list[float]
    rate_factor: float  # The most by which the script's learning rate was multiplied.


class Forecast(Fact, frozen=True):
    """A schedule that was run ahead. Its calls and updates are those of the whole training."""

    schedule: Schedule
    steps: list[int]
    rates: list[float]
    peak: float  # Of the whole training.
    initial: float  # The rate that the optimizer was made with.
    is_of_the_script: bool  # Otherwise the length is the scheduler's own.
    failure: str = ""  # What the scheduler raised at the last of the steps.


class Untested(Fact, frozen=True):
    stage: str
    what: str
    reason: str


class DryRun(Fact, frozen=True):
    steps: int
    is_cut_short: bool = False  # Otherwise the script has run to its end.
    scans: Sequence[Scan] = ()
    scan_budget: float = 0  # In seconds.
    experiments: dict[str, Experiments] = {}  # By the name of the module.
    fit: BatchFit | None = None
    forecast: Forecast | None = None
    untested: Sequence[Untested] = ()


class Facts(Fact, frozen=True):
    """All that is known of one step. Mappings are by the name of a parameter, a tensor or the module called."""

    counts: Counts | None = None
    parameters: dict[str, ParameterStats] | None = None
    weight_checksum: float | None = None  # Replicas have the same.
    optimizers: list[OptimizerStats] | None = None
    uncleared_gradient_norm: float | None = None
    loss_paths: list[LossPath] | None = None
    reverses_gradients: bool | None = None
    length_limits: dict[int, str] | None = None  # The script's lines that give a greatest length, by that length.
    batch: Batch | None = None
    input_fingerprint: float | None = None
    epoch_samples: int | None = None  # How many the loader gives in an epoch, at the first step after a load.
    labels: LabelStats | None = None
    operations: dict[str, Operations] | None = None
    batch_norms: dict[str, list[BatchNormGap]] | None = None
    dependence: dict[str, Dependence] | None = None
    detached: dict[str, DetachedParameters] | None = None
    in_eval_mode: TrainedInEvalMode | None = None
    evaluations: dict[str, EvaluationPass] | None = None
    unmarked_evaluation: EvaluationPass | None = None  # One with gradients, in training mode.
    evaluation_dropouts: dict[str, list[Dropout]] | None = None  # Those that stay on in eval mode.
    evaluation_rounds: dict[str, EvaluationRounds] | None = None
    evaluated: dict[str, Evaluation] | None = None  # By the name of its split.
    weights: dict[str, WeightsEvent] | None = None  # By numbers that rise with time.
    copy_progress: CopyProgress | None = None
    differences: list[SettingDifference] | None = None
    schedules: list[Schedule] | None = None
    terms: list[TermOfLoss] | None = None
    resize: Resize | None = None
    discard: Discard | None = None
    code: dict[str, Excerpt] | None = None  # By source.
    failed_load: FailedLoad | None = None
    dry_run: DryRun | None = None
    fault: Fault | None = None
    culprit: Culprit | None = None
    largest_logits: dict[str, float] | None = None
    updates: int | None = None  # The first optimizer's own count.
    final_counts: Counts | None = None
    final_parameters: dict[str, ParameterStats] | None = None

    def merged(self, later: Facts) -> Facts:
        """A later fact replaces an earlier one, and mappings gain its keys."""
        added: dict[str, Any] = {}
        for name in self.__struct_fields__:
            if (new := getattr(later, name)) is not None:
                old = getattr(self, name)
                added[name] = old | new if isinstance(old, dict) else new
        return msgspec.structs.replace(self, **added)


NO_FACTS = Facts()


@dataclass(frozen=True)
class LoggedFacts:
    """What one worker's log holds."""

    steps: Mapping[tuple[str, int], Facts] = field(default_factory=dict)  # By mode and step.
    damaged: Sequence[str] = ()  # For each line whose facts can't be read, its step and the cause.
