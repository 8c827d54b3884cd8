"""Writes GGUF models of random weights: tiny ones of many families, or of real models' shapes.

It needs llama.cpp's gguf-py on PYTHONPATH.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
random = np.random.default_rng(0)


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int = 2
    width: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    hidden: int = 64
    vocabulary: int = 64
    experts: int = 0
    quantised: bool = False
    # Words for the optional tensors, which `layer_tensors` lists.
    parts: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)


QWEN3 = Model("qwen3", head_size=128, parts="head-norms")
WINDOW = {"attention.sliding_window": 16}
TINY = {
    "llama": Model("llama", parts="factors"),
    "llama-scaled": Model("llama", parts="cache-scales"),
    "qwen2": Model("qwen2", parts="biases"),
    "qwen3": QWEN3,
    "qwen3moe": replace(QWEN3, architecture="qwen3moe", experts=16),
    "qwen2vl": Model("qwen2vl", metadata={"rope.dimension_sections": [8, 12, 12, 0]}),
    "qwen3vl": replace(
        QWEN3, architecture="qwen3vl", metadata={"rope.dimension_sections": [24, 20, 20, 0]}
    ),
    # ggml-cuda has no soft cap for smaller heads.
    "gemma2": Model(
        "gemma2",
        head_size=128,
        parts="post-norms tied",
        metadata={**WINDOW, "attn_logit_softcapping": 2.0},
    ),
    "gpt-oss": Model("gpt-oss", experts=16, parts="sinks expert-biases", metadata=WINDOW),
    "gemma3": Model("gemma3", layers=6, parts="head-norms post-norms", metadata=WINDOW),
    "gemma4": Model(
        "gemma4",
        parts="head-norms post-norms factors",
        metadata={
            **WINDOW,
            "attention.sliding_window_pattern": [True, False],
            "attention.key_length_swa": 64,
            "attention.value_length_swa": 64,
            "embedding_length_per_layer_input": 0,
        },
    ),
    "phi3": Model("phi3", parts="packed long-factors", metadata={"rope.dimension_count": 48}),
    "olmo2": Model("olmo2", parts="wide-norms post-norms no-norms"),
    "hunyuan": Model("hunyuan-dense", parts="head-norms"),
    "deepseek2": Model(
        "deepseek2",
        kv_heads=1,
        head_size=128,
        parts="latent",
        metadata={
            "leading_dense_block_count": 2,
            "expert_feed_forward_length": 64,
            "expert_shared_count": 0,
            "rope.dimension_count": 64,
            "attention.q_lora_rank": 0,
            "attention.kv_lora_rank": 64,
            "attention.value_length": 64,
            "attention.key_length_mla": 128,
            "attention.value_length_mla": 64,
        },
    ),
}
FULL = {
    "llama3-8b": Model("llama", 32, 4096, 32, 8, 128, 14336, 128256, 0, True),
    "gemma3-4b": replace(
        Model("gemma3", 34, 2560, 8, 4, 256, 10240, 262144, 0, True, "head-norms post-norms"),
        metadata={"attention.sliding_window": 1024},
    ),
    "qwen3-30b-a3b": Model("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, 128, True, "head-norms"),
}


def layer_tensors(model: Model) -> dict[str, Shape]:
    """Shapes go outermost first, as in NumPy."""
    width, hidden, head, parts = model.width, model.hidden, model.head_size, model.parts.split()
    q, kv = model.heads * head, model.kv_heads * head
    experts, suffix = ((model.experts,), "_exps") if model.experts else ((), "")
    tensors: dict[str, Shape | None] = {
        "attn_norm": (width,),
        "attn_q": (q, width),
        "attn_k": (kv, width),
        "attn_v": (kv, width),
        "attn_output": (width, q),
        "ffn_norm": (width,),
        "ffn_gate_inp": (model.experts, width) if model.experts else None,
        f"ffn_gate{suffix}": (*experts, hidden, width),
        f"ffn_up{suffix}": (*experts, hidden, width),
        f"ffn_down{suffix}": (*experts, width, hidden),
    }
    changes: dict[str, dict[str, Shape | None]] = {
        "biases": {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)},
        "cache-scales": {"attn_k.k_scale": (1,), "attn_v.v_scale": (1,)},
        "head-norms": {"attn_q_norm": (head,), "attn_k_norm": (head,)},
        "wide-norms": {"attn_q_norm": (q,), "attn_k_norm": (kv,)},
        "post-norms": {"post_attention_norm": (width,), "post_ffw_norm": (width,)},
        "no-norms": dict.fromkeys(["attn_norm", "ffn_norm"]),
        "sinks": {"attn_sinks": (model.heads,)},
        "expert-biases": {
            "ffn_norm": None,
            "post_attention_norm": (width,),
            "attn_output.bias": (width,),
            "ffn_gate_inp.bias": experts,
            "ffn_gate_exps.bias": (*experts, hidden),
            "ffn_up_exps.bias": (*experts, hidden),
            "ffn_down_exps.bias": (*experts, width),
        },
        "packed": {
            **dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate"]),
            "attn_qkv": (q + 2 * kv, width),
            "ffn_up": (2 * hidden, width),
        },
        "latent": {
            **dict.fromkeys(["attn_k", "attn_v"]),
            "attn_kv_a_mqa": (head, width),
            "attn_kv_a_norm": (head // 2,),
            "attn_k_b": (model.heads, head // 2, head // 2),
            "attn_v_b": (model.heads, head // 2, head // 2),
            "attn_output": (width, q // 2),
        },
    }
    for part in parts:
        tensors |= changes.get(part, {})
    return {name: shape for name, shape in tensors.items() if shape}


def all_tensors(model: Model) -> Iterator[tuple[str, Shape]]:
    pairs = model.metadata.get("rope.dimension_count", model.head_size) // 2
    yield "token_embd", (model.vocabulary, model.width)
    if "tied" not in model.parts.split():
        yield "output", (model.vocabulary, model.width)
    yield "output_norm", (model.width,)
    if "factors" in model.parts.split():
        yield "rope_freqs", (pairs,)
    if "long-factors" in model.parts.split():
        yield from [(name, (pairs,)) for name in ["rope_factors_long", "rope_factors_short"]]
    for layer in range(model.layers):
        yield from [(f"blk.{layer}.{name}", shape) for name, shape in layer_tensors(model).items()]


def floats(shape: Shape) -> NDArray[np.float32]:
    """A vector lies around 1, and a matrix keeps the size of what it multiplies."""
    if len(shape) == 1:
        return random.uniform(0.5, 1.5, shape).astype(np.float32)
    return random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)


@cache
def q4_0(role: str, shape: Shape) -> NDArray[np.uint8]:
    """Like `floats`. All layers share a role's values, so that gigabytes take seconds."""
    count = int(np.prod(shape)) // 32
    blocks = random.integers(0, 1 << 16, (count, 9), dtype=np.uint16)
    spread_of_codes = 4.6
    scale = np.float16(shape[-1] ** -0.5 / spread_of_codes).view(np.uint16)
    blocks[:, 0] = blocks[:, 0] & 0x8000 | scale
    return blocks.view(np.uint8).reshape(*shape[:-1], -1)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path: Path, model: Model) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    # llama-server needs a text for each token, and a token for each byte.
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{token:02X}>" for token in range(model.vocabulary)])
    metadata = {
        "vocab_size": model.vocabulary,
        "context_length": 1 << 18 if model.quantised else 8192,
        "block_count": model.layers,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head_size,
        "attention.value_length": model.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 10000.0,
    }
    if model.experts:
        metadata |= {"expert_count": model.experts, "expert_used_count": 8}
        metadata |= {"expert_feed_forward_length": model.hidden}
    adders: dict[type, Callable[[str, Any], None]] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
    }
    for key, value in (metadata | model.metadata).items():
        adders[type(value)](f"{model.architecture}.{key}", value)

    for name, shape in all_tensors(model):
        role = name.split(".", 2)[-1]
        name_in_file = name if "." in role else f"{name}.weight"
        if model.quantised and len(shape) > 1 and role != "ffn_gate_inp":
            writer.add_tensor(
                name_in_file, q4_0(role, shape), raw_dtype=gguf.GGMLQuantizationType.Q4_0
            )
        else:
            writer.add_tensor(name_in_file, floats(shape))
    finish(writer)


def write_adapter(path: Path, model: Model, rank: int = 8) -> None:
    """A LoRA of Q's, K's and V's projections."""
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for name, shape in all_tensors(model):
        if name.endswith(("attn_q", "attn_k", "attn_v")):
            writer.add_tensor(f"{name}.weight.lora_a", floats((rank, shape[1])))
            writer.add_tensor(f"{name}.weight.lora_b", floats((shape[0], rank)))
    finish(writer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["tiny", "full"], help="the full ones take 24 GB")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, model in (TINY if arguments.size == "tiny" else FULL).items():
        write_model(arguments.folder / f"{name}.gguf", model)
    if arguments.size == "tiny":
        write_adapter(arguments.folder / "qwen3-lora.gguf", QWEN3)


if __name__ == "__main__":
    main()
