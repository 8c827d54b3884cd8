"""The parts of the comparison that need no GPU."""

import os
import tempfile
import time
import unittest
from pathlib import Path

import numpy as np

import chart
import tables
from formats import decode
from results import Measured, Problem, Results, Timing
from worker import Worker, WorkerError
from workloads import FLASHINFER, GGML, KVROPE, TORCH


def example() -> Results:
    times = [
        ("append_kv/bf16-bf16/1t", KVROPE, "", 1.0),
        ("append_kv/bf16-bf16/1t", FLASHINFER, "", 4.0),
        ("append_kv/bf16-bf16/1t", TORCH, "slow", 5.0),
        ("append_kv/bf16-bf16/1t", TORCH, "fast", 3.0),
        ("append_kv/bf16-bf16/512t", KVROPE, "", 10.0),
        ("append_kv/bf16-bf16/512t", FLASHINFER, "", 14.0),
        ("rope/f32-f32/1t", KVROPE, "", 1.04),
        ("rope/f32-f32/1t", GGML, "", 1.0),
    ]
    timings = [Timing(name, who, how, 1000, us, us, us) for name, who, how, us in times]
    return Results("card", "software", 1000.0, timings)


class Comparison(unittest.TestCase):
    def test_targets_are_judged_against_the_fastest_peer(self) -> None:
        text = tables.markdown(example())
        self.assertIn("| append_kv, bf16 | 3.00 (met 2.8) | 1.40 (MISSED 1.5) | - |", text)
        self.assertRegex(text, r"rope/f32-f32/1t .* 0\.96 \(MISSED")

    def test_saved_results_load_and_draw(self) -> None:
        results = example()
        results.problems.append(Problem("rope/f32-f32/1t", GGML, "", "its process died"))
        with tempfile.TemporaryDirectory() as folder:
            saved, svg = Path(folder, "results.json"), Path(folder, "chart.svg")
            results.save(saved)
            self.assertEqual(Results.load(saved), results)
            chart.draw(results, svg)
            self.assertIn("1.00  (3.00\N{MULTIPLICATION SIGN})", svg.read_text(encoding="utf-8"))

    def test_outputs_agree_within_one_step(self) -> None:
        def differs(ours: float, theirs: float) -> bool:
            a, b = (Measured(0, [], [("bf16", np.array([x], np.float32))]) for x in (ours, theirs))
            return a.disagreement(b, rotated=False) is not None

        self.assertFalse(differs(1 + 2**-7, 1))
        self.assertTrue(differs(1 + 2**-6, 1))
        self.assertTrue(differs(float("nan"), 1))
        self.assertTrue(differs(0, 0))

    def test_nibbles_hold_elements_sixteen_apart(self) -> None:
        block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0xF0] + [0x88] * 15), np.uint8)
        self.assertEqual(decode("q4_0", block).tolist(), [-4] + [0] * 15 + [3.5] + [0] * 15)

    def test_a_worker_outlives_a_crash_an_error_and_a_hang(self) -> None:
        worker = Worker(timeout=60)
        self.assertRaisesRegex(WorkerError, "died", worker.run, os._exit, 1)
        self.assertRaisesRegex(WorkerError, "ValueError", worker.run, int, "x")
        self.assertEqual(worker.run(abs, -2), 2)
        worker.timeout = 0.1
        self.assertRaisesRegex(WorkerError, "Timeout", worker.run, time.sleep, 600)
