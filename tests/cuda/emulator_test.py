"""The CUDA sources on the emulator, and the C++ tests."""

import os
import re
import sys

from absl.testing import absltest, parameterized

from tests import support

BUILD = support.ROOT / "build" / "cmake" / "tests"
# The sanitizers are slow, so they get the tests that stress indexing.
INDEXING = (
    "threshold or slices or pair_of_dtypes or empty or unaligned "
    "or narrower or key_decides or handler or Version1 "
    "or (SoftmaxTest and blocks) or out_of_step "
    "or filters_and_draws or statistics_that_are_wrong or MaskKernel or any_alignment"
)


def on_emulator(build):
    (module,) = (BUILD / build).glob("_cpu*.so")
    return {"JAXLP_TEST_EMULATOR": module, "JAX_PLATFORMS": "cpu"}


class EmulatorTest(support.TestCase):
    def run_kernel_tests(self, build, selection, paths=support.KERNEL_TESTS, **environment):
        command = sys.executable, "-m", "pytest", "-xs", *paths, "-k", selection
        report = self.assert_succeeds(*command, **on_emulator(build), **environment)
        self.assertIn("CPU kernels: emulator", report)

    def test_self_check(self):
        program = "import runpy, tests; runpy.run_module('jaxlp', run_name='__main__')"
        report = self.assert_succeeds(sys.executable, "-c", program, **on_emulator("emulator"))
        targets = re.findall(r'Target{"', (support.ROOT / "cc/ffi/handlers.h").read_text())
        self.assertIn("CPU kernels: emulator", report)
        self.assertIn(f"passed, on the kernels of {len(targets)} custom calls", report)

    @parameterized.parameters(*support.KERNEL_TESTS)
    def test_kernels(self, path):
        self.run_kernel_tests("emulator", "not reference", [path])

    def test_batching(self):
        """The loop hands the kernels the same arrays with `vmap` as without."""
        paths = ["tests/operations/transformations_test.py::BatchingTest"]
        self.run_kernel_tests("emulator", "not (linear or head or own_loss or fisher)", paths)

    @parameterized.parameters(
        # With such small teams, short rows have the held, reread and parked rounds of long ones.
        (
            "busy_blocks=1,fewest_fused_rows=0,fused_threads=32,packs_per_thread=1024",
            "long or blocks",
        ),
        ("busy_blocks=1,fewest_fused_rows=0,held_rounds=2", "gradients and not targets"),
    )
    def test_other_launch_plans(self, plan, selection):
        self.run_kernel_tests("emulator", f"SoftmaxTest and ({selection})", JAXLP_CUDA_PLAN=plan)

    def test_soft_targets_and_divergences_with_parked_rounds(self):
        plan = "busy_blocks=1,fewest_fused_rows=0,fused_threads=32,packs_per_thread=1024"
        paths = ["tests/loss/teacher_one_pass_test.py", "tests/loss/divergence_kernel_test.py"]
        self.run_kernel_tests(
            "emulator", "out_of_step or sums_tangent", paths, JAXLP_CUDA_PLAN=plan
        )

    @parameterized.parameters(
        # So few blocks and warps take as many rounds as all of them do in a large batch.
        "sort_tiles=3,step_most_warps=7",
        "sort_tiles=2,longest_unshared_tile=99999,step_busy_warps=40,step_block_warps=8,"
        "step_f32_packs=1",
    )
    def test_other_launch_plans_of_the_rows(self, plan):
        paths = ["tests/rows/table_set_test.py", "tests/rows/embedding_test.py"]
        selection = "slices or threshold or (StepTest and pair_of_dtypes)"
        self.run_kernel_tests("emulator", selection, paths, JAXLP_CUDA_PLAN=plan)

    @parameterized.parameters(*support.KERNEL_TESTS)
    def test_under_sanitizers_in_another_order(self, path):
        compiler = os.environ.get("CXX", "c++")
        runtimes = [
            self.assert_succeeds(compiler, f"-print-file-name={name}").strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        environment = {
            "LD_PRELOAD": " ".join(runtimes),
            # A stack trace for each of XLA's allocations would take much of the time.
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
            "JAXLP_EMULATOR_SEED": 2,
        }
        self.run_kernel_tests("sanitized_emulator", INDEXING, [path], **environment)

    @parameterized.parameters(
        ("barrier", "wrong result"),
        ("bounds", "heap-buffer-overflow"),
        ("alignment", "misaligned access"),
        ("shuffle", "divergent warp"),
        ("read_only", "read-only load of memory that the kernel writes"),
    )
    def test_finds_a_planted_fault(self, kernel, message):
        self.assert_succeeds(BUILD / "planted_faults", kernel, "sound")
        faulty = support.run(BUILD / "planted_faults", kernel, "faulty")
        self.assertNotEqual(faulty.returncode, 0)
        self.assertIn(message, faulty.stdout)

    def test_launch_plans(self):
        self.assert_succeeds(BUILD / "plan_test")

    def test_exception_on_a_cpu_thread(self):
        self.assert_succeeds(BUILD / "threads_test")


if __name__ == "__main__":
    absltest.main()
