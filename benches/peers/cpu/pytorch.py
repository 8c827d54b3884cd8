"""Times PyTorch's attention for the `attention` benchmark, a sample for each line of input.

A line has a dtype, the threads, the batch, the entries, the query heads, the KV heads, the head
size and the calls to make. The answer is the seconds of a call. The heads of a group are passed as
tokens, so that they read the cache once, which `enable_gqa` doesn't.
"""

import functools
import sys
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


@functools.lru_cache(maxsize=1)
def operands(dtype: str, sizes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """Q, K and V. The caches are head-major, as those of transformers are."""
    batch, entries, heads, kv_heads, width = sizes
    q, k, v = (
        torch.rand(batch, kv_heads, rows, width).sub_(0.5).mul_(2 * bound).to(DTYPES[dtype])
        for rows, bound in [(heads // kv_heads, 4), (entries, 1), (entries, 1)]
    )
    first_q, first_k, first_v = (x[0, 0].float() for x in (q, k, v))
    expected = (first_q @ first_k.T / width**0.5).softmax(-1) @ first_v
    found = scaled_dot_product_attention(q, k, v)[0, 0].float()
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-2)
    return q, k, v


@torch.inference_mode()
def main() -> None:
    for line in sys.stdin:
        dtype, *numbers = line.split()
        threads, *sizes, calls = map(int, numbers)
        torch.set_num_threads(threads)
        q, k, v = operands(dtype, tuple(sizes))
        start = time.perf_counter()
        for _ in range(calls):
            scaled_dot_product_attention(q, k, v)
        print((time.perf_counter() - start) / calls, flush=True)


if __name__ == "__main__":
    main()
