"""The layers stand in for Flax's own."""

import doctest
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import linen, nnx
from jax.sharding import AxisType

import jaxlp
from tests import support
from tests.compiler import AS_FOR_USERS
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

    @parameterized.parameters(
        ({"param_dtype": jnp.float8_e4m3fn},),
        ({"param_dtype": jnp.float8_e4m3fn, "dtype": BF16},),
        ({"param_dtype": jnp.int8},),
        ({"dtype": jnp.float8_e4m3fn},),
    )
    def test_other_dtypes_are_left_to_flax(self, options):
        def counting(key, shape, dtype):
            return jnp.arange(15).reshape(shape).astype(dtype)

        options = options | {"embedding_init": counting}
        layer = jaxlp.linen.Embed(5, 3, **options)
        for rows in (
            jaxlp.nnx.Embed(5, 3, rngs=nnx.Rngs(0), **options)(IDS),
            layer.apply(layer.init(jax.random.key(0), IDS), IDS),
        ):
            self.assertEqual(rows.dtype, options.get("dtype", options.get("param_dtype")))
            self.assert_same(rows, np.arange(15).reshape(5, 3)[IDS])

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_out_sharding(self, kind):
        with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
            theirs, ours = (layer(5, 4, rngs=nnx.Rngs(0)) for layer in (nnx.Embed, jaxlp.nnx.Embed))
            spec = jax.P(None, None, "x")
            rows = self.run_kernels(["gather"], lambda ids: ours(ids, out_sharding=spec), IDS)
            expected = jax.jit(lambda ids: theirs(ids, out_sharding=spec))(IDS)
        self.assertEqual(jax.typeof(rows), jax.typeof(expected))
        self.assert_same(rows, expected)

    def test_gradient_of_a_frequent_id(self):
        layer = jaxlp.nnx.Embed(2, 1, dtype=BF16, rngs=nnx.Rngs(0))
        gradient = nnx.grad(lambda layer: layer(jnp.zeros(4096, int)).sum(dtype=F32))(layer)
        self.assert_same(gradient["embedding"][...], [[4096], [0]])

    def test_flax_is_imported_on_first_use(self):
        program = "import sys, jaxlp; assert 'flax' not in sys.modules; jaxlp.nnx.Embed"
        self.assert_succeeds(sys.executable, "-c", program)


class SparseRecipeTest(support.TestCase):
    """The recipe in the manual, as it stands there."""

    def setUp(self):
        super().setUp()
        page = (support.ROOT / "docs/recommenders.md").read_text().replace("```", "")
        self.recipe = {"jax": jax, "jnp": jnp, "jaxlp": jaxlp, "__name__": __name__}
        for example in doctest.DocTestParser().get_examples(page.partition("## Any optax")[2]):
            exec(example.source, self.recipe)
            if example.source.startswith("graph,"):
                break
        self.optimizer = self.recipe["optimizer"]
        self.wide = jax.tree.map(lambda x: x.astype(F32), self.recipe["params"])

    def test_equals_the_dense_step(self):
        @jax.jit
        def dense_step(state, ids, targets):
            def loss(params):
                return ((nnx.merge(self.recipe["graph"], params)(ids) - targets) ** 2).mean()

            params, moments = state
            updates, moments = self.optimizer.update(jax.grad(loss)(params), moments)
            return optax.apply_updates(params, updates), moments

        sparse_step = jax.jit(self.recipe["sparse_step"])
        dense = sparse = self.wide, self.optimizer.init(self.wide)
        for ids in ([[1, 999], [1, -1]], [[5, 1], [0, 7]], [[7, 7], [7, 999]]):
            batch = np.array(ids), self.normal(2, scale=9)
            dense, sparse = dense_step(dense, *batch), sparse_step(sparse, *batch, None)
        jax.tree.map(self.assert_close, sparse, dense)

    def test_donated_state_is_updated_in_place(self):
        def start():
            params = nnx.state(self.recipe["Ranker"](10**7, nnx.Rngs(0)))
            return params, self.optimizer.init(jax.tree.map(lambda x: x.astype(F32), params))

        step = jax.jit(self.recipe["sparse_step"], donate_argnums=0)
        lowered = step.lower(jax.eval_shape(start), IDS, np.ones(2, F32), jax.random.key(0))
        self.assertLess(lowered.compile(AS_FOR_USERS).memory_analysis().temp_size_in_bytes, 2**20)


if __name__ == "__main__":
    absltest.main()
