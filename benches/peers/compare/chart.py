"""A comparison as an SVG bar chart, with a panel for each token count."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from results import Results
from targets import TARGET_TOKENS, TARGETS
from workloads import FLASHINFER, GGML, KVROPE, PEERS, TORCH

COLOURS = {KVROPE: "#0072b2", GGML: "#a6a6a6", FLASHINFER: "#e69f00", TORCH: "#cc79a7"}
BAR = 0.38


def draw_panel(axes: Axes, results: Results, tokens: int) -> None:
    for row, target in enumerate(TARGETS):
        name = target.workload(tokens)
        ours, theirs = results.best(name, [KVROPE]), results.best(name, PEERS)
        if not ours or not theirs:
            continue
        ratio = f"  ({theirs.median_us / ours.median_us:.2f}\N{MULTIPLICATION SIGN})"
        for timing, y, note in ((ours, row - BAR / 2, ratio), (theirs, row + BAR / 2, "")):
            time = timing.median_us
            bar = axes.barh(y, time, BAR, color=COLOURS[timing.library])
            figure = f"{time:,.0f}" if time >= 100 else f"{time:#.3g}"
            axes.bar_label(bar, [figure + note], padding=3)
    axes.set_title("1 token" if tokens == 1 else f"{tokens:,} tokens", loc="left")
    axes.set_yticks(range(len(TARGETS)), [target.label for target in TARGETS])
    axes.set_ylim(len(TARGETS) - 0.4, -0.6)
    axes.set_xticks([])
    axes.margins(x=0.2)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: Results, path: Path) -> None:
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvrope", "font.size": 9}):
        figure = Figure(figsize=(10, 4.2), layout="constrained")
        panels = figure.subplots(1, len(TARGET_TOKENS), sharey=True)
        for axes, tokens in zip(panels, TARGET_TOKENS, strict=True):
            draw_panel(axes, results, tokens)
        figure.suptitle(f"µs per layer on an {results.device}: kvrope and its fastest peer")
        keys = [Patch(color=colour, label=library) for library, colour in COLOURS.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.savefig(path, metadata={"Date": None})
