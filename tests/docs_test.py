"""The examples in the manual and in the public docstrings."""

import doctest
import io
import re

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jaxlp
from tests import support
from tests.pages import PAGES, examples_in

# A section that imports one of these stands by itself, so that the rest runs without the library.
LIBRARIES = ("flax", "equinox")
PUBLIC = [
    *(name for name in jaxlp.__all__ if name not in ("optim", "testing")),
    *(f"optim.{name}" for name in jaxlp.optim.__all__),
    *(f"testing.{name}" for name in jaxlp.testing.__all__),
]
FLAX_LAYERS = ["nnx.Embed", "linen.Embed"]


def library_of(section):
    imported = re.findall(r"^>>> (?:from|import) (\w+)", section, re.MULTILINE)
    return next((name for name in imported if name in LIBRARIES), None)


def parts_of_pages():
    """Yields each page, and apart from it the sections that need a library, as test cases."""
    for name, page in PAGES.items():
        sections = re.split(r"^(?=#+ )", page, flags=re.MULTILINE)
        for library in (None, *LIBRARIES):
            # Blank lines stand for the other sections, so that a failure names the right line.
            kept = (s if library_of(s) == library else "\n" * s.count("\n") for s in sections)
            if examples_in(text := "".join(kept)):
                yield f"{name}_with_{library}" if library else name, text


def docstring_of(name):
    found = jaxlp
    for part in name.split("."):
        found = getattr(found, part)
    return found.__doc__


class DocsTest(support.TestCase):
    def check(self, text):
        names = {"__name__": __name__, "jax": jax, "jnp": jnp, "jaxlp": jaxlp}
        test = doctest.DocTest(examples_in(text), names, self.id(), None, 0, None)
        report = io.StringIO()
        with jax.numpy_rank_promotion("allow"):
            results = doctest.DocTestRunner(verbose=False).run(test, out=report.write)
        self.assertEqual(results.failed, 0, report.getvalue())
        self.assertGreater(results.attempted, 0)

    @parameterized.named_parameters(parts_of_pages())
    def test_page(self, text):
        self.check(text)

    def test_docstrings(self):
        for name in jaxlp.reference.__all__:
            self.assertIn(">>>", docstring_of(name), name)
        for text in map(docstring_of, PUBLIC):
            if examples_in(text):
                self.check(text)

    def test_docstrings_of_flax_layers(self):
        for name in FLAX_LAYERS:
            self.check(docstring_of(name))

    def test_reference_has_every_public_name(self):
        listed = re.findall(r"^\| \[`jaxlp\.([\w.]+)`\]", PAGES["reference"], re.MULTILINE)
        described = re.findall(r"^\.\. auto\w+:: jaxlp\.([\w.]+)", PAGES["reference"], re.MULTILINE)
        self.assertCountEqual(listed, PUBLIC + FLAX_LAYERS)
        self.assertCountEqual(described, [*listed, "optim"])

    def test_links_lead_to_files(self):
        for name, page in PAGES.items():
            folder = support.ROOT if name == "README" else support.ROOT / "docs"
            prose = re.sub(r"```.*?```", "", page, flags=re.DOTALL)
            for target in re.findall(r"\]\(([\w./-]+)[#)]", prose):
                self.assertTrue((folder / target).exists(), f"{name} links to {target}")


if __name__ == "__main__":
    absltest.main()
