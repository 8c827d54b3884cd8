"""Measures the rotation that a transformers model applies, without reading how it is computed.

One attention layer runs on random projections, at position 0 and at position 1. The linear map
between the two sets of keys is the rotation: its entries give the pairs and their frequencies.
"""

import copy
import inspect
import math
import sys
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest import mock

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

Json = dict[str, Any]
TOKENS = 600  # More than the widest head, so that the keys determine the map.
NOISE = 1e-11


@dataclass
class Rotation:
    """What one layer does to its keys."""

    heads: int
    kv_heads: int
    head_dim: int
    magnitude: float
    distance: int  # between the two elements of a pair
    frequencies: list[float]  # of the pairs that turn
    axes: list[int] | None  # for each of them, where positions have three axes


class ReachedAttention(Exception):
    """Carries the rotated queries and keys out of the layer."""


class RandomProjection(torch.nn.Module):
    """Stands in for a matrix product, so that a layer of any size needs no weights."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features
        self.weight = torch.zeros(1)
        self.output: torch.Tensor | None = None

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        if self.output is None:
            self.output = torch.empty(1, TOKENS, self.features, dtype=torch.half).uniform_(-1, 1)
        return self.output.double()


def compute_in_f64() -> None:
    """Makes the casts to f32 in transformers' formulas casts to f64."""
    torch.set_default_dtype(torch.float64)
    for owner, name, value in [
        (torch, "float", torch.float64),
        (torch, "float32", torch.float64),
        (torch.Tensor, "float", torch.Tensor.double),
    ]:
        mock.patch.object(owner, name, value).start()


def text_config(config: Json) -> Any:
    """The language model's configuration, as transformers loads it from a file."""
    loaded = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    return loaded.get_text_config()


def weightless_model(config: Any) -> Any:
    module = getattr(transformers.models, model_type_to_module_name(config.model_type))
    name = type(config).__name__.removesuffix("Config") + "Model"
    config._attn_implementation = "sdpa" if config.model_type == "falcon" else "eager"
    with torch.device("meta"):
        return getattr(module, name)(config)


def attention_layer(model: Any, layer_type: str | None) -> Any:
    """The first attention layer of that type, ready to run."""
    index = model.config.layer_types.index(layer_type) if layer_type else 0
    layer = next(
        module
        for module in model.modules()
        if type(module).__name__.endswith("Attention") and getattr(module, "layer_idx", 0) >= index
    )
    for name, child in layer.named_children():
        if isinstance(child, torch.nn.Linear):
            setattr(layer, name, RandomProjection(child.out_features))
    layer.to_empty(device="cpu")
    for parameter in layer.parameters():
        parameter.data.fill_(1)
    if hasattr(layer, "indexer"):  # Sparse attention picks its keys after rotating them.
        layer.indexer.forward = mock.Mock()
    return layer


def run_until_attention(layer: Any, arguments: Json) -> tuple[torch.Tensor, torch.Tensor]:
    """Queries and keys as attention receives them: `[1, heads, TOKENS, head size]`."""

    def stop(*passed: Any, **_: Any) -> NoReturn:
        raise ReachedAttention(*[value for value in passed if torch.is_tensor(value)][:2])

    parameters = inspect.signature(layer.forward).parameters
    required = [n for n, p in parameters.items() if p.default is p.empty and n != "kwargs"]
    arguments = dict.fromkeys(required) | {k: v for k, v in arguments.items() if k in parameters}
    modeling = sys.modules[type(layer).__module__]
    try:
        with (
            mock.patch.object(modeling, "eager_attention_forward", stop, create=True),
            mock.patch.object(modeling, "build_attention_mask_from_topk", create=True),
            mock.patch.object(layer, "_attn", stop, create=True),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", stop),
        ):
            layer(**arguments)
    except ReachedAttention as reached:
        return reached.args[0], reached.args[1]
    raise AssertionError("the layer never reached attention")


def turning_pairs(before: torch.Tensor, after: torch.Tensor) -> dict[tuple[int, int], float]:
    """The angle of each pair of elements. Fails unless the map is just such a rotation."""
    matrix = torch.linalg.lstsq(before, after).solution
    rebuilt = torch.eye(len(matrix))
    angles = {}
    for a, b in (matrix.triu(1).abs() > NOISE).nonzero().tolist():
        angle = angles[a, b] = math.atan2(matrix[a, b], matrix[a, a])
        rebuilt[a, a] = rebuilt[b, b] = math.cos(angle)
        rebuilt[a, b], rebuilt[b, a] = math.sin(angle), -math.sin(angle)
    assert (matrix - rebuilt).abs().max() < NOISE
    return angles


@torch.no_grad()
def measure(config: Json, layer_type: str | None = None, seq_len: int | None = None) -> Rotation:
    """The rotation of the model that `config` describes."""
    torch.manual_seed(0)
    model = weightless_model(text_config(config))
    layer = attention_layer(model, layer_type)
    rotary = type(model.rotary_emb)(model.config)
    axis_count = 3 if hasattr(rotary, "mrope_section") else 1
    hidden = torch.zeros(1, 1, 1).expand(1, TOKENS, model.config.hidden_size)

    def run(axis: int, position: int) -> tuple[torch.Tensor, torch.Tensor, float]:
        positions = torch.zeros(axis_count, 1, TOKENS, dtype=torch.long)
        positions[axis] = position
        positions[..., -1] = (seq_len or 1) - 1  # The last token only tells the length.
        positions = positions.squeeze(0)
        typed = [layer_type] if isinstance(getattr(rotary, "rope_type", None), dict) else []
        table = rotary(hidden, positions, *typed)
        arguments = {"hidden_states": hidden, "position_embeddings": table, "shared_kv_states": {}}
        # At position 0 the table holds only zeros and the magnitude.
        magnitude = max(part.flatten()[0].abs().item() for part in table)
        return *run_until_attention(layer, arguments | {"position_ids": positions}), magnitude

    queries, keys, magnitude = run(0, 0)
    kv_heads, columns = keys.shape[1], torch.arange(keys.shape[-1])
    if hasattr(layer, "kv_a_proj_with_mqa"):
        # Latent attention has one rotary key, which transformers may reorder after rotating it.
        projected = layer.kv_a_proj_with_mqa(hidden)[0, :-1, -layer.qk_rope_head_dim :]
        kv_heads, columns = 1, (projected.T @ keys[0, 0, :-1]).argmax(dim=1)

    turns = sorted(
        (pair, angle, axis)
        for axis in range(axis_count)
        for pair, angle in turning_pairs(
            keys[0, 0, :-1, columns], run(axis, 1)[1][0, 0, :-1, columns]
        ).items()
    )
    distance = turns[0][0][1]
    firsts = [2 * i if distance == 1 else i for i in range(len(turns))]
    assert [pair for pair, _, _ in turns] == [(a, a + distance) for a in firsts]
    return Rotation(
        heads=queries.shape[1],
        kv_heads=kv_heads,
        head_dim=len(columns),
        magnitude=magnitude,
        distance=distance,
        frequencies=[angle for _, angle, _ in turns],
        axes=[axis for _, _, axis in turns] if axis_count > 1 else None,
    )
