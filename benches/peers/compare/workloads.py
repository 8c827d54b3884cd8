"""What is compared. The names are those of `kvrope bench`."""

from dataclasses import dataclass

Q_HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
TOKEN_COUNTS = (1, 32, 512, 4096, 16384)
LARGE = 16384
SQUARE = 8192
ROPE_BASE = 10000.0
NORM_EPS = 1e-6

KVROPE, GGML, FLASHINFER, TORCH = "kvrope", "ggml", "FlashInfer", "torch.compile"
WGSL = "kvrope WGSL"
PEERS = (GGML, FLASHINFER, TORCH)


@dataclass(frozen=True)
class Workload:
    """One operation at one size. Without `tokens`, it runs on a square matrix."""

    op: str
    src: str
    dst: str
    variant: str = ""
    tokens: int | None = None
    peers: tuple[str, ...] = (GGML,)

    @property
    def name(self) -> str:
        size = f"{self.tokens}t" if self.tokens else f"{SQUARE}x{SQUARE}"
        return "/".join(filter(None, (self.op, f"{self.src}-{self.dst}", self.variant, size)))

    @property
    def layers(self) -> int:
        return 32 if self.tokens and self.tokens < 4096 else 8

    @property
    def rotates(self) -> bool:
        return self.op in ("rope", "rope_set_rows", "append_kv")


def fused(tokens: int) -> list[Workload]:
    return [
        Workload("rope_set_rows", "f32", "f16", "", tokens),
        Workload("append_kv", "f32", "f16", "", tokens),
        Workload("append_kv", "f32", "f16", "norm", tokens),
        *(Workload("append_kv", "f32", dst, "", tokens) for dst in ("q8_0", "q4_0", "iq4_nl")),
        Workload("append_kv", "bf16", "bf16", "", tokens, (FLASHINFER, TORCH)),
        Workload("append_kv", "bf16", "f8e4m3", "q-fp8", tokens, (FLASHINFER,)),
    ]


def single(tokens: int) -> list[Workload]:
    stored = ("f16", "q8_0", "q4_0", "q5_1", "iq4_nl")
    return [
        *(Workload("cpy", "f32", dst, "", tokens) for dst in ("f32", "f16", "q8_0", "q4_0")),
        *(Workload("cpy", src, "f32", "", tokens) for src in ("q8_0", "q4_0")),
        Workload("cpy", "f32", "f32", "permuted", tokens),
        Workload("rope", "f32", "f32", "", tokens),
        *(Workload("set_rows", "f32", dst, "", tokens) for dst in stored),
    ]


SINGLE = [
    *(workload for tokens in (1, 512, LARGE) for workload in single(tokens)),
    Workload("cpy", "f32", "f32", "transposed"),
    Workload("cpy", "f16", "f16", "transposed"),
    Workload("cpy", "f32", "f16", "transposed"),
    Workload("set", "f32", "f32", "copying"),
    Workload("set", "f32", "f32", "in-place"),
]
FUSED = [workload for tokens in TOKEN_COUNTS for workload in fused(tokens)]
ON_WGSL = [Workload("append_kv", "f32", "f16", "", tokens) for tokens in TOKEN_COUNTS]
