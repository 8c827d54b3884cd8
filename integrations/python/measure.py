"""Times a call's cost to the host on CUDA, or a model beside stock's static cache."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import kvrope
from kvrope.transformers import StaticCache, enable

# Llama 3.2 1B's shape.
MODEL = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256},
    **{"tie_word_embeddings": True, "max_position_embeddings": 131_072, "eos_token_id": None},
}
PROMPT, NEW_TOKENS, CACHE, ROUNDS = 1984, 64, 2048, 5
CACHES = ["stock", "bf16", "q8_0", "mxfp4"]


def host_costs() -> None:
    q, k, v = torch.randn(1, 48, 128, device="cuda").bfloat16().split([32, 8, 8], dim=1)
    keys, values = torch.zeros(2, 16, 16, 8, 128, device="cuda").bfloat16().unbind()
    flat, at = keys.flatten(0, 1), torch.tensor([3], device="cuda")
    rope, scale = kvrope.Rope(128), torch.ones(1, device="cuda")
    calls: dict[str, Callable[[], object]] = {
        "index_copy_": lambda: flat.index_copy_(0, at, k),
        "append_kv": lambda: kvrope.append_kv(
            k, keys, at, v=v, v_cache=values, q=q, positions=at, rope=rope
        ),
        "vllm.reshape_and_cache_flash": lambda: kvrope.vllm.reshape_and_cache_flash(
            k, v, keys, values, at, "auto", scale, scale
        ),
        "torch.ops.kvrope.append_kv": lambda: torch.ops.kvrope.append_kv(
            k, keys, at, v, values, q, at, rope.spec
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(51), calls.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        times[name].append((time.perf_counter() - start) / 200)
    for name, samples in times.items():
        print(f"{name:30} {statistics.median(samples) * 1e6:5.1f} µs", flush=True)


def tokens_a_second(model: Any, cache: Any, is_compiled: bool, tokens: int) -> float:
    """By the median step of `generate`, which waits for the device in each."""
    ends: list[float] = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ends.append(time.perf_counter())
        return scores

    cache.reset()
    ids = torch.randint(1000, (1, PROMPT), device="cuda")
    options = {"max_new_tokens": tokens, "do_sample": False, "disable_compile": not is_compiled}
    model.generate(ids, past_key_values=cache, logits_processor=[note], **options)
    return 1 / statistics.median(b - a for a, b in itertools.pairwise(ends))


def model_and_cache(name: str) -> tuple[Any, Any]:
    config = transformers.AutoConfig.for_model("llama", **MODEL)
    with torch.device("cuda"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name == "stock":
        return model.eval(), transformers.StaticCache(config, max_cache_len=CACHE)
    return model.eval(), StaticCache(enable(model), name, max_cache_len=CACHE)


def decoding(is_compiled: bool) -> None:
    setups = {name: model_and_cache(name) for name in CACHES}
    for model, cache in setups.values():
        tokens_a_second(model, cache, is_compiled, 4)
    # The host sets the pace and its speed drifts, so the caches take turns.
    rates: dict[str, list[float]] = {name: [] for name in CACHES}
    for _, name in itertools.product(range(ROUNDS), CACHES):
        rates[name].append(tokens_a_second(*setups[name], is_compiled, NEW_TOKENS))
    for name, (_, cache) in setups.items():
        stores = {tensor for layer in cache.layers for tensor in (layer.keys, layer.values)}
        size = sum(tensor.nbytes for tensor in stores) / 2**20
        rate, least, most = (pick(rates[name]) for pick in (statistics.median, min, max))
        print(f"{name:6} {size:5.1f} MiB {rate:6.1f} tokens/s, from {least:.1f} to {most:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["host", "eager", "compiled"])
    what = parser.parse_args().what
    print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__, flush=True)
    if what == "host":
        host_costs()
    else:
        decoding(what == "compiled")


if __name__ == "__main__":
    main()
