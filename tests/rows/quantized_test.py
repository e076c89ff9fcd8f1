"""Lookups and bags in a quantized table."""

import dataclasses
import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, quantized_oracle, support
from tests.quantized_oracle import CODES, FLOAT8, INT4, INT8
from tests.support import BF16, F16, F32

NAN = np.nan
ROWS = 12
# The width, the shapes of the scales and the zero points, and the dtype of the scales.
FORMATS = {
    "odd_rows": (139, (ROWS, 1), None, F32),  # Every other row of int4 begins in mid-byte.
    "one_for_all": (3, (1, 1), (1, 1), F16),
    "blocks": (160, (ROWS, 5), (ROWS, 5), BF16),
    "unlike_blocks": (570, (4, 10), (6, 3), F32),  # They share runs of 19.
    "columns": (21, (1, 21), (ROWS, 7), F16),
}


def for_each_format(test):
    cases = ((f"{code}_{name}", code, form) for code in CODES for name, form in FORMATS.items())
    return parameterized.named_parameters(*cases)(test)


class QuantizedRowsTest(support.TestCase):
    def table(self, code, form):
        width, scales, zero_points, dtype = form
        table = quantized_oracle.draw(self, (ROWS, width), code, scales, zero_points, dtype=dtype)
        return table, quantized_oracle.exact(table)

    @for_each_format
    def test_lookups_and_bags_of_any_alignment(self, code, form):
        table, exact = self.table(code, form)
        ids, weights = self.integers((9, 5), ROWS + 1) - 1, self.normal((9, 5), mean=3)
        ids[0, :2], ids[1] = (0, ROWS - 1), -1
        options = {"padding_idx": -1, "dtype": F32}
        # Some rows are longer than this, and some shorter.
        limit = float(np.median(np.linalg.norm(exact, axis=1)))

        def run(table):
            bags = functools.partial(jaxlp.embedding_bag, table, ids, **options)
            rows = jaxlp.embedding(table, ids, padding_idx=-1)
            return rows, bags(weights=weights), bags(mode="max"), bags(mode="mean", max_norm=limit)

        kernels = {"gather", "pool_rows", "max_rows", "shrink_rows"}
        rows, sums, maxima, means = self.run_kernels(kernels, run, table)
        bags = functools.partial(
            oracle.Bags, exact, ids, oracle.bounds_of(ids, None), padding_idx=-1
        )
        self.assert_close(rows, oracle.embedding(exact, ids, -1), dtype=table.dtype)
        self.assert_close(sums, bags(weights).pooled)
        self.assert_close(maxima, bags(mode="max").pooled)
        self.assert_close(means, bags(mode="mean", max_norm=limit).pooled)

    @parameterized.parameters(
        (INT8, "blocks", "sum"), (INT4, "unlike_blocks", "sqrtn"), (FLOAT8, "odd_rows", "mean")
    )
    def test_derivatives_in_the_weights_of_long_and_empty_bags(self, code, name, mode):
        table, exact = self.table(code, FORMATS[name])
        offsets = np.int32([1, 4, 4, 2200, 2207])  # The threads share the third.
        ids, weights = self.integers(2210, ROWS + 1) - 1, 1 + self.rng.random(2210, F32)
        cotangent, tangent = self.normal((4, table.shape[1])), self.normal(2210)
        options = {"mode": mode, "padding_idx": -1}

        def pool(weights):
            return jaxlp.embedding_bag(table, ids, offsets, weights=weights, dtype=F32, **options)

        def run(weights):
            return *jax.jvp(pool, (weights,), (tangent,)), *jax.vjp(pool, weights)[1](cotangent)

        kernels = support.kernels_in(jax.jit(run).lower(weights).as_text())
        self.assertContainsSubset({"pool_rows", "sum_rows", "dot_rows"}, kernels)
        pooled, slope, gradient = jax.jit(run)(weights)
        bags = functools.partial(oracle.Bags, exact, ids, oracle.bounds_of(ids, offsets), **options)
        self.assert_close(pooled, bags(weights).pooled)
        exact_slope = oracle.directional(lambda w: bags(w).pooled, weights, tangent)
        self.assert_close(slope, exact_slope, allowance="weights of a mean")
        exact_gradient = bags(weights).gradients(cotangent)[1]
        self.assert_close(gradient, exact_gradient, allowance="weights of a mean")

    @parameterized.product(api=support.APIS, code=CODES)
    def test_every_code_and_bad_ids(self, api, code):
        values = np.arange(256).astype(np.uint8).view(code) if code != INT4 else np.arange(-8, 8)
        values = np.stack([values.astype(code), np.zeros(len(values), code)])
        table = jaxlp.Quantized(values, F32.type([[3], [1e30]]))
        exact = quantized_oracle.exact(table)
        self.assertEqual(np.isnan(exact).sum(), 2 * (code == FLOAT8))

        ids = np.int32([0, 1, 2, -1, -2])
        self.assert_same(
            api.embedding(table, ids, padding_idx=-1), oracle.embedding(exact, ids, -1)
        )
        for mode in ("sum", "max"):
            bags = api.embedding_bag(table, ids[:, None], mode=mode, padding_idx=-1)
            self.assert_same(bags, oracle.embedding(exact, ids, -1))

    @parameterized.parameters(BF16, F16, F32, INT8, INT4, FLOAT8, np.dtype(np.uint8))
    def test_zero_points_of_any_type(self, dtype):
        table, _ = self.table(INT8, (40, (ROWS, 1), None, F32))
        shifts = self.rng.choice([0, 1, 2, 5], (ROWS, 40)).astype(F32).astype(dtype)
        table = dataclasses.replace(table, zero_points=shifts)
        ids = np.arange(ROWS)
        self.assert_close(jaxlp.embedding(table, ids), quantized_oracle.exact(table))

    def test_scales_at_the_ends_of_fp16(self):
        scales = F16.type([[2**-24], [2**-15], [-65504], [np.inf], [NAN], [0]])
        table = jaxlp.Quantized(np.full((6, 2), 3, INT8), scales)
        self.assert_same(
            jaxlp.embedding(table, np.arange(6), dtype=F32), quantized_oracle.exact(table)
        )

    @parameterized.product(api=support.APIS, shape=[(0, 4), (3, 0)])
    def test_empty_table(self, api, shape):
        table, ids = jaxlp.quantize(np.zeros(shape, F32), INT4), np.int32([[-1], [7]])
        exact = oracle.embedding(np.zeros(shape), ids[:, 0], -1)
        self.assert_same(api.embedding(table, ids[:, 0], padding_idx=-1), exact)
        self.assert_same(api.embedding_bag(table, ids, padding_idx=-1), exact)


if __name__ == "__main__":
    absltest.main()
