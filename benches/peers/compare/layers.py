"""A workload's tensors. They are seeded, so that every library's process gets the same values."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from formats import BLOCK, BLOCK_BYTES, decode
from workloads import HEAD_SIZE, KV_HEADS, Q_HEADS, SQUARE, Workload

TORCH_DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3": torch.float8_e4m3fn,
    "i32": torch.int32,
    "i64": torch.int64,
}
OUTPUTS = ("dst", "q_out", "v_cache")
FIRST_POSITION = 1000
LEAST_SLOTS = 64
SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Tensor:
    """For a block type, `data` holds bytes, with an extra last axis for those of one block."""

    dtype: str
    data: torch.Tensor

    @property
    def shape(self) -> list[int]:
        if self.dtype in BLOCK_BYTES:
            return [*self.data.shape[:-2], self.data.shape[-2] * BLOCK]
        return list(self.data.shape)

    @property
    def byte_strides(self) -> list[int]:
        strides = self.data.stride()[: len(self.shape)]
        return [stride * self.data.element_size() for stride in strides]

    def values_of(self, rows: torch.Tensor) -> NDArray[np.float32]:
        picked = self.data.view(torch.uint8)[rows].cpu()
        if self.dtype in BLOCK_BYTES:
            return decode(self.dtype, picked.numpy())
        return np.asarray(picked.view(self.data.dtype).float().numpy()).ravel()


# Operands by the names of `Call` in drivers/driver.h.
Layer = dict[str, Tensor]


def zeros(dtype: str, *shape: int) -> Tensor:
    if dtype in BLOCK_BYTES:
        blocks = (*shape[:-1], shape[-1] // BLOCK, BLOCK_BYTES[dtype])
        return Tensor(dtype, torch.zeros(blocks, dtype=torch.uint8))
    return Tensor(dtype, torch.zeros(shape, dtype=TORCH_DTYPES[dtype]))


def random(dtype: str, *shape: int) -> Tensor:
    tensor = zeros(dtype, *shape)
    if dtype in BLOCK_BYTES:
        tensor.data.random_(0, 256)
        tensor.data[..., 1] = 0x20  # the scale's high byte: about 0.01
    else:
        tensor.data.uniform_(-1, 1)
    return tensor


def square_layer(workload: Workload) -> Layer:
    layer = {"dst": zeros(workload.dst, SQUARE, SQUARE)}
    if workload.op == "cpy":
        layer["src"] = Tensor(workload.src, random(workload.src, SQUARE, SQUARE).data.t())
    else:
        layer["src"] = random(workload.src, SQUARE, SQUARE // 2)
    if workload.variant == "copying":
        layer["base"] = random(workload.src, SQUARE, SQUARE)
    return layer


def token_layer(workload: Workload, tokens: int, slots: int) -> Layer:
    src, dst = workload.src, workload.dst
    q, kv, row = (Q_HEADS, HEAD_SIZE), (KV_HEADS, HEAD_SIZE), Q_HEADS * HEAD_SIZE
    if workload.variant == "permuted":
        swapped = Tensor(src, random(src, tokens, *q).data.transpose(0, 1))
        return {"src": swapped, "dst": zeros(dst, *swapped.shape)}
    if workload.op in ("cpy", "rope"):
        return {"src": random(src, tokens, *q), "dst": zeros(dst, tokens, *q)}
    if workload.op == "set_rows":
        return {"src": random(src, tokens, row), "dst": zeros(dst, slots, row)}
    layer = {"src": random(src, tokens, *kv), "dst": zeros(dst, slots, *kv)}
    if workload.op == "append_kv":
        layer["q"] = random(src, tokens, *q)
        layer["q_out"] = zeros(dst if workload.variant == "q-fp8" else src, tokens, *q)
        layer["v"] = random(src, tokens, *kv)
        layer["v_cache"] = zeros(dst, slots, *kv)
    if workload.variant == "norm":
        layer["q_norm"] = random("f32", HEAD_SIZE)
        layer["k_norm"] = random("f32", HEAD_SIZE)
    return layer


def build(workload: Workload, count: int) -> list[Layer]:
    """Layers with buffers of their own, which share positions, slots and scratch memory."""
    torch.manual_seed(0)
    tokens = workload.tokens
    if tokens is None:
        return [square_layer(workload) for _ in range(count)]
    slots = max(tokens, LEAST_SLOTS)
    shared: Layer = {}
    if workload.rotates:
        shared["positions"] = Tensor("i32", FIRST_POSITION + torch.arange(tokens).int())
        shared["scratch"] = zeros(workload.src, tokens, Q_HEADS, HEAD_SIZE)
    if workload.op not in ("cpy", "rope"):
        shared["rows"] = Tensor("i64", torch.randperm(slots)[:tokens])
    return [shared | token_layer(workload, tokens, slots) for _ in range(count)]


def is_cache(layer: Layer, name: str) -> bool:
    return "rows" in layer and name in ("dst", "v_cache")


def bytes_moved(workload: Workload, layer: Layer) -> int:
    """The least that any implementation must read and write."""
    if workload.op == "set":
        return 2 * int(layer["dst" if "base" in layer else "src"].data.nbytes)
    return sum(
        tensor.data[: workload.tokens].nbytes if is_cache(layer, name) else tensor.data.nbytes
        for name, tensor in layer.items()
        if name != "scratch"
    )


def clear_outputs(layer: Layer) -> None:
    for name in layer.keys() & OUTPUTS:
        layer[name].data.view(torch.uint8).zero_()


def sample_outputs(layer: Layer) -> list[tuple[str, NDArray[np.float32]]]:
    """Each output's dtype, and the values in some of its written rows, the first and last too."""
    samples = []
    for name in filter(layer.__contains__, OUTPUTS):
        tensor = layer[name]
        written = layer["rows"].data if is_cache(layer, name) else torch.arange(tensor.shape[0])
        picked = torch.linspace(0, len(written) - 1, SAMPLED_ROWS).long()
        samples.append((tensor.dtype, tensor.values_of(written[picked])))
    return samples
