"""How many times faster than its peers kvrope means to be."""

from dataclasses import dataclass

TARGET_TOKENS = (1, 512, 16384)
# No workload may take longer than this many times ggml's.
MOST_OF_GGML = 1.03


@dataclass(frozen=True)
class Target:
    """The least ratio to the fastest peer at each of `TARGET_TOKENS`."""

    label: str
    stem: str
    ratios: tuple[float, float, float]

    def workload(self, tokens: int) -> str:
        return f"{self.stem}/{tokens}t"


TARGETS = (
    Target("rope_set_rows, f32 → f16", "rope_set_rows/f32-f16", (1.3, 2.2, 4.3)),
    Target("append_kv, f32 → f16", "append_kv/f32-f16", (3, 3, 3.4)),
    Target("append_kv, f32 → f16, with norm", "append_kv/f32-f16/norm", (3, 3, 3.4)),
    Target("append_kv, f32 → q8_0", "append_kv/f32-q8_0", (5, 3.5, 3.5)),
    Target("append_kv, f32 → q4_0", "append_kv/f32-q4_0", (5, 3.5, 3.5)),
    Target("append_kv, bf16", "append_kv/bf16-bf16", (2.8, 1.5, 1.25)),
    Target("append_kv, bf16 → fp8, Q too", "append_kv/bf16-f8e4m3/q-fp8", (1.5, 1.1, 1.25)),
)
