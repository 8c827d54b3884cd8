"""The two steps of `generate` that `enable` replaces: making a cache, and compiling the model."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from kvrope.transformers._cache import StaticCache

# transformers has renamed this argument.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"

STEPS = ("_prepare_cache_for_generation", "get_compiled_call")


class Owner:
    """A model's reference to itself. It is weak, so `del` frees it, and a copy gets its own."""

    def __init__(self, model: Any) -> None:
        self.model = weakref.ref(model)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Owner, (self.model(),)


def steps_for(model: Any, format: str | None, hadamard: int | None) -> dict[str, Any]:
    make_cache = functools.partial(_make_cache, Owner(model), format, hadamard)
    return dict(zip(STEPS, [make_cache, functools.partial(_compile, Owner(model))], strict=True))


def _make_cache(
    owner: Owner,
    format: str | None,
    hadamard: int | None,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
) -> None:
    model: Any = owner.model()
    is_needed = generation_config.use_cache and model_kwargs.get(CACHE) is None
    if is_needed:
        kind = generation_config.cache_implementation
        if kind not in (None, "dynamic", "static", "hybrid", "sliding_window"):
            raise ValueError(
                f"cache_implementation={kind!r} would bypass kvrope; `disable` it first"
            )
        generation_config = copy.copy(generation_config)
        generation_config.cache_implementation = None
    type(model)._prepare_cache_for_generation(
        model, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
    )
    if is_needed:
        stock, model_kwargs[CACHE] = (
            model_kwargs[CACHE],
            StaticCache(model, format, hadamard=hadamard),
        )
        model_kwargs[CACHE].take_layers(stock)
    if isinstance(cache := model_kwargs.get(CACHE), StaticCache):
        for layer in cache.own_layers:
            layer.final_length = max_cache_length


def _compile(owner: Owner, compile_config: Any) -> Callable[..., Any]:
    model: Any = owner.model()
    compiled = type(model).get_compiled_call(model, compile_config)
    # This would be the model's reference to itself. PyTorch keeps the compiled code anyway.
    vars(model).pop("_compiled_call", None)

    def step(**inputs: Any) -> Any:
        cache, ids = inputs.get(CACHE), inputs.get("input_ids")
        if not isinstance(cache, StaticCache):
            return compiled(**inputs)
        is_decoding = ids is not None and ids.shape[1] == 1 and cache.get_seq_length() > 0
        is_traceable = all(layer.is_compileable for layer in cache.layers)
        if not (is_decoding and is_traceable and model._can_compile_fullgraph):
            return model(**inputs)
        if cache.settings.max_cache_len is None:
            _mark_growing(inputs.get("attention_mask"))
        lengths = [layer.held for layer in cache.own_layers]
        outputs = compiled(**inputs)
        # Knowing what the graph did spares the next step a wait for the device.
        for layer, length in zip(cache.own_layers, lengths, strict=True):
            if layer.host_length is None:
                layer.host_length = length + 1
        return outputs

    return step


def _mark_growing(masks: Any) -> None:
    """Has one compiled graph serve every size of the cache."""
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, torch.Tensor):
            torch._dynamo.maybe_mark_dynamic(mask, mask.ndim - 1)
