"""A layer's operation and tensors, described once for kvrope and its peers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from formats import BLOCK, BLOCK_BYTES

TORCH_DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3": torch.float8_e4m3fn,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
}
Q_HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
ROPE_BASE = 10000.0
NORM_EPS = 1e-6
OUTPUTS = ("dst", "q_out", "k_out", "k_cache", "v_cache")


@dataclass(frozen=True)
class Tensor:
    """For blocks and runs, `data` has an extra last axis for the bytes or elements of one."""

    dtype: str
    data: torch.Tensor
    run: int = 0
    scale: float = 1
    static_scales: "Tensor | None" = None
    dynamic_scales: "Tensor | None" = None
    divide: bool = False
    round_first: str | None = None

    @property
    def shape(self) -> list[int]:
        if unit := BLOCK if self.dtype in BLOCK_BYTES else self.run:
            return [*self.data.shape[:-2], self.data.shape[-2] * unit]
        return list(self.data.shape)

    @property
    def byte_strides(self) -> list[int]:
        strides = self.data.stride()[: len(self.shape)]
        return [stride * self.data.element_size() for stride in strides]

    def at(self, rows: torch.Tensor, paged: bool) -> "Tensor":
        """A dense copy of these rows, or of these slots of a paged cache."""
        index = (rows // self.shape[1], rows % self.shape[1]) if paged else rows
        # PyTorch can't index fp8 on every device.
        bits = self.data.view(torch.uint8) if self.data.element_size() == 1 else self.data
        return Tensor(self.dtype, bits[index].contiguous().view(self.data.dtype), self.run)


@dataclass(frozen=True)
class Norm:
    weight: Tensor | None = None
    weight_offset: float = 0


@dataclass(frozen=True)
class Pool:
    """The bytes of a preset's pages, in which kvrope finds the caches by its own layout."""

    preset: str
    data: torch.Tensor  # [pages, page size, bytes for each slot]
    heads: int
    head_size: int


@dataclass
class Layer:
    op: str
    operands: dict[str, Tensor]  # by their names in `kvrope_op`
    rope: tuple[str, int] | None = None  # the mode, and the elements that turn
    norms: dict[str, Norm] = field(default_factory=dict)  # of "q" and "k"
    pool: Pool | None = None
    extras: dict[str, torch.Tensor] = field(default_factory=dict)  # what only peers read

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.operands[name].data if name in self.operands else self.extras[name]

    @property
    def outputs(self) -> set[str]:
        return {"out"} if self.op == "attend" else self.operands.keys() & OUTPUTS

    def is_cache(self, name: str) -> bool:
        return "rows" in self.operands and name in ("dst", "k_cache", "v_cache")

    def written(self, name: str, tensor: Tensor, tokens: torch.Tensor) -> Tensor:
        """What these tokens wrote to `tensor`, which is the output `name` or its scales."""
        if self.is_cache(name):
            return tensor.at(self["rows"][tokens], paged=len(tensor.shape) == 4)
        return tensor.at(tokens, paged=False)

    def bytes_moved(self) -> int:
        """The least that any implementation must read and write, without angles and weights."""
        if self.op == "set":
            return 2 * int(self["dst" if "base" in self.operands else "src"].nbytes)
        total = 0
        for name, tensor in self.operands.items():
            size = tensor.data.nbytes + (s.data.nbytes if (s := tensor.dynamic_scales) else 0)
            if self.is_cache(name):
                slots = torch.Size(tensor.shape[: 2 if len(tensor.shape) == 4 else 1]).numel()
                size = size // slots * len(self["rows"])
            total += 0 if name == "cos_sin" else size
        return total


# Enqueues one layer's work on PyTorch's current stream.
Launch = Callable[[], object]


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


@functools.cache
def cos_sin(positions: int, dims: int, dtype: str) -> Tensor:
    """For each position, every pair's cosine and then every pair's sine."""
    frequencies = ROPE_BASE ** (-torch.arange(0, dims, 2).double() / dims)
    angles = torch.arange(positions)[:, None] * frequencies
    return Tensor(dtype, torch.cat((angles.cos(), angles.sin()), -1).to(TORCH_DTYPES[dtype]))
