"""Runs the kernels' tests on the build whose intrinsics come from cc/emulator/avx512."""

import ctypes
import os
import sys

from absl.testing import absltest, parameterized

from jaxlp import _cpu
from tests import support, variants_test
from tests.loss import product_kernel_test
from tests.support import BF16, F32


def native_instruction_sets():
    program = "import jaxlp._cpu; print(*jaxlp._cpu.supported_variants)"
    return support.run(sys.executable, "-c", program).stdout.split()


class StandInTest(support.TestCase):
    @parameterized.parameters(BF16, F32)
    def test_emulated_instructions_are_what_runs(self, dtype):
        self.assertEqual(_cpu.variant, os.environ.get("JAXLP_CPU_ISA", "avx512_bf16"))
        library = ctypes.CDLL(_cpu.__file__)
        fma = ctypes.c_bool.in_dll(library, "jaxlp_emulated_fma")
        dot = ctypes.c_bool.in_dll(library, "jaxlp_emulated_dot")
        fma.value = dot.value = False

        square = self.normal((4, 4), dtype)
        product_kernel_test.multiply("logits", False, dict.fromkeys("tdc", 4), square, square)

        multiplies_pairs = _cpu.variant == "avx512_bf16" and dtype == BF16
        self.assertEqual(dot.value, multiplies_pairs)
        self.assertEqual(fma.value, not multiplies_pairs)


class KernelsTest(support.TestCase):
    @parameterized.parameters("avx512", "avx512_bf16")
    def test_instruction_set(self, isa):
        tests = [f"{__file__}::StandInTest"]
        if isa not in native_instruction_sets():  # The suites run the others as they are.
            tests += variants_test.kernel_tests_for(isa)
        command = sys.executable, "-m", "pytest", "-x", "-nauto", *tests
        self.assert_succeeds(*command, JAXLP_CPU_ISA=isa)


if __name__ == "__main__":
    absltest.main()
