"""Times a call's cost to the host on CUDA, or a model's decoding beside stock's."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import kvrope
from kvrope.transformers import StaticCache, disable, enable

SHAPES = {
    "llama3-8b": {
        **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256},
    },
    "smollm2": {
        **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
        **{"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49_152},
    },
}
CASES = ["stock", "static:compiled", "q8_0", "q8_0:compiled", "q4_0:compiled"]
NEW_TOKENS = 24
ON_GPU = torch.cuda.is_available()
# One thread's own time leaves out whatever else the machine runs.
CLOCK = time.perf_counter if ON_GPU or torch.get_num_threads() > 1 else time.process_time
COMPILE_CONFIG = transformers.CompileConfig()
COMPILE_CONFIG._compile_all_devices = True


def host_costs() -> None:
    q, k, v = torch.randn(1, 48, 128, device="cuda").bfloat16().split([32, 8, 8], dim=1)
    keys, values = torch.zeros(2, 16, 16, 8, 128, device="cuda").bfloat16().unbind()
    flat, at = keys.flatten(0, 1), torch.tensor([3], device="cuda")
    rope, scale = kvrope.Rope(128), torch.ones(1, device="cuda")
    cache, table = kvrope.Cache(keys, values), at[None]
    calls: dict[str, Callable[[], object]] = {
        "index_copy_": lambda: flat.index_copy_(0, at, k),
        "append_kv": lambda: kvrope.append_kv(
            k, keys, at, v=v, v_cache=values, q=q, positions=at, rope=rope
        ),
        "vllm.reshape_and_cache_flash": lambda: kvrope.vllm.reshape_and_cache_flash(
            k, v, keys, values, at, "auto", scale, scale
        ),
        "Cache.attend": lambda: cache.attend(q, pages=table, lengths=at),
        "torch.ops.kvrope.append_kv": lambda: torch.ops.kvrope.append_kv(
            k, keys, at, v, values, q, at, rope.spec
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(11), calls.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        times[name].append((time.perf_counter() - start) / 200)
    for name, samples in times.items():
        print(f"{name:30} {statistics.median(samples) * 1e6:5.1f} µs", flush=True)


def random_model(shape: str, layers: int | None) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama", **SHAPES[shape], max_position_embeddings=131_072, eos_token_id=None
    )
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("cuda" if ON_GPU else "cpu"):
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def filled_cache(model: Any, name: str, batch: int, tokens: int) -> Any:
    """Holds random keys and values, since a long prompt would take most of the time."""
    config = model.config
    if name == "stock":
        cache = transformers.DynamicCache(config=config)
    elif name == "static":
        cache = transformers.StaticCache(config=config, max_cache_len=tokens + NEW_TOKENS)
    else:
        cache = StaticCache(model, name)
    shape = (batch, config.num_key_value_heads, tokens, config.head_dim)
    heads = torch.randn(shape, dtype=model.dtype, device=model.device)
    for layer in range(config.num_hidden_layers):
        cache.update(heads, heads, layer)
    return cache


def decode(model: Any, case: str, batch: int, tokens: int) -> tuple[float, float]:
    """The median step of `generate` in ms, and the MiB that it takes beside the weights.

    That is the peak on a GPU. PyTorch keeps no such count on the CPU, so there it is the cache.
    """
    name, _, compiled = case.partition(":")
    if name in ("stock", "static"):
        disable(model)
    elif not model.config._attn_implementation.startswith("kvrope"):
        enable(model)
    cache, ends = filled_cache(model, name, batch, tokens), []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ends.append(CLOCK())
        return scores

    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "logits_processor": [note]}
    if compiled:
        options["compile_config"] = COMPILE_CONFIG
    ids = torch.randint(1000, (batch, tokens + 1), device=model.device)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    inputs = {"attention_mask": torch.ones_like(ids), "past_key_values": cache}
    model.generate(ids, **inputs, **options, disable_compile=not compiled)
    if ON_GPU:
        size = torch.cuda.max_memory_allocated() - sum(w.nbytes for w in model.parameters())
    elif isinstance(cache, StaticCache):
        size = cache.nbytes
    else:
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(ends)), size / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["host", "decode"])
    parser.add_argument("--cases", nargs="+", default=CASES, help="`stock`, `static` or formats")
    parser.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    parser.add_argument("--layers", type=int, help="fewer than the shape has")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32_768, help="in each sequence")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(device, torch.__version__, transformers.__version__, flush=True)
    if given.what == "host":
        host_costs()
        return
    model = random_model(given.shape, given.layers)
    # The host's speed drifts, so the caches take turns.
    for _, case in itertools.product(range(given.rounds), given.cases):
        step, size = decode(model, case, given.batch, given.tokens)
        print(f"{case:16} {step:7.2f} ms a step, {size:6.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
