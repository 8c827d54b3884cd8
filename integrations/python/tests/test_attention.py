"""`attend`, against PyTorch's attention in f64 over what the cache decodes to."""

import runpy
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from formulas import relative_error
from kvrope import Cache

BATCH, ENTRIES, HEADS, SIZE = 2, 48, 4, 64


def filled(name: str, device: str, value_size: int = SIZE) -> tuple[Cache, Tensor, Tensor]:
    """A dense cache, and its keys and values for each query head."""
    cache = Cache.zeros((BATCH, ENTRIES, 2, SIZE), name, value_size=value_size, device=device)
    k, v = (torch.randn(BATCH, ENTRIES, 2, size, device=device) for size in (SIZE, value_size))
    slots = torch.arange(BATCH * ENTRIES, device=device).view(BATCH, -1)
    cache.append(k, v, slots)
    cache.read(k, v, slots=slots)
    return cache, k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    heads_first = (x.double().transpose(1, 2) for x in (q, k, v))
    out: Tensor = scaled_dot_product_attention(*heads_first, attn_mask=mask).transpose(1, 2)
    return out


@pytest.mark.parametrize(
    "name", ["f32", "bf16", "f8e4m3", "q8_0", "q8_0/q4_0", "q4_0+hadamard=64", "mxfp4"]
)
def test_each_sequence_has_its_length(device: str, name: str) -> None:
    (cache, k, v), q = filled(name, device), torch.randn(BATCH, 3, HEADS, SIZE, device=device)
    lengths, entries = torch.tensor([48, 5], device=device), torch.arange(ENTRIES, device=device)
    own = lengths.view(-1, 1, 1, 1) - 3 + entries[:3, None]
    error = relative_error(cache.attend(q, lengths=lengths), attention(q, k, v, entries <= own))
    assert error < {"f32": 2e-6, "bf16": 1e-2}.get(name, 2e-3)


@pytest.mark.parametrize("by", ["pages", "slots"])
def test_indices_windows_and_starts(device: str, by: str) -> None:
    cache, k, v = filled("q8_0", device, value_size=32)
    tensors = {name: x.view(6, 16, 2, -1).flip(0) for name, x in cache.tensors.items()}
    paged = Cache(**tensors, format="q8_0", value_size=32)
    pages, entries = 5 - torch.arange(6, device=device).view(2, 3), torch.arange(48, device=device)
    indices = {"pages": pages, "slots": pages.repeat_interleave(16, 1) * 16 + entries % 16}
    q = torch.randn(BATCH, 1, HEADS, SIZE, device=device, dtype=torch.float16)
    lengths, starts = torch.tensor([[40, 20], [0, 15]], device=device)
    found = paged.attend(q, **{by: indices[by]}, lengths=lengths, starts=starts, window=10)
    seen = torch.stack([(entries >= 30) & (entries < 40), (entries >= 15) & (entries < 20)])
    assert found.dtype == q.dtype
    assert relative_error(found, attention(q, k, v, seen[:, None, None])) < 2e-3


def test_a_mask_a_cap_and_sinks(device: str) -> None:
    (cache, k, v), q = filled("f32", device), torch.randn(BATCH, 2, HEADS, SIZE, device=device)
    mask, sinks = torch.randn(BATCH, 2, 1, ENTRIES, device=device), q[0, 0, :, 0] + 3
    mask[..., ::3], lse = -torch.inf, torch.empty(BATCH, 2, HEADS, device=device)
    found = cache.attend(q, mask=mask, sinks=sinks, lse=lse, scale=0.2, soft_cap=1.5)

    scores = 1.5 * (0.2 * torch.einsum("bthd,bnhd->bthn", q.double(), k.double()) / 1.5).tanh()
    total = (scores + mask).logsumexp(-1).logaddexp(sinks.double())
    weights = (scores + mask - total[..., None]).exp()
    assert relative_error(found, torch.einsum("bthn,bnhd->bthd", weights, v.double())) < 1e-5
    assert relative_error(lse, total) < 1e-5


@pytest.mark.parametrize(
    ("options", "name"),
    [({"window": 4}, "lengths"), ({"soft_cap": -1.0}, "soft_cap"), ({"lengths": [1]}, "lengths")],
)
def test_a_wrong_argument(device: str, options: dict[str, Any], name: str) -> None:
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        filled("f32", device)[0].attend(torch.ones(BATCH, 1, HEADS, SIZE, device=device), **options)


def test_the_paged_engine(device: str) -> None:
    example = runpy.run_path(str(Path(__file__).parents[1] / "paged_engine.py"))
    assert example["largest_error"](device) < 0.05
