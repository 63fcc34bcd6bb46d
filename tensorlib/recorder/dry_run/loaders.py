"""Follows a script's data loaders, and can make those of its training repeat one batch."""

import sys
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tensorlib.recorder.dry_run.script_state import cloned, running_frames, script_variables
from tensorlib.recorder.network.forward import Inputs
from tensorlib.recorder.pytorch.patches import Function, Patches
from tensorlib.recorder.pytorch.source_lines import calling_line
from tensorlib.recorder.pytorch.tensors import is_finite, is_plain, tensors_in

Loader = DataLoader[Any]

_KEPT_BATCHES = 3  # A framework may draw a batch or two ahead.


@dataclass(eq=False)
class Feed:
    """The loaders of one set of samples. A script may make a new one for each epoch."""

    loader: Loader
    source: str | None
    name: str = ""
    turns: int = 0  # How many backward passes have had a batch drawn from it since the one before.
    batches: deque[Any] = field(default_factory=lambda: deque(maxlen=_KEPT_BATCHES))
    has_had_non_finite: bool = False
    repeated: Any = None


class Loaders:
    def __init__(self) -> None:
        self._sources: weakref.WeakKeyDictionary[Loader, str | None] = weakref.WeakKeyDictionary()
        self._iterators: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()
        self._feeds: dict[object, Feed] = {}
        self._drawn: dict[Feed, None] = {}
        self._latest: Feed | None = None
        self.is_following, self.steps = True, 0

    def install(self, patches: Patches) -> None:
        def made(initialise: Function) -> Function:
            def noted(loader: Loader, *args: Any, **kwargs: Any) -> None:
                initialise(loader, *args, **kwargs)
                self._sources[loader] = calling_line()

            return noted

        def iterated(initialise: Function) -> Function:
            def noted(iterator: Any, loader: Loader) -> None:
                initialise(iterator, loader)
                if loader in self._sources:
                    self._iterators[iterator] = feed = self._feed_of(loader)
                    feed.loader = loader

            return noted

        def drawn(draw: Function) -> Function:
            def noted(iterator: Any) -> Any:
                feed = self._iterators.get(iterator)
                if feed and feed.repeated is not None:
                    return cloned(feed.repeated)
                batch = draw(iterator)
                if feed and self.is_following:
                    feed.batches.append(cloned(batch))  # The loop may change it in place.
                    feed.has_had_non_finite |= non_finite_among(dict(tensors_in(batch))) is not None
                    self._drawn[feed], self._latest = None, feed
                return batch

            return noted

        patches.wrap(DataLoader, "__init__", made)
        patches.wrap(_BaseDataLoaderIter, "__init__", iterated)
        patches.wrap(_BaseDataLoaderIter, "__next__", drawn)

    def _feed_of(self, loader: Loader) -> Feed:
        # Samplers of given indices split one data set.
        key = id(loader.dataset), id(getattr(loader.sampler, "indices", None))
        return self._feeds.setdefault(key, Feed(loader, self._sources[loader]))

    def backward_started(self) -> None:
        for feed in self._drawn:
            feed.turns += 1
        self._drawn = {}

    @property
    def of_training(self) -> list[Feed]:
        """Return the feeds that are drawn from at most steps, or else the one that the first step was to use."""
        feeds = sorted(self._feeds.values(), key=lambda feed: -feed.turns)
        usual = [feed for feed in feeds if feed.turns > self.steps / 2]
        return usual or (self._made_for_each_epoch()[-1:] if self.steps else feeds[-1:])

    def _made_for_each_epoch(self) -> list[Feed]:
        """Return training's feeds, oldest first, where one line makes its data set anew for each epoch."""
        trained = [feed for feed in self._feeds.values() if feed.turns > 1]
        source = trained[-1].source if trained else None
        return [
            feed for feed in self._feeds.values() if feed.source == source and (feed.turns > 1 or feed is self._latest)
        ]

    def others(self) -> list[Feed]:
        """Return the feeds of the other loaders that exist, named as in the script."""
        names = {id(value): name for name, value in reversed(list(script_variables()))}
        for loader in _evaluation_loaders_of_frameworks():
            names.setdefault(id(loader), "validation")
            self._feed_of(loader).name = "validation"
        feeds = {self._feed_of(loader): loader for loader in list(self._sources)}
        for loader in list(self._sources):
            feed = self._feed_of(loader)
            feed.name = names.get(id(loader)) or feed.name or names.get(id(loader.dataset), "")
        trained = {*self.of_training, *self._made_for_each_epoch()}
        return [feed for feed in feeds if feed not in trained]

    def repeat_last_batches(self) -> None:
        for feed in self.of_training:
            feed.repeated = feed.batches[0] if feed.batches else None


def non_finite_among(batch: Inputs) -> str | None:
    """Return the key of the first tensor with a NaN or an infinity, which in a mask would be by design."""
    keys = (
        key for key, tensor in batch.items() if is_plain(tensor) and tensor.is_floating_point() and "mask" not in key
    )
    return next((key for key in keys if not is_finite(batch[key])), None)


def framework_trainer() -> Any:
    """Return the Trainer, Hugging Face's or Lightning's, whose loop is running."""
    libraries = ("transformers.trainer", "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
    kinds = tuple(module.Trainer for name in libraries if (module := sys.modules.get(name)))
    owners = (frame.f_locals.get("self") for frame, _ in running_frames() if "self" in frame.f_code.co_varnames[:1])
    return next((owner for owner in owners if isinstance(owner, kinds)), None)


def _evaluation_loaders_of_frameworks() -> list[Loader]:
    trainer = framework_trainer()
    if getattr(trainer, "eval_dataset", None) is not None and not isinstance(trainer.eval_dataset, dict):
        loader = trainer.get_eval_dataloader()  # It would be made only at the first evaluation.
        return [getattr(loader, "base_dataloader", loader)]
    loaders = getattr(trainer, "val_dataloaders", None)
    return [
        loader for loader in (loaders if isinstance(loaders, list) else [loaders]) if isinstance(loader, DataLoader)
    ]
