"""Lists the observers, in the order in which they receive each event."""

from tensorlib.recorder.observers.batches import Batches
from tensorlib.recorder.observers.clearing import GradientClearing
from tensorlib.recorder.observers.code import Code
from tensorlib.recorder.observers.counts import Counter
from tensorlib.recorder.observers.curves import Curves
from tensorlib.recorder.observers.dependence import InputDependence
from tensorlib.recorder.observers.detached import DetachedLayers
from tensorlib.recorder.observers.detections import Detections
from tensorlib.recorder.observers.discards import Discards
from tensorlib.recorder.observers.evaluation_results import EvaluationResults
from tensorlib.recorder.observers.evaluations import Evaluations
from tensorlib.recorder.observers.fixed_samples import FixedSamplePredictions
from tensorlib.recorder.observers.gradient_reversal import GradientReversal
from tensorlib.recorder.observers.graphs import Graphs
from tensorlib.recorder.observers.layer_outputs import LayerOutputs
from tensorlib.recorder.observers.layer_settings import LayerSettings
from tensorlib.recorder.observers.loading import Loading
from tensorlib.recorder.observers.loss_form import LossForm
from tensorlib.recorder.observers.loss_terms import LossTermCurves
from tensorlib.recorder.observers.modes import Modes
from tensorlib.recorder.observers.movement import ParameterMovement
from tensorlib.recorder.observers.non_finite_origins import NonFiniteOrigins
from tensorlib.recorder.observers.observer import Observer
from tensorlib.recorder.observers.operations import PassOperations
from tensorlib.recorder.observers.optimizer_settings import OptimizerSettings
from tensorlib.recorder.observers.passed_values import PassedValues
from tensorlib.recorder.observers.samples import Samples
from tensorlib.recorder.observers.saves import Saves
from tensorlib.recorder.observers.schedules import Schedules
from tensorlib.recorder.observers.weight_history import WeightHistory
from tensorlib.recorder.observers.weights import WeightsAndGradients

OBSERVERS: tuple[type[Observer], ...] = (
    # What is saved.
    *(LayerOutputs, NonFiniteOrigins, WeightsAndGradients, PassedValues, FixedSamplePredictions, Curves, Saves),
    *(EvaluationResults, Evaluations, Detections, Samples, LossTermCurves, Graphs),
    # What the rules need.
    *(Counter, ParameterMovement, OptimizerSettings, GradientClearing, Discards, Loading, WeightHistory, Schedules),
    *(LossForm, Batches, Modes, PassOperations, InputDependence, DetachedLayers, LayerSettings, GradientReversal),
    Code,
)
