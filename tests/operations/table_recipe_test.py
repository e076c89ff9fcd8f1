"""The manual's optax step on touched rows, as it stands there, on a table that is split by rows."""

import jax
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from tests import hlo, oracle, pages, support, table_oracle
from tests.operations.meshes import make_mesh

ITEMS, WIDTH, RATE = 4000, 8, 0.1


class SumOfRows:
    """Stands in for `flax.nnx`, which not every supported jax has, with a model of one table."""

    @staticmethod
    def merge(graph, params):
        return lambda ids: jaxlp.embedding_bag(params["table"], ids, padding_idx=-1).sum(-1)


class RecipeTest(support.TestCase):
    @parameterized.product(kind=["auto", "explicit"], ids_spec=[P(), P("x")])
    def test_optax_step_on_touched_rows(self, kind, ids_spec):
        optimizer = optax.adagrad(RATE, initial_accumulator_value=0, eps=0)
        recipes = pages.recipes_of("recommenders")
        recipes |= {"nnx": SumOfRows, "graph": None, "optax": optax, "optimizer": optimizer}
        table, targets = self.normal((ITEMS, WIDTH), mean=2, scale=0.1), self.normal(2)
        ids = np.int32([[3, ITEMS - 1], [3, -1]])

        with jax.set_mesh(make_mesh(kind)):
            params = {"table": table}
            state = jax.device_put((params, optimizer.init(params)), P(("x", "y")))
            arguments = state, *jax.device_put((ids, targets), ids_spec), jax.random.key(0)
            compiled = jax.jit(recipes["sparse_step"]).lower(*arguments).compile()
            stepped = compiled(*arguments)

        exact = table_oracle.Tables({"t": table}, {"t": ("t", "sum")}, "adagrad", RATE, eps=0)
        errors = exact.lookup({"t": ids})["t"].sum(-1) - oracle.f64(targets)
        exact.update({"t": ids}, {"t": np.outer(errors, np.ones(WIDTH))})
        arrays = jax.tree.leaves(stepped)
        for array, expected in zip(arrays, (exact.arrays, exact.second), strict=True):
            self.assert_close(array, expected["t"])
            self.assertEqual(array.sharding.shard_shape(array.shape), (ITEMS // 4, WIDTH))
        self.assertContainsSubset({"gather", "set_rows"}, support.kernels_in(compiled.as_text()))
        self.assertLess(max(transfer.size for transfer in hlo.transfers(compiled)), ITEMS)


if __name__ == "__main__":
    absltest.main()
