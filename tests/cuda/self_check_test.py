"""`python -m jaxlp` on the CUDA sources, with the emulator in the card's place."""

import re
import sys

from absl.testing import absltest

from tests import support

EMULATOR = support.ROOT / "build" / "cmake" / "tests" / "emulator"


class SelfCheckTest(support.TestCase):
    def test_every_cuda_custom_call_passes(self):
        (module,) = EMULATOR.glob("_cpu*.so")
        program = "import runpy, tests; runpy.run_module('jaxlp', run_name='__main__')"
        report = self.assert_succeeds(
            sys.executable, "-c", program, JAXLP_TEST_EMULATOR=module, JAX_PLATFORMS="cpu"
        )
        targets = re.findall(r'Target{"', (support.ROOT / "cc/ffi/handlers.h").read_text())
        self.assertIn("CPU kernels: emulator", report)
        self.assertIn(f"passed, on the kernels of {len(targets)} custom calls", report)


if __name__ == "__main__":
    absltest.main()
