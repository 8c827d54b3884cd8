"""KV-cache kernels as PyTorch operations, on CUDA and the CPU.

`kvrope.transformers` gives a model a quantised cache and attention over it, and `kvrope.vllm` has
vLLM's operations.
"""

from kvrope import vllm
from kvrope._cache import Cache, measure_balance, zeros
from kvrope._operations import append_kv, attend, move_kv, read_kv, rope, shift, take_row_fault
from kvrope._settings import Format, Rope, Stages

__all__ = [
    "Cache",
    "Format",
    "Rope",
    "Stages",
    "append_kv",
    "attend",
    "measure_balance",
    "move_kv",
    "read_kv",
    "rope",
    "shift",
    "take_row_fault",
    "vllm",
    "zeros",
]
