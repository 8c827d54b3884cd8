"""Times kvrope, ggml, FlashInfer and torch.compile on one card, by one method."""

import argparse
import sys
from pathlib import Path

import tables
from results import Results
from worker import WorkerError
from workloads import FLASHINFER, FUSED, GGML, KVROPE, SINGLE

BUILD = Path(__file__).resolve().parent.parent / "build"
CHOICES = ("ggml", "flashinfer", "torch", "wgsl")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="compare", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="measure, save the results and print their tables")
    run.add_argument("results", type=Path, help="the JSON file to write")
    run.add_argument("--filter", default="", help="parts of workload names, separated by commas")
    run.add_argument("--only", nargs="*", choices=CHOICES, default=CHOICES, help="beside kvrope")
    run.add_argument("--libraries", type=Path, default=BUILD / "lib", help="what `make` built")
    run.add_argument("--kvrope", type=Path, default=BUILD / "bin/kvrope", help="the command")
    run.add_argument("--timeout", type=float, default=300, help="seconds for one measurement")
    show = commands.add_parser("show", help="print saved results; needs no GPU")
    show.add_argument("results", type=Path, help="a JSON file that `run` wrote")
    show.add_argument("--chart", type=Path, help="also draw them in this SVG file")
    return top


def run(options: argparse.Namespace) -> Results:
    parts = options.filter.split(",")
    workloads = [w for w in FUSED + SINGLE if any(part in w.name for part in parts)]
    if not workloads:
        raise ValueError(f"no workload's name contains {options.filter!r}")

    from session import Session  # `show` works without PyTorch

    session = Session(workloads, options.libraries.resolve(), options.results, options.timeout)
    session.compile_kvrope()
    session.time_native(KVROPE)
    for library in (GGML, FLASHINFER):
        if library.lower() in options.only:
            session.time_native(library)
    if "wgsl" in options.only:
        session.time_wgsl(options.kvrope.resolve())
    if "torch" in options.only:
        session.time_torch()
    return session.results


def show(options: argparse.Namespace) -> Results:
    results = Results.load(options.results)
    if options.chart:
        import chart  # only this needs matplotlib

        chart.draw(results, options.chart)
    return results


def main() -> int:
    options = parser().parse_args()
    try:
        results = run(options) if options.command == "run" else show(options)
    except (OSError, ValueError, WorkerError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(tables.markdown(results), end="")
    return 1 if results.problems else 0


if __name__ == "__main__":
    sys.exit(main())
