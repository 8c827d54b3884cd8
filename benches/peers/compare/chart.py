"""The manual's charts, as SVG."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from decoding import CACHES, Rates, Step
from results import KVROPE, Results
from tables import figure

COLOURS = {
    KVROPE: "#0072b2",
    "vLLM": "#009e73",
    "FlashInfer": "#e69f00",
    "torch.compile": "#cc79a7",
    "ggml": "#a6a6a6",
}
LABELS = {
    "layer/default": "vLLM's default layer",
    "layer/default/fp8": "the same into fp8",
    "layer/norm": "the same with norm",
    "layer/minimax": "MiniMax",
    "layer/muse_spark": "Muse Spark",
    "layer/flint": "Flint",
    "layer/cake": "Cake",
    "append_kv/bf16-bf16": "append_kv, bf16",
    "append_kv/bf16-f8e4m3/q-fp8": "append_kv, bf16 → fp8",
    "append_kv/f32-f16": "append_kv, f32 → f16",
    "append_kv/f32-q8_0": "append_kv, f32 → q8_0",
}
PANELS = {1: "1 token, chained", 32: "32, chained", 512: "512", 16384: "16,384"}
BAR = 0.4
CACHE_COLOURS = dict(zip(CACHES, ["#666666", "#0072b2", "#d55e00"], strict=True))


@contextmanager
def saved(path: Path, size: tuple[float, float]) -> Iterator[Figure]:
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvrope", "font.size": 9}):
        chart = Figure(figsize=size, layout="constrained")
        yield chart
        chart.savefig(path, metadata={"Date": None})


def draw_panel(axes: Axes, results: Results, tokens: int) -> None:
    for row, name in enumerate(LABELS):
        if not (match := results.headline(f"{name}/{tokens}t")):
            continue
        lead = f"  ({match.lead:.2f}\N{MULTIPLICATION SIGN})"
        for timing, y, note in ((match.ours, -BAR / 2, lead), (match.theirs, BAR / 2, "")):
            bar = axes.barh(row + y, timing.median_us, BAR, color=COLOURS[timing.library])
            axes.bar_label(bar, [figure(timing.median_us) + note], padding=3)
    axes.set_title(PANELS[tokens], loc="left")
    axes.set_yticks(range(len(LABELS)), list(LABELS.values()))
    axes.set_ylim(len(LABELS) - 0.4, -0.6)
    axes.set_xticks([])
    axes.margins(x=0.2)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    """The whole layers of a comparison, with a panel for each token count."""
    with saved(path, (10, 5.6)) as chart:
        for axes, tokens in zip(chart.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
            draw_panel(axes, results, tokens)
        chart.suptitle(f"µs per layer on an {results.device}: kvrope and its fastest peer")
        keys = [Patch(color=colour, label=library) for library, colour in COLOURS.items()]
        chart.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)


def draw_decoding(steps: dict[Step, dict[str, Rates]], model: str, title: str, path: Path) -> None:
    """One sequence's tokens a second against its depth."""
    own = [step for step in steps if step.model == model and step.sequences == 1]
    depths = [step.depth for step in own]
    with saved(path, (7.5, 3.6)) as chart:
        axes = chart.subplots()
        for build, style in ("kvrope", "o-"), ("stock", ".--"):
            for cache, colour in reversed(CACHE_COLOURS.items()):
                rates = [getattr(steps[step][cache], build) for step in own]
                axes.plot(depths, rates, style, color=colour, label=f"{build}, {cache}")
        axes.set_title(title, loc="left")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set(xlabel="tokens of context", ylabel="tokens a second", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        chart.legend(loc="outside right center", frameon=False)
