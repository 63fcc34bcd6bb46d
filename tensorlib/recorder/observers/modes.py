"""Records whether modules run in training or eval mode, and the statistics of evaluation inputs."""

from collections import Counter, defaultdict

from msgspec.structs import replace
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from tensorlib.core.facts import EvaluationPass, EvaluationRounds, Facts, ModeLayer, TrainedInEvalMode
from tensorlib.recorder import events
from tensorlib.recorder.network.forward import ForwardPass, input_stats
from tensorlib.recorder.network.models import clean_path, joined
from tensorlib.recorder.observers.observer import Context, Observer

_MOST_CHANGES, _MOST_PASSES, _MOST_LAYERS = 64, 4, 64


class Modes(Observer):
    activity = "Watching training and eval mode"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._was_training = True
        self._flags: object = None
        self._in_eval_mode: object = None
        self._changes = 0
        self._rounds: dict[str, Counter[bool]] = defaultdict(Counter)  # Each module counts by training flag.
        self._last_round: dict[str, int] = {}
        self._inspected: set[str] = set()

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        if event.now.has_several_optimizers:  # Adversarial models put each other in eval mode on purpose.
            return
        passes = {(forward.model, forward.path): forward for forward in event.now.phase.last_passes[-_MOST_PASSES:]}
        flags = {key: forward.training for key, forward in passes.items()}
        self._was_training = any(flags.values())
        if (flags == self._flags and not event.now.is_audited) or not passes or self._changes >= _MOST_CHANGES:
            return
        layers = {key: layers_in(forward, training=False) for key, forward in passes.items()}
        self._flags, in_eval_mode = flags, ([key for key in flags if not flags[key]], [*filter(None, layers.values())])
        if in_eval_mode == self._in_eval_mode:
            return
        self._in_eval_mode, self._changes = in_eval_mode, self._changes + 1

        def facts() -> Facts:
            calls = [forward.name for forward in passes.values() if not forward.training]
            named = [_named(layer, forward) for key, forward in passes.items() for layer in layers[key]]
            return Facts(in_eval_mode=TrainedInEvalMode(calls, named, [*passes.values()][-1].source))

        self.report(facts)

    def on_forward_started(self, event: events.ForwardStarted) -> None:
        """A round is all of a module's evaluation passes between two steps."""
        forward, step = event.forward, event.now.last_step
        # Not everyone turns gradients off to evaluate.
        if step is None or (forward.has_gradients and (forward.training or not self._was_training)):
            return
        name = forward.name
        if self._last_round.get(name) == step:
            return
        self._last_round[name] = step
        self._rounds[name][forward.training] += 1
        if name not in self._inspected and len(self._inspected) < _MOST_PASSES:
            self._inspected.add(name)
            active = [_named(layer, forward) for layer in layers_in(forward, training=True)]
            stats = input_stats(event.inputs)
            evaluation = EvaluationPass(forward.source, forward.training, active, stats and replace(stats, module=name))
            self.writer.log(step, "eval", facts=Facts(evaluations={name: evaluation}))

    def on_audit_started(self, event: events.AuditStarted) -> None:
        self._inspected = set()

    def on_audit_ended(self, event: events.AuditEnded) -> None:
        self._log_rounds(event.step)

    def on_training_ending(self, event: events.TrainingEnding) -> None:
        if event.step is not None:
            self._log_rounds(event.step)

    def _log_rounds(self, step: int) -> None:
        if rounds := {name: EvaluationRounds(counts[True], counts[False]) for name, counts in self._rounds.items()}:
            self.writer.log(step, "train", facts=Facts(evaluation_rounds=rounds))


def depends_on_its_mode(layer: nn.Module) -> bool:
    drops = (isinstance(layer, _DropoutNd) and layer.p) or (isinstance(layer, nn.RNNBase) and layer.dropout)
    return bool(drops) or (isinstance(layer, _NormBase) and layer.track_running_stats)


def layers_in(forward: ForwardPass, training: bool) -> list[ModeLayer]:
    """List the dropout and norm layers in the given mode, except those whose mode differs from their parent's."""
    layers, module = [], forward.module
    for path, parent in module.named_modules() if module is not None else ():
        block = joined(forward.path, clean_path(path))
        for key, layer in parent.named_children():
            if depends_on_its_mode(layer) and layer.training == parent.training == training:
                layers.append(ModeLayer(joined(block, key), block, isinstance(layer, _NormBase)))
    return layers[:_MOST_LAYERS]


def _named(layer: ModeLayer, forward: ForwardPass) -> ModeLayer:
    return replace(layer, layer=forward.model.full_name(layer.layer), block=forward.model.full_name(layer.block))
