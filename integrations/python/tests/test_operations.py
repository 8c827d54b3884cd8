"""The operations' results, against formulas in plain PyTorch."""

import pickle
from typing import Any

import pytest
import torch
from torch.testing import assert_close

import kvrope
from formulas import angles, fp8, relative_error, rms_norm, rotated, table, turned
from kvrope import Cache, Format, Rope, Stages

ROPE = Rope(64)

# Each format with its bytes for a head of 64, and a bound on its error for Gaussian values.
FORMATS = {
    "f32": (256, 1e-6),
    "f16": (128, 5e-4),
    "bf16": (128, 4e-3),
    "f8e4m3": (64, 0.04),
    "f8e5m2": (64, 0.08),
    "q8_0": (68, 0.01),
    "q5_0": (44, 0.06),
    "q5_1": (48, 0.06),
    "q4_0": (36, 0.12),
    "q4_1": (40, 0.12),
    "iq4_nl": (36, 0.12),
    "i8": (64, 0.35),
    "e2m1": (32, 0.2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_packed_projection_goes_into_head_major_pages(device: str, dtype: torch.dtype) -> None:
    qkv = torch.randn(2, 3, 8, 64, device=device, dtype=dtype)
    q, k, v = qkv.split([4, 2, 2], dim=2)
    old_q, old_k, old_v = q.clone(), k.clone(), v.clone()
    pages = torch.zeros(2, 3, 2, 4, 64, device=device, dtype=dtype).transpose(2, 3)
    slots = torch.tensor([[5, -1, 0], [11, 2, 7]], device=device)
    positions = torch.tensor([[0, 1, 2], [70, 71, 1_000_000]], device=device)

    kvrope.append_kv(k, pages[0], slots, v=v, v_cache=pages[1], q=q, positions=positions, rope=ROPE)

    expected, kept = torch.zeros(2, 12, 2, 64, device=device, dtype=dtype), slots >= 0
    expected[0, slots[kept]], expected[1, slots[kept]] = rotated(old_k, positions)[kept], v[kept]
    assert_close(pages.flatten(1, 2), expected)
    assert_close(q, rotated(old_q, positions))
    assert torch.equal(k, old_k) and torch.equal(v, old_v)


@pytest.mark.parametrize("name", FORMATS)
def test_each_dtype_reads_back(device: str, name: str) -> None:
    size, bound = FORMATS[name]
    k, slots = torch.randn(5, 2, 64, device=device), torch.tensor([9, 0, 3, 4, 1], device=device)
    cache, out = kvrope.zeros((3, 4, 2, 64), name, device=device), torch.empty_like(k)
    kvrope.append_kv(k, cache, slots, format=name)
    kvrope.read_kv(cache, out, slots=slots, format=name)
    assert cache.nbytes == 24 * size
    assert bound / 20 < relative_error(out, k) + 1e-7 < bound


def test_deepseeks_entry_is_one_call(device: str) -> None:
    q, rotary, latent = (torch.randn(2, *s, device=device) for s in [(3, 192), (1, 64), (1, 512)])
    cache, at = Cache.zeros((1, 4, 1, 576), "deepseek_v32", device=device), q.new_tensor([3, 1])
    at, q_out = at.long(), torch.empty_like(q)
    cache.append(rotary, latent, at, q=q, q_out=q_out, query_prefix=128, positions=at, rope=ROPE)
    entries = cache.tensors["k_cache"].view(4, 1, 656)
    assert_close(entries[at, :, 528:].view(torch.bfloat16), rotated(rotary, at).bfloat16())
    assert_close(q_out, torch.cat([q[..., :128], rotated(q[..., 128:], at)], -1))


def test_static_scales_and_the_fp8_copy_of_q(device: str) -> None:
    q, k = torch.randn(2, 3, 2, 64, device=device)
    cache, q_copy = torch.zeros(2, 3, 2, 64, device=device, dtype=torch.float8_e4m3fn)
    scale, slots = torch.tensor([0.3, 0.007], device=device), torch.arange(3, device=device)
    dividing = Format("f8e4m3", divide=True, round_first="bf16")
    halved = Format("f8e4m3", scale=2)
    kvrope.append_kv(
        k, cache, slots, format=dividing, k_scale=scale, q=q, q_copy=q_copy, q_format=halved
    )
    assert torch.equal(cache.view(torch.uint8), fp8(k.bfloat16().float() / scale[:, None]))
    assert torch.equal(q_copy.view(torch.uint8), fp8(q / 2))


def test_group_scales_in_a_tensor_of_their_own(device: str) -> None:
    k, slots = torch.randn(2, 2, 64, device=device), torch.arange(2, device=device)
    codes = torch.zeros(4, 2, 64, device=device, dtype=torch.float8_e4m3fn)
    scales, out = torch.zeros(4, 2, 2, device=device, dtype=torch.uint8), torch.empty_like(k)
    kvrope.append_kv(k, codes, slots, format="mxfp8", k_group_scales=scales)
    kvrope.move_kv(codes, slots + 2, slots, format="mxfp8", dst_group_scales=scales)
    kvrope.read_kv(codes, out, slots=slots + 2, k_group_scales=scales)

    groups = k.unflatten(-1, (2, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    expected = fp8(groups / exponents.exp2()).view(torch.float8_e4m3fn).float() * exponents.exp2()
    assert torch.equal(scales[2:], (exponents[..., 0] + 127).byte())
    assert torch.equal(out, expected.flatten(-2))


def test_key_pages_of_five_axes(device: str) -> None:
    k, pages = torch.randn(8, 2, 64, device=device), torch.zeros(2, 2, 16, 4, 4, device=device)
    kvrope.append_kv(k, pages, torch.arange(8, device=device))
    assert torch.equal(pages.permute(0, 3, 1, 2, 4).reshape(8, 2, 64), k)


def test_stages(device: str) -> None:
    q, k, v = torch.randn(3, 3, 2, 64, device=device) + 1
    weight, bias = torch.randn(2, 64, device=device)
    at, (k_cache, v_cache, q_out) = torch.arange(3, device=device), torch.zeros(3, *k.shape).to(k)
    kvrope.append_kv(
        k,
        k_cache,
        at,
        v=v,
        v_cache=v_cache,
        q=q,
        q_out=q_out,
        positions=at,
        rope=ROPE,
        q_stages=Stages(rms_norm=1e-6, weight_offset=1, position_scale=(0.1, 2, 1)),
        q_weight=weight,
        k_stages=Stages(layer_norm=1e-5, norm_after_rope=True),
        k_weight=weight,
        k_bias=bias,
        v_stages=Stages(hadamard=2),
    )
    factor = 1 + 0.1 * ((at + 1) // 2).log1p()[:, None, None]
    assert_close(q_out, rotated(rms_norm(q, 1e-6) * (1 + weight), at) * factor)
    assert_close(k_cache, torch.layer_norm(rotated(k, at), [64], weight, bias, 1e-5))
    assert_close(v_cache[..., 1::2], (v[..., ::2] - v[..., 1::2]) / 2**0.5)

    kvrope.read_kv(v_cache, q_out, slots=at, k_hadamard=2)
    assert_close(q_out, v)


def test_padding(device: str) -> None:
    k, cache = torch.ones(4, 1, 8, device=device), torch.zeros(3, 1, 8, device=device)
    slots = torch.tensor([0, 2, -1], device=device)
    kvrope.append_kv(k, cache, slots, allow_fewer_slots=True, reserved_slot=0)
    assert cache[:, 0, 0].tolist() == [0, 0, 1]


def test_a_lost_token_is_an_error_once(device: str) -> None:
    k, cache = torch.ones(2, 1, 8, device=device), torch.zeros(3, 1, 8, device=device)
    slots = torch.tensor([1, 3], device=device)
    if device == "cuda":
        kvrope.append_kv(k, cache, slots)
        assert kvrope.take_row_fault(device)
        kvrope.append_kv(k, cache, slots)
        torch.cuda.synchronize()
    with pytest.raises(IndexError, match="past the end"):
        kvrope.append_kv(k, cache, slots)
    kvrope.append_kv(k, cache, slots - 1)
    assert cache.all()


@pytest.mark.parametrize("with_keys", [False, True])
def test_rope_in_place_and_from_a_table(device: str, with_keys: bool) -> None:
    q, k = torch.randn(2, 2, 3, 2, 64, device=device)
    at, cos_sin = torch.tensor([4, 0, 9], device=device), table(10, 32, device)
    old_q, old_k, out = q.clone(), k.clone(), torch.empty_like(q)
    kvrope.rope(q, at, ROPE, k=k if with_keys else None)
    assert_close((q, k), (rotated(old_q, at), rotated(old_k, at) if with_keys else old_k))

    part = Rope(32, mode="normal", offset=16)
    kvrope.rope(q, at, part, k=k if with_keys else None, q_out=out, cos_sin=cos_sin)
    cos, sin = cos_sin[at].chunk(2, -1)
    assert_close(out, turned(q, cos, sin, neox=False, offset=16))


def test_position_axes(device: str) -> None:
    q, at = torch.randn(2, 1, 8, device=device), torch.tensor([[1, 2], [30, 40], [500, 600]])
    theta = angles(at.to(device), 8)[[0, 0, 1, 2], :, [0, 1, 2, 3]].T
    for rope in Rope(8, axes=[0, 0, 1, 2]), Rope(8, mode="mrope", sections=(2, 1, 1, 0)):
        out = torch.empty_like(q)
        kvrope.rope(q, at.to(device), rope, q_out=out)
        assert_close(out, turned(q, theta.cos(), theta.sin()))


def test_a_rope_from_a_dict(device: str) -> None:
    scaling = {"rope_type": "linear", "factor": 4.0}
    config = {"model_type": "llama", "head_dim": 64, "rope_theta": 500.0, "rope_scaling": scaling}
    rope = pickle.loads(pickle.dumps(Rope.from_config(config)))
    q, at = torch.randn(2, 1, 64, device=device), torch.tensor([8, 4000], device=device)
    expected = rotated(q, at // 4, 500.0)
    kvrope.rope(q, at, rope)
    assert_close(q, expected)


def test_a_rope_that_depends_on_the_length_and_the_layer(device: str) -> None:
    config: dict[str, Any] = {"model_type": "smollm3", "head_dim": 64, "rope_theta": 500.0}
    config.update(num_hidden_layers=2, no_rope_layers=[1, 0], max_position_embeddings=16)
    config.update(rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(ValueError, match="as `seq_len`"):
        Rope.for_layers(config, 2)
    with pytest.raises(ValueError, match=r"`Rope\.for_layers`"):
        Rope.from_config(config, seq_len=128)
    first, second = Rope.for_layers(config, 2, seq_len=128)
    assert first is not None and second is None
    q, at = torch.randn(2, 1, 64, device=device), torch.tensor([8, 100], device=device)
    expected = rotated(q, at, 500 * 15 ** (64 / 62))
    kvrope.rope(q, at, first)
    assert_close(q, expected)


def test_shifting_and_turning_on_read(device: str) -> None:
    cache, deltas = torch.randn(4, 2, 64, device=device), torch.tensor([-3, 5], device=device)
    slots, expected = torch.tensor([2, 0], device=device), cache.clone()
    expected[slots] = rotated(cache[slots], deltas)
    out = torch.empty(2, 2, 64, device=device)
    kvrope.read_kv(cache, out, slots=slots, deltas=deltas, rope=ROPE)
    kvrope.shift(cache, deltas, ROPE, slots=slots)
    assert_close((cache, out), (expected, expected[slots]))


def test_moves_within_a_cache(device: str) -> None:
    cache = torch.arange(4.0, device=device).view(4, 1, 1).repeat(1, 2, 8)
    slots = torch.arange(3, device=device)
    kvrope.move_kv(cache, slots + 1, slots)
    assert cache[:, 1, 7].tolist() == [0, 0, 1, 2]
    kvrope.move_kv(cache, slots[1:2], slots[2:], disjoint=True)
    assert cache[:, 1, 7].tolist() == [0, 1, 1, 2]
    kvrope.move_kv(cache, slots + 1, slots, in_order=True)
    assert not cache.any()


def test_a_head_of_zeros_under_a_small_scale(device: str) -> None:
    k, slots = torch.zeros(1, 1, 64, device=device), torch.tensor([0], device=device)
    cache, out = Cache.zeros((1, 1, 64), Format("mxfp8", scale=0.125), device=device), k + 1
    cache.append(k, None, slots)
    cache.read(out, slots=slots)
    assert not out.any()


def test_no_tokens(device: str) -> None:
    k, cache = torch.empty(0, 2, 64, device=device), torch.ones(2, 2, 64, device=device)
    at = torch.empty(0, dtype=torch.int64, device=device)
    kvrope.append_kv(k, cache, at, q=k.clone(), positions=at, rope=ROPE)
    assert cache.all()


def test_autograd_notices_a_write(device: str) -> None:
    weight = torch.ones(1, 1, 8, device=device, requires_grad=True)
    cache = torch.ones(1, 1, 8, device=device)
    loss = (weight * cache).sum()
    with torch.no_grad():
        kvrope.append_kv(weight, cache, torch.tensor([0], device=device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.backward(loss)
