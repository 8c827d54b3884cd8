"""When two outputs count as the same. The arrays are NumPy's or PyTorch's."""

from dataclasses import dataclass
from typing import Any

from formats import STEP

# ggml computes its angles in f32, which costs it about 0.004 at the positions used.
ANGLE_ERROR = 0.005
# Peers round queries, and XQA its weights too, to 8 bits.
ATTENTION_ERROR = 0.08
# What two approximate divisions and a product can lose: eight steps of an f32.
DIVISION_ERROR = 2**-20


def disagreement(ours: Any, theirs: Any, dtype: str, error: float) -> str | None:
    """Values agree within one step of their type, plus `error` of the largest."""
    largest = float(abs(ours).max())
    limit = largest * (STEP[dtype] + error)
    difference = float(abs(ours - theirs).max())
    if largest == 0:
        return "is all zeros"
    return None if difference <= limit else f"differs by {difference:.3g}, over {limit:.3g}"


@dataclass(frozen=True)
class Coded:
    """Groups along the last axis: each code's bits and value, and the group's one scale."""

    bits: Any
    codes: Any
    scales: Any


@dataclass(frozen=True)
class Counts:
    """How many codes were compared, and how many codes and scales of each kind differ."""

    codes: int = 0
    code_ties: int = 0
    scale_ties: int = 0
    scales_of_zeros: int = 0
    wrong: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(vars(other)[name] + count for name, count in vars(self).items()))


def near(a: Any, b: Any) -> Any:
    return abs(a - b) <= DIVISION_ERROR * abs(a)


def count(ours: Coded, theirs: Coded, values: Any, wanted_scales: Any) -> Counts:
    """A tie is a value or a scale that lay, before rounding, where its two results part."""
    a, b = ours.scales, theirs.scales
    # Scales are rounded to the nearest, or up to a power of two.
    at_edge = near(wanted_scales, (a + b) / 2) | (near(wanted_scales, (a + b) / 3) & twofold(a, b))
    scale_ties = (a != b) & at_edge
    of_zeros = (a != b) & (wanted_scales == 0)
    midway = near(values, (ours.codes + theirs.codes) / 2 * a)
    differing = ours.bits != theirs.bits
    code_ties = differing & (midway | (scale_ties & ~near(a, b)))
    codes, scales, zeros = (int(mask.sum()) for mask in (code_ties, scale_ties, of_zeros))
    wrong = int(differing.sum()) + int((a != b).sum()) - codes - scales - zeros
    return Counts(len(values.reshape(-1)), codes, scales, zeros, wrong)


def twofold(a: Any, b: Any) -> Any:
    return (a == 2 * b) | (b == 2 * a)
