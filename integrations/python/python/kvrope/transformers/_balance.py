"""Measures the balance of each layer's keys, once for a model, on random tokens."""

import inspect
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import kvrope
from kvrope._native import BALANCE_SPANS
from kvrope.transformers._stock import STOCK_NAMES, attention_of, register, set_attention, trial

# The random tokens lie in runs all over a span of positions.
RUNS, RUN_LENGTH = 8, 16


class Balance(NamedTuple):
    """The result of `kvrope.measure_balance`, for so many positions."""

    numbers: Tensor
    span: int


class Call(NamedTuple):
    """What one attention was given."""

    queries: Tensor
    keys: Tensor


_calls: ContextVar[list[Call]] = ContextVar("calls")
_known: weakref.WeakKeyDictionary[Any, dict[int, list[Balance]]] = weakref.WeakKeyDictionary()


def balances_of(model: Any) -> dict[int, list[Balance]]:
    """Each layer's, by rising span. One whose attention doesn't get its keys as cached has none."""
    if model not in _known:
        config, balances = model.config.get_text_config(decoder=True), dict[int, list[Balance]]()
        context = getattr(config, "max_position_embeddings", None) or RUNS * RUN_LENGTH
        for span in sorted({min(span, context) for span in BALANCE_SPANS}):
            cache, calls = _watch(model, span)
            for number, layer in enumerate(cache.layers):
                if readers := [call for call in calls if _reads(call, layer)]:
                    balances.setdefault(number, []).append(_balance(readers, span))
        _known[model] = balances
    return _known[model]


def forget_balances(model: Any) -> None:
    _known.pop(model, None)


def _reads(call: Call, layer: Any) -> bool:
    keys = getattr(layer, "keys", None)
    return (
        isinstance(keys, Tensor)
        and keys.untyped_storage().data_ptr() == call.keys.untyped_storage().data_ptr()
        and keys.shape[1::2] == call.keys.shape[1::2]
    )


def _balance(readers: list[Call], span: int) -> Balance:
    # The first token is unlike the rest.
    keys = readers[0].keys[0, :, 1:].transpose(0, 1)
    groups = [call.queries[0, :, 1:].unflatten(0, (keys.shape[1], -1)) for call in readers]
    queries = torch.cat(groups, 1).flatten(0, 1).transpose(0, 1)
    return Balance(kvrope.measure_balance(queries, keys), span)


def _watch(model: Any, span: int) -> tuple[Any, list[Call]]:
    """Runs the model on one sequence, and gives its cache and the calls of its attention."""
    cache, before = transformers.DynamicCache(config=model.config), attention_of(model)
    if before not in STOCK_NAMES and not model._can_set_attn_implementation():
        return cache, []
    calls: list[Call] = []
    token = _calls.set(calls)
    set_attention(model, "watched_eager" if before.endswith("eager") else "watched_sdpa")
    try:
        with trial(model), torch.no_grad():
            model(**_sample(model, span), past_key_values=cache, use_cache=True)
    finally:
        set_attention(model, before)
        _calls.reset(token)
    return cache, calls


def _sample(model: Any, span: int) -> dict[str, Tensor]:
    config = model.config.get_text_config(decoder=True)
    order = torch.arange(min(span, RUNS * RUN_LENGTH), device="cpu")[None]
    generator, words = torch.Generator().manual_seed(0), config.vocab_size
    ids = torch.randint(words // 8, words // 2, order.shape, generator=generator, device="cpu")
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if {"position_ids", "kwargs"} & inspect.signature(model.forward).parameters.keys():
        inputs["position_ids"] = order + order // RUN_LENGTH * max(span // RUNS - RUN_LENGTH, 0)
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _watched(
    stock: Any, module: Any, query: Tensor, key: Tensor, *args: Any, **options: Any
) -> Any:
    _calls.get([]).append(Call(query, key))
    return stock(module, query, key, *args, **options)


register("watched_{}", _watched)
