"""The lookup, its tangent and its gradient against float64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.operations.meshes import make_mesh
from tests.support import APIS, BF16, DTYPES, F16, F32


class EmbeddingTest(support.TestCase):
    def check(self, table, ids, api=jaxlp, dtype=None, padding_idx=None, cotangent=None):
        out_dtype = dtype or table.dtype
        tangent = self.normal(table.shape, table.dtype)
        if cotangent is None:
            cotangent = self.normal((*ids.shape, table.shape[1]), out_dtype, mean=0.5)

        def derivatives(table, ids, tangent, cotangent):
            lookup = functools.partial(api.embedding, ids=ids, dtype=dtype, padding_idx=padding_idx)
            return *jax.jvp(lookup, (table,), (tangent,)), *jax.vjp(lookup, table)[1](cotangent)

        kernels = ("gather", "sum_rows") if api is jaxlp else ()
        rows, d_rows, gradient = self.run_kernels(
            kernels, derivatives, table, ids, tangent, cotangent
        )
        self.assertEqual((rows.dtype, d_rows.dtype), (out_dtype, out_dtype))
        self.assert_same(rows, oracle.embedding(table, ids, padding_idx).astype(out_dtype))
        self.assert_same(
            d_rows, oracle.embedding_tangent(tangent, ids, padding_idx).astype(out_dtype)
        )
        exact = oracle.embedding_gradient(cotangent, ids, len(table), padding_idx)
        self.assert_close(gradient, exact, dtype=table.dtype)

    def zipf(self, count, rows):
        ranks = np.exp(self.rng.uniform(0, np.log(rows + 1), count)).astype(int) - 1
        return self.rng.permutation(rows)[ranks].astype(np.int32)

    @parameterized.product(table_dtype=DTYPES, dtype=DTYPES, width=[24, 20, 19])
    def test_every_pair_of_dtypes(self, table_dtype, dtype, width):
        self.check(self.normal((50, width), table_dtype), self.zipf(300, 50), dtype=dtype)

    @parameterized.parameters(
        (1, 1, 1),
        (511, 8, 16_385),  # The most rows for one pass of the radix sort.
        (512, 8, 16_385),
        (262_143, 1, 16_385),  # The most for two passes.
        (262_144, 8, 3000),  # The most whose touched rows CUDA's sample sort marks.
        (262_145, 8, 1024),  # One tile of the radix sort.
        (262_145, 8, 1025),
        (600, 8, 16_384),  # The longest sample sort.
        (40, 8, 63),  # One slice.
        (40, 8, 64),
        (1000, 2, 32_769),  # Two tiles of the CPU's sort.
        (1000, 8, 131_073),  # Two blocks for each tile of CUDA's, and the most slices.
        (30, 264, 200),  # More packs than a warp merges at once.
        (5, 4104, 70),  # More columns than the CPU sums at once.
    )
    def test_both_sides_of_each_threshold(self, rows, width, count):
        self.check(self.normal((rows, width), BF16), self.zipf(count, rows))

    @support.with_seeds(on_kernels=8, on_reference=4)
    def test_random_options(self, seed, api):
        rng = self.rng
        rows, width = int(np.exp(rng.uniform(0, 8))), int(rng.integers(1, 20) * rng.choice([1, 8]))
        tokens = tuple(map(int, rng.integers(1, 14, rng.integers(0, 4))))
        self.check(
            self.normal((rows, width), DTYPES[seed % 3]),
            np.asarray(rng.integers(-2, rows + 2, tokens, np.int32)),
            api=api,
            dtype=rng.choice([None, *DTYPES]),
            padding_idx=rng.choice([None, -1, 0, rows - 1, rows]),
        )

    @parameterized.parameters(31, 32, 33, 96, 224, 256, 257, 4096, 20_000)
    def test_runs_against_slices(self, length):
        ids = np.repeat(np.array([3, -5, 0, 6], np.int32), [length, length, 32, length])
        self.check(self.normal((8, 16), BF16), self.rng.permutation(ids))

    @parameterized.product(api=APIS, table_dtype=[BF16, F32])
    def test_frequent_id_does_not_saturate(self, api, table_dtype):
        lookup = functools.partial(api.embedding, ids=np.zeros(4096, int), dtype=BF16)
        _, pull = jax.vjp(lookup, jnp.zeros((2, 8), table_dtype))
        self.assert_same(*pull(jnp.ones((4096, 8), BF16)), [8 * [4096], 8 * [0]])

    def test_result_that_is_written_past_the_cache(self):
        table, ids = self.normal((9, 512)), self.integers(16384, 11) - 1  # 32 MiB.
        rows = jaxlp.embedding(table, ids, padding_idx=-1)
        np.testing.assert_array_equal(rows, oracle.embedding(table, ids, -1).astype(F32))

    def test_language_model_frequencies(self):
        self.check(self.normal((50257, 64), BF16), self.zipf(16384, 50257))

    @parameterized.parameters(*APIS)
    def test_bad_ids_are_nan_and_pass_no_gradient(self, api):
        rows, pull = jax.vjp(lambda t: api.embedding(t, [-1, 3]), jnp.array([[10.0], [20], [30]]))
        self.assert_same(rows, [[np.nan], [np.nan]])
        self.assert_same(*pull(rows), np.zeros((3, 1)))

    @parameterized.parameters(*APIS)
    def test_padding_is_a_constant_in_both_modes(self, api):
        table = jnp.array([[10.0], [20], [30]])
        lookup = functools.partial(api.embedding, ids=[1, 2], padding_idx=1)
        self.assert_same(lookup(table), [[20], [30]])
        for jacobian in (jax.jacfwd, jax.jacrev):
            self.assert_same(jacobian(lookup)(table).reshape(2, 3), [[0, 0, 0], [0, 0, 1]])

    @parameterized.product(api=APIS, shapes=[((5, 3), (0,)), ((5, 0), (4,)), ((0, 3), (2, 2))])
    def test_empty_axes(self, api, shapes):
        table, ids = self.normal(shapes[0], BF16), np.zeros(shapes[1], np.int32)
        rows, pull = jax.vjp(lambda t: api.embedding(t, ids), table)
        self.assert_same(rows, oracle.embedding(table, ids))
        self.assert_same(*pull(jnp.ones_like(rows)), np.zeros(table.shape))

    @parameterized.parameters(BF16, F16)
    def test_casts_are_exact_or_round_to_nearest_even(self, dtype):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            wide = every.astype(F32)
            self.assert_same(jaxlp.embedding(every[None], 0, dtype=F32), wide)
            ties = (wide[:-1] / 2 + wide[1:] / 2)[np.abs(wide[1:]) > 1e-30]
            values = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
            values = np.append(values, F32.type([65519.996, 65520, 3.4e38, np.inf]))
            self.assert_same(jaxlp.embedding(values[None], 0, dtype=dtype), values.astype(dtype))

    @parameterized.product(api=APIS, dtype=[BF16, F32])
    def test_max_norm_and_frequency_scaling(self, api, dtype):
        table, ids = self.normal((20, 16), dtype), self.zipf(200, 20)
        table[ids[0]], cotangent = 0, self.normal((200, 16), dtype)
        options = {"max_norm": 4.0, "scale_grad_by_freq": True}
        exact = oracle.Bags(table, ids, [(i, i + 1) for i in range(200)], **options)
        rows, push = jax.linearize(lambda t: api.embedding(t, ids, **options), table)
        self.assert_close(rows, exact.pooled, dtype=dtype)
        self.assert_close(
            *jax.linear_transpose(push, table)(cotangent), exact.gradients(cotangent)[0]
        )

    @parameterized.product(
        lookup=[jaxlp.embedding, jaxlp.embedding_bag], mesh=[None, "auto", "explicit"]
    )
    def test_frequencies_of_few_ids_for_each_example(self, lookup, mesh):
        """Padding is 1, which is also the place of another id among the distinct ones."""
        ids = self.rng.choice(np.int32([-5, 1, 70, 71, 999, 1000]), (4, 6, 1))
        cotangent = self.normal((4, 6, 3), mean=1)
        counts = (ids == ids.swapaxes(1, 2)).sum(-1, keepdims=True)
        exact = oracle.embedding_gradient(oracle.f64(cotangent) / counts, ids[..., 0], 1000, 1)

        def loss(table, ids):
            look_up = functools.partial(lookup, table, padding_idx=1, scale_grad_by_freq=True)
            return (jax.vmap(look_up)(ids).reshape(cotangent.shape) * cotangent).sum()

        with jax.set_mesh(make_mesh(mesh)) if mesh else contextlib.nullcontext():
            ids = jax.device_put(ids, jax.P("x", "y") if mesh else None)
            self.assert_close(jax.jit(jax.grad(loss))(jnp.zeros((1000, 3)), ids), exact)

    def test_max_norm_of_huge_and_bad_rows(self):
        table = jnp.array([[3e30, 4e30]])
        rows, tangent = jax.jvp(
            lambda t: jaxlp.embedding(t, [0, 1], max_norm=5), (table,), (table,)
        )
        self.assert_close(rows, [[3, 4], [np.nan, np.nan]])
        self.assert_same(tangent[1], [0, 0])

    @parameterized.product(
        api=APIS, sizes=[(1e38, 1), (3e38, 1e38), (1e-30, 1e-31), (1e30, 1e-30), (1e-37, 2e-38)]
    )
    def test_max_norm_at_the_ends_of_the_range(self, api, sizes):
        size, max_norm = sizes
        rows = api.embedding(np.array([[size, size], [0, 0]], F32), [0, 1], max_norm=max_norm)
        self.assert_close(rows, [2 * [max_norm / np.sqrt(2)], [0, 0]])

    def test_lookup_transposes_directly(self):
        ids, cotangent = np.array([3, 1, 3, 9]), self.normal((4, 5))
        pull = jax.linear_transpose(lambda table: jaxlp.embedding(table, ids), self.normal((4, 5)))
        self.assert_close(*pull(cotangent), oracle.embedding_gradient(cotangent, ids, 4))

    def test_bad_id_does_not_reach_the_next_table(self):
        tables = self.normal((2, 3, 8))
        rows, pull = jax.vjp(lambda t: jax.vmap(jaxlp.embedding)(t, jnp.array([3, -1])), tables)
        self.assert_same(rows, np.full((2, 8), np.nan))
        self.assert_same(*pull(jnp.ones_like(rows)), np.zeros(tables.shape))

    def test_same_bits_every_run(self):
        ids, cotangent = self.zipf(20_000, 100), self.normal((20_000, 32))
        _, pull = jax.vjp(lambda t: jaxlp.embedding(t, ids), jnp.zeros((100, 32)))
        (first,) = pull(cotangent)
        for _ in range(3):
            self.assert_same(*pull(cotangent), first)


if __name__ == "__main__":
    absltest.main()
