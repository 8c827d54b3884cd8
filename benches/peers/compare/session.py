"""One run of the comparison: every library in turn, alone on the card."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import compiled
import timing
from results import Measured, Problem, Results, Timing
from worker import Worker, WorkerError
from workloads import KVROPE, ON_WGSL, TORCH, WGSL, Workload

TORCH_SETTINGS = ["+".join(p) for p in itertools.product(compiled.ROTATIONS, compiled.TUNINGS)]


class Session:
    """Saves its results after each library, so that an interrupted run keeps what it has."""

    def __init__(self, workloads: list[Workload], folder: Path, out: Path, timeout: float) -> None:
        self.workloads, self.folder, self.out, self.timeout = workloads, folder, out, timeout
        self.started = time.monotonic()
        self.kvrope_outputs: dict[Workload, Measured] = {}
        worker = Worker(timeout)
        self.results = Results(*worker.run(timing.describe_card))
        worker.stop()

    def compile_kvrope(self) -> None:
        """Only saves time, so a failure waits until its workload is measured."""
        kinds = list({(w.op, w.src, w.dst, w.variant): w for w in self.workloads}.values())
        workers = [Worker(self.timeout) for _ in range(min(len(kinds), os.cpu_count() or 1, 12))]
        futures = [
            worker.start(timing.compile_kvrope, kinds[first :: len(workers)], self.folder)
            for first, worker in enumerate(workers)
        ]
        for worker, future in zip(workers, futures, strict=True):
            with contextlib.suppress(WorkerError):
                worker.finish(future)
            worker.stop()
        self.save("compiling kvrope")

    def time_native(self, library: str) -> None:
        worker = Worker(self.timeout)
        for workload in self.workloads:
            if library == KVROPE or library in workload.peers:
                self.measure(worker, library, "", workload)
        worker.stop()
        self.save(library)

    def time_torch(self) -> None:
        jobs = [(s, w) for w in self.workloads if TORCH in w.peers for s in TORCH_SETTINGS]
        workers = {job: Worker(self.timeout) for job in jobs}
        with tempfile.NamedTemporaryFile() as lock:
            compiling = {
                job: worker.start(timing.compile_torch, *job, Path(lock.name))
                for job, worker in workers.items()
            }
            for (setting, workload), future in compiling.items():
                try:
                    workers[setting, workload].finish(future)
                except WorkerError as error:
                    self.fail(Problem(workload.name, TORCH, setting, str(error)))
                    del workers[setting, workload]
        for job, worker in workers.items():
            self.measure(worker, TORCH, *job)
            worker.stop()
        self.save(TORCH)

    def time_wgsl(self, command: Path) -> None:
        """`kvrope bench` times by the same method, and checks against the CPU reference."""
        names = ",".join(workload.name for workload in self.workloads if workload in ON_WGSL)
        if not names:
            return
        arguments = [str(command), "bench", "--backend", "wgpu", "--filter", names, "--json"]
        try:
            ran = subprocess.run(arguments, stdout=subprocess.PIPE, timeout=self.timeout)
            runs = json.loads(ran.stdout)["runs"]
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            self.fail(Problem(names, WGSL, "", f"{command} gave no report: {error}"))
        else:
            self.add_wgsl([run for run in runs if run["device"] == self.results.device], names)
        self.save(WGSL)

    def add_wgsl(self, runs: list[dict[str, list[dict[str, Any]]]], names: str) -> None:
        if not runs:
            self.fail(Problem(names, WGSL, "", f"wgpu didn't find the {self.results.device}"))
            return
        for entry in runs[0]["workloads"]:
            figures = (entry[key] for key in ("bytes", "median_us", "min_us", "max_us"))
            self.results.timings.append(Timing(entry["name"], WGSL, "", *figures))
        for entry in runs[0]["failures"]:
            self.fail(Problem(entry["name"], WGSL, "", entry["error"]))

    def measure(self, worker: Worker, library: str, setting: str, workload: Workload) -> None:
        key = (workload.name, library, setting)
        try:
            seen = worker.run(timing.measure, library, setting, workload, self.folder)
        except WorkerError as error:
            self.fail(Problem(*key, str(error)))
            return
        spread = (statistics.median(seen.micros), min(seen.micros), max(seen.micros))
        self.results.timings.append(Timing(*key, seen.bytes, *(round(t, 3) for t in spread)))
        if library == KVROPE:
            self.kvrope_outputs[workload] = seen
        elif (ours := self.kvrope_outputs.get(workload)) and (
            how := seen.disagreement(ours, workload.rotates)
        ):
            self.fail(Problem(*key, f"disagrees with kvrope: {how}"))

    def fail(self, problem: Problem) -> None:
        self.results.problems.append(problem)
        print(f"{problem.library} failed {problem.workload}", file=sys.stderr)

    def save(self, finished: str) -> None:
        self.results.save(self.out)
        print(f"{finished} done after {time.monotonic() - self.started:.0f} s", file=sys.stderr)
