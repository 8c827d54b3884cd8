"""Fills in the tables of docs/performance.md from the stored reports, and draws the README's chart.

A table stands after a line `<!-- table: NAME -->`, and `TABLES` says what each name shows.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import chart
import decoding
import tables
from results import VULKAN, Results

ROOT = Path(__file__).resolve().parents[3]
PAGE = ROOT / "docs/performance.md"
RESULTS = ROOT / "benches/peers/results"
DECODING = RESULTS / "llama-h100.csv"


def beside_peers(file: str, pattern: str, method: str = "") -> str:
    results = Results.load(RESULTS / file)
    find = partial(results.match, method=method) if method else results.headline
    return tables.times(results, "", lambda name: find(name) if re.match(pattern, name) else None)


def shares(file: str, backend: str, pattern: str) -> str:
    """The range of the shares of copy bandwidth among the workloads whose name matches."""
    runs = json.loads((ROOT / "benches/reports" / file).read_bytes())["runs"]
    run = next(run for run in runs if run["backend"] == backend)
    found = sorted(
        round(each["bytes"] / each["median_us"] / 10 / run["copy_gbps"])
        for each in run["workloads"]
        if re.fullmatch(pattern, each["name"])
    )
    return (
        "\N{EN DASH}".join(map(str, dict.fromkeys(found[:1] + found[-1:]))) + "%"
        if found
        else tables.ABSENT
    )


def grid(header: Sequence[str], rows: dict[str, str], cells: Callable[[str], list[str]]) -> str:
    return tables.table("", header, ([label, *cells(pattern)] for label, pattern in rows.items()))


def attention_formats() -> str:
    rows = {
        "bf16": "bf16-bf16",
        "`q8_0`, fp8, int8": "(q8_0|f8e4m3|i8)-bf16",
        "presets of 8 bits": ".*(per_head|mxfp8)",
        "`q4_0`, `q4_1`": "q4_[01]-bf16",
        "`q5_0`, `q5_1`": "q5_[01]-bf16",
        "`mxfp4`, `nvfp4`": ".*fp4",
        "`iq4_nl`": "iq4_nl-bf16",
        "latents of 576, bf16": "bf16-bf16/latent",
    }
    share = partial(shares, "attention-h100.json", "cuda")
    return grid(["cache", "of copy"], rows, lambda row: [share(f"attend/{row}/1x131072")])


def attention_shapes() -> str:
    rows = {
        "64 sequences of 4,096": "64x4096",
        "ggml's mask": "mask/1x131072",
        "shuffled pages of 16": "pages/1x131072",
        "heads of 64 or 256": "d(64|256)/.*",
        "one KV head, or one query head each": "(one-kv-head|group1)/.*",
        "16 query heads each, or 4 query tokens": "(group16|drafts)/.*",
        "one long sequence among short ones": "ragged/.*",
    }
    share = partial(shares, "attention-h100.json", "cuda")
    return grid(
        ["call", "`q8_0`", "`q4_0`"],
        rows,
        lambda row: [share(rf"attend/{cache}-\w+/{row}") for cache in ("q8_0", "q4_0")],
    )


def other_operations() -> str:
    large = "(16384t|131072t|8192x8192)"
    rows = {
        "`cpy`, `set` and `set_rows`": rf"(cpy|set|set_rows)/(?!.*(iq4_nl|e2m1|-v/)).*/{large}",
        "the same with `iq4_nl` or `e2m1`": rf"(cpy|set_rows)/.*(iq4_nl|e2m1).*/{large}",
        "`rope` and `rope_set_rows`": rf"rope\w*/(?!.*unfused).*/{large}",
        "`append_kv`": rf"append_kv/(?!.*(unfused|preset|off-by-2|unprepared)).*/{large}",
        "into a preset": r"append_kv/.*preset-((?!deepseek)\w+/16384t|\w+/131072t)",
        "2 bytes off alignment": rf"append_kv/.*off-by-2/{large}",
        "`read_kv`": rf"read_kv/[^/]*/{large}",
        "of a preset": rf"read_kv/.*preset.*/{large}",
        "`move_kv`, with disjoint lists": rf"move_kv/.*/{large}",
        "`shift` of f16": rf"shift/f16-f16/{large}",
        "of `q8_0`": rf"shift/q8_0.*/{large}",
    }
    return grid(
        ["workloads", "CUDA", "WGSL"],
        rows,
        lambda row: [shares("h100.json", backend, row) for backend in ("cuda", "wgpu")],
    )


WRITES = "layer/(default|norm|minimax|cake)/\\d|append_kv/(bf16-bf16|f32-q8_0)/|store/(fp8|nvfp4)"
TABLES: dict[str, Callable[[], str]] = {
    "llama": lambda: decoding.table(decoding.load(DECODING)),
    "attention": partial(beside_peers, "attention-h100.json", "attend/"),
    "formats": attention_formats,
    "shapes": attention_shapes,
    "writes": partial(beside_peers, "h100.json", WRITES),
    "vulkan": partial(beside_peers, "h100.json", "", VULKAN),
    "operations": other_operations,
}


def filled() -> str:
    marked = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")
    return marked.sub(lambda found: found[1] + TABLES[found[2]](), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(filled(), encoding="utf-8")
    title = "llama.cpp on an H100: Llama 3 8B's shape, with random Q4_0 weights"
    chart.draw_decoding(decoding.load(DECODING), "llama3-8b", title, ROOT / "docs/llama-cpp.svg")
