"""What the user may choose about a recording, by whichever way they start it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensorlib.core.errors import TensorlibError
from tensorlib.core.meaning import TASKS
from tensorlib.core.text import Pattern, listing
from tensorlib.recorder.samples import Predict
from tensorlib.recording.writer import Writer

DEFAULT_MAX_BYTES = 10 * 10**9  # For the record command and the callbacks.


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/recording.md describes each."""

    every: int = 100
    include: str | None = None
    exclude: str | None = None
    summary_only: str | None = None
    layer_samples: int = 4
    dataset: Any = None
    samples: int | Sequence[int] = 8
    predict: Predict | None = None
    mean: Sequence[float] | float | None = None
    std: Sequence[float] | float | None = None
    classes: Sequence[str] | None = None
    task: str | None = None
    vocabulary: Sequence[str] | None = None
    oov_buckets: int = 0
    optimizer: Any = None
    scaler: Any = None
    tokenizer: Any = None
    config: Any = None
    max_bytes: float | None = DEFAULT_MAX_BYTES

    def __post_init__(self) -> None:
        if self.every < 1 or self.layer_samples < 1:
            raise TensorlibError(
                f"every is {self.every} and layer_samples is {self.layer_samples}. Both must be at least 1."
            )
        if self.task not in (None, *TASKS):
            raise TensorlibError(f"There is no task {self.task!r}. Choose from {listing(TASKS)}.")
        if self.max_bytes is not None and not self.max_bytes > 0:
            raise TensorlibError(f"max_bytes is {self.max_bytes}. Give a number above zero, or None for no bound.")
        for pattern in filter(None, (self.include, self.exclude, self.summary_only)):
            Pattern(pattern)

    def wants(self, name: str) -> bool:
        return name == "loss" or ((not self.include or _finds(self.include, name)) and not _finds(self.exclude, name))

    def summarises(self, name: str) -> bool:
        return _finds(self.summary_only, name)

    def write_settings(self, writer: Writer) -> None:
        given = {"mean": self.mean, "std": self.std, "classes": self.classes}
        settings: dict[str, Any] = {
            key: np.atleast_1d(value).tolist() for key, value in given.items() if value is not None
        }
        settings |= {"task": self.task} if self.task else {}
        with writer.guarded("Reading the configuration"):
            settings |= {} if self.config is None else {"config": _as_mapping(self.config)}
        with writer.guarded("Reading the vocabulary"):
            if (tokens := self._tokens()) is not None:
                settings["vocabulary"] = {"file": "vocab.json", "size": len(tokens), "oov_buckets": self.oov_buckets}
                writer.write_json("vocab.json", tokens)
        writer.write_settings(settings)

    def _tokens(self) -> list[str] | None:
        if self.vocabulary is not None:
            return [str(token) for token in self.vocabulary]
        tokenizer = getattr(self.tokenizer, "tokenizer", self.tokenizer)  # A processor holds its tokenizer.
        if tokenizer is None:
            return None
        by_index = {index: token for token, index in tokenizer.get_vocab().items()}
        return [str(by_index.get(index, f"<unnamed {index}>")) for index in range(max(by_index) + 1)]


@lru_cache(maxsize=65536)
def _finds(pattern: str | None, name: str) -> bool:
    return bool(pattern and Pattern(pattern).finds(name))


def _as_mapping(config: Any) -> dict[str, Any]:
    """Recordings get passed around, so whatever is named like a credential is left out."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    mapping = config if isinstance(config, Mapping) else vars(config)
    return {
        str(key): _as_mapping(value) if isinstance(value, Mapping) else value
        for key, value in mapping.items()
        if not re.search(r"(^|_)(token|secret|password|api_key)$", str(key).lower())
    }
