"""One call of each operation, for the tests of how PyTorch drives them."""

from typing import Any

import torch

import kvrope
from formulas import table
from kvrope import vllm

ROPE = kvrope.Rope(64)
NORM = kvrope.Stages(rms_norm=1e-6)

OWN = ["append_kv", "rope", "read_kv", "attend", "move_kv", "shift"]
FUNCTIONS: dict[str, Any] = {
    **{name: getattr(kvrope, name) for name in OWN},
    **{name: getattr(vllm, name) for name in vllm.__all__},
}


def arguments(name: str, device: str, seed: int = 0) -> dict[str, Any]:
    """Equal seeds give equal tensors, in memory of their own."""
    generator = torch.Generator().manual_seed(seed)

    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def integers(*values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.uint8, device=device)

    at, others = torch.randperm(8, generator=generator)[:6].to(device).view(2, 3).unbind()
    at, others, scale = at.clone(), others.clone(), floats(1).abs() + 0.1
    q, k, v, cache = floats(3, 4, 64), floats(3, 2, 64), floats(3, 2, 64), floats(2, 4, 2, 64)
    angles = {"cos_sin_cache": table(8, 64, device), "is_neox": True}
    stored = {"slot_mapping": at, "kv_cache_dtype": "fp8"}
    every: dict[str, dict[str, Any]] = {
        "append_kv": {
            **{"q": q, "k": k, "v": v, "slots": at, "positions": others, "rope": ROPE},
            **{"k_cache": zeros(8, 2, 68), "v_cache": zeros(8, 2, 68), "format": "q8_0"},
            **{"k_stages": NORM, "k_weight": floats(64)},
        },
        "rope": {"q": q, "k": k, "positions": at, "rope": ROPE},
        "read_kv": {"k_cache": cache, "k_out": k, "slots": at},
        "attend": {
            **{"q": floats(2, 1, 4, 64), "out": floats(2, 1, 4, 64), "lse": floats(2, 1, 4)},
            **{"k_cache": cache, "v_cache": floats(2, 4, 2, 64), "lengths": at[:2] % 4 + 1},
        },
        "move_kv": {"dst": cache, "dst_slots": at, "src_slots": others},
        "shift": {"k_cache": cache, "deltas": at + 1, "rope": ROPE, "slots": others},
        "rotary_embedding": {"positions": at, "query": q, "key": k, "head_size": 64, **angles},
        "fused_qk_norm_rope": {
            **{"qkv": floats(3, 256), "num_heads_q": 2, "num_heads_k": 1, "num_heads_v": 1},
            **{"head_dim": 64, "eps": 1e-6, "q_weight": floats(64), "k_weight": floats(64)},
            **{"position_ids": at, **angles},
        },
        "reshape_and_cache_flash": {
            **{"key": k, "value": v, "k_scale": scale, "v_scale": scale, **stored},
            **{"key_cache": zeros(2, 4, 2, 64), "value_cache": zeros(2, 4, 2, 64)},
        },
        "concat_and_cache_mla": {
            **{"kv_c": floats(3, 512), "k_pe": floats(3, 64), "kv_cache": zeros(2, 4, 576)},
            **{"scale": scale, **stored},
        },
        "indexer_k_quant_and_cache": {
            **{"k": floats(3, 128), "kv_cache": zeros(2, 4, 132), "quant_block_size": 128},
            **{"slot_mapping": at, "kv_cache_dtype": "ue8m0"},
        },
        "gather_and_maybe_dequant_cache": {
            **{"src_cache": floats(2, 4, 576), "dst": floats(5, 576), "num_tokens": 5},
            **{"block_table": integers([1], [0]), "cu_seq_lens": integers(0, 2, 5)},
            **{"token_to_seq": integers(0, 0, 1, 1, 1), "kv_cache_dtype": "auto", "scale": scale},
        },
    }
    return every[name]


def tensors(arguments: dict[str, Any]) -> list[torch.Tensor]:
    return [value for value in arguments.values() if isinstance(value, torch.Tensor)]


def are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(map(torch.equal, tensors(first), tensors(second)))


def eager_result(name: str, device: str, seed: int = 0) -> dict[str, Any]:
    result = arguments(name, device, seed)
    FUNCTIONS[name](**result)
    assert not are_equal(result, arguments(name, device, seed))
    return result
