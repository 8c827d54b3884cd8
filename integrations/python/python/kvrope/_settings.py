"""What a call is told apart from its tensors.

An operation's schema takes strings and no objects, so each of these is a string of JSON inside.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import torch

from kvrope import _native

Mode = Literal["neox", "normal", "mrope", "imrope", "vision"]


def _dumps(fields: dict[str, Any]) -> str:
    # NumPy's numbers and arrays, and tensors, all have `tolist`.
    return json.dumps(fields, allow_nan=False, default=lambda value: value.tolist())


@torch.compiler.assume_constant_result
def _spec(kind: str, fields: dict[str, Any]) -> str:
    checks = {
        "Rope": _native.check_rope,
        "Format": _native.check_format,
        "Stages": _native.check_stages,
    }
    spec = _dumps(fields)
    checks[kind](spec)
    return spec


class Setting:
    """An immutable value. `torch.ops.kvrope` takes its `spec` in its place."""

    spec: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and other.spec == self.spec

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spec})"


class Rope(Setting):
    """A rotation, with exact angles at every position. It serves all devices.

    Args:
        dims: How many elements of each head are rotated.
        base: Frequencies fall from 1 towards `1 / base`.
        mode: `neox` pairs element `i` with `i + dims / 2`, and `normal` with its neighbour. The
            others are those of Qwen's vision models, and need `sections`.
        offset: The first rotated element.
        frequencies: Each pair's radians per position, in place of `base`.
        magnitude: Multiplies every rotated pair.
        sections: The number of pairs on each of four position axes.
        axes: Each pair's position axis, in `neox` or `normal` mode.
        inverse: Turns the other way.
    """

    def __init__(
        self,
        dims: int,
        base: float = 10_000.0,
        *,
        mode: Mode = "neox",
        offset: int = 0,
        frequencies: Sequence[float] | None = None,
        magnitude: float = 1.0,
        sections: tuple[int, int, int, int] | None = None,
        axes: Sequence[int] | None = None,
        inverse: bool = False,
    ) -> None:
        given = {
            "dims": dims,
            "base": base,
            "mode": mode,
            "offset": offset,
            "frequencies": frequencies,
            "magnitude": magnitude,
            "sections": sections,
            "axes": axes,
            "inverse": inverse,
        }
        self.spec = _spec("Rope", {"given": given})

    @classmethod
    def from_config(
        cls,
        config: Any,
        *,
        layer_type: str | None = None,
        seq_len: int | None = None,
        mode: Mode | None = None,
    ) -> Self:
        """A model's rotation, with its scaling. What can't be known raises `ValueError`.

        Args:
            config: A transformers config, or the dict of a `config.json`.
            layer_type: Such as `sliding_attention`, where a model's layers differ.
            seq_len: The most tokens in a sequence, which `dynamic` and `longrope` scaling need.
            mode: The pairing, for an unknown family or for permuted weights.
        """
        source = {"json": _json_of(config), "seq_len": seq_len, "mode": mode}
        return cls._from_source({**source, "layer_type": layer_type})

    @classmethod
    def for_layers(
        cls, config: Any, layers: int, *, seq_len: int | None = None, mode: Mode | None = None
    ) -> list[Self | None]:
        """`from_config` for each of a model's first `layers`, with `None` where one has no RoPE."""
        source = {"json": _json_of(config), "seq_len": seq_len, "mode": mode}
        sources = [{**source, "layer": layer} for layer in range(layers)]
        return [
            None if _native.lacks_rope(_dumps({"config": each})) else cls._from_source(each)
            for each in sources
        ]

    @classmethod
    def _from_source(cls, source: dict[str, Any]) -> Self:
        rope = cls.__new__(cls)
        rope.spec = _spec("Rope", {"config": source})
        return rope


def _json_of(config: Any) -> str:
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise TypeError(f"`config` is a {type(config).__name__}, not a config or a dict")
    fields = dict(config) if isinstance(config, Mapping) else config.to_dict()
    return json.dumps(fields, default=str)


class Format(Setting):
    """A cache's type, with changes to the arithmetic that decides its bytes.

    Without any, the name alone does as well.

    Args:
        name: A dtype such as `q8_0` or `f8e4m3`, or a preset such as `mxfp4`. `q8_0/q4_0` is one
            for the keys and one for the values.
        scale: A constant that multiplies fp8, `i8` and `e2m1` codes.
        hadamard: Mixes each run of this many elements before it is stored. Every read undoes it.
        page: `(page_size, H, D)`, where one `uint8` tensor of `[pages, bytes]` holds a preset's
            whole pages as its engine lays them out, with K, V and their scales.
        divide: Divides by the scale, instead of multiplying by its reciprocal.
        round_first: Rounds each value to the model's dtype first, as unfused code does.
        least_peak: A group's largest magnitude counts as at least this.
        least_scale: A group's scale is at least this.
        powers_of_two: Rounds a group's scale up to a power of two.
    """

    def __init__(
        self,
        name: str,
        *,
        scale: float | None = None,
        hadamard: int | None = None,
        page: tuple[int, int, int] | None = None,
        divide: bool | None = None,
        round_first: Literal["f16", "bf16"] | None = None,
        least_peak: float | None = None,
        least_scale: float | None = None,
        powers_of_two: bool | None = None,
    ) -> None:
        fields = {
            "name": name,
            "scale": scale,
            "hadamard": hadamard,
            "page": page,
            "divide": divide,
            "round_first": round_first,
            "least_peak": least_peak,
            "least_scale": least_scale,
            "powers_of_two": powers_of_two,
        }
        self.spec = _spec("Format", fields)


class Stages(Setting):
    """What else happens to Q, K or V: norm, rotation, position scale, Hadamard, in that order.

    Args:
        rms_norm: The eps of an RMS norm over each head. Its weight and bias go to the call.
        layer_norm: The eps of a LayerNorm instead.
        weight_offset: Is added to the norm's weight in f32. Gemma adds 1.
        norm_after_rope: Puts the norm behind the rotation.
        position_scale: `(beta, period, shift)`, to multiply by
            `1 + beta * ln(1 + (position + shift) // period)`.
        hadamard: Mixes each run of this many elements, which helps a quantised cache.
    """

    def __init__(
        self,
        *,
        rms_norm: float | None = None,
        layer_norm: float | None = None,
        weight_offset: float | None = None,
        norm_after_rope: bool = False,
        position_scale: tuple[float, int, int] | None = None,
        hadamard: int | None = None,
    ) -> None:
        if rms_norm is not None and layer_norm is not None:
            raise ValueError("give `rms_norm` or `layer_norm`, not both")
        fields = {
            "rms_norm": rms_norm,
            "layer_norm": layer_norm,
            "weight_offset": weight_offset,
            "norm_after_rope": norm_after_rope,
            "position_scale": position_scale,
            "hadamard": hadamard,
        }
        self.spec = _spec("Stages", fields)


@torch.compiler.assume_constant_result
def amended(spec: str, changes: dict[str, Any]) -> str:
    """A format's string, with some of `Format`'s arguments changed."""
    fields = json.loads(spec) if spec.startswith("{") else {"name": spec}
    return str(_spec("Format", {**fields, **changes}))


def spec_of(value: Any) -> Any:
    """A setting's string, and anything else as it is."""
    return value.spec if isinstance(value, Setting) else value
