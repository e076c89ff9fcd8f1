"""Runs the kernels' tests on the CPU's other instruction sets, and checks how one is chosen."""

import pathlib
import shutil
import sys
import tempfile

from absl.testing import absltest, parameterized

from jaxlp._core import backends
from tests import support

# Other tests reach no code of an instruction set that these do not.
ARITHMETIC = "not reference and not handler_checks"
COSTS = ("tests/operations/costs_test.py", "-k", "linear")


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

    @parameterized.parameters("baseline", "avx2")
    def test_costs(self, isa):
        """The baseline leaves the products to XLA. Only AVX512-BF16 compiles as AVX2 does not."""
        if isa not in backends.cpu.supported_variants or isa == backends.cpu.variant:
            self.skipTest("this CPU lacks it, or the suite runs on it")
        self.assert_succeeds(sys.executable, "-m", "pytest", *COSTS, JAXLP_CPU_ISA=isa)

    def test_unknown_instruction_set_is_refused(self):
        finished = support.run(sys.executable, "-c", "import jaxlp", JAXLP_CPU_ISA="sse9")
        self.assertRegex(finished.stdout, "ImportError: JAXLP_CPU_ISA is 'sse9'.*baseline")

    def test_source_folder_finds_the_installed_kernels(self):
        source, installed = (self.enterContext(tempfile.TemporaryDirectory()) for _ in range(2))
        ignore = shutil.ignore_patterns("*.so")
        shutil.copytree(support.ROOT / "jaxlp", pathlib.Path(source, "jaxlp"), ignore=ignore)
        shutil.copytree(
            pathlib.Path(backends.cpu.__file__).parent, pathlib.Path(installed, "jaxlp")
        )
        program = (
            f"import sys; sys.path[:0] = {source!r}, {installed!r}; import jaxlp; "
            "print(jaxlp.__file__, jaxlp._cpu.__file__)"
        )
        self.assertRegex(
            self.assert_succeeds(sys.executable, "-c", program), f"^{source}.* {installed}"
        )

    def test_missing_kernels_say_how_to_build_them(self):
        program = "import sys; sys.modules['jaxlp._cpu'] = None; import jaxlp"
        self.assertRegex(
            support.run(sys.executable, "-c", program).stdout, "ImportError: .*pip install"
        )

    @parameterized.parameters(
        ("75 80-real 90-real", "7.5", True),
        ("75 80-real 90-real", "7.0", False),
        ("75 80-real 90-real", "12.0", True),
        ("80-real", "8.6", True),
        ("80-real", "9.0", False),
        ("90", "8.9", False),
        ("native", "8.9", True),
    )
    def test_which_cards_a_build_has_code_for(self, architectures, card, expected):
        self.assertEqual(backends.has_code_for(architectures, card), expected)

    def test_older_jaxlib_is_refused(self):
        program = "import jax, jaxlib.version; jaxlib.version.__version__ = '0.9.0'; import jaxlp"
        self.assertRegex(
            support.run(sys.executable, "-c", program).stdout, "ImportError: .*older 0.9.0"
        )


if __name__ == "__main__":
    absltest.main()
