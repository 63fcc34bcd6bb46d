"""Notes the weights' fingerprints when they are loaded, first trained, saved and evaluated."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import count

from msgspec.structs import replace
from torch import nn

from tensorlib.core.facts import Facts, Resize, WeightsEvent
from tensorlib.recorder import events
from tensorlib.recorder.network.known_optimizers import KnownOptimizer
from tensorlib.recorder.network.models import ids_of
from tensorlib.recorder.observers.observer import Context, Observer
from tensorlib.recorder.observers.repeated_use import is_worth_following
from tensorlib.recorder.samples.scores import checkpoint_of_configuration

_MOST_BEFORE_TRAINING = 32
_numbers = count()


class WeightHistory(Observer):
    activity = "Fingerprinting the weights"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen: set[int] = set()  # The ids of the models' roots.
        self._trained: set[int] = set()
        self._evaluated: dict[int, tuple[int, int | None]] = {}  # Its rounds, and the last one's step.
        self._loads = -1

    def _roots(self) -> list[nn.Module]:
        models = (model for model in self.models.all if not model.is_sharded)
        # A merge of its adapters leaves a trained model without a trainable parameter.
        trained = (model for model in models if model.is_trainable or model.root_id in self._trained)
        return [root for model in trained if (root := model.root) is not None]

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        ledger, passes = self.context.ledger, event.now.phase.last_passes
        if ledger.load_count == self._loads and all(model.root_id in self._seen for model in self.models.all):
            return
        for root in self._roots():
            if id(root) not in self._seen or ledger.has_loads_for(root):
                source = passes[0].source if passes else None
                *loads, start = ledger.used("trained", root, source, event.now.last_step)
                start = replace(start, has_optimizer_state=_has_state(event.optimizers, root))
                # A recorder that the script makes itself has missed the loads before it.
                if self.context.finds_evaluation_loss and not loads:
                    start = replace(start, configured_from=checkpoint_of_configuration(root))
                self._note([*loads, start], None, is_trained_model=True)
                if resize := ledger.resize_of(root):
                    self.report(partial(Facts, resize=_with_trained_parts(resize, root)))
        self._loads, self._seen = ledger.load_count, {model.root_id for model in self.models.all}
        self._trained = {model.root_id for model in self.models.all if model.is_trainable}

    def on_inferred(self, event: events.Inferred) -> None:
        if not event.has_gradients:
            self._evaluating(event)

    def on_generated(self, event: events.Generated) -> None:
        self._evaluating(event)

    def _evaluating(self, event: events.Inferred | events.Generated) -> None:
        key, step = id(event.root), event.step
        rounds, last = self._evaluated.get(key, (0, None))
        has_loads = self.context.ledger.has_loads_for(event.root)
        if (rounds and step == last and not has_loads) or self.models.are_sharded:
            return
        if len(self._evaluated) > 256:
            self._evaluated.clear()
        self._evaluated[key] = rounds + 1, step
        if has_loads or is_worth_following(rounds, (step or 0) - (last or 0)):
            used = self.context.ledger.used("evaluated", event.root, event.source, step)
            self._note(used, step, event.is_trained_model)

    def on_weights_saved(self, event: events.WeightsSaved) -> None:
        noted = self.context.ledger.saved(self._roots(), event.tensors, event.source, event.step)
        self._note(
            [*noted[:-1], *(replace(save, file=event.file) for save in noted[-1:])], event.step, is_trained_model=True
        )

    def on_training_ending(self, event: events.TrainingEnding) -> None:
        for root in self._roots() if event.step is not None and event.has_weights else ():
            self._note([load.event for load in self.context.ledger.take_loads(root)], event.step, is_trained_model=True)

    def _note(self, noted: Sequence[WeightsEvent], step: int | None, is_trained_model: bool) -> None:
        """Without a step, the events belong before the one that is under way."""
        numbered = {
            str(next(_numbers)): replace(event, is_trained_model=is_trained_model, is_before_step=step is None)
            for event in noted
            if event.groups
        }
        if numbered and step is not None:
            self.writer.log(step, "eval", facts=Facts(weights=numbered))
        elif numbered and len(self.reports) < _MOST_BEFORE_TRAINING:
            self.report(lambda: Facts(weights=numbered))


def _has_state(optimizers: Sequence[KnownOptimizer], root: nn.Module) -> bool:
    ids = ids_of(root.parameters())
    latest = next((known.optimizer for known in reversed(optimizers) if not ids.isdisjoint(known.groups)), None)
    # Adagrad and L-BFGS fill their state before the first update, with a count of 0.
    states = list(latest.state.values())[:1] if latest else []
    return any(
        isinstance(state, dict) and bool(state) and bool(state.get("step", state.get("n_iter", 1))) for state in states
    )


def _with_trained_parts(resize: Resize, root: nn.Module) -> Resize:
    """Tell whether anything trainable has a row for each token, at the model's input and at its output."""
    modules = dict(root.named_modules())
    embeddings = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Embedding) and module.num_embeddings == resize.new_rows
    ]
    trained = [
        (name, parameter)
        for name, parameter in root.named_parameters(remove_duplicate=False)
        if parameter.requires_grad and (resize.new_rows in parameter.shape or "trainable_tokens" in name)
    ]
    layers = [
        re.sub(r"\.(base_layer|original_module|modules_to_save|token_adapter).*", "", name) for name in embeddings
    ]
    are_inputs = [name.startswith(tuple(layers)) for name, _ in trained]
    return replace(resize, input_is_trained=any(are_inputs), output_is_trained=not all(are_inputs))
