"""Rewrites src/rope/hf/families.jsonl and tests/hf_config/expected.jsonl from transformers.

pip install transformers==5.27.1 torch && python tests/hf_config/generate.py
"""

import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path

import transformers

from cases import Case, family_cases, layout_cases, scaling_cases
from families import FAMILIES, describe
from probe import Json, compute_in_f64, measure

HERE = Path(__file__).resolve().parent
MOST_FREQUENCIES = 16  # Wider heads are sampled, to keep the file small.


def expectation(case: Case) -> Json:
    print(case.name, file=sys.stderr)
    rotation = measure(case.config, case.layer_type, case.seq_len)
    step = math.ceil(len(rotation.frequencies) / MOST_FREQUENCIES)
    row = vars(case) | vars(rotation)
    row["turning"] = len(rotation.frequencies)
    row["step"] = step
    row["frequencies"] = [float(f"{value:.9e}") for value in rotation.frequencies[::step]]
    return {key: value for key, value in row.items() if value is not None}


def write_lines(path: Path, rows: Iterable[Json]) -> None:
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def main() -> None:
    transformers.logging.set_verbosity_error()
    compute_in_f64()
    families = [describe(model_type) for model_type in FAMILIES]
    write_lines(HERE.parent.parent / "src/rope/hf/families.jsonl", families)
    cases = [case for row in families for case in family_cases(row)]
    cases += [*scaling_cases(), *layout_cases()]
    write_lines(HERE / "expected.jsonl", map(expectation, cases))


if __name__ == "__main__":
    main()
