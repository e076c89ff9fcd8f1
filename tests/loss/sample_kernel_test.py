"""The sampling kernels and their stand-ins, against a sort. See cc/loss/sample/args.h."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jaxlp._core import backends
from jaxlp._core.sharding.split import Split
from jaxlp._loss.draw import kernels
from jaxlp._loss.draw.operands import Drawing, Filters
from jaxlp._loss.shaping import Scales
from jaxlp._loss.softmax.rows import LikeLogits, Query, Rows, Top
from tests import oracle, sample_oracle, support
from tests.support import BF16, F16, F32

# Of the survivors' weight. Within this of a boundary, a cut or a draw may fall on either side.
SLACK = 2e-6
ALL = 2**31 - 1


def operands(logits, temperature=1.0, depth=None, top_k=None, top_p=None, points=0.0):
    """With statistics from NumPy. Each option is one value, or one for each row."""
    count, width = logits.shape

    def each(value, dtype=F32):
        return None if value is None else np.broadcast_to(value, count).astype(dtype)

    temperature = each(temperature, float)
    rests = [
        np.delete(sample_oracle.weights_of(row, t), oracle.f64(row).argmax()).sum()
        for row, t in zip(logits, temperature, strict=True)
    ]
    query = Query(each(ALL, np.int32), Scales(each(1 / temperature)))
    coarse = each(points)
    return Drawing(
        Rows(LikeLogits(logits), query, Split((), width, width)),
        Top(logits.astype(F32).max(-1), each(logits.astype(F32).argmax(-1), np.int32)),
        each(rests),
        Filters(each(depth), None if top_k is None else each(top_k, np.int32) - 1, each(top_p)),
        np.stack([coarse, each(points - oracle.f64(coarse))], -1),
    )


class SampleKernelTest(support.TestCase):
    def call(self, kernel, way, *arguments, **static):
        is_kernel = way == "kernel"
        function = kernel.custom_call if is_kernel else kernel.stand_in
        names = {kernel.target.removeprefix("jaxlp_")} if is_kernel else ()
        return jax.device_get(
            self.run_kernels(names, lambda *x: function(*x, **static), *arguments)
        )

    def hard_rows(self, width, dtype):
        rows = self.normal((10, width))
        rows[0] *= 3
        rows[1] = 0  # Every class ties.
        rows[2] = np.round(rows[2])  # Many ties, with 0 and -0 among them.
        rows[3] = rows[3] * 4 - 100  # Far from 0, as GPT-2's logits are.
        rows[4] *= 1e-3  # All in the first bin of depths.
        rows[5, 1:][self.rng.random(width - 1) < 0.9] = -np.inf
        rows[6, -1] = 30  # Confident, with the pivot last.
        rows[7, 1:] = -np.inf
        rows[8] = np.sign(rows[8]) * 2.0 ** -self.integers(width, 14)  # On both sides of 0.
        rows[9, ::2] *= 3000  # Half of them are too deep to weigh anything.
        return rows.astype(dtype)

    def check(self, way, logits, temperature, top_k, top_p, depth, points):
        x = operands(logits, temperature, depth, top_k, top_p, points)
        found = self.call(kernels.sample, way, x)
        for i, row in enumerate(oracle.f64(logits)):
            share = 1 if top_p is None else float(x.filters.top_p[i])
            within = row if depth is None else np.where(row.max() - row <= depth[i], row, -np.inf)
            fewest, most = (
                sample_oracle.survivors(within, temperature[i], 0 if top_k is None else top_k[i], p)
                for p in ((1, 1) if share == 1 else (share - SLACK, share + SLACK))
            )
            self.assertBetween(found.others[i] + 1, len(fewest), len(most), f"row {i}")

            line = sample_oracle.on_line(most[: found.others[i] + 1])
            weights = sample_oracle.weights_of(row, temperature[i])[line]
            np.testing.assert_allclose(found.weights[i], weights[1:].sum(), 1e-5, 1e-30)
            self.assert_drawn(found, i, row, line, weights, points[i])

    def assert_drawn(self, found, i, row, line, weights, point):
        (place,) = np.flatnonzero(line == found.ids[i])
        ends = np.cumsum([0, *weights]) / weights.sum()
        self.assertBetween(point, ends[place] - SLACK, ends[place + 1] + SLACK, f"row {i}")
        self.assertGreater(weights[place], 0)
        self.assertEqual(found.logits[i], row[found.ids[i]])

    @parameterized.product(
        (
            {"dtype": F32, "width": 1},
            {"dtype": F16, "width": 101},  # The CPU sorts so few.
            {"dtype": BF16, "width": 2500},  # Past a block, and past a GPU's list.
            {"dtype": F32, "width": 9001},
        ),
        way=["kernel", "reference"],
    )
    def test_filters_and_draws(self, dtype, width, way):
        logits = np.tile(self.hard_rows(width, dtype), (4, 1))
        count = len(logits)
        temperature = self.rng.choice([0.25, 1, 1, 4], count)
        top_k = self.rng.choice([1, 2, 50, width // 2 + 1, width, width + 1], count)
        top_p = self.rng.choice([0, 0.1, 0.5, 0.9, 0.999], count)
        depth = self.rng.choice([0, 0.5, 3, 3, np.inf], count)
        # The four copies of the rows take no filter, each of two, and all.
        top_k[:10], top_k[20:30], top_p[:20], depth[:30] = ALL, ALL, 1, np.inf
        points = self.rng.choice([0, 1 - 2.0**-40, *self.rng.random(8)], count)
        self.check(way, logits, temperature, top_k, top_p, depth, points)

    @parameterized.parameters("kernel", "reference")
    def test_no_filter(self, way):
        logits = np.tile(self.hard_rows(1300, BF16), (5, 1))
        points = np.concatenate([np.zeros(10), np.full(10, 1 - 2.0**-40), self.rng.random(30)])
        found = self.call(kernels.sample, way, operands(logits, points=points))
        for i, row in enumerate(oracle.f64(logits)):
            line = sample_oracle.on_line(sample_oracle.survivors(row))
            self.assert_drawn(found, i, row, line, sample_oracle.weights_of(row)[line], points[i])

    def test_long_rows_of_which_half_survive(self):
        logits = np.vstack([self.normal((2, 70001), BF16, scale=0.1), np.zeros((1, 70001), BF16)])
        ones, points = np.ones(3), self.rng.random(3)
        self.check("kernel", logits, ones, None, ones / 2, None, points)
        self.check("kernel", logits, ones, np.full(3, 35000), None, None, points)

    @parameterized.parameters("kernel", "reference")
    def test_points_between_two_floats_reach_rare_classes(self, way):
        """Each is 2^-32 as probable as the first class, so one f32 could not tell them apart."""
        logits = np.full((4, 9), -32 * np.log(2), F32)
        logits[:, 0] = 0
        points = 1 - (np.arange(4) + 0.5) * 2.0**-32
        with jax.enable_x64(way == "reference"):
            x = operands(logits, points=points)
            if way == "reference":
                x = jax.tree.map(lambda a: a.astype(float) if a.dtype == F32 else a, x)
            self.assert_same(self.call(kernels.sample, way, x).ids, [8, 7, 6, 5])

    def test_draw_does_not_depend_on_the_rows_address(self):
        logits = np.tile(self.normal(3001, BF16, scale=2), (9, 1))
        found = self.call(kernels.sample, "kernel", operands(logits, top_p=0.9, points=0.77))
        for result in jax.tree.leaves(found):
            self.assert_same(result, np.full(9, result[0]))

    @parameterized.product(known_digits=[0, 1, 3], way=["kernel", "reference"])
    def test_tally(self, known_digits, way):
        logits = self.hard_rows(2500, F32)
        logits[0, :2] = 3e38, 2e38  # Their first digit is the last that there is.
        bits = (logits + F32.type(0)).view(np.uint32).astype(np.int64)
        order = np.where(bits >= 2**31, 2**32 - 1 - bits, bits + 2**31)
        digits = order >> 8 * (3 - known_digits)
        prefixes = digits[:, 1] >> 8
        x = operands(logits, depth=np.where(np.arange(10) == 3, 9, np.inf))
        found = self.call(
            kernels.tally, way, x, prefixes.astype(np.int32), known_digits=known_digits
        )
        for i, row in enumerate(logits):
            counts = (digits[i] >> 8 == prefixes[i]) & (row > -np.inf)
            counts &= row.max() - row <= x.filters.depth[i]
            counts[row.argmax()] = False
            bins, weights = 255 - digits[i][counts] % 256, sample_oracle.weights_of(row)[counts]
            self.assert_same(found.counts[i], np.bincount(bins, minlength=256))
            exact = np.bincount(bins, weights, minlength=256)
            np.testing.assert_allclose(found.weights[i], exact, 2e-5, 1e-12 * x.rest[i] + 1e-30)

    def test_statistics_that_are_wrong_do_no_harm(self):
        logits = self.hard_rows(700, F32)
        x = operands(logits, top_k=300, top_p=0.9, depth=5, points=0.5)
        odd = np.float32([np.nan, np.inf, -np.inf, -1, 1e38])
        logits[:, :5] = odd
        for shift in range(5):
            values = (np.resize(np.roll(odd, shift * step), 10) for step in (1, 2, 3))
            top, rest, points = values
            x = Drawing(x.rows, Top(top, x.top.argmax), rest, x.filters, np.stack([points] * 2, -1))
            ids = np.asarray(self.call(kernels.sample, "kernel", x).ids)
            self.assertTrue(((ids >= -1) & (ids < 700)).all(), ids)

    @absltest.skipUnless(support.ON_EMULATOR, "only the emulator counts loads")
    def test_reads_of_a_row(self):
        """The softmax takes one more."""
        logits = self.normal((1, 65536), BF16, scale=3)
        self.addCleanup(backends.cpu.vary_placement)
        backends.cpu.fix_placement()
        for options, reads in (({}, 1), ({"top_p": 0.95}, 2), ({"top_k": 5000}, 2)):
            before = backends.cpu.loads()
            self.call(kernels.sample, "kernel", operands(logits, points=0.9, **options))
            self.assertBetween((backends.cpu.loads() - before) / (65536 / 8), reads, reads + 0.25)


if __name__ == "__main__":
    absltest.main()
