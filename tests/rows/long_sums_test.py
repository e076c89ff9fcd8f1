"""Sums of very many equal terms. They all round the same way, so a plain f32 sum drifts."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import support
from tests.support import F32

TENTH = np.float32(0.1)
# Pairs of a number of terms and a width.
SIZES = (
    (10**6, 1),
    (511, 4),  # Just under two of the CPU's slices.
)
# Wide rows get few slices, so each is long. The CPU sums these in three spans of columns.
WIDE = 4104


def exact_sum(count, shape):
    return np.full(shape, count * np.float64(TENTH))


class LongSumsTest(support.TestCase):
    @parameterized.product(size=SIZES, mode=["sum", "mean"])
    def test_one_huge_bag(self, size, mode):
        count, width = size
        table = np.full((2, width), TENTH)
        pooled = jaxlp.embedding_bag(table, np.ones((1, count), np.int32), mode=mode)
        self.assert_close(pooled, exact_sum(count if mode == "sum" else 1, (1, width)), dtype=F32)

    def test_tiny_terms_after_a_large_one(self):
        count = 50_000
        tiny = 2.0**-25  # Half a rounding of 1, so adding it to 1 does nothing.
        table = np.repeat(np.array([[1], [tiny]], F32), WIDE, axis=1)
        ids = np.ones((1, 1 + count), np.int32)
        ids[0, 0] = 0
        self.assert_close(jaxlp.embedding_bag(table, ids), np.full((1, WIDE), 1 + count * tiny))

    def test_long_bags_that_begin_and_end_inside_slices(self):
        lengths = np.array([3, 700, 64, 65, 0, 9000, 1, 5000])
        offsets = np.concatenate([[0], lengths.cumsum()])
        ids = np.repeat(np.arange(len(lengths)), lengths)
        table = self.rng.uniform(0.1, 1, (len(lengths), WIDE)).astype(F32)
        self.assert_close(jaxlp.embedding_bag(table, ids, offsets), lengths[:, None] * table)

    @parameterized.parameters(*SIZES)
    def test_gradient_of_a_hot_id(self, count, width):
        ids = np.ones((1, count), np.int32)
        _, pull = jax.vjp(lambda t: jaxlp.embedding_bag(t, ids), np.zeros((2, width), F32))
        (gradient,) = pull(np.full((1, width), TENTH))
        self.assert_close(gradient, exact_sum(count, (2, width)) * [[0], [1]])

    def test_add_rows_with_repeats(self):
        count = 10**6
        updates = np.full((count, 4), TENTH)
        table = jaxlp.add_rows(np.ones((1, 4), F32), np.zeros(count, np.int32), updates)
        self.assert_close(table, 1 + exact_sum(count, (1, 4)))

    @parameterized.parameters(10**6, 10**6 + 1)  # With and without whole packs.
    def test_gradient_of_a_weight_on_a_very_wide_row(self, width):
        table = np.full((1, width), TENTH)
        gradient = jax.grad(lambda w: jaxlp.embedding_bag(table, [[0]], weights=w).sum())
        self.assert_close(gradient(np.ones((1, 1), F32)), exact_sum(width, (1, 1)))

    def test_infinities_stay(self):
        table = np.ones((2, WIDE), F32)
        table[1, :3] = np.inf, -np.inf, np.nan
        ids = np.zeros((1, 20_000), np.int32)
        ids[0, 0] = 1
        expected = np.full((1, WIDE), 20_000.0)
        expected[0, :3] = np.inf, -np.inf, np.nan
        self.assert_same(jaxlp.embedding_bag(table, ids), expected)


if __name__ == "__main__":
    absltest.main()
