#!/usr/bin/env python3
"""Inserts kvrope's calls into a llama.cpp checkout, or takes them out again."""

import argparse
import hashlib
import re
import sys
from pathlib import Path
from string import Template

CUDA = "ggml/src/ggml-cuda/ggml-cuda.cu"
CACHE = "src/llama-kv-cache.cpp"
MARK = "  // inserted by kvrope"
LOOP = "ggml_cuda_graph_evaluate_and_capture"

# Each is a function of ggml-cuda.cu or None, a pattern that just one of its lines starts with,
# whether to insert after that line or before it, and what. Without GGML_KVROPE they compile to
# nothing.
INSERTIONS: list[tuple[str | None, str, bool, list[str]]] = [
    (
        None,
        r'#include "ggml-cuda\.h"',
        True,
        [
            "#ifdef GGML_KVROPE",
            '#include "kvrope-llama.h"',
            "#define KVROPE(...) __VA_ARGS__",
            "#define KVROPE_TARGET(i) {ggml_backend_reg_dev_get(ggml_backend_cuda_reg(), i), "
            "KVROPE_BACKEND_CUDA, $ordinal(i), $slots_agree}",
            "#else",
            "#define KVROPE(...)",
            "#endif",
        ],
    ),
    (
        LOOP,
        r"for \(int i = 0; i < cgraph->n_nodes; i\+\+\)",
        False,
        [
            "KVROPE(kvrope::llama::Pass kvrope_pass(cgraph, KVROPE_TARGET(cuda_ctx->device), "
            "!cuda_ctx->stream_context().concurrent_events.empty());)"
        ],
    ),
    (
        LOOP,
        r"if \((ggml_cuda_is_view_or_noop|ggml_is_empty)\(node\)",
        False,
        ["KVROPE(kvrope_pass.before(i, cuda_ctx->stream());)"],
    ),
    (
        "ggml_backend_cuda_graph_optimize",
        r"ggml_backend_cuda_context \* cuda_ctx =.*;",
        True,
        [
            "KVROPE(const kvrope::llama::Arranger kvrope_arranger(cgraph, "
            "[&] { return !cuda_ctx->stream_context().concurrent_events.empty(); });)"
        ],
    ),
    (
        "ggml_backend_cuda_device_supports_op",
        r"case GGML_OP_FLASH_ATTN_EXT:",
        True,
        ["KVROPE(if (kvrope::llama::stands_in(op, KVROPE_TARGET(dev_ctx->device))) return true;)"],
    ),
]

# The hook hides a node from ggml by clearing this flag, so each of these functions must test it.
FLAG = "GGML_TENSOR_FLAG_COMPUTE"
HEED_THE_FLAG = [
    (CUDA, LOOP),
    ("ggml/src/ggml-impl.h", "ggml_can_fuse_ext"),
    ("ggml/src/ggml.c", "ggml_can_fuse_subgraph_ext"),
]

# The hook doesn't compile without these, which are the youngest of the names that it uses.
NAMES = {
    "ggml/include/ggml.h": ["GGML_HINT_SRC0_IS_HADAMARD", "GGML_ROPE_TYPE_IMROPE"],
    "ggml/src/ggml-impl.h": ["ggml_node_get_use_count"],
}

# No graph shows that these two give a token's keys and its values the same slot, so their code is
# known by its digest.
SLOTS = {"set_input_k_idxs": "c5531e455487", "set_input_v_idxs": "06b58cf770ed"}


class MisfitError(Exception):
    """The checkout is not one that the hook is known to be right in."""


def read(checkout: Path, file: str) -> list[str]:
    """The lines of a file, with their endings, and without any that were inserted."""
    try:
        lines = (checkout / file).read_bytes().decode().splitlines(keepends=True)
    except FileNotFoundError:
        raise MisfitError(f"it has no {file}") from None
    return [line for line in lines if MARK not in line]


def definition(lines: list[str], function: str) -> range:
    """The lines of the first definition of a function, which starts and ends in column 0."""
    heading = re.compile(rf"\w.*\b{function}\((?!.*;)")
    for first, line in enumerate(lines):
        if heading.match(line):
            for last in range(first, len(lines)):
                if lines[last].startswith("}"):
                    return range(first, last + 1)
    raise MisfitError(f"it has no function {function}")


def code_of(checkout: Path, file: str, function: str) -> str:
    """A function without its comments and its layout."""
    lines = read(checkout, file)
    return re.sub(r"//.*|\s", "", "".join(lines[i] for i in definition(lines, function)))


def slots_agree(checkout: Path) -> bool:
    try:
        for function, known in SLOTS.items():
            found = hashlib.sha256(code_of(checkout, CACHE, function).encode()).hexdigest()[:12]
            if found != known:
                raise MisfitError(f"{function} in {CACHE} has the new digest {found}")
    except MisfitError as error:
        print(f"kvrope will take attention, but leave the cache's writes to ggml: {error}")
        return False
    return True


def check_features(checkout: Path) -> None:
    for file, names in NAMES.items():
        code = "".join(read(checkout, file))
        if absent := [name for name in names if name not in code]:
            raise MisfitError(f"{file} has no {absent[0]}")
    for file, function in HEED_THE_FLAG:
        if FLAG not in code_of(checkout, file, function):
            raise MisfitError(f"{function} in {file} doesn't test {FLAG}")


def with_insertions(checkout: Path) -> list[str]:
    lines = read(checkout, CUDA)
    check_features(checkout)
    ordinal = "ggml_cuda_get_physical_device"
    features = {
        "ordinal": ordinal if ordinal in "".join(lines) else "",
        "slots_agree": str(slots_agree(checkout)).lower(),
    }
    for scope, pattern, is_after, inserted in INSERTIONS:
        numbers = definition(lines, scope) if scope else range(len(lines))
        places = [i for i in numbers if re.match(pattern, lines[i].lstrip())]
        if len(places) != 1:
            raise MisfitError(f"{len(places)} lines of {scope or CUDA} match /{pattern}/")
        anchor, place = lines[places[0]], places[0] + is_after
        indent, ending = anchor[: -len(anchor.lstrip())], anchor[len(anchor.rstrip("\r\n")) :]
        lines[place:place] = [
            indent + Template(line).substitute(features) + MARK + ending for line in inserted
        ]
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["apply", "undo", "check"])
    parser.add_argument("checkout", type=Path)
    arguments = parser.parse_args()
    checkout = arguments.checkout
    try:
        lines = read(checkout, CUDA) if arguments.action == "undo" else with_insertions(checkout)
    except MisfitError as error:
        sys.exit(
            f"kvrope does not fit the llama.cpp in {checkout}: {error}\n"
            "Nothing was changed. Without --source, `build` fetches a version that fits."
        )
    code = "".join(lines).encode()
    # A file that keeps its time stamp is not compiled again.
    if arguments.action != "check" and code != (checkout / CUDA).read_bytes():
        (checkout / CUDA).write_bytes(code)


if __name__ == "__main__":
    main()
