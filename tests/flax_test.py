"""The layers stand in for Flax's own."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from flax import linen, nnx

import jaxlp
from tests import support
from tests.support import BF16, F32

IDS = np.array([[1, 4], [0, 1]])


def doubled(*arrays, dtype=None, inexact=True):
    return [2 * x for x in arrays]


class FlaxTest(support.TestCase):
    def test_nnx_loads_flaxs_state(self):
        for options in (
            {},
            {"dtype": BF16},
            {"promote_dtype": lambda arrays, **_: doubled(*arrays)},
        ):
            theirs, ours = (
                layer(5, 3, rngs=nnx.Rngs(i), **options)
                for i, layer in enumerate((nnx.Embed, jaxlp.nnx.Embed))
            )
            nnx.update(ours, nnx.state(theirs))
            rows = self.run_kernels(["gather"], lambda ids, ours=ours: ours(ids), IDS)
            self.assertEqual(rows.dtype, theirs(IDS).dtype)
            self.assert_same(rows, theirs(IDS))
            self.assert_same(ours.attend(rows), theirs.attend(rows))

    def test_linen_loads_flaxs_variables(self):
        for options in ({}, {"dtype": BF16}, {"promote_dtype": doubled}):
            theirs, ours = linen.Embed(5, 3, **options), jaxlp.linen.Embed(5, 3, **options)
            variables = theirs.init(jax.random.key(0), IDS)
            jax.tree.map(self.assert_same, ours.init(jax.random.key(0), IDS), variables)
            rows = self.run_kernels(["gather"], ours.apply, variables, IDS)
            self.assertEqual(rows.dtype, theirs.apply(variables, IDS).dtype)
            self.assert_same(rows, theirs.apply(variables, IDS))
            self.assert_same(
                *(layer.apply(variables, rows, method="attend") for layer in (ours, theirs))
            )

    def test_gradient_of_a_frequent_id(self):
        layer = jaxlp.nnx.Embed(2, 1, dtype=BF16, rngs=nnx.Rngs(0))
        gradient = nnx.grad(lambda layer: layer(jnp.zeros(4096, int)).sum(dtype=F32))(layer)
        self.assert_same(gradient["embedding"][...], [[4096], [0]])

    def test_flax_is_imported_on_first_use(self):
        program = "import sys, jaxlp; assert 'flax' not in sys.modules; jaxlp.nnx.Embed"
        self.assert_succeeds(sys.executable, "-c", program)


if __name__ == "__main__":
    absltest.main()
