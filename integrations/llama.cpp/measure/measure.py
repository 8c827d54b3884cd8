"""Measures a build of llama.cpp with kvrope against an unmodified one, and prints CSV."""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import requests

CACHES = ["f16", "q8_0", "q4_0"]
# The sequences, their depth, their tokens in a step, and whether the cache is unified.
SHAPES = ["1 0 1 0", "1 8192 1 0", "1 32768 1 0", "1 65536 1 0", "1 131072 1 0", "4 8192 1 1"]
# As in kvrope-compare.
TOLERANCE = 2e-2
CLIENTS, PROMPT, ANSWER = 4, 8192, 128


@dataclass(frozen=True)
class Build:
    """kvrope's programs, with the libraries of one build."""

    programs: Path
    libraries: Path

    def start(self, program: str, options: list[Any], **streams: Any) -> "subprocess.Popen[str]":
        paths = filter(None, [str(self.libraries), os.environ.get("LD_LIBRARY_PATH")])
        environment = os.environ | {"LD_LIBRARY_PATH": ":".join(paths)}
        command = [str(word) for word in [self.programs / program, *options]]
        return subprocess.Popen(command, env=environment, text=True, errors="replace", **streams)

    def run(self, program: str, *options: Any, has_prompts: bool) -> tuple[str, str]:
        process = self.start(program, [*options], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, log = process.communicate()
        if process.returncode:
            raise SystemExit(f"{program} failed:\n{log[-2000:]}")
        self.check(log, has_prompts)
        return output, log

    def check(self, log: str, has_prompts: bool) -> None:
        """Refuses a stock run with kvrope in it, and another in which kvrope left decoding."""
        reports = re.findall(r"kvrope: (.*)", log)
        if has_prompts:
            reports = [line for line in reports if not line.endswith("faster for this batch")]
        takes_all = reports and all("attention" in line and "left" not in line for line in reports)
        if not (takes_all if self.libraries == self.programs else not reports):
            raise SystemExit(f"with {self.libraries}, kvrope said {reports}")


def model_options(model: Path, cache: str) -> list[Any]:
    return ["-m", model, "-fa", "on", "-ctk", cache, "-ctv", cache, "-lv", 4, "--fit", "off"]


def row(*cells: Any) -> None:
    print(*cells, sep=",", flush=True)


def speed(builds: list[Build], model: Path, workloads: list[str]) -> None:
    row("model,keys,values,sequences,depth,tokens,unified,stock,kvrope,error")
    runs = [build.run("kvrope-speed", model, *workloads, has_prompts=True) for build in builds]
    outputs = [output.splitlines() for output, _ in runs]
    errors = []
    for workload, *lines in zip(workloads, *outputs, strict=True):
        stock, ours = map(json.loads, lines)
        expected = np.array(stock["logits"])
        errors.append(np.sum((ours["logits"] - expected) ** 2) / np.sum(expected**2))
        rates = f"{stock['rate']:.1f}", f"{ours['rate']:.1f}"
        row(model.stem, *workload.split(), *rates, f"{errors[-1]:.0e}")
    if not all(error < TOLERANCE for error in errors):
        raise SystemExit("the logits differ, so these speeds mean nothing")


@contextmanager
def server(build: Build, options: list[Any], port: int) -> Iterator[str]:
    """Gives the address of a llama-server that has loaded its model."""
    address = f"http://127.0.0.1:{port}"

    def is_ready() -> bool:
        with suppress(requests.ConnectionError):
            return bool(requests.get(f"{address}/health", timeout=60).ok)
        return False

    with tempfile.NamedTemporaryFile("w") as file:
        log = Path(file.name)
        process = build.start("llama-server", [*options, "--port", port], stdout=file, stderr=file)
        try:
            # Until it says so, the port may be another program's.
            while not ("listening on" in log.read_text(errors="replace") and is_ready()):
                if process.poll() is not None:
                    raise SystemExit(f"llama-server failed:\n{log.read_text(errors='replace')}")
                time.sleep(0.1)
            yield address
        finally:
            process.terminate()
            process.wait()
        build.check(log.read_text(errors="replace"), has_prompts=True)


def served_rate(build: Build, model: Path, cache: str, port: int) -> float:
    """All clients' tokens a second, by their clock, once the server has cached their prompts."""
    options = [*model_options(model, cache), "-np", CLIENTS, "-kvu", "--cache-ram", 0]
    options += ["-c", CLIENTS * (PROMPT + 2 * ANSWER), "-ub", 2048]

    def ask(client: int, tokens: int) -> int:
        prompt = np.random.default_rng(client).integers(10, 1000, PROMPT).tolist()
        request = {"prompt": prompt, "n_predict": tokens, "id_slot": client, "ignore_eos": True}
        answer = requests.post(f"{address}/completion", json=request, timeout=600)
        answer.raise_for_status()
        return int(answer.json()["tokens_predicted"])

    with server(build, options, port) as address, ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(ask, range(CLIENTS), [8] * CLIENTS))
        start = time.perf_counter()
        tokens = sum(clients.map(ask, range(CLIENTS), [ANSWER] * CLIENTS))
        return round(tokens / (time.perf_counter() - start), 1)


def perplexity_of(build: Build, model: Path, cache: str, text: Path) -> float:
    """50 chunks go side by side, and each step has one token of each, as in decoding."""
    options = [*model_options(model, cache), "-f", text, "--chunks", 100]
    options += ["-c", 512, "-b", 50 * 512, "-ub", 50]
    _, log = build.run("llama-perplexity", *options, has_prompts=False)
    return float(re.findall(r"PPL = ([\d.]+)", log)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "server", "perplexity"])
    parser.add_argument("stock", type=Path, help="the bin folder of an unmodified build")
    parser.add_argument("programs", type=Path, help="that of the build with kvrope")
    parser.add_argument("model", type=Path)
    parser.add_argument("--caches", nargs="+", default=CACHES)
    parser.add_argument("--workloads", nargs="+", help="for speed, as kvrope-speed takes them")
    parser.add_argument("--port", type=int, default=8080, help="for the server")
    parser.add_argument("--text", type=Path, help="for perplexity, of 51,200 tokens or more")
    arguments = parser.parse_args()
    programs, model, caches = arguments.programs.resolve(), arguments.model, arguments.caches
    builds = [Build(programs, arguments.stock.resolve()), Build(programs, programs)]
    if arguments.what == "speed":
        usual = [f"{cache} {cache} {shape}" for shape in SHAPES for cache in caches]
        speed(builds, model, arguments.workloads or usual)
        return
    if arguments.what == "perplexity" and not arguments.text:
        parser.error("--text is missing")
    row("model,cache,stock,kvrope")
    for cache in caches:
        if arguments.what == "server":
            figures = [served_rate(build, model, cache, arguments.port) for build in builds]
        else:
            figures = [perplexity_of(build, model, cache, arguments.text) for build in builds]
        row(model.stem, cache, *figures)


if __name__ == "__main__":
    main()
