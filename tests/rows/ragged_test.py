"""Bags at the sizes where the kernels share out their offsets and their slots."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import APIS, BF16, F32


class RaggedTest(support.TestCase):
    @parameterized.parameters(
        (2, 256, 3000),  # One tile of CUDA's, whose slots several blocks share.
        (3, 257, 300),
        (1, 66_000, 9000),  # Two rounds in each tile.
    )
    def test_bad_offsets_on_both_sides_of_each_threshold(self, lists, bags, slots):
        offsets = np.sort(self.integers((lists, bags + 1), slots - 9) + 5)
        spoiled = self.rng.random(offsets.shape) < 0.05
        spoiled[:, 255:257] = True
        errors = self.rng.choice([-slots, -20, 20, slots], offsets.shape)
        offsets = np.where(spoiled, offsets + errors, offsets).astype(np.int32)
        table, ids = self.normal((50, 4), mean=2), self.integers((lists, slots), 50)
        cotangent = self.normal((lists, bags, 4), mean=2)

        def run(table, ids, offsets, cotangent):
            pooled, pull = jax.vjp(
                lambda t: jaxlp.embedding_bag(t, ids, offsets, mode="mean"), table
            )
            return pooled, *pull(cotangent)

        kernels = "pool_rows", "locate_slots", "sum_rows"
        pooled, gradient = self.run_kernels(kernels, run, table, ids, offsets, cotangent)
        sound = np.concatenate([oracle.sound_bags(row.tolist(), slots) for row in offsets])
        self.assertBetween(sound.mean(), 0.01, 0.99)
        bounds = np.array(oracle.bounds_of(ids, offsets))
        filled = sound & (bounds[:, 0] < bounds[:, 1])
        exact = oracle.Bags(table, ids, bounds[filled], mode="mean")
        expected = np.where(sound[:, None], np.zeros(4), np.nan)
        expected[filled] = exact.pooled
        self.assert_close(pooled.reshape(-1, 4), expected)
        self.assert_close(gradient, exact.gradients(cotangent.reshape(-1, 4)[filled])[0])

    @parameterized.parameters(
        ("sqrtn", None, 12), ("mean", 2.0, 5), ("max", None, 44), ("max", 2.0, 3)
    )
    def test_long_bags_of_a_stack_of_tables_cross_slices(self, mode, max_norm, width):
        lengths = [[1, 2047, 0, 256, 257, 2600], [2048, 64, 65, 3, 2900, 81]]
        offsets = np.pad(np.cumsum(lengths, -1, np.int32), [(0, 0), (1, 0)])
        tables, ids = self.normal((2, 400, width), BF16, mean=1), self.integers((2, 5200), 400)
        weights = None if mode == "max" else 1 + self.rng.random(ids.shape, F32)
        cotangent = self.normal((2, 6, width), mean=3)
        options = {"mode": mode, "max_norm": max_norm, "padding_idx": 3}

        @jax.jit
        @jax.vmap
        def run(table, ids, offsets, weights, cotangent):
            pool = functools.partial(jaxlp.embedding_bag, weights=weights, dtype=F32, **options)
            pooled, pull = jax.vjp(lambda t: pool(t, ids, offsets), table)
            return pooled, *pull(cotangent)

        pooled, gradients = run(tables, ids, offsets, weights, cotangent)
        for i in range(2):
            own_weights = None if weights is None else weights[i]
            bounds = oracle.bounds_of(ids[i], offsets[i])
            exact = oracle.Bags(tables[i], ids[i], bounds, own_weights, **options)
            self.assert_close(pooled[i], exact.pooled)
            self.assert_close(gradients[i], exact.gradients(cotangent[i])[0])

    def test_first_tie_and_first_nan_win_across_slices(self):
        table = np.zeros((700, 4), F32)
        table[[300, 650], 1], table[[100, 690], 2], table[:, 3] = 1, np.nan, -np.inf
        table[0, 2] = np.inf
        pool = functools.partial(jaxlp.embedding_bag, ids=np.arange(700), mode="max")
        pooled, pull = jax.vjp(pool, table)
        self.assert_same(pooled, [0, 1, np.nan, -np.inf])
        self.assert_same(*pull(np.ones(4, F32)), np.arange(700)[:, None] == [0, 300, 100, 0])

    @parameterized.parameters(*APIS)
    def test_sqrtn_does_not_depend_on_the_size_of_each_bags_weights(self, api):
        table, sizes = np.array([[0.25], [0.5]], F32), np.repeat([1e-30, 1, 1e30], 2)

        def pool(weights):
            return api.embedding_bag(table, 3 * [0, 1], [0, 2, 4, 6], weights=weights, mode="sqrtn")

        pooled, pull = jax.vjp(pool, (sizes * (3 * [3, 4])).astype(F32))
        self.assert_close(pooled, np.full((3, 1), 0.55))
        (gradient,) = pull(np.ones((3, 1), F32))
        self.assert_close(gradient.reshape(3, 2), ((3 * [-0.016, 0.012]) / sizes).reshape(3, 2))


if __name__ == "__main__":
    absltest.main()
