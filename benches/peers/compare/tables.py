"""A comparison as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from results import BACK_TO_BACK, CHAINED, LARGEST_CHAINED, VULKAN, Match, Results

ABSENT = "-"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *body)]
    lines.insert(1, "|---" * len(header) + "|\n")
    heading = f"\n## {title}\n\n" if title else ""
    return heading + "".join(lines) if body else ""


def figure(micros: float) -> str:
    return f"{micros:,.0f}" if micros >= 100 else f"{micros:.{1 if micros >= 10 else 2}f}"


def cell(match: Match | None) -> str:
    if not match:
        return ABSENT
    text = f"{figure(match.ours.median_us)} / {figure(match.theirs.median_us)}"
    return f"**{text}**" if match.lead < 1 else text


def times(results: Results, title: str, find: Callable[[str], Match | None]) -> str:
    """A row for each kind of layer, and a column for each size."""
    rows: dict[str, dict[str, Match]] = defaultdict(dict)
    for workload in dict.fromkeys(timing.workload for timing in results.timings):
        if match := find(workload):
            name, _, size = workload.rpartition("/")
            rows[name][size] = match
    sizes = sorted({size for row in rows.values() for size in row}, key=lambda s: (len(s), s))
    lines = []
    for name, row in rows.items():
        peers = ", ".join(dict.fromkeys(match.theirs.library for match in row.values()))
        share = results.share_of_copy(row[max(row, key=sizes.index)].ours)
        lines.append([name, peers, *(cell(row.get(size)) for size in sizes), f"{share:.0%}"])
    return table(title, ["workload", "fastest peer", *sizes, "last, of copy"], lines)


def byte_counts(results: Results) -> str:
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for entry in results.byte_counts:
        totals[entry.workload.rpartition("/")[0], entry.library].update(entry.counts)
    kinds = list(next(iter(totals.values()), ()))
    rows = [[*key, *(f"{total[kind]:,}" for kind in kinds)] for key, total in totals.items()]
    header = ["workload", "peer", *(kind.replace("_", " ") for kind in kinds)]
    return table("The stores' bytes", header, rows)


def problems(results: Results) -> str:
    if not results.problems:
        return "\nNothing failed, and wherever kvrope and a peer both ran, their outputs agree.\n"
    lines = [
        f"- {p.library} {p.setting} on {p.workload}: {' '.join(p.message.split())[:300]}\n"
        for p in results.problems
    ]
    return f"\n## Problems\n\n{''.join(lines)}"


def markdown(results: Results) -> str:
    def small(workload: str) -> Match | None:
        return results.match(workload, CHAINED) and results.match(workload, BACK_TO_BACK)

    def headline(*operations: str) -> Callable[[str], Match | None]:
        return lambda name: results.headline(name) if name.split("/")[0] in operations else None

    sections = [
        f"{results.device}; {results.software}; copies at {results.copy_gbps:,.0f} GB/s.\n",
        "A cell has µs per layer, kvrope's and then the peer's, in bold where kvrope is behind.\n",
        f"Times are chained up to {LARGEST_CHAINED} tokens, and back to back above.\n",
        times(results, "Attention", headline("attend")),
        times(results, "The engines' layers", headline("layer")),
        times(results, "Dense layers", headline("append_kv", "rope_set_rows")),
        times(results, "The engines' stores", headline("store")),
        byte_counts(results),
        times(results, "WGSL, back to back", lambda workload: results.match(workload, VULKAN)),
        times(results, "Single operations", headline("cpy", "set", "set_rows", "rope")),
        times(results, "The small sizes back to back", small),
        problems(results),
    ]
    return "".join(sections)
