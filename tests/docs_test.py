"""The examples in docstrings and in the manual."""

import doctest

import jax
import jax.numpy as jnp
from absl.testing import absltest

import jaxlp
from tests import support


class DocsTest(support.TestCase):
    def check(self, text, name):
        names = {"__name__": __name__, "jax": jax, "jnp": jnp, "jaxlp": jaxlp}
        examples = doctest.DocTestParser().get_doctest(
            text.replace("```", ""), names, name, None, 0
        )
        with jax.numpy_rank_promotion("allow"):
            results = doctest.DocTestRunner().run(examples)
        self.assertEqual((results.failed, results.attempted > 0), (0, True), name)

    def test_docstrings(self):
        for name in jaxlp.reference.__all__:
            self.check(getattr(jaxlp, name).__doc__, name)
        self.check(jaxlp.testing.assert_accurate.__doc__, "assert_accurate")

    def test_pages(self):
        manual = ("api", "post-training", "tables", "sharding", "architecture")
        for page in ("README.md", *(f"docs/{name}.md" for name in manual)):
            self.check((support.ROOT / page).read_text(), page)


if __name__ == "__main__":
    absltest.main()
