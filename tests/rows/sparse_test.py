"""`take_rows` and `add_rows`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import BF16, DTYPES, F16, F32

APIS = (jaxlp, jaxlp.reference)


def sparse_step(table, ids, key):
    rows, values, local_ids = jaxlp.take_rows(table, ids, dtype=F32)
    gradient = jax.grad(lambda values: (jaxlp.embedding(values, local_ids) ** 2).sum() / 2)(values)
    return jaxlp.add_rows(table, rows, -0.125 * gradient, key=key)


class TakeRowsTest(support.TestCase):
    @parameterized.product(api=APIS, shape=[(), (0,), (4, 9), (40_000,)])
    def test_rows_values_and_local_ids(self, api, shape):
        table, ids = self.normal((700, 5), BF16), self.integers(shape, 720) - 10
        ids = np.where(self.rng.random(shape) < 0.1, 3, ids)
        rows, values, local_ids = api.take_rows(table, ids, dtype=F32, padding_idx=3)
        valid = (ids >= 0) & (ids < 700)
        distinct = np.unique(ids[valid & (ids != 3)])
        self.assertEqual((rows.dtype, values.dtype, local_ids.dtype), (np.int32, F32, np.int32))
        self.assert_same(rows, np.append(distinct, np.full(ids.size - len(distinct), 700)))
        self.assert_same(values, oracle.embedding(table, rows, padding_idx=700))
        places = np.where(valid, np.searchsorted(distinct, ids), ids.size)
        self.assert_same(local_ids, np.where(ids == 3, -1, places))

    def test_vmap_and_gradient(self):
        table, ids = self.normal((9, 2)), self.integers((3, 6), 9)

        def looked_up(table, ids):
            return jaxlp.embedding(*jaxlp.take_rows(table, ids)[1:])

        rows, pull = jax.vjp(lambda t: jax.vmap(looked_up, (None, 0))(t, ids), table)
        self.assert_same(rows, table[ids])
        self.assert_close(*pull(rows), oracle.embedding_gradient(rows, ids, 9))


class AddRowsTest(support.TestCase):
    @parameterized.product(table_dtype=DTYPES, updates_dtype=DTYPES, width=[24, 19])
    def test_repeats_are_summed_before_rounding(self, table_dtype, updates_dtype, width):
        table, rows = self.normal((600, width), table_dtype), self.integers((2, 500), 640) - 20
        rows[0, :400] = 7
        updates, before = self.normal((2, 500, width), updates_dtype, mean=0.1), jnp.array(table)
        after = self.run_kernels(["add_rows"], jaxlp.add_rows, before, rows, updates)
        exact = oracle.f64(table) + oracle.embedding_gradient(updates, rows, 600)
        self.assert_close(after, exact, dtype=table_dtype)
        self.assert_same(before, table)

    @parameterized.parameters(
        (BF16, 1.0, 2**-7),
        (BF16, -3.0, -(2**-6)),
        (F16, 1.0, 2**-10),
        (F16, 2**-20, 2**-24),
        (F16, 0.0, -(2**-24)),
    )
    def test_stochastic_rounding_is_unbiased(self, dtype, start, spacing):
        table, rows = np.full((256, 256), start, dtype), np.arange(256)
        for fraction in (1 / 64, 0.3, 0.9):
            updates = np.full(table.shape, fraction * spacing, F32)
            moved = (
                oracle.f64(jaxlp.add_rows(table, rows, updates, key=jax.random.key(0))) - start
            ) / spacing
            self.assertSameElements(np.unique(moved), [0, 1])
            deviation = np.sqrt(fraction * (1 - fraction) / 256)
            self.assertAlmostEqual(moved.mean(), fraction, delta=4 * deviation / 16)
            for axis in (0, 1):  # Neither rows nor columns move together.
                self.assertAlmostEqual(moved.mean(axis).std() / deviation, 1, delta=0.2)

    @parameterized.product(dtype=[BF16, F16], width=[40, 13])
    def test_key_decides_the_bits_on_every_back_end(self, dtype, width):
        table, rows, updates = (
            self.normal((90, width), dtype),
            self.rng.permutation(90)[:70],
            self.normal((70, width)),
        )
        updates[0, :3] = np.nan, np.inf, -1e38
        first, other = (jaxlp.add_rows(table, rows, updates, key=jax.random.key(i)) for i in (1, 2))
        self.assert_same(
            jaxlp.reference.add_rows(table, rows, updates, key=jax.random.PRNGKey(1)), first
        )
        self.assert_same(first[rows[0], :2], [np.nan, np.inf])
        self.assertBetween(np.mean(first[rows] != other[rows]), 0.2, 0.5)

    @parameterized.parameters(*APIS)
    def test_derivatives(self, api):
        table, rows, updates = self.normal((4, 2), BF16), [1, 1, 9], self.normal((3, 2))

        def add(table, updates):
            return api.add_rows(table, rows, updates, key=jax.random.key(0))

        exact = oracle.f64(table) + oracle.embedding_gradient(updates, rows, 4)
        self.assert_close(jax.jvp(add, (table, updates), (table, updates))[1], exact)
        d_table, d_updates = jax.vjp(add, table, updates)[1](jnp.array(table))
        self.assert_same(d_table, table)
        self.assert_same(d_updates, oracle.embedding_tangent(table, rows))

    def test_vmap_draws_each_examples_own_bits(self):
        table, ids, keys = (
            self.normal((20, 8), BF16),
            self.integers((3, 6), 20),
            jax.random.split(jax.random.key(0), 3),
        )
        each = [sparse_step(table, *example) for example in zip(ids, keys, strict=True)]
        self.assert_same(jax.vmap(sparse_step, (None, 0, 0))(table, ids, keys), each)

    def test_step_equals_the_dense_one(self):
        table, ids = self.normal((50, 8), BF16), self.integers(30, 50)
        exact = oracle.f64(table) - 0.125 * oracle.embedding_gradient(table[ids], ids, 50)
        self.assert_close(sparse_step(table, ids, None), exact)

    def test_donated_table_is_updated_in_place(self):
        table, ids = jax.ShapeDtypeStruct((10_000_000, 64), BF16), np.arange(256)
        compiled = (
            jax.jit(sparse_step, donate_argnums=0).lower(table, ids, jax.random.key(0)).compile()
        )
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 4 * 2**20)
        self.assertEqual(compiled.memory_analysis().alias_size_in_bytes, 10_000_000 * 64 * 2)
        self.assertNotRegex(compiled.as_text(), r"\[10000000,64\]\S* (copy|fusion)\(")


if __name__ == "__main__":
    absltest.main()
