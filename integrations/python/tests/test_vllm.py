"""`kvrope.vllm`, against vLLM's arithmetic written out in PyTorch."""

import sys

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from calls import FUNCTIONS, are_equal, arguments
from formulas import fp8, rms_norm, table, turned
from kvrope import vllm

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def randn(*shape: int, device: str) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def stored(x: Tensor, name: str, scale: Tensor) -> Tensor:
    return x if name == "auto" else fp8(x.float() / scale, FP8[name])


def test_nothing_of_vllm_is_imported() -> None:
    assert "vllm" not in sys.modules


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("tokens", [(6,), (2, 3)])
@pytest.mark.parametrize(("offset", "inverse"), [(0, False), (32, True)])
def test_rotary_embedding(
    device: str, neox: bool, tokens: tuple[int, ...], offset: int, inverse: bool
) -> None:
    qkv, cos_sin = randn(*tokens, 8, 64, device=device), table(50, 32, device).bfloat16()
    positions = torch.randint(50, tokens, device=device)
    cos, sin = cos_sin[positions].double().chunk(2, -1)
    expected = turned(qkv, cos, -sin if inverse else sin, neox=neox, offset=offset)
    query, key, alone = qkv.flatten(-2).split([256, 128, 128], -1)

    vllm.rotary_embedding(positions, query, key, 64, cos_sin, neox, offset, inverse)
    alone = alone.unflatten(-1, (2, 64))
    vllm.rotary_embedding(positions, alone, None, 64, cos_sin, neox, offset, inverse)
    assert_close(qkv, expected)


@pytest.mark.parametrize("neox", [True, False])
def test_fused_qk_norm_rope(device: str, neox: bool) -> None:
    qkv, weights = randn(3, 8, 64, device=device), randn(2, 64, device=device)
    positions, cos_sin = torch.tensor([7, 0, 2], device=device), table(8, 32, device)
    expected, (cos, sin) = qkv.clone(), cos_sin[positions].chunk(2, -1)
    normed = rms_norm(qkv[:, :6].double(), 1e-6) * weights[[0, 0, 0, 0, 1, 1]]
    expected[:, :6] = turned(normed, cos, sin, neox=neox)

    vllm.fused_qk_norm_rope(
        qkv.flatten(1), 4, 2, 2, 64, 1e-6, weights[0], weights[1], cos_sin, neox, positions
    )
    assert_close(qkv, expected)


@pytest.mark.parametrize("name", ["auto", *FP8])
@pytest.mark.parametrize("scales", [0.0123, [0.3, 0.004]])
def test_reshape_and_cache_flash(device: str, name: str, scales: float | list[float]) -> None:
    key, value = randn(4, 2, 64, device=device), randn(4, 2, 32, device=device)
    scale, slots = torch.tensor(scales, device=device), torch.tensor([6, -1, 1], device=device)
    # K and V of one head are adjacent, and the last token is a graph's padding.
    cache = torch.zeros(2, 2, 4, 96, device=device, dtype=stored(key, name, key[0, 0, 0]).dtype)
    key_cache, value_cache = cache.transpose(1, 2).split(64, -1)

    vllm.reshape_and_cache_flash(key, value, key_cache, value_cache, slots, name, scale, 2 * scale)

    expected, by_head = cache.new_zeros(8, 2, 96), scale.view(-1, 1)
    both = torch.cat([stored(key, name, by_head), stored(value, name, 2 * by_head)], -1)
    expected[[6, 1]] = both[[0, 2]]
    assert torch.equal(cache.transpose(1, 2).flatten(0, 1), expected)


