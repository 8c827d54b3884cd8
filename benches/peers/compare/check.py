"""Compares the outputs of one layer that kvrope and a peer each ran."""

import numpy as np
import torch
from numpy.typing import NDArray

from agreement import ANGLE_ERROR, ATTENTION_ERROR, Coded, Counts, count, disagreement
from formats import BLOCK_BYTES, E2M1_MAGNITUDES, LARGEST_CODE, decode
from layers import Layer, Tensor

SAMPLED_ROWS = 16


def sample(layer: Layer, name: str) -> NDArray[np.float32]:
    """The values in some of an output's written rows, the first and last among them."""
    tensor = layer.operands[name]
    rows = len(layer["rows"]) if layer.is_cache(name) else tensor.shape[0]
    picked = torch.linspace(0, rows - 1, SAMPLED_ROWS, device=tensor.data.device).long()
    data = layer.written(name, tensor, picked).data.cpu()
    if tensor.dtype in BLOCK_BYTES:
        return decode(tensor.dtype, data.numpy())
    return np.asarray(data.float().numpy())


def bits_and_values(tensor: Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    data = tensor.data.flatten(2)
    if tensor.dtype == "e2m1":
        bits = torch.stack((data & 15, data >> 4), -1).flatten(2).int()
        magnitudes = torch.tensor(E2M1_MAGNITUDES).double()
        return bits, torch.cat((magnitudes, -magnitudes))[bits]
    if tensor.dtype == "u8":
        return data, (data.int() << 23).view(torch.float32).double()
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    return data.view(integers[data.element_size()]), data.float().double()


def coded(layer: Layer, name: str) -> Coded:
    cache, tokens = layer.operands[name], torch.arange(len(layer["rows"]))
    bits, codes = bits_and_values(layer.written(name, cache, tokens))
    scales = torch.ones_like(codes[..., :1])
    if cache.dynamic_scales:
        scales = bits_and_values(layer.written(name, cache.dynamic_scales, tokens))[1]
    grouped = (*scales.shape, -1)
    return Coded(bits.view(grouped), codes.view(grouped), scales[..., None] * cache.scale)


def compare_bytes(ours: Layer, theirs: Layer, lane: str) -> Counts:
    name = f"{lane}_cache"
    a, b = coded(ours, name), coded(theirs, name)
    if not a.codes.any():
        raise ValueError(f"kvrope's {name} is all zeros")
    values = ours[lane].double().view(a.codes.shape)
    wanted = values.abs().amax(-1, keepdim=True) / LARGEST_CODE.get(ours.operands[name].dtype, 1)
    return count(a, b, values, wanted)


def compare(ours: Layer, theirs: Layer, exact: str) -> tuple[list[str], Counts]:
    """What is wrong in the sampled outputs, and the counts for the caches of the `exact` lanes."""
    faults = []
    error = ANGLE_ERROR if ours.rope else ATTENTION_ERROR if ours.op == "attend" else 0
    for name in ours.outputs - {f"{lane}_cache" for lane in exact}:
        pair = sample(ours, name), sample(theirs, name)
        if how := disagreement(*pair, ours.operands[name].dtype, error):
            faults.append(f"{name} {how}")
    return faults, sum((compare_bytes(ours, theirs, lane) for lane in exact), Counts())
