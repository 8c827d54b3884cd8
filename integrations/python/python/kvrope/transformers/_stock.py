"""Standing in for transformers' own attention, and trying a model out."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Each name of an attention that takes a `StaticCache` as it lies, with transformers' own. A trial
# also compares the two.
STOCK_NAMES = {
    f"kvrope_{stock}{trial}": stock for stock in ("sdpa", "eager") for trial in ("", "_trial")
}


def register(pattern: str, attention: Callable[..., Any]) -> None:
    """Registers `attention` beside "sdpa" and "eager". It gets that one as its first argument."""
    for stock_name in "sdpa", "eager":
        AttentionInterface.register(pattern.format(stock_name), _attention(stock_name, attention))
        AttentionMaskInterface.register(pattern.format(stock_name), _mask(stock_name))


def _attention(stock_name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    def stock(module: Any, *args: Any, **options: Any) -> Any:
        if stock_name == "eager":
            family = sys.modules[type(module).__module__]
            return family.eager_attention_forward(module, *args, **options)
        return ALL_ATTENTION_FUNCTIONS[stock_name](module, *args, **options)

    def attention(*args: Any, **options: Any) -> Any:
        return own(stock, *args, **options)

    return attention


def _mask(stock_name: str) -> Callable[..., Any]:
    def mask(**arguments: Any) -> Any:
        # Layers that share keys skip the first queries unless the attention is named "sdpa".
        # Without a mask, PyTorch would align the rest with the first keys.
        if getattr(arguments.get("config"), "num_kv_shared_layers", 0):
            arguments["allow_is_causal_skip"] = False
        return ALL_MASK_ATTENTION_FUNCTIONS[stock_name](**arguments)

    return mask


def attention_of(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)._attn_implementation


def set_attention(model: Any, name: str) -> None:
    model.config.get_text_config(decoder=True)._attn_implementation = {"": name}


@contextlib.contextmanager
def trial(model: Any, window: int | None = None) -> Iterator[None]:
    """No dropout, no compiler and no advice on arguments, and `window` in place of the model's."""
    config = model.config.get_text_config(decoder=True)
    changes: list[tuple[Any, str, Any]] = [
        (module, "training", False) for module in model.modules()
    ]
    for name in ("sliding_window", "attention_chunk_size"):
        if window and vars(config).get(name):
            changes.append((config, name, window))
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
