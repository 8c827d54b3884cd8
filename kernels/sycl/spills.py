#!/usr/bin/env python3
"""Lists the private memory and spills, on Intel GPUs, of the kernels in SYCL's persistent cache.

The cache holds each kernel's SPIR-V beside its spec, so `ocloc` can compile what a GPU's driver
would. Any device can fill it, the CPU too. Needs a recent `ocloc` on PATH, and no GPU.

    KVROPE_SYCL_SUBGROUP=16 SYCL_CACHE_PERSISTENT=1 SYCL_CACHE_DIR=target/kernels \\
        cargo run --features sycl -- bench --all --backend sycl --software --memory 256
    kernels/sycl/spills.py target/kernels bmg-g21 pvc

Arc, which is dg2-g10, runs sub-groups of 8.
"""

import argparse
import os
import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple


class Variant(NamedTuple):
    options: bytes
    spec: bytes
    spirv: bytes


class Usage(NamedTuple):
    kernel: str
    private: int
    spilled: int


def read_variant(entry: Path) -> Variant:
    """An entry is the device's name and then a variant's fields, each behind its length."""
    with entry.open("rb") as file:
        _, *fields = (file.read(int.from_bytes(file.read(8), "little")) for _ in range(4))
    return Variant(*fields)


def compile_for(device: str, variant: Variant) -> Usage:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.spv").write_bytes(variant.spirv)
        # SYCL numbers a spec's words as constants of their own, in order.
        words = enumerate(struct.iter_unpack("<I", variant.spec))
        (folder / "spec").write_text("".join(f"{index}: {word}\n" for index, (word,) in words))
        command = ["ocloc", "compile", "-q", "-device", device, "-file", "kernel.spv"]
        command += ["-spirv_input", "-spec_const", "spec", "-options", variant.options.decode()]
        command += ["-exclude_ir", "-output_no_suffix", "-output", "kernel"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if log.returncode != 0:
            raise SystemExit(log.stdout + log.stderr)
        image = (folder / "kernel.bin").read_bytes().decode("latin-1")

    # The image describes its kernel in YAML, which leaves out sizes of 0.
    def size(key: str) -> int:
        return max(map(int, re.findall(rf" {key}: +(\d+)", image)), default=0)

    symbol = re.findall(r"- name: +_ZTS(\w*Entry\w+)", image)[0]
    entry = subprocess.check_output(["c++filt", "--types", symbol], text=True)
    kernel = re.sub(r"^[^<]*<|kvrope::|u>$", "", entry.strip())
    return Usage(kernel, size("private_size"), size("spill_size"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cache", type=Path, help="the SYCL_CACHE_DIR of an earlier run")
    parser.add_argument("devices", nargs="+", help="as ocloc names them, such as dg2-g10")
    args = parser.parse_args()
    variants = set(map(read_variant, args.cache.rglob("*.src")))
    if not variants:
        parser.error(f"{args.cache} holds no kernel; run with SYCL_CACHE_PERSISTENT=1")

    for device in args.devices:
        by_kernel: dict[str, list[Usage]] = defaultdict(list)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for usage in pool.map(partial(compile_for, device), variants):
                by_kernel[usage.kernel].append(usage)
        print(f"\n{device:32} variants  that spill  most spilled  most private")
        for kernel, usages in sorted(by_kernel.items()):
            spills = [usage.spilled for usage in usages if usage.spilled]
            private = max(usage.private for usage in usages)
            most = max(spills, default=0)
            print(f"{kernel:32} {len(usages):8} {len(spills):11} {most:13} {private:13}")


if __name__ == "__main__":
    main()
