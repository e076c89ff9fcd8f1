"""Bags, their tangents and their gradients against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import APIS, BF16, DTYPES, F32

MODES = ("sum", "mean", "max", "sqrtn")
NAN = np.nan
TABLE = np.array([[1], [2], [4]], F32)


def kernels_of(ragged, weighted, mode="sum", max_norm=None, scale_grad_by_freq=False, **_):
    """Of the value, the tangent and the gradients."""
    needs = {
        "max_rows": mode == "max",
        "spread_picks": mode == "max",
        "pool_rows": mode != "max",
        "sum_rows": mode != "max" or max_norm or scale_grad_by_freq,
        "dot_rows": weighted,
        "locate_slots": ragged,
        "shrink_rows": max_norm,
        "gather": max_norm or scale_grad_by_freq or (ragged and weighted and mode == "sqrtn"),
    }
    return {kernel for kernel, is_needed in needs.items() if is_needed}


class EmbeddingBagTest(support.TestCase):
    def check(self, table, ids, offsets=None, weighted=False, api=jaxlp, dtype=None, **options):
        weights = 0.5 + self.rng.random(ids.shape, F32) if weighted else None
        bounds = oracle.bounds_of(ids, offsets)
        exact = oracle.Bags(table, ids, bounds, weights, **options)
        shape = (
            *ids.shape[:-1],
            *([] if offsets is None else [offsets.shape[-1] - 1]),
            table.shape[1],
        )
        cotangent = self.normal(shape, dtype or table.dtype, mean=1)
        tangents = (
            self.normal(table.shape, table.dtype, mean=1),
            self.normal(ids.shape) if weighted else None,
        )

        def derivatives(primals, tangents, cotangent, ids, offsets):
            def pool(table, weights):
                return api.embedding_bag(
                    table, ids, offsets, weights=weights, dtype=dtype, **options
                )

            return *jax.jvp(pool, primals, tangents), *jax.vjp(pool, *primals)[1](cotangent)

        kernels = kernels_of(offsets is not None, weighted, **options)
        pooled, d_pooled, d_table, d_weights = self.run_kernels(
            kernels if api is jaxlp else (),
            derivatives,
            (table, weights),
            tangents,
            cotangent,
            ids,
            offsets,
        )
        self.assert_close(pooled, exact.pooled.reshape(shape), dtype=cotangent.dtype)
        exact_table, exact_weights = exact.gradients(cotangent)
        self.assert_close(d_table, exact_table, dtype=table.dtype)
        if weighted:
            allowance = "weights of a mean" if options.get("mode", "sum") != "sum" else None
            self.assert_close(d_weights.ravel(), exact_weights, dtype=F32, allowance=allowance)

        moved = oracle.f64(tangents[0])
        if options.pop("scale_grad_by_freq", False):
            read = np.concatenate([ids.ravel()[slice(*pair)] for pair in bounds])
            moved /= np.maximum((read == np.arange(len(table))[:, None]).sum(-1, keepdims=True), 1)

        def along(t):
            shifted = weights + t * oracle.f64(tangents[1]) if weighted else None
            return oracle.Bags(
                oracle.f64(table) + t * moved, ids, bounds, shifted, **options
            ).pooled

        self.assert_close(
            d_pooled, oracle.directional(along, 0, 1).reshape(shape), dtype=pooled.dtype
        )

    def offsets(self, bags, shape):
        return np.sort(self.integers((*shape[:-1], bags + 1), shape[-1] + 1))

    @parameterized.product(table_dtype=DTYPES, dtype=DTYPES, width=[24, 20, 19])
    def test_every_pair_of_dtypes(self, table_dtype, dtype, width):
        self.check(
            self.normal((50, width), table_dtype),
            self.integers((9, 11), 50),
            weighted=True,
            dtype=dtype,
        )

    @support.with_seeds(on_kernels=32, on_reference=8)
    def test_random_options(self, seed, api):
        rng, mode = self.rng, MODES[seed % 4]
        rows, width = int(rng.integers(2, 40)), int(rng.integers(8, 20) * rng.choice([1, 4, 8]))
        ragged = seed // 4 % 2 == 1
        lists = map(int, rng.integers(2, 4, rng.integers(0, 3)))
        shape = (*lists, int(rng.integers(50, 200)) if ragged else 13)
        padding_idx = rng.choice([None, -1, 1])
        ids = np.where(
            rng.random(shape) < 0.3, padding_idx or 0, self.integers(shape, rows)
        ).astype(np.int32)
        self.check(
            self.normal((rows, width), DTYPES[rng.integers(3)]),
            ids,
            self.offsets(20, shape) if ragged else None,
            weighted=mode != "max" and rng.random() < 0.6,
            api=api,
            mode=mode,
            padding_idx=padding_idx,
            max_norm=rng.choice([None, None, float(np.sqrt(width))]),
            scale_grad_by_freq=bool(rng.random() < 0.4),
        )

    @parameterized.parameters(8, 2056)
    def test_huge_bag_among_tiny_ones_crosses_slices(self, width):
        slots = 160_000 // width + 200
        offsets = np.array([0, 1, 1, 3, slots - 5, slots - 4, slots], np.int32)
        self.check(
            self.normal((30, width), BF16, mean=1), self.integers(slots, 30), offsets, weighted=True
        )

    @parameterized.parameters(*APIS)
    def test_long_bag_does_not_saturate(self, api):
        self.assert_same(api.embedding_bag(np.ones((1, 8), BF16), np.zeros(4096, int)), 8 * [4096])

    @parameterized.parameters(*APIS)
    def test_slots_outside_the_bags_are_not_read(self, api):
        for mode, pooled in (("sum", 3), ("mean", 1.5), ("max", 2)):
            self.assert_same(api.embedding_bag(TABLE, [0, 1, 2], [0, 2], mode=mode), [[pooled]])
            self.assert_same(api.embedding_bag(TABLE, [9, 0, 1, -7], [1, 3], mode=mode), [[pooled]])
        pooled = api.embedding_bag(TABLE, [0, 1, 2], [1, 2], weights=[NAN, 2, NAN], mode="mean")
        self.assert_same(pooled, [[2]])

    @parameterized.parameters(*APIS)
    def test_gradient_is_scaled_by_each_ids_own_count(self, api):
        def total(table):
            return api.embedding_bag(table, [0, 0, 1, 2, 2, 2], scale_grad_by_freq=True).sum()

        self.assert_close(jax.grad(total)(TABLE), np.ones((3, 1)))

    @parameterized.product(api=APIS, mode=MODES)
    def test_bad_id_makes_its_bag_nan(self, api, mode):
        for ids, offsets in (([[0, 0], [3, 3], [-1, -1]], None), ([0, 3, -1], [0, 1, 2, 3])):
            pooled, pull = jax.vjp(
                functools.partial(api.embedding_bag, ids=ids, offsets=offsets, mode=mode), TABLE
            )
            self.assert_same(np.isnan(pooled), [[False], [True], [True]])
            self.assert_same(*pull(jnp.array([[0], [1], [NAN]])), np.zeros((3, 1)))

    @parameterized.product(api=APIS, mode=MODES)
    def test_bad_offsets_make_their_bags_nan(self, api, mode):
        ids, offsets = [0, 1, 1, 1, 2, 1], [-1, 0, 1, 9, 4, 2, 3, 4, 5, 4]
        pooled, pull = jax.vjp(lambda t: api.embedding_bag(t, ids, offsets, mode=mode), TABLE)
        self.assert_same(pooled[:, 0], [NAN, 1, NAN, NAN, NAN, NAN, NAN, 4, NAN])
        self.assert_same(*pull(jnp.ones_like(pooled)), [[1], [0], [1]])

    @parameterized.product(api=APIS, mode=MODES)
    def test_empty_bags_are_zeros(self, api, mode):
        for ids, offsets, bags in (
            ([[1, 1]], None, 1),
            (np.zeros((2, 0), int), None, 2),
            ([], [0, 0], 1),
            ([0], [1], 0),
        ):
            pool = functools.partial(
                api.embedding_bag, ids=ids, offsets=offsets, mode=mode, padding_idx=1
            )
            pooled, pull = jax.vjp(pool, TABLE)
            self.assert_same(pooled, np.zeros((bags, 1)))
            self.assert_same(*pull(jnp.ones_like(pooled)), np.zeros((3, 1)))

    @parameterized.parameters(None, 100.0)
    def test_bad_id_has_no_gradient_in_its_weight(self, max_norm):
        gradient = jax.grad(
            lambda w: jaxlp.embedding_bag(TABLE, [1, 9], weights=w, max_norm=max_norm)[0]
        )
        self.assert_same(gradient(jnp.ones(2)), [2, 0])

    @parameterized.parameters(*APIS)
    def test_gradient_of_vmap_counts_each_example_alone(self, api):
        pool = jax.vmap(functools.partial(api.embedding_bag, scale_grad_by_freq=True), (None, 0))
        self.assert_same(
            jax.grad(lambda t: pool(t, jnp.array([[0, 0], [0, 1]])).sum())(TABLE), [[2], [1], [0]]
        )

    def test_mean_over_weights_that_sum_to_zero(self):
        def pool(table, weights):
            return jaxlp.embedding_bag(table, [0, 2], weights=weights, mode="mean").sum()

        for result in jax.tree.leaves(
            jax.value_and_grad(pool, (0, 1))(TABLE, jnp.array([1.0, -1]))
        ):
            self.assert_same(result, np.zeros(result.shape))

    @parameterized.product(offsets=[None, [0, 4]], jacobian=[jax.jacfwd, jax.jacrev])
    def test_tie_goes_to_the_first_entry(self, offsets, jacobian):
        def pool(table):
            return jaxlp.embedding_bag(
                table, [-1, 2, 0, 1], offsets, mode="max", padding_idx=-1
            ).sum()

        self.assert_same(
            jacobian(pool)(jnp.array([[5, -np.inf], [5, -np.inf], [4, -np.inf]])),
            [[1, 0], [0, 0], [0, 1]],
        )

    @parameterized.product(api=APIS, offsets=[None, [0, 3]])
    def test_frequency_scaling_leaves_the_linear_map_alone(self, api, offsets):
        def pool(table):
            return api.embedding_bag(table, [0, 0, 1], offsets, scale_grad_by_freq=True).sum()

        self.assert_same(*jax.linear_transpose(pool, TABLE)(1.0), [[2], [1], [0]])
        self.assert_same(jax.grad(pool)(TABLE), [[1], [1], [0]])

    @parameterized.product(api=APIS, inner=[jax.jacfwd, jax.jacrev])
    def test_frequency_scaling_reaches_mixed_derivatives(self, api, inner):
        def pool(table, weights):
            return api.embedding_bag(table, [0, 0, 1], weights=weights, scale_grad_by_freq=True)[0]

        hessian = jax.jacfwd(inner(pool, (0, 1)), (0, 1))(TABLE, jnp.ones(3))
        exact = [[0.5, 0.5, 0], [0, 0, 1], [0, 0, 0]]
        self.assert_same(hessian[0][1][:, 0], exact)
        self.assert_same(hessian[1][0][..., 0].T, exact)

    @parameterized.product(api=APIS, size=[1e-30, 1e30, 1e38])
    def test_mean_does_not_depend_on_the_size_of_the_weights(self, api, size):
        def pool(weights):
            return api.embedding_bag(TABLE / 4, [0, 2], weights=weights, mode="mean")[0]

        value, gradient = jax.value_and_grad(pool)(jnp.full(2, size))
        self.assert_close(value, 0.625)
        if size < 1e37:  # Beyond that it is subnormal.
            self.assert_close(gradient, np.array([-0.1875, 0.1875]) / size)

    @parameterized.parameters(None, ([0, 10**6],))
    def test_reference_sums_a_long_bag_accurately(self, offsets):
        table, ids = np.full((1, 1), 0.1, F32), np.zeros(10**6, np.int32)
        pooled = jaxlp.reference.embedding_bag(table, ids, offsets, mode="mean")
        self.assert_close(pooled.ravel(), oracle.f64(table[0]))


if __name__ == "__main__":
    absltest.main()
