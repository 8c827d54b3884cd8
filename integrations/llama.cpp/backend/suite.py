#!/usr/bin/env python3
"""Runs ggml's test-backend-ops on one kvrope device, and ends with `N passed, M failed`.

A case fails if its result is wrong, if it never reports, or if kvrope calls it unsupported when it
needs no type and no feature of attention that kvrope lacks.

Build ggml's CPU back end with OpenMP and without AVX. Its AVX code breaks q8_0's ties otherwise
than ggml's own definition does, which fails the two copies from bf16 to q8_0.
"""

import argparse
import csv
import json
import math
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

OPERATIONS = {"SET", "CPY", "DUP", "CONT", "ROPE", "ROPE_BACK", "SET_ROWS", "FLASH_ATTN_EXT"}
FUSIONS = {"ROPE_SET_ROWS", "RMS_NORM_MUL_ROPE"}
# Listed apart from the back end's own table, so that a type which drops out of that is noticed.
CODECS = {"f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "i32"}
ATTENTION_SIZES = {"hs", "hsk", "hsv", "nh", "nr23", "gqa", "kv", "nb", "n_cells", "n_kv_max"}
WIDEST_HEAD = 16384
# test-backend-ops takes a regular expression, and the C++ library limits its size.
MOST_CASES_A_PROCESS = 200

PASSED = "passed"
HELPED = "passed, with sums or other nodes that aren't kvrope's on ggml's CPU back end"
NO_CODEC = "unsupported, as kvrope lacks the quantised type"
NO_FEATURE = "unsupported, as kvrope lacks ALiBi, and masks that repeat over some heads"
NO_REFERENCE = "not run, as ggml's CPU back end has no result to compare with"
NO_FAILURES = (PASSED, HELPED, NO_CODEC, NO_FEATURE, NO_REFERENCE)


def is_size(parameter: str) -> bool:
    return parameter[:2] == "ne" or parameter in ATTENTION_SIZES


@dataclass(frozen=True)
class Case:
    operation: str
    parameters: str

    def __str__(self) -> str:
        return f"{self.operation}({self.parameters})"

    @cached_property
    def fields(self) -> dict[str, str]:
        return dict(re.findall(r"(\w+)=(\[.*?\]|[^,]*)", self.parameters))

    def lack(self) -> str | None:
        """Why kvrope may refuse it."""
        copied = {self.fields.get("type_src"), self.fields.get("type_dst")}
        read = {self.fields.get(name, "f16") for name in ("type_K", "type_V", "type_KV")}
        if (len(copied) == 2 and not copied <= CODECS) or not read <= CODECS:
            return NO_CODEC
        has_alibi = float(self.fields.get("max_bias", 0)) > 0
        return NO_FEATURE if has_alibi or self.mask_repeats() else None

    def mask_repeats(self) -> bool:
        """Whether a mask has more heads than one, but fewer than Q, which no stride expresses."""
        mask_heads = int(self.fields.get("mask_heads", 1))
        if mask_heads == 1:
            return "mask_ne23" in self.fields
        return mask_heads < int(self.fields["nh"]) * int(json.loads(self.fields["nr23"])[0])

    @cached_property
    def sizes(self) -> list[int]:
        """Of the first tensor, innermost first, or the sizes that attention's time grows with."""
        text = ",".join(value for name, value in self.fields.items() if is_size(name))
        if self.operation != "FLASH_ATTN_EXT":
            text = text.partition("]")[0]
        return [int(size) for size in re.findall(r"-?\d+", text)]

    def needs_host(self) -> bool:
        """Whether it has a sum, a weight for every element, or a norm wider than any head."""
        if self.operation != "RMS_NORM_MUL_ROPE":
            return False
        fields, (width, heads, tokens, _) = self.fields, self.sizes
        has_full_weight = (fields["mul"], fields["broadcast"]) == ("1", "0") and heads * tokens > 1
        return fields["multi_add"] == "1" or has_full_weight or width > WIDEST_HEAD

    def traits(self) -> set[tuple[object, ...]]:
        """Each value of each parameter but the sizes, and the pair of types, in this operation."""
        values = [item for item in self.fields.items() if not is_size(item[0])]
        types = tuple(value for name, value in values if name.startswith("type_"))
        return {(self.operation, self.needs_host(), *trait) for trait in [*values, types]}


def covering_part(cases: list[Case]) -> list[Case]:
    """Few and small cases that between them have every trait of those that kvrope can run."""
    by_size = sorted(cases, key=lambda case: math.prod(filter(None, case.sizes)))
    missing = {case: case.traits() for case in by_size if not case.lack()}
    chosen = set()
    while missing:
        best = max(missing, key=lambda case: len(missing[case]))
        chosen.add(best)
        covered = missing[best]
        missing = {case: rest for case, own in missing.items() if (rest := own - covered)}
    return [case for case in dict.fromkeys(cases) if case in chosen]


@dataclass(frozen=True)
class Suite:
    folder: Path
    device: str

    def call(self, nodes: str, *options: str) -> tuple[list[tuple[Case, dict[str, str]]], str]:
        """Gives the result of each case that reported, and what else there is to say."""
        settings = {
            "GGML_BACKEND_PATH": str(self.folder / "libggml-kvrope.so"),
            "GGML_KVROPE_NODES": nodes,
            # ggml's threads spin while they wait, which starves the other processes.
            "OMP_THREAD_LIMIT": "1",
            "TEST_ARG_HARDWARE_CONCURRENCY": "1",
        }
        command = [str(self.folder / "test-backend-ops"), "test", "-b", self.device, *options]
        done = subprocess.run(
            [*command, "--output", "csv"],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            check=False,
        )
        # The size of an error is printed in front of its case's row.
        lines = [line.partition('"') for line in done.stdout.splitlines()]
        rows = csv.DictReader(quote + row for _, quote, row in lines if row)
        results = [(Case(row["op_name"], row["op_params"]), row) for row in rows]
        errors = [f"{error}{quote}{row}" for error, quote, row in lines if error]
        return results, "\n".join([*errors, done.stderr, f"exit status {done.returncode}"])

    def cases(self) -> list[Case]:
        """`support` leaves out the fusions, but `test` names each case that it can't run."""
        results, remarks = self.call("none")
        cases = [case for case, _ in results if case.operation in OPERATIONS | FUSIONS]
        if absent := (OPERATIONS | FUSIONS) - {case.operation for case in cases}:
            sys.exit(f"{remarks}\ntest-backend-ops lists no case of {', '.join(sorted(absent))}")
        found = re.search(rf"{self.device} \((.*)\)", remarks)
        print(f"ggml's suite on {found[0] if found else self.device}", flush=True)
        return cases

    def verdict(self, case: Case, row: dict[str, str]) -> str:
        if row["supported"] == "1":
            return row["error_message"] or (HELPED if case.needs_host() else PASSED)
        if self.device not in row["backend_name"]:
            return NO_REFERENCE
        return case.lack() or "unsupported"

    def run(self, batch: list[Case]) -> list[tuple[Case, str]]:
        """The host may help only the cases that need it, so it can't stand in for kvrope."""
        pattern = "|".join(dict.fromkeys(re.escape(case.parameters) for case in batch))
        names = ",".join(dict.fromkeys(map(str, batch)))
        nodes = "all" if batch[0].needs_host() else "own"
        results, remarks = self.call(nodes, "-p", f"^(?:{pattern})$", "-o", names)
        verdicts = [(case, self.verdict(case, row)) for case, row in results]
        silent = Counter(batch) - Counter(case for case, _ in results)
        verdicts += [(case, "no result") for case in silent.elements()]
        crashed = not remarks.endswith(("status 0", "status 1"))
        verdicts += [(batch[-1], "the process crashed")] * crashed
        if any(is_failure(verdict) for _, verdict in verdicts):
            print(remarks, file=sys.stderr)
        return verdicts


def is_failure(verdict: str) -> bool:
    return verdict not in NO_FAILURES


def batches(cases: list[Case], jobs: int) -> Iterator[list[Case]]:
    """Neighbours share kernels, so they stay together, and so do the repeats of one case."""
    size = min(MOST_CASES_A_PROCESS, len(cases) // (4 * jobs) + 1)
    for needs_host in (True, False):
        batch: list[Case] = []
        for case, repeats in Counter(cases).items():
            if case.needs_host() == needs_host:
                batch += [case] * repeats
            if len(batch) >= size:
                yield batch
                batch = []
        if batch:
            yield batch


def report(verdicts: Iterable[tuple[Case, str]]) -> int:
    counts: Counter[str] = Counter()
    for case, verdict in verdicts:
        counts["failed" if is_failure(verdict) else verdict] += 1
        if is_failure(verdict):
            print(f"FAILED {case}: {verdict}", flush=True)
    for verdict in NO_FAILURES:
        print(f"{counts[verdict]:6} {verdict}")
    passed = counts[PASSED] + counts[HELPED]
    print(f"{passed} passed, {counts['failed']} failed")
    return 0 if passed and not counts["failed"] else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds test-backend-ops and libggml-kvrope.so")
    parser.add_argument("device", help="cpu, wgpu, cuda or sycl, with an optional index: cuda:1")
    parser.add_argument("--covering", action="store_true", help="run a part with every trait")
    parser.add_argument("--filter", default="", help="run the cases that match this expression")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    backend, _, index = arguments.device.upper().partition(":")
    suite = Suite(arguments.folder.resolve(), f"KVROPE_{backend}{index or 0}")
    cases = [case for case in suite.cases() if re.search(arguments.filter, str(case))]
    if not cases:
        sys.exit("no case matches the filter")
    if arguments.covering:
        cases = covering_part(cases)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(suite.run, batches(cases, arguments.jobs))
        return report(verdict for verdicts in results for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
