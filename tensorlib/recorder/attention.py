"""Sees attention weights, also where a fused kernel never makes them."""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tensorlib.recorder.copies import dense, quietly

MOST_VALUES = 2**22  # For one sample. Beyond that, only the first queries are kept.
_SOFTMAXES = (functional.softmax, torch.softmax, torch.Tensor.softmax)
_FUSED, _MULTI_HEAD = functional.scaled_dot_product_attention, functional.multi_head_attention_forward
_MULTI_HEAD_SIGNATURE = inspect.signature(_MULTI_HEAD)


class _Attended(Exception):
    """Ends a pass whose remainder isn't needed."""


class Attention(NamedTuple):
    weights: torch.Tensor  # Of shape (batch, heads, queries, keys).
    largest_logits: torch.Tensor  # Of each head.
    queries: int  # How many there were in all.


class AttentionWatcher(TorchFunctionMode):
    """Leaves every operation as it is, and works out the weights on the side."""

    def __init__(
        self,
        samples: int | None,
        is_in_attention: Callable[[], bool],
        found: Callable[[Attention], None],
        guarded: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        super().__init__()
        self._samples, self._is_in_attention, self._found, self._guarded = samples, is_in_attention, found, guarded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and (func is _FUSED or func is _MULTI_HEAD or func in _SOFTMAXES):
            _look(self, func, args, kwargs or {}, result)
        return result

    def look(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        with self._guarded("Working out attention weights"), quietly():
            if func is _FUSED:
                self._fused(*args, **kwargs)
            elif func is _MULTI_HEAD:
                self._multi_head(args, kwargs)
            else:
                self._softmax(args[0], kwargs.get("dim", args[1] if len(args) > 1 else None), result)

    def _softmax(self, logits: torch.Tensor, dim: int | None, weights: torch.Tensor) -> None:
        if logits.ndim not in (3, 4) or dim not in (-1, logits.ndim - 1):
            return
        if self._is_in_attention() or (logits.ndim == 4 and logits.shape[2] == logits.shape[3]):
            kept, kept_logits = (self._cut(_with_heads(dense(one)), logits.shape[-1]) for one in (weights, logits))
            self._found(Attention(kept, _largest(kept_logits), logits.shape[-2]))

    def _multi_head(self, args: Any, kwargs: dict[str, Any]) -> None:
        """Runs its projections again, as far as the point where it would attend."""
        given: dict[str, Any] = _MULTI_HEAD_SIGNATURE.bind(*args, **kwargs).arguments
        given |= {"need_weights": False, "training": False}
        if given["query"].ndim == 3 and given.get("static_k") is None:  # Then the batch is the second axis.
            given |= {name: given[name][:, : self._samples] for name in ("query", "key", "value")}
            if given.get("key_padding_mask") is not None:
                given["key_padding_mask"] = given["key_padding_mask"][: self._samples]
            if given.get("attn_mask") is not None and given["attn_mask"].ndim == 3:
                given["attn_mask"] = given["attn_mask"][: given["query"].shape[1] * given["num_heads"]]
        if given["query"].dtype != given["out_proj_weight"].dtype:  # It ran under autocast.
            given |= {
                name: one.float() for name, one in given.items() if torch.is_tensor(one) and one.is_floating_point()
            }

        def attend(*args: Any, **kwargs: Any) -> None:
            self._fused(*args, **kwargs)
            raise _Attended

        with mock.patch.object(functional, "scaled_dot_product_attention", attend), suppress(_Attended):
            _MULTI_HEAD(**given)

    def _fused(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> None:
        full = (*query.shape[:-1], key.shape[-2])
        queries, keys = (
            self._cut(_with_heads(dense(query)), full[-1]).float(),
            _with_heads(dense(key))[: self._samples].float(),
        )
        keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
        logits = queries @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            logits.masked_fill_(torch.ones(logits.shape[2:], dtype=torch.bool, device=logits.device).triu(1), -math.inf)
        if attn_mask is not None:
            mask = self._cut(_with_heads(attn_mask.expand(full)), full[-1])
            logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
        weights = logits.softmax(-1)
        if attn_mask is not None:
            # The kernel gives zeros for a query that may see nothing, where a plain softmax gives NaN.
            weights.masked_fill_(logits.amax(-1, keepdim=True) == -math.inf, 0)
        self._found(Attention(weights, _largest(logits), full[-2]))

    def _cut(self, by_query: torch.Tensor, keys: int) -> torch.Tensor:
        return by_query[: self._samples, :, : max(MOST_VALUES // max(by_query.shape[1] * keys, 1), 1)]


@torch._disable_dynamo
def _look(watcher: AttentionWatcher, *details: Any) -> None:
    watcher.look(*details)


def _with_heads(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim >= 4:
        return tensor.flatten(0, -4)
    return tensor[:, None] if tensor.ndim == 3 else tensor[None, None]


def _largest(logits: torch.Tensor) -> torch.Tensor:
    return logits.amax((0, 2, 3)).float().cpu() if logits.numel() else torch.full((1,), math.nan)
