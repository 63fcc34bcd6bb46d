"""Compares how the trained model's layers are set up with those of a model that is built later."""

import re
from itertools import islice
from typing import NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tensorlib.core.facts import Facts, SettingDifference
from tensorlib.recorder import events
from tensorlib.recorder.network.models import clean_path, unwrapped_module
from tensorlib.recorder.observers.observer import Context, Observer

_MOST_LAYERS, _MOST_COPIES, _MOST_DIFFERENCES = 4096, 16, 4
_SAME_LAYERS = 0.8
_LIBRARIES = ("torch.", "transformers.", "peft.")
_ONLY_IN_TRAINING = re.compile(r"^_|^p$|training|drop|inplace|checkpoint|cache|momentum|^max_|^is_loaded")


class _Layer(NamedTuple):
    settings: dict[str, str]
    is_from_a_library: bool


class LayerSettings(Observer):
    activity = "Comparing a later model with the trained one"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trained: list[dict[str, _Layer]] | None = None  # The script may free its model before it makes another.
        self._compared, self._copies = WeakIdKeyDictionary(), 0

    def on_backward_started(self, event: events.BackwardStarted) -> None:
        if self._trained is None:
            roots = (model.root for model in self.models.all if model.is_trainable)
            self._trained = [_layers_of(root) for root in roots if root is not None]

    def on_inferred(self, event: events.Inferred) -> None:
        self._compare(event)

    def on_generated(self, event: events.Generated) -> None:
        self._compare(event)

    def _compare(self, event: events.Inferred | events.Generated) -> None:
        if event.is_trained_model or event.step is None or event.root in self._compared or self._copies > _MOST_COPIES:
            return
        self._compared[event.root], self._copies = True, self._copies + 1
        theirs, source = _layers_of(event.root), event.source
        for ours in self._trained or ():
            if len(shared := [path for path in ours if path in theirs]) > _SAME_LAYERS * max(len(ours), len(theirs)):
                differences = (
                    SettingDifference(path, name, value, used, ours[path].is_from_a_library, source)
                    for path in shared
                    for name, value in ours[path].settings.items()
                    if (used := theirs[path].settings.get(name, value)) != value
                )
                if found := list(islice(differences, _MOST_DIFFERENCES)):
                    self.writer.log(event.step, "eval", facts=Facts(differences=found))
                return


def _layers_of(root: nn.Module) -> dict[str, _Layer]:
    modules = islice(unwrapped_module(root).named_modules(), _MOST_LAYERS)
    return {
        clean_path(path): _Layer(_settings_of(module), type(module).__module__.startswith(_LIBRARIES))
        for path, module in modules
    }


def _settings_of(module: nn.Module) -> dict[str, str]:
    """Return the numbers and switches, which a state dict doesn't hold. A text may be a name or a path."""
    settings = {}
    for name, value in vars(module).items():
        # PEFT keeps each setting by its adapter's name.
        value = next(iter(value.values())) if type(value) is dict and len(value) == 1 else value
        is_plain = all(type(part) in (bool, int, float) for part in (value if type(value) is tuple else [value]))
        if is_plain and not _ONLY_IN_TRAINING.search(name):
            settings[name] = f"{value:g}" if type(value) in (int, float) else str(value)
    # A layer with weights may be quantised or fused on purpose, and dropout may be taken out.
    is_a_function = not (module._modules or module._parameters or module._buffers)
    if is_a_function and not re.search("Drop|Identity", type(module).__name__):
        settings["class"] = type(module).__name__
    return settings
