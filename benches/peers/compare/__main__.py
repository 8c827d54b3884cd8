"""Checks and times kvrope beside other libraries' kernels, on one card and by one method."""

import argparse
import sys
from pathlib import Path

import tables
from results import Results
from worker import WorkerError

PEERS = ("ggml", "vulkan", "vllm", "sglang", "flashinfer", "torch.compile", "cudnn", "pytorch")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="compare", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="measure, save the results and print their tables")
    run.add_argument("results", type=Path, help="the JSON file to write")
    run.add_argument("--filter", default="", help="parts of workload names, separated by commas")
    run.add_argument("--without", nargs="+", choices=PEERS, default=[], help="peers to leave out")
    run.add_argument("--timeout", type=float, default=300, help="seconds for one measurement")
    show = commands.add_parser("show", help="print saved results; needs no GPU")
    show.add_argument("results", type=Path, help="a JSON file that `run` wrote")
    show.add_argument("--chart", type=Path, help="also draw them in this SVG file")
    return top


def run(options: argparse.Namespace) -> Results:
    import session  # `show` works without PyTorch

    return session.run(options.results, options.filter.split(","), options.without, options.timeout)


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
