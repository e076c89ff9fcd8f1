"""The sparsifying kernel and its stand-in. See cc/loss/sparsify/args.h."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jaxlp._loss.head import sparsify
from tests import oracle, support
from tests.support import BF16, F16, F32

WAYS = "kernel", "reference"


def added_up(ids, values, width):
    rows = np.zeros((len(ids), width))
    np.add.at(rows, (np.arange(len(ids))[:, None], ids), values)
    return rows


class SparsifyKernelTest(support.TestCase):
    def sparsify(self, rows, starts, slots, way="kernel"):
        is_kernel = way == "kernel"
        function = sparsify.sparsify.custom_call if is_kernel else sparsify.plain
        found = self.run_kernels(
            {"sparsify"} if is_kernel else (),
            lambda *x: function(*x, slots),
            rows,
            F32.type(starts),
        )
        ids, values = np.asarray(found.ids), oracle.f64(found.values)
        self.assertEqual(ids.shape, (len(rows), slots))
        self.assertTrue(((ids >= 0) & (ids < rows.shape[1])).all())
        return ids, values

    def hard_rows(self, width, dtype):
        """Flat, confident, peaked, masked, of both signs, of one sign, and with one entry."""
        logits = self.normal((4, width)) * np.array([[0], [1], [4], [2]])
        logits[1, -1] = 9 + np.log(width)
        logits[3, 1:][self.rng.random(width - 1) < 0.7] = -np.inf
        labels = np.array([0, width - 1, width // 2, 0])
        losses = oracle.CrossEntropy(logits, labels, reduction="sum").gradient(1000.0)
        mixed = self.normal(width) * np.exp(self.normal(width))
        return np.vstack([losses, mixed, -abs(mixed), np.arange(width) == width - 1]).astype(dtype)

    @parameterized.product(
        (
            {"dtype": F32, "width": 9, "slots": 8},
            {"dtype": F16, "width": 333, "slots": 21},  # The last vector of slots is not whole.
            {
                "dtype": BF16,
                "width": 4097,
                "slots": 300,
            },  # A second level of 64 cells, nearly empty.
            {"dtype": BF16, "width": 65537, "slots": 64},  # The first width with longer cells.
        ),
        way=WAYS,
    )
    def test_hard_rows_at_each_threshold(self, dtype, width, slots, way):
        rows = self.hard_rows(width, dtype)
        exact, turns = oracle.f64(rows), 16
        # Evenly spaced starts stand for the mean over all. The first and the last are the extremes.
        starts = np.minimum(np.linspace(0, 1, turns + 1), 1 - 2**-24)
        found = self.sparsify(np.tile(rows, (turns + 1, 1)), starts.repeat(len(rows)), slots, way)
        estimates = added_up(*found, width).reshape(turns + 1, *rows.shape)

        sizes = abs(exact).sum(-1, keepdims=True)
        large = abs(exact) >= 2 / slots * sizes
        for estimate in estimates:
            self.assert_same(estimate[large], exact[large])
            self.assert_same(estimate[exact == 0], exact[exact == 0])
            self.assertTrue((estimate * exact >= 0).all())
            errors = abs(estimate.sum(-1) - exact.sum(-1)) / sizes[:, 0]
            self.assertLess(errors.max(), 16 * np.finfo(F32).eps)

        # Up to any class, the mean is off by a fraction of one point for each sign. Without the
        # tail it would be off by all the points.
        drift = abs((estimates[:-1].mean(0) - exact).cumsum(-1))
        self.assertLess((drift / sizes).max(), 2 * (2 / slots) / turns)

    def test_random_rows_keep_their_sums_and_match_the_stand_in(self):
        sizes = np.exp(self.rng.uniform(0, 6, (40, 1)) * self.normal((40, 700)))
        signs = self.rng.random((40, 700)) - self.rng.random((40, 1))
        rows = (
            sizes * np.sign(signs) * (self.rng.random((40, 700)) < self.rng.random((40, 1)))
        ).astype(F32)
        starts = self.rng.random(40)
        ours, theirs = (added_up(*self.sparsify(rows, starts, 24, way), 700) for way in WAYS)
        for sign in (1, -1):
            sums = (np.maximum(sign * x, 0).sum(-1) for x in (ours, oracle.f64(rows)))
            np.testing.assert_allclose(*sums, rtol=1e-5)
        # A rounding may move a point to the next class.
        self.assertLessEqual((~np.isclose(ours, theirs, rtol=1e-4, atol=0)).sum(), 4)

    @parameterized.parameters(*WAYS)
    def test_narrower_than_the_slots_is_exact(self, way):
        rows = self.hard_rows(16, F32)
        self.assert_same(added_up(*self.sparsify(rows, np.full(7, 0.5), 16, way), 16), rows)

    @parameterized.parameters(*WAYS)
    def test_rows_that_are_empty_or_not_finite(self, way):
        rows = self.normal((6, 200))
        rows[0] = 0
        rows[1, 150], rows[2, 199], rows[3] = np.nan, -np.inf, np.nan
        rows[4] = 3e38
        rows[5] = np.sign(rows[5]) * 2.0**-125
        with np.errstate(invalid="ignore"):
            found = added_up(*self.sparsify(rows, np.full(6, 0.5), 8, way), 200)
        self.assert_same(found[0], rows[0])
        self.assert_same([found[1, 150], found[2, 199]], [np.nan, -np.inf])
        self.assertEqual((~np.isfinite(found[:4])).sum(-1).tolist(), [0, 1, 1, 8])
        self.assertEqual(found[4].sum(), np.inf)
        np.testing.assert_allclose(abs(found[5]).sum(), 200 * 2.0**-125, rtol=1e-5)

    def test_unaligned_rows_stand_alone(self):
        rows, starts = np.tile(self.hard_rows(1001, BF16)[4], (9, 1)), np.full(9, 0.3)
        for array in self.sparsify(rows, starts, 32):
            self.assert_same(array, np.tile(array[0], (9, 1)))

    def test_no_rows(self):
        found = jax.jit(sparsify.sparsify.custom_call, static_argnums=2)(
            np.zeros((0, 20), F32), np.zeros(0, F32), 8
        )
        self.assertEqual(found.values.shape, (0, 8))


if __name__ == "__main__":
    absltest.main()
