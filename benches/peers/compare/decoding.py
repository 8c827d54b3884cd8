"""llama.cpp's tokens a second, as `integrations/llama.cpp/measure/measure.py speed` prints them."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import tables

CACHES = ["f16", "q8_0", "q4_0"]


@dataclass(frozen=True)
class Step:
    model: str
    sequences: int
    depth: int
    is_unified: bool

    def __str__(self) -> str:
        unified = ", unified" if self.is_unified else ""
        return f"{self.sequences} \N{MULTIPLICATION SIGN} {self.depth:,}{unified}"


@dataclass(frozen=True)
class Rates:
    stock: float
    kvrope: float

    def __str__(self) -> str:
        gain = f"{self.kvrope / self.stock:.2f}\N{MULTIPLICATION SIGN}"
        return f"{tables.figure(self.stock)} → {tables.figure(self.kvrope)}, {gain}"


def load(path: Path) -> dict[Step, dict[str, Rates]]:
    """The steps of one token a sequence, by the type that their keys and values share."""
    steps: dict[Step, dict[str, Rates]] = defaultdict(dict)
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        step = Step(row["model"], int(row["sequences"]), int(row["depth"]), row["unified"] == "1")
        if row["keys"] == row["values"] and row["tokens"] == "1":
            steps[step][row["keys"]] = Rates(float(row["stock"]), float(row["kvrope"]))
    return {step: rates for step, rates in steps.items() if set(CACHES) <= set(rates)}


def table(steps: dict[Step, dict[str, Rates]]) -> str:
    rows = [
        [step.model, str(step), *(str(rates[cache]) for cache in CACHES)]
        for step, rates in steps.items()
    ]
    return tables.table("", ["shape", "sequences and depth", *CACHES], rows)
