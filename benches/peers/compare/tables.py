"""A comparison as Markdown."""

from collections.abc import Iterable, Sequence

from results import Results, Timing
from targets import MOST_OF_GGML, TARGET_TOKENS, TARGETS
from workloads import FUSED, GGML, KVROPE, ON_WGSL, PEERS, SINGLE, WGSL

ABSENT = "-"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Rows with nothing measured are left out, and so is a table of such rows."""
    measured = [row for row in rows if any(cell != ABSENT for cell in row[1:])]
    lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *measured)]
    return f"\n## {title}\n\n{''.join(lines)}" if measured else ""


def micros(timing: Timing | None) -> str:
    return f"{timing.median_us:.2f}" if timing else ABSENT


def share(results: Results, timing: Timing | None) -> str:
    return f"{results.share_of_copy(timing):.0%}" if timing else ABSENT


def verdict(ours: Timing | None, theirs: Timing | None, least: float) -> str:
    if not ours or not theirs:
        return ABSENT
    ratio = theirs.median_us / ours.median_us
    return f"{ratio:.2f} ({'met' if ratio >= least else 'MISSED'} {least:.3g})"


def ratios(results: Results) -> str:
    rows = []
    for target in TARGETS:
        names = [target.workload(tokens) for tokens in TARGET_TOKENS]
        cells = [
            verdict(results.best(name, [KVROPE]), results.best(name, PEERS), least)
            for name, least in zip(names, target.ratios, strict=True)
        ]
        rows.append([target.label, *cells])
    return table("Times faster than the fastest peer", ["tokens", *map(str, TARGET_TOKENS)], rows)


def fused_times(results: Results) -> str:
    libraries = (KVROPE, *PEERS)
    rows = []
    for workload in FUSED:
        timings = [results.best(workload.name, [library]) for library in libraries]
        against_ggml = verdict(timings[0], results.best(workload.name, [GGML]), 1 / MOST_OF_GGML)
        cells = [*map(micros, timings), share(results, timings[0]), against_ggml]
        rows.append([workload.name, *cells])
    header = ["workload", *libraries, "kvrope, of copy", "times faster than ggml"]
    return table("Fused operations, µs per layer", header, rows)


def beside_ggml(results: Results, title: str, library: str, names: list[str], least: float) -> str:
    rows = []
    for name in names:
        pair = results.best(name, [library]), results.best(name, [GGML])
        shares = [share(results, timing) for timing in pair]
        rows.append([name, *map(micros, pair), *shares, verdict(*pair, least)])
    header = ["workload", f"{library}, µs", "ggml, µs", f"{library}, of copy", "ggml, of copy"]
    return table(title, [*header, "times faster"], rows)


def problems(results: Results) -> str:
    if not results.problems:
        return "\nNothing failed, and wherever kvrope and a peer both ran, their outputs agree.\n"
    lines = [
        f"- {p.library} {p.setting} on {p.workload}: {' '.join(p.message.split())[:300]}\n"
        for p in results.problems
    ]
    return f"\n## Problems\n\n{''.join(lines)}"


def markdown(results: Results) -> str:
    single, on_wgsl = [w.name for w in SINGLE], [w.name for w in ON_WGSL]
    sections = [
        f"{results.device}; {results.software}; copies at {results.copy_gbps:,.0f} GB/s.\n",
        fused_times(results),
        beside_ggml(results, "Single operations", KVROPE, single, 1 / MOST_OF_GGML),
        beside_ggml(results, "WGSL beside ggml's CUDA", WGSL, on_wgsl, 1),
        ratios(results),
        problems(results),
    ]
    return "".join(sections)
