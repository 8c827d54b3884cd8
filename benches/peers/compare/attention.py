"""Attention for one new token of each sequence, in the form that each peer takes."""

import functools
from ctypes import byref

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from interface import address, describe, load, stream
from layers import HEAD_SIZE, KV_HEADS, Q_HEADS, Launch, Layer, Tensor, random, zeros

# drivers/xqa.cu is compiled for it.
PAGE_SIZE = 64
XQA_SCRATCH_BYTES = 256 << 20


def attend(floats: str, sequences: int, caches: list[Tensor], **others: Tensor) -> Layer:
    q = random(floats, sequences, 1, Q_HEADS, HEAD_SIZE)
    q.data.mul_(8)  # so that some entries matter more than others
    operands = {"q": q, "out": zeros(floats, *q.shape), "k_cache": caches[0], "v_cache": caches[1]}
    return Layer("attend", operands | others)


def head_major(entries: int, sequences: int) -> Layer:
    """PyTorch's layout."""
    planes = [random("bf16", sequences, KV_HEADS, entries, HEAD_SIZE).data for _ in "kv"]
    return attend("bf16", sequences, [Tensor("bf16", plane.transpose(1, 2)) for plane in planes])


def paged_fp8(entries: int, sequences: int) -> Layer:
    pages = sequences * entries // PAGE_SIZE
    planes = [random("bf16", pages, PAGE_SIZE, KV_HEADS, HEAD_SIZE).data for _ in "kv"]
    caches = [Tensor("f8e4m3", plane.to(torch.float8_e4m3fn)) for plane in planes]
    table = Tensor("i32", torch.randperm(pages).int().view(sequences, -1))
    lengths = Tensor("i32", torch.full((sequences,), entries).int())
    return attend("bf16", sequences, caches, pages=table, lengths=lengths)


def masked(entries: int, sequences: int, dtype: str) -> Layer:
    """As llama.cpp calls it."""
    caches = [random(dtype, sequences, entries, KV_HEADS, HEAD_SIZE) for _ in "kv"]
    return attend("f32", sequences, caches, mask=zeros("f16", sequences, 1, 1, entries))


def pytorch(backend: SDPBackend, layer: Layer) -> Launch:
    q, k, v = (layer[name].transpose(1, 2) for name in ("q", "k_cache", "v_cache"))

    def launch() -> None:
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, enable_gqa=True)
        # It picks its own output, and a copy would count against it.
        layer.operands["out"] = Tensor("bf16", out.transpose(1, 2))

    return launch


def cudnn(layer: Layer) -> Launch:
    return pytorch(SDPBackend.CUDNN_ATTENTION, layer)


def flash(layer: Layer) -> Launch:
    return pytorch(SDPBackend.FLASH_ATTENTION, layer)


@functools.cache
def xqa_workspace() -> tuple[torch.Tensor, torch.Tensor]:
    """Its semaphores and its scratch memory, which all layers share."""
    return torch.zeros(1 << 16, dtype=torch.int32), zeros("u8", XQA_SCRATCH_BYTES).data


def xqa(layer: Layer) -> Launch:
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    arguments = (byref(describe(layer)), multiprocessors, *map(address, xqa_workspace()))
    return lambda: load("xqa").driver_attend(*arguments, stream())
