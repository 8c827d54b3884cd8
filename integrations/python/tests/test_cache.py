"""`Cache`, which knows its format."""

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import kvrope
from formulas import relative_error, rotated
from kvrope import Cache, Format, Rope

# Each with its bytes for a key and a value of 64, and a bound on its error for Gaussian values.
FORMATS = {
    "q8_0/q4_0": (104, 0.12),
    "q8_0+hadamard=64": (136, 0.01),
    "f16/nvfp4": (164, 0.12),
    "fp8_per_head": (136, 0.04),
    "int8_per_head": (136, 0.01),
    "mxfp8": (132, 0.04),
    "mxfp4": (68, 0.15),
}


def page(cache: Cache, index: int) -> Tensor:
    both = torch.empty(2, 4, 2, 64, device=cache.tensors["k_cache"].device)
    cache.read(*both, pages=torch.tensor([index], device=both.device))
    return both


def filled(cache: Cache, device: str) -> Tensor:
    """Writes page 0, and moves it to page 2."""
    both, slots = torch.randn(2, 4, 2, 64, device=device) * 3, torch.arange(4, device=device)
    cache.append(both[0], both[1], slots)
    cache.move(slots[2:3], slots[:1], by_pages=True)
    return both


@pytest.mark.parametrize("name", FORMATS)
def test_keys_values_and_scales_are_stored_and_move_together(device: str, name: str) -> None:
    cache, (size, bound) = Cache.zeros((3, 4, 2, 64), name, device=device), FORMATS[name]
    both = filled(cache, device)
    assert cache.nbytes == 24 * size
    assert relative_error(page(cache, 2), both) < bound and not page(cache, 1).any()


def test_a_presets_tensors_can_be_indexed_as_their_shapes_say(device: str) -> None:
    cache = Cache.zeros((3, 4, 2, 64), "mxfp4", device=device)
    filled(cache, device)
    for tensor in cache.tensors.values():
        tensor[1, 0] = tensor[0, 1]
    assert torch.equal(page(cache, 1)[:, 0], page(cache, 0)[:, 1])


def test_an_engines_pages_of_a_preset(device: str) -> None:
    pages = torch.zeros(3, 4 * 2 * 68, dtype=torch.uint8, device=device)
    cache = Cache(pages, format=Format("mxfp4", page=(4, 2, 64)))
    both = filled(cache, device)
    assert relative_error(page(cache, 2), both) < 0.15
    assert torch.equal(pages[2], pages[0]) and not pages[1].any()


def test_a_block_types_bytes_are_not_read_as_a_presets(device: str) -> None:
    blocks = kvrope.zeros((3, 4, 2, 64), "q8_0", device=device)
    with pytest.raises(ValueError, match="`k_cache` needs `k_group_scales`"):
        page(Cache(blocks, format="mxfp4"), 0)
    with pytest.raises(ValueError, match="`k_cache`"):
        page(Cache(blocks, format=Format("mxfp4", page=(4, 2, 64))), 0)
    with pytest.raises(ValueError, match="`src` is q4_0, but must be iq4_nl"):
        src, dst = (Cache.zeros((4, 2, 64), name, device=device) for name in ("q4_0", "iq4_nl"))
        dst.move(*torch.arange(2, device=device).view(2, 1), src=src)


def test_a_shift_knows_the_transform(device: str) -> None:
    cache = Cache.zeros((3, 4, 2, 64), Format("f32", hadamard=32), device=device)
    (k, v), deltas = filled(cache, device), torch.full((12,), 5, device=device)
    cache.shift(deltas, Rope(64))
    assert_close(page(cache, 0), torch.stack([rotated(k, deltas[:4]), v]))