@pytest.mark.parametrize("name", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("skip_scale", [False, True])
def test_concat_and_cache_mla(device: str, name: str, skip_scale: bool) -> None:
    entries, scale = randn(3, 576, device=device), torch.tensor([0.0123], device=device)
    expected = stored(entries, name, scale**0 if skip_scale else scale)
    cache, slots = expected.new_zeros(2, 4, 576), torch.tensor([5, 2], device=device)
    latent, rotary = entries.split(512, -1)
    vllm.concat_and_cache_mla(latent, rotary, cache, slots, name, scale, skip_scale)
    assert torch.equal(cache.flatten(0, 1)[slots], expected[:2])
    assert cache.any(-1).sum() == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rotary_size", "size"), [(64, 656), (0, 656), (0, 528)])
def test_fp8_ds_mla(device: str, dtype: torch.dtype, rotary_size: int, size: int) -> None:
    latent, rotary = (randn(2, n, device=device).to(dtype) for n in (512, rotary_size))
    latent[0, :128] = 0
    cache = torch.full((2, 4, size), 7, device=device, dtype=torch.uint8)
    slots, unused = torch.tensor([7, 2], device=device), torch.ones((), device=device)
    vllm.concat_and_cache_mla(latent, rotary, cache, slots, "fp8_ds_mla", unused)

    groups = latent.float().view(2, 4, 128)
    scales = (groups.abs().amax(-1) / 448).clamp(min=1e-4).log2().ceil().exp2()
    tail = rotary.view(torch.uint8) if rotary_size else cache.new_zeros(2, size - 528)
    parts = [fp8(groups / scales[..., None]).flatten(1), scales.view(torch.uint8), tail]
    assert torch.equal(cache.flatten(0, 1)[slots], torch.cat(parts, -1))


@pytest.mark.parametrize("name", ["ue8m0", "mxfp8", "float32"])
def test_indexer_k_quant_and_cache(device: str, name: str) -> None:
    k, cache = randn(3, 128, device=device), torch.zeros(2, 4, 132, device=device).byte()
    k[2] = 0
    vllm.indexer_k_quant_and_cache(k, cache, torch.tensor([6, -1, 4], device=device), 128, name)

    peaks = k.float().abs().amax(-1, keepdim=True).clamp(min=1e-4)
    scales = peaks / torch.full_like(peaks, 448)
    scales = scales.log2().ceil().exp2() if name != "float32" else scales
    exponents = (scales.log2() + 127).byte().repeat(1, 4)
    expected = exponents if name == "mxfp8" else scales.view(torch.uint8)
    codes, found = cache[1].flatten().split(4 * 128)
    assert torch.equal(codes.view(4, 128)[[2, 0]], fp8(k.float() / scales)[[0, 2]])
    assert torch.equal(found.view(4, 4)[[2, 0]], expected[[0, 2]])
    assert not cache[0].any()


@pytest.mark.parametrize("name", ["auto", "fp8"])
@pytest.mark.parametrize("starts", [None, [3, 0, 1]])
def test_gather(device: str, name: str, starts: list[int] | None) -> None:
    scale = torch.tensor(0.03, device=device)
    cache = stored(randn(6, 4, 576, device=device), name, scale)
    values = cache if name == "auto" else (cache.view(FP8[name]).float() * scale).bfloat16()
    pages, lengths = [[4, 1], [0, 0], [2, 5]], [5, 0, 6]
    dst = torch.ones(13, 576, device=device, dtype=torch.bfloat16)
    table, bounds = (torch.tensor(x, device=device).int() for x in (pages, [0, 5, 5, 11]))
    seq_starts = None if starts is None else torch.tensor(starts, device=device).int()

    vllm.gather_and_maybe_dequant_cache(
        cache, dst, table, bounds, bounds, 12, name, scale, seq_starts
    )

    sequences = zip(pages, starts or [0, 0, 0], lengths, strict=True)
    rows = [values[own].flatten(0, 1)[start : start + length] for own, start, length in sequences]
    assert torch.equal(dst[:11], torch.cat(rows))
    assert dst[11].eq(0).all() and dst[12].eq(1).all()


@pytest.mark.parametrize("name", [n for n in vllm.__all__ if "cache" in n])
def test_an_uncovered_dtype_lists_the_covered(device: str, name: str) -> None:
    given = arguments(name, device)
    with pytest.raises(ValueError, match=r"`nvfp4`, but kvrope covers only .*fp8_e4m3"):
        FUNCTIONS[name](**{**given, "kv_cache_dtype": "nvfp4"})
    assert are_equal(given, arguments(name, device))


@pytest.mark.parametrize("name", vllm.__all__)
def test_each_misshapen_tensor_is_named(device: str, name: str) -> None:
    given = arguments(name, device)
    unread = {"token_to_seq", "scale"} if "gather" in name else set()
    for key in {key for key, value in given.items() if isinstance(value, Tensor)} - unread:
        with pytest.raises(ValueError, match=f"`{key}`"):
            FUNCTIONS[name](**{**given, key: given[key].new_zeros(2, 5, 7, 3)})
    assert are_equal(given, arguments(name, device))
