"""The pages of the manual, and the code in them."""

import doctest

import jax
import jax.numpy as jnp
import optax

import jaxlp
from tests import support

PAGES = {
    path.stem.replace("-", "_"): path.read_text()
    for path in [support.ROOT / "README.md", *sorted(support.ROOT.glob("docs/*.md"))]
}


def examples_in(text):
    return doctest.DocTestParser().get_examples(text.replace("```", ""))


def recipes_of(page):
    """The functions that a page defines, by name."""
    names = {"jax": jax, "jnp": jnp, "jaxlp": jaxlp, "optax": optax}
    for example in examples_in(PAGES[page]):
        if example.source.startswith("def "):
            exec(example.source, names)
    return names
