"""What an import needs of the installed kernels, of a card and of jax."""

import pathlib
import shutil
import sys
import tempfile
import tomllib

from absl.testing import absltest, parameterized

from jaxlp._core import backends
from tests import support

PYPROJECT = tomllib.loads((support.ROOT / "pyproject.toml").read_text())


class InstalledKernelsTest(support.TestCase):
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


class VersionsTest(support.TestCase):
    def import_with_jax(self, version):
        program = f"import jax; jax.__version__ = {version!r}; import jaxlp"
        return support.run(sys.executable, "-c", program)

    def test_older_jax_is_refused(self):
        self.assertRegex(self.import_with_jax("0.10.1").stdout, "ImportError: .*found 0.10.1")

    def test_newer_jax_warns(self):
        series, _, patch = backends.NEWEST_TESTED_JAX.rpartition(".")
        newer = f"{series}.{int(patch) + 1}.dev20270101"
        finished = self.import_with_jax(newer)
        self.assertEqual(finished.returncode, 0)
        self.assertRegex(finished.stdout, f"RuntimeWarning: .*but not with {newer}")

    def test_newest_tested_jax_is_quiet(self):
        finished = self.import_with_jax(backends.NEWEST_TESTED_JAX)
        self.assertEqual(finished.returncode, 0)
        self.assertNotIn("jaxlp", finished.stdout)

    def test_range_of_jax_is_the_same_everywhere(self):
        oldest, newest = backends.OLDEST_JAX, backends.NEWEST_TESTED_JAX
        self.assertIn(f"jax>={oldest}", PYPROJECT["project"]["dependencies"])
        self.assertIn(f"jaxlib=={oldest}", PYPROJECT["build-system"]["requires"])
        self.assertIn(f"{oldest} to {newest}", (support.ROOT / "docs/install.md").read_text())
        for version in (oldest, newest):
            self.assertIn(f"jax=={version}", (support.ROOT / ".ci/run").read_text())

    def test_makefile_installs_what_pip_would(self):
        groups = PYPROJECT["dependency-groups"]
        (with_nvcc,) = PYPROJECT["tool"]["scikit-build"]["overrides"]
        self.assertEqual(groups["nvcc"], with_nvcc["build"]["requires"])
        self.assertEqual(groups["flax"], PYPROJECT["project"]["optional-dependencies"]["flax"])
        build = {r for r in PYPROJECT["build-system"]["requires"] if "scikit-build" not in r}
        self.assertContainsSubset(build, groups["cmake"])

    def test_older_jaxlib_is_refused(self):
        program = "import jax, jaxlib.version; jaxlib.version.__version__ = '0.9.0'; import jaxlp"
        self.assertRegex(
            support.run(sys.executable, "-c", program).stdout, "ImportError: .*older 0.9.0"
        )


if __name__ == "__main__":
    absltest.main()
