"""The parts of the comparison that need no GPU."""

import os
import tempfile
import time
import unittest
from pathlib import Path

import numpy as np

import chart
import page
import tables
from agreement import Coded, Counts, count, disagreement
from formats import decode
from results import BACK_TO_BACK, CHAINED, KVROPE, ByteCount, Problem, Results, Timing
from worker import Worker, WorkerError


def example() -> Results:
    times = [
        ("layer/flint/1t", KVROPE, CHAINED, False, 1.0),
        ("layer/flint/1t", KVROPE, BACK_TO_BACK, False, 0.5),
        ("layer/flint/1t", "FlashInfer", CHAINED, False, 4.0),
        ("layer/flint/1t", "vLLM", CHAINED, False, 3.0),
        ("layer/flint/1t", "vLLM", BACK_TO_BACK, False, 2.0),
        ("layer/flint/512t", KVROPE, BACK_TO_BACK, True, 8.0),
        ("layer/flint/512t", KVROPE, BACK_TO_BACK, False, 10.0),
        ("layer/flint/512t", "vLLM", BACK_TO_BACK, False, 9.0),
        ("rope/f32-f32/512t", KVROPE, BACK_TO_BACK, False, 2.0),
        ("rope/f32-f32/512t", KVROPE, BACK_TO_BACK, True, 1.0),
        ("rope/f32-f32/512t", "ggml", BACK_TO_BACK, True, 5.0),
    ]
    timings = [
        Timing(name, who, "", how, early, 10**6, *[us] * 3) for name, who, how, early, us in times
    ]
    return Results("card", "software", 1000.0, timings)


def group(scale: float, *codes: float) -> Coded:
    return Coded(np.array([codes]), np.array([codes]), np.array([[scale]]))


def differences(ours: Coded, theirs: Coded, *values: float) -> Counts:
    return count(ours, theirs, np.array([values]), np.array([[max(values) / 6]]))


class Comparison(unittest.TestCase):
    def test_the_headline_is_chained_and_against_the_fastest_peer(self) -> None:
        self.assertIn("| layer/flint | vLLM | 1.00 / 3.00 |", tables.markdown(example()))

    def test_kvrope_releases_early_only_against_a_peer_that_does(self) -> None:
        text = tables.markdown(example())
        self.assertIn("| **10.0 / 9.00** | 10% |", text)
        self.assertIn("| rope/f32-f32 | ggml | 1.00 / 5.00 |", text)

    def test_saved_results_load_and_draw(self) -> None:
        results = example()
        results.problems.append(Problem("rope/f32-f32/1t", "ggml", "", "its process died"))
        results.byte_counts.append(ByteCount("store/mxfp8/1t", "SGLang", "", {"wrong": 1}))
        with tempfile.TemporaryDirectory() as folder:
            saved, svg = Path(folder, "results.json"), Path(folder, "chart.svg")
            results.save(saved)
            self.assertEqual(Results.load(saved), results)
            chart.draw(results, svg)
            self.assertIn("1.00  (3.00\N{MULTIPLICATION SIGN})", svg.read_text(encoding="utf-8"))

    def test_the_manual_has_the_stored_figures(self) -> None:
        self.assertEqual(page.PAGE.read_text(encoding="utf-8"), page.filled())

    def test_outputs_agree_within_one_step(self) -> None:
        def differs(ours: float, theirs: float) -> bool:
            return disagreement(np.array([ours]), np.array([theirs]), "bf16", 0) is not None

        self.assertFalse(differs(1, 1 + 2**-7))
        self.assertTrue(differs(1, 1 + 2**-6))
        self.assertTrue(differs(1, float("nan")))
        self.assertTrue(differs(0, 0))

    def test_a_code_may_differ_only_for_a_value_midway(self) -> None:
        ours, theirs = group(2, 6, 2), group(2, 6, 3)
        self.assertEqual(differences(ours, ours, 12, 5), Counts(2))
        self.assertEqual(differences(ours, theirs, 12, 5), Counts(2, code_ties=1))
        self.assertEqual(differences(ours, theirs, 12, 4.999), Counts(2, wrong=1))

    def test_a_scale_may_differ_only_at_an_edge_or_for_zeros(self) -> None:
        ours, doubled = group(2, 6), group(4, 3)
        self.assertEqual(differences(ours, doubled, 12), Counts(1, code_ties=1, scale_ties=1))
        self.assertEqual(differences(ours, doubled, 11), Counts(1, wrong=2))
        self.assertEqual(differences(ours, group(2 + 2**-22, 4), 12), Counts(1, 0, 1, wrong=1))
        self.assertEqual(differences(group(1, 0), group(4, 0), 0), Counts(1, scales_of_zeros=1))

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
