"""A comparison's results, and the JSON file that holds them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from formats import STEP

VERSION = 1
# ggml computes its angles in f32, which costs it about 0.004 at the positions used.
ANGLE_ERROR = 0.005


@dataclass(frozen=True)
class Measured:
    """What a worker saw: the bytes and µs per layer, and samples of each output with its dtype."""

    bytes: int
    micros: list[float]
    outputs: list[tuple[str, NDArray[np.float32]]]

    def disagreement(self, other: "Measured", rotated: bool) -> str | None:
        """Outputs agree within one step of their type, after any error in the angles."""
        for (dtype, ours), (_, theirs) in zip(self.outputs, other.outputs, strict=True):
            largest = float(np.abs(theirs).max())
            limit = largest * (STEP[dtype] + (ANGLE_ERROR if rotated else 0))
            difference = float(np.abs(ours - theirs).max())
            if largest == 0:
                return f"a {dtype} output is all zeros"
            if not difference <= limit:
                return f"a {dtype} output differs by {difference:.3g}, over {limit:.3g}"
        return None


@dataclass(frozen=True)
class Timing:
    workload: str
    library: str
    setting: str
    bytes: int
    median_us: float
    min_us: float
    max_us: float


@dataclass(frozen=True)
class Problem:
    workload: str
    library: str
    setting: str
    message: str


@dataclass
class Results:
    device: str
    software: str
    copy_gbps: float
    timings: list[Timing] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def best(self, workload: str, libraries: Iterable[str]) -> Timing | None:
        """The fastest timing of any of `libraries`, under any setting."""
        found = (t for t in self.timings if t.workload == workload and t.library in libraries)
        return min(found, key=lambda timing: timing.median_us, default=None)

    def share_of_copy(self, timing: Timing) -> float:
        return timing.bytes / timing.median_us / 1e3 / self.copy_gbps

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": VERSION} | asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"its version is {version}")
            fields["timings"] = [Timing(**timing) for timing in fields["timings"]]
            fields["problems"] = [Problem(**problem) for problem in fields["problems"]]
            return Results(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is no comparison of version {VERSION}: {error}") from error
