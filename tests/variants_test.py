"""Runs the kernels' tests on the CPU's other instruction sets, and checks how one is chosen."""

import sys

from absl.testing import absltest, parameterized

from jaxlp._core import backends
from tests import support

# The transformations reach no code of an instruction set that these do not.
ARITHMETIC = "not Transformations and not transformations and not reference and not handler_checks"


class VariantsTest(support.TestCase):
    @parameterized.parameters("baseline", "avx2", "avx512", "avx512_bf16")
    def test_instruction_set(self, isa):
        if isa not in backends.cpu.supported_variants:
            self.skipTest("this CPU lacks it")
        report = self.assert_succeeds(sys.executable, "-m", "jaxlp", JAXLP_CPU_ISA=isa)
        self.assertRegex(report, f"(?s)CPU kernels: {isa} .*passed, on the kernels")
        if isa != backends.cpu.variant:
            self.assert_succeeds(
                sys.executable,
                "-m",
                "pytest",
                "-x",
                *support.KERNEL_TESTS,
                "-k",
                ARITHMETIC,
                JAXLP_CPU_ISA=isa,
            )

    def test_unknown_instruction_set_is_refused(self):
        finished = support.run(sys.executable, "-c", "import jaxlp", JAXLP_CPU_ISA="sse9")
        self.assertRegex(finished.stdout, "ImportError: JAXLP_CPU_ISA is 'sse9'.*baseline")

    def test_older_jaxlib_is_refused(self):
        program = "import jax, jaxlib.version; jaxlib.version.__version__ = '0.9.0'; import jaxlp"
        self.assertRegex(
            support.run(sys.executable, "-c", program).stdout, "ImportError: .*older 0.9.0"
        )


if __name__ == "__main__":
    absltest.main()
