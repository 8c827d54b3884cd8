"""The one table of what is compared: each kind of layer, its sizes and its peers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import attention
import compiled
import drivers
import engines
import plain
import serving
from layers import Launch, Layer
from results import SQUARE


@dataclass(frozen=True)
class Peer:
    library: str
    setting: str  # the kernel, or how it was compiled
    bind: Callable[[Layer], Launch]
    early_release: bool = False  # whether its kernels let the next start before they have stored
    approximate: bool = False  # whether it divides approximately, and so can differ at ties


@dataclass(frozen=True)
class Contest:
    name: str
    build: Callable[[int], Layer]
    peers: tuple[Peer, ...]
    sizes: tuple[int, ...] = (1, 32, 128, 512, 16384)
    exact: str = ""  # the lanes, "k" and "v", whose caches must have the same bytes

    def workload(self, size: int) -> str:
        return f"{self.name}/{size}x{size}" if size == SQUARE else f"{self.name}/{size}t"


GGML = (Peer("ggml", "", drivers.ggml, early_release=True),)
FLASHINFER = (Peer("FlashInfer", "", drivers.flashinfer),)
TORCH = tuple(Peer("torch.compile", how, partial(compiled.bind, how)) for how in compiled.SETTINGS)


def append_kv(src: str, dst: str, norm: bool = False, q_out: str = "") -> Callable[[int], Layer]:
    return partial(plain.append_kv, src=src, dst=dst, norm=norm, q_out=q_out)


def single(name: str, build: Callable[[int], Layer]) -> Contest:
    return Contest(name, build, GGML, (1, 512, 16384))


def square(name: str, build: Callable[[int], Layer]) -> Contest:
    return Contest(name, build, GGML, (SQUARE,))


def layer(name: str, build: Callable[[int], Layer], peer: Peer) -> Contest:
    return Contest(f"layer/{name}", build, (peer,))


def store(name: str, build: Callable[[int], Layer], peer: Peer, exact: str = "kv") -> Contest:
    return Contest(f"store/{name}", build, (peer,), exact=exact)


def vllm(bind: Callable[[Layer], Launch], approximate: bool = False) -> Peer:
    return Peer("vLLM", bind.__name__, bind, approximate=approximate)


def attend(cache: str, build: Callable[..., Layer], *peers: Peer) -> tuple[Contest, Contest]:
    """A size is the tokens that each sequence has in its cache."""
    return (
        Contest(
            f"attend/{cache}/1", partial(build, sequences=1), peers, (256, 1024, 32768, 131072)
        ),
        Contest(f"attend/{cache}/64", partial(build, sequences=64), peers, (4096,)),
    )


WGSL_CONTESTS = tuple(
    Contest(f"append_kv/f32-{dst}", append_kv("f32", dst), (), (1, 32, 512, 16384))
    for dst in ("f16", "q8_0")
)

CONTESTS = (
    *attend(
        "bf16",
        attention.head_major,
        Peer("cuDNN", "", attention.cudnn),
        Peer("PyTorch", "flash", attention.flash),
    ),
    *attend("f8e4m3", attention.paged_fp8, Peer("FlashInfer", "XQA", attention.xqa)),
    *(
        contest
        for t in ("q8_0", "q4_0")
        for contest in attend(t, partial(attention.masked, dtype=t), Peer("ggml", "", drivers.ggml))
    ),
    Contest("append_kv/bf16-bf16", append_kv("bf16", "bf16"), TORCH + FLASHINFER),
    Contest("append_kv/bf16-f8e4m3/q-fp8", append_kv("bf16", "f8e4m3", q_out="f8e4m3"), FLASHINFER),
    Contest("append_kv/f32-f16", append_kv("f32", "f16"), GGML),
    Contest("append_kv/f32-f16/norm", append_kv("f32", "f16", norm=True), GGML),
    *(Contest(f"append_kv/f32-{t}", append_kv("f32", t), GGML) for t in ("q8_0", "q4_0", "iq4_nl")),
    Contest("rope_set_rows/f32-f16", plain.rope_set_rows, GGML),
    layer("default", serving.packed, vllm(engines.rotary_embedding)),
    layer("default/cos_sin", serving.with_engines_table, vllm(engines.rotary_embedding)),
    layer("default/fp8", partial(serving.packed, cache="f8e4m3"), vllm(engines.rotary_embedding)),
    layer("norm", partial(serving.packed, norm="weighted"), vllm(engines.fused_qk_norm_rope)),
    layer(
        "minimax", partial(serving.packed, rope=("neox", 64), norm="gemma"), vllm(engines.minimax)
    ),
    layer(
        "muse_spark",
        partial(serving.packed, rope=("normal", 128), norm="plain"),
        vllm(engines.muse_spark),
    ),
    layer("flint", serving.flint, vllm(engines.flint)),
    layer("cake", serving.cake, Peer("FlashInfer", "Cake", engines.flashinfer_cake)),
    store("static_fp8", serving.scale_per_head, vllm(engines.reshape_and_cache_flash)),
    *(
        store(
            f"five_axes/{t}", partial(serving.five_axes, dtype=t), vllm(engines.reshape_and_cache)
        )
        for t in ("bf16", "f8e4m3")
    ),
    *(
        store(
            preset,
            partial(serving.per_head, preset=preset, dtype=dtype),
            vllm(engines.per_token_head, approximate=True),
        )
        for preset, dtype in (("fp8_per_head", "f8e4m3"), ("int8_per_head", "i8"))
    ),
    store("deepseek_v32", serving.deepseek_v32, vllm(engines.deepseek_v32)),
    store("deepseek_indexer", serving.deepseek_indexer, vllm(engines.deepseek_indexer), exact="k"),
    store("deepseek_v4", serving.deepseek_v4, vllm(engines.deepseek_v4), exact="v"),
    store("mxfp8", serving.mxfp8, Peer("SGLang", "", engines.mxfp8, approximate=True)),
    store("mxfp4", serving.mxfp4, vllm(engines.mxfp4, approximate=True), exact="k"),
    store(
        "nvfp4", serving.nvfp4, Peer("FlashInfer", "", drivers.flashinfer_nvfp4, approximate=True)
    ),
    *(
        single(f"cpy/{pair}", partial(plain.cpy, src=pair.split("-")[0], dst=pair.split("-")[1]))
        for pair in ("f32-f32", "f32-f16", "f32-q8_0", "f32-q4_0", "q8_0-f32", "q4_0-f32")
    ),
    single("cpy/f32-f32/permuted", plain.permuted),
    single("rope/f32-f32", plain.rope),
    *(
        single(f"set_rows/f32-{dst}", partial(plain.set_rows, dst=dst))
        for dst in ("f16", "q8_0", "q4_0", "q5_1", "iq4_nl")
    ),
    *(
        square(f"cpy/{src}-{dst}/transposed", partial(plain.transposed, src=src, dst=dst))
        for src, dst in (("f32", "f32"), ("f16", "f16"), ("f32", "f16"))
    ),
    square("set/f32-f32/copying", partial(plain.set_half, copying=True)),
    square("set/f32-f32/in-place", partial(plain.set_half, copying=False)),
)
