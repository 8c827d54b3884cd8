"""patch.py, on a copy of the files that it reads from the checkout in LLAMA_SOURCE."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PATCH = Path(__file__).parent.parent / "patch.py"
CUDA, CACHE = "ggml/src/ggml-cuda/ggml-cuda.cu", "src/llama-kv-cache.cpp"
HEADER = "ggml/include/ggml.h"
FILES = [CUDA, CACHE, HEADER, "ggml/src/ggml.c", "ggml/src/ggml-impl.h"]


class Patch(unittest.TestCase):
    def setUp(self) -> None:
        self.checkout = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for file in FILES:
            (self.checkout / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(os.environ["LLAMA_SOURCE"]) / file, self.checkout / file)
        self.assertEqual(self.patch("undo"), "")

    def patch(self, action: str) -> str:
        """The complaint, which there is just if the script fails."""
        command = [sys.executable, str(PATCH), action, str(self.checkout)]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(bool(done.returncode), bool(done.stderr))
        return done.stderr

    def contents(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in self.checkout.rglob("*") if path.is_file()}

    def edit(self, file: str, old: str, new: str) -> None:
        code = (self.checkout / file).read_bytes()
        self.assertIn(old.encode(), code)
        (self.checkout / file).write_bytes(code.replace(old.encode(), new.encode()))

    def assert_comes_and_goes(self) -> None:
        before = self.contents()
        self.assertEqual(self.patch("apply"), "")
        patched = self.contents()
        cuda = self.checkout / CUDA
        self.assertEqual([path for path in before if before[path] != patched[path]], [cuda])
        self.assertEqual(patched[cuda].count(b"\n"), before[cuda].count(b"\n") + 11)
        self.assertEqual(self.patch("undo"), "")
        self.assertEqual(self.contents(), before)

    def assert_refused(self, complaint: str) -> None:
        before = self.contents()
        for action in ["check", "apply"]:
            self.assertRegex(self.patch(action), f"(?s)does not fit.*{complaint}")
        self.assertEqual(self.contents(), before)

    def test_undoing_restores_every_byte(self) -> None:
        self.assert_comes_and_goes()

    def test_windows_line_endings_are_kept(self) -> None:
        self.edit(CUDA, "\n", "\r\n")
        self.assert_comes_and_goes()

    def test_changes_that_do_not_matter_are_accepted(self) -> None:
        self.edit(CUDA, "#include <vector>", "#include <vector>\n#include <set>")
        self.edit(CUDA, "graph_evaluated_or_captured", "is_done")
        self.edit(CACHE, "    // ", "\n    // Reworded: ")
        self.assert_comes_and_goes()

    def test_checking_changes_nothing(self) -> None:
        before = self.contents()
        self.assertEqual((self.patch("check"), self.contents()), ("", before))

    def test_applying_again_does_not_touch_the_file(self) -> None:
        self.patch("apply")
        os.utime(self.checkout / CUDA, (0, 0))
        self.assertEqual((self.patch("apply"), (self.checkout / CUDA).stat().st_mtime), ("", 0))

    def test_other_slots_for_values_leave_the_writes_to_ggml(self) -> None:
        self.assertEqual(self.patch("apply"), "")
        self.assertIn("(i), true}", (self.checkout / CUDA).read_text())
        self.edit(CACHE, "j*kv_size", "j")
        self.assertEqual(self.patch("apply"), "")
        self.assertIn("(i), false}", (self.checkout / CUDA).read_text())

    def test_a_ggml_without_virtual_devices_is_accepted(self) -> None:
        self.edit(CUDA, "ggml_cuda_get_physical_device", "")
        self.assertEqual(self.patch("apply"), "")
        self.assertIn("KVROPE_BACKEND_CUDA, (i),", (self.checkout / CUDA).read_text())

    def test_a_node_loop_that_skips_nothing_is_refused(self) -> None:
        self.edit(CUDA, "GGML_TENSOR_FLAG_COMPUTE", "GGML_TENSOR_FLAG_PARAM")
        self.assert_refused("evaluate_and_capture")

    def test_a_ggml_that_the_hook_would_not_compile_with_is_refused(self) -> None:
        self.edit(HEADER, "GGML_HINT_SRC0_IS_HADAMARD", "GGML_HINT_OTHER")
        self.assert_refused("has no GGML_HINT_SRC0_IS_HADAMARD")

    def test_a_missing_place_is_refused(self) -> None:
        self.edit(CUDA, "case GGML_OP_FLASH_ATTN_EXT:", "case GGML_OP_ATTENTION:")
        self.assert_refused("0 lines of ggml_backend_cuda_device_supports_op")

    def test_another_project_is_refused(self) -> None:
        (self.checkout / CUDA).unlink()
        self.assert_refused(f"has no {CUDA}")


if __name__ == "__main__":
    result = unittest.main(exit=False).result
    failed = len(result.failures) + len(result.errors)
    print(f"{result.testsRun - failed} passed, {failed} failed")
    sys.exit(failed > 0)
