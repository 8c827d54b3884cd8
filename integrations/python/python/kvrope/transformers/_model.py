"""Turns kvrope on and off for a model, after a trial against the model as it was."""

from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor

from kvrope._settings import spec_of
from kvrope.transformers._balance import forget_balances
from kvrope.transformers._cache import FormatName, StaticCache
from kvrope.transformers._generate import CACHE, STEPS, steps_for
from kvrope.transformers._layer import Layer
from kvrope.transformers._stock import STOCK_NAMES, attention_of, set_attention, trial

Model = TypeVar("Model")


def enable(model: Model, format: FormatName = None, *, hadamard: int | None = None) -> Model:
    """Gives `model` kvrope's attention, and its `generate` a cache of `format` that grows.

    It first generates a few tokens with and without kvrope. A model that gives other logits raises
    `ValueError`, and is left as it was. With a cache of another kind that you pass, or with none as
    in training, the model runs as before.

    Args:
        model: A language model, or PEFT's or `torch.compile`'s wrapper of one. It is changed in
            place, and returned.
        format: Such as `q8_0`, `mxfp4`, or `q8_0/q4_0` for keys and values. By default it is the
            model's dtype. A quantised one gets the remedies that help it: a Hadamard transform,
            balanced keys, and the first and latest tokens kept exact. `q4_0+plain` gets none.
        hadamard: The length of that transform, in place of the format's own.
    """
    inner = _language_model(model)
    before = (
        attention_of(inner),
        {step: vars(inner)[step] for step in STEPS if step in vars(inner)},
    )
    try:
        forget_balances(inner)
        wanted = StaticCache(inner, format, hadamard=hadamard)
        # A few tokens fill this window.
        with trial(inner, window=4):
            attention = _try_out(model, inner, wanted)
    except BaseException as error:
        _install(inner, *before)
        if not isinstance(error, Exception):
            raise
        raise ValueError(f"kvrope can't take this {type(inner).__name__}: {error}") from error
    _install(inner, attention, steps_for(inner, spec_of(format), hadamard))
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model."""
    inner = _language_model(model)
    attention = attention_of(inner)
    _install(inner, STOCK_NAMES.get(attention, attention), {})
    return model


def _language_model(model: Any) -> Any:
    for module in model.modules() if isinstance(model, torch.nn.Module) else []:
        if isinstance(module, transformers.GenerationMixin):
            return module
    raise ValueError(f"this {type(model).__name__} holds no model of transformers with `generate`")


def _install(model: Any, attention: str, steps: dict[str, Any]) -> None:
    set_attention(model, attention)
    for step in STEPS:
        vars(model).pop(step, None)
    vars(model).update(steps)


def _try_out(model: Any, inner: Any, wanted: StaticCache) -> str:
    """Gives the name of the attention with which an exact cache changes nothing."""
    stock = attention_of(disable(inner))
    if stock not in STOCK_NAMES.values():
        raise ValueError(f"its attention is {stock}; load it with attn_implementation='sdpa'")
    if inner.config.is_encoder_decoder:
        raise ValueError("it has an encoder")
    expected, cache = _sample(model)
    if type(cache) is not transformers.DynamicCache:
        raise ValueError(f"its cache is a {type(cache).__name__}")

    def compare(attention: str) -> None:
        _install(inner, attention, steps_for(inner, "f32", None))
        found, cache = _sample(model)
        if not isinstance(cache, StaticCache) or not cache.nbytes:
            raise ValueError("it doesn't use the cache that `generate` makes")
        # In 16 bits, another order of a sum can send a token to another expert.
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        error, bound = (errors.max(), 5e-3) if inner.dtype.itemsize > 2 else (errors.median(), 0.1)
        if not error <= bound:
            raise ValueError(f"with an exact cache, its logits differ by {error:.1%}")
        for layer in cache.own_layers:
            _check_fit(layer, wanted)

    try:
        compare(f"kvrope_{stock}_trial")
    except (AttributeError, KeyError, TypeError, ValueError):
        # A model that computes with its cached keys, as DeepSeek's do, gets them decoded.
        compare(stock)
        return str(stock)
    return f"kvrope_{stock}"


def _sample(model: Any) -> tuple[Tensor, Any]:
    """The logits of a few steps, with and without padding, and the last cache."""
    first = model.config.get_text_config(decoder=True).vocab_size // 3
    ids = torch.arange(first, first + 12, device=model.device).view(2, 6)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).index_fill_(1, ids[0, -5:-4], 1)

    options = {
        **{"max_new_tokens": 4, "do_sample": False, "num_beams": 1, "num_return_sequences": 1},
        **{"use_cache": True, "cache_implementation": "dynamic", "disable_compile": True},
        **{"logits_processor": [choose], "return_dict_in_generate": True, "output_logits": True},
    }
    runs = [model.generate(input_ids=ids[:n], attention_mask=mask[:n], **options) for n in (1, 2)]
    # The first logits are the prompt's, which has read nothing back from an earlier step.
    logits = torch.cat([step for run in runs for step in run.logits[1:]])
    return logits.nan_to_num(torch.nan, 0.0, 0.0), runs[-1][CACHE]


def _check_fit(layer: Layer, wanted: StaticCache) -> None:
    """Stores one token on the CPU, to learn whether the heads of `layer` take the wanted format."""
    if not layer.is_initialized:
        return
    sizes = (layer.head_size, layer.value_size)
    try:
        token = (torch.zeros(1, layer.heads, 1, size, device="cpu") for size in sizes)
        Layer(wanted.settings, 1).update(*token)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the format doesn't fit its heads of {sizes[0]}: {error}") from None
