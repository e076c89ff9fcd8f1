"""Runs the kernels' tests on the CPU's other instruction sets, and with XLA's products."""

import sys

from absl.testing import absltest, parameterized

from jaxlp._core import backends
from tests import support

INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512_bf16")
# Other tests reach no code of an instruction set that these do not.
ARITHMETIC = "not reference and not handler_checks"


def kernel_tests_for(isa):
    """The two kinds of AVX-512 differ only in rounding to bf16 and in the products."""
    paths = support.KERNEL_TESTS
    if isa == "avx512":
        paths = [*sorted(support.ROOT.glob("tests/loss/*_kernel_test.py")), "tests/stored"]
    return *paths, "-k", ARITHMETIC


class EachInstructionSetTest(support.TestCase):
    """The Makefile leaves this class to `make test-exhaustive`."""

    @parameterized.parameters(*INSTRUCTION_SETS)
    def test_kernels(self, isa):
        if isa not in backends.cpu.supported_variants or isa == backends.cpu.variant:
            self.skipTest("this CPU lacks it, or the suite runs on it")
        # These find the programs that `make test` has compiled.
        command = sys.executable, "-m", "pytest", "-x", "-nauto", *kernel_tests_for(isa)
        self.assert_succeeds(*command, JAXLP_CPU_ISA=isa)


class XlaProductsTest(support.TestCase):
    """They run where there is no AVX2, and by default on AMX. This is exhaustive too."""

    def test_costs(self):
        paths = "tests/operations/costs_test.py", "tests/operations/sampled_test.py"
        with_a_head = "linear or head_ or PostTraining or copy_no_head or SampledCosts"
        command = sys.executable, "-m", "pytest", "-x", *paths, "-k", with_a_head
        self.assert_succeeds(*command, JAXLP_CPU_PRODUCTS="xla")

    def test_ignored_tokens_of_a_users_function(self):
        """XLA multiplies their hidden states too, so the function meets whatever they hold."""
        selection = "tests/operations/map_logits_test.py", "-k", "random_options or ignored"
        command = sys.executable, "-m", "pytest", "-x", *selection
        self.assert_succeeds(*command, JAXLP_CPU_PRODUCTS="xla")


class VariantsTest(support.TestCase):
    @parameterized.parameters(*INSTRUCTION_SETS)
    def test_instruction_set_passes_the_self_check(self, isa):
        if isa not in backends.cpu.supported_variants:
            self.skipTest("this CPU lacks it")
        report = self.assert_succeeds(sys.executable, "-m", "jaxlp", JAXLP_CPU_ISA=isa)
        self.assertRegex(report, f"(?s)CPU kernels: {isa} .*passed, on the kernels")

    def test_unknown_instruction_set_is_refused(self):
        finished = support.run(sys.executable, "-c", "import jaxlp", JAXLP_CPU_ISA="sse9")
        self.assertRegex(finished.stdout, "ImportError: JAXLP_CPU_ISA is 'sse9'.*baseline")


if __name__ == "__main__":
    absltest.main()
