"""`take_rows`, `add_rows` and `set_rows`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core import backends
from tests import oracle, support
from tests.compiler import AS_FOR_USERS
from tests.support import APIS, BF16, DTYPES, F16, F32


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

    # The CPU marks the rows of a table that has up to 32 for each id, and otherwise sorts the ids.
    @parameterized.parameters(32 * 40_000, 32 * 40_000 + 1)
    def test_lists_of_ids_in_a_long_table(self, row_count):
        table, ids = np.zeros((row_count, 1), BF16), self.integers((2, 40_000), row_count + 99) - 50
        ids[0, :4] = 0, 31, 32, row_count - 1
        rows, _, local_ids = jax.vmap(jaxlp.take_rows, (None, 0))(table, ids)
        for own, own_rows, own_places in zip(ids, rows, local_ids, strict=True):
            valid = (own >= 0) & (own < row_count)
            distinct = np.unique(own[valid])
            filler = np.full(own.size - len(distinct), row_count)
            self.assert_same(own_rows, np.append(distinct, filler))
            self.assert_same(own_places, np.where(valid, np.searchsorted(distinct, own), own.size))

    @parameterized.product(api=APIS, size=[0, 2, 9])
    def test_size(self, api, size):
        table, ids = self.normal((8, 3)), [7, 2, -1, 8, 2, 5]
        rows, values, local_ids = api.take_rows(table, ids, padding_idx=-1, size=size)
        self.assert_same(rows, ([2, 5, 7] + 6 * [8])[:size])
        self.assert_same(values, oracle.embedding(table, rows, padding_idx=8))
        self.assert_same(local_ids, np.minimum([2, 0, -1, size, 0, 1], size))

    def test_linear_transpose_of_a_step(self):
        def step(table):
            rows, values, _ = jaxlp.take_rows(table, [2, 0, 2])
            return jaxlp.add_rows(table, rows, values)

        ones = np.ones((3, 1), F32)
        self.assert_same(*jax.linear_transpose(step, ones)(ones), [[2], [1], [2]])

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

    @parameterized.parameters((BF16, BF16, 128), (F16, F32, 19), (F32, F16, 40))
    def test_ascending_rows_get_the_bits_that_others_do(self, table_dtype, updates_dtype, width):
        """The CPU adds them without a sort, if none repeats."""
        table = self.normal((2, 4000, width), table_dtype)
        updates = self.normal((2, 3000, width), updates_dtype)
        table[:, :, 0] = updates[:, :, 0] = -0.0
        rows = np.sort([self.rng.permutation(4100)[:3000] - 50 for _ in table])
        rows[:, 100:200] = -1
        repeating = rows.copy()
        repeating[1, 200] = repeating[1, 99]
        keys = jax.random.split(jax.random.key(0))
        add = jax.jit(jax.vmap(lambda t, r, u, key: jaxlp.add_rows(t, r, u, key=key)))
        for ids in (rows, repeating):
            forward = add(table, ids, updates, keys)
            backward = add(table, ids[:, ::-1], updates[:, ::-1], keys)
            np.testing.assert_array_equal(*(x.view(np.uint8) for x in (forward, backward)))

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


class SetRowsTest(support.TestCase):
    @parameterized.product(
        (
            {"dtype": BF16, "row_shape": (19,)},
            {"dtype": F16, "row_shape": (2, 8)},
            {"dtype": F32, "row_shape": ()},
            {"dtype": np.int8, "row_shape": (3,)},
            {"dtype": bool, "row_shape": ()},
            {"dtype": np.complex64, "row_shape": (2,)},
            {"dtype": jnp.float8_e4m3fn, "row_shape": (1,)},
        ),
        stride=[1, 20],  # Only the ids of the longer table are sorted.
    )
    def test_the_last_value_counts(self, dtype, row_shape, stride):
        table = self.integers((600 * stride, *row_shape), 9).astype(dtype)
        rows = stride * (self.integers((2, 500), 640) - 20)
        values = self.integers((2, 500, *row_shape), 9)
        exact, before = table.copy(), jnp.array(table)
        for index in np.ndindex(rows.shape):
            if 0 <= rows[index] < len(table):
                exact[rows[index]] = values[index]
        # A GPU leaves both to XLA.
        on_cpu = jax.default_backend() == "cpu" and "jaxlp_set_rows" in backends.cpu.handlers
        without_the_kernel = {"distinct"} if stride > 1 else set()
        kernels = {"set_rows"} if dtype in DTYPES else without_the_kernel
        after = self.run_kernels(kernels if on_cpu else [], jaxlp.set_rows, before, rows, values)
        np.testing.assert_array_equal(after, exact, strict=True)
        np.testing.assert_array_equal(jaxlp.reference.set_rows(table, rows, values), exact)
        np.testing.assert_array_equal(before, table)

    def test_the_last_value_counts_among_many_threads(self):
        rows, values = self.integers(10**5, 5000), self.normal((10**5, 8))
        last = np.zeros(5000, int)
        np.maximum.at(last, rows, np.arange(10**5))
        self.assert_same(jaxlp.set_rows(np.zeros((5000, 8), F32), rows, values), values[last])

    @parameterized.product(api=APIS, shapes=[(0, 2), (2, 0)])
    def test_no_rows(self, api, shapes):
        count, slots = shapes
        table = np.ones((count, 3), BF16)
        self.assert_same(api.set_rows(table, np.zeros(slots, int), np.zeros((slots, 3))), table)

    @parameterized.parameters(BF16, F16)
    def test_key_rounds_as_it_does_in_add_rows(self, dtype):
        table, rows = np.zeros((90, 13), dtype), self.rng.permutation(90)[:70]
        values, key = self.normal((70, 13)), jax.random.key(1)
        stored = jaxlp.set_rows(table, rows, values, key=key)
        self.assert_same(stored, jaxlp.add_rows(table, rows, values, key=key))
        self.assertBetween(np.mean(stored[rows] != values.astype(dtype)), 0.15, 0.35)


def step_with_its_loss(table, ids, key):
    """The gradient does not depend on the values, but the loss does."""
    rows, values, local_ids = jaxlp.take_rows(table, ids, dtype=F32)
    loss, gradient = jax.value_and_grad(lambda v: jaxlp.embedding_bag(v, local_ids).sum())(values)
    return jaxlp.add_rows(table, rows, -0.5 * gradient, key=key), loss


def step_that_sets(table, ids, key):
    rows, values, _ = jaxlp.take_rows(table, ids, dtype=F32, size=100)
    return jaxlp.set_rows(table, rows, jnp.ones(values.shape), key=key), values.sum()


class InPlaceTest(support.TestCase):
    def check(self, function, table, *arguments):
        compiled = (
            jax.jit(function, donate_argnums=0).lower(table, *arguments).compile(AS_FOR_USERS)
        )
        memory = compiled.memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, 4 * 2**20)
        self.assertEqual(memory.alias_size_in_bytes, table.size * table.dtype.itemsize)
        self.assertNotRegex(compiled.as_text(), r"\[10000000\S* copy\(")
        return compiled

    @parameterized.parameters(sparse_step, step_with_its_loss)
    def test_step_that_adds(self, step):
        table = jax.ShapeDtypeStruct((10**7, 64), BF16)
        compiled = self.check(step, table, np.arange(256), jax.random.key(0))
        self.assertNotRegex(compiled.as_text(), r"\[10000000,64\]\S* fusion\(")

    @absltest.skipIf(support.ON_EMULATOR, "XLA's CPU scatter stands in")
    def test_step_that_sets(self):
        table = jax.ShapeDtypeStruct((10**7, 64), BF16)
        self.check(step_that_sets, table, np.arange(256), jax.random.key(0))

    @parameterized.parameters((F32, ()), (F32, (4, 4)), (np.int32, ()))
    def test_optimizer_state(self, dtype, row_shape):
        table = jax.ShapeDtypeStruct((10**7, *row_shape), dtype)
        self.check(jaxlp.set_rows, table, np.arange(256), np.zeros((256, *row_shape), dtype))


if __name__ == "__main__":
    absltest.main()
