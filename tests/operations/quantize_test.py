"""`quantize`, and the `Quantized` itself."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, quantized_oracle, support
from tests.compiler import AS_FOR_USERS
from tests.quantized_oracle import CODES, FLOAT8, INT4, INT8
from tests.support import BF16, F32

LARGEST = {INT8: 127, INT4: 7, FLOAT8: 448}
SOUND = jaxlp.Quantized(np.ones((4, 6), INT8), np.ones((4, 1), F32))


def all_values(code):
    if code != FLOAT8:
        return np.arange(-LARGEST[code], LARGEST[code] + 1)
    values = oracle.f64(np.arange(256).astype(np.uint8).view(FLOAT8))
    return values[~np.isnan(values)]


class QuantizeTest(support.TestCase):
    @parameterized.product(api=support.APIS, code=CODES, form=[(None, "vd", BF16), (7, "dv", F32)])
    def test_rounds_to_nearest_in_units_of_the_largest(self, api, code, form):
        block, layout, dtype = form
        matrix = (self.normal((6, 21)) * 10.0 ** self.rng.integers(-9, 9, (6, 1))).astype(dtype)
        matrix[2] = 0
        found = api.quantize(
            matrix if layout == "vd" else matrix.T, code, block=block, layout=layout
        )
        found = jax.device_get(found if layout == "vd" else quantized_oracle.transposed(found))
        self.assertEqual((found.values.dtype, found.dtype, found.zero_points), (code, F32, None))

        blocks = oracle.f64(matrix).reshape(6, -1, block or 21)
        largest = abs(blocks).max(-1)
        self.assert_close(np.delete(found.scales, 2, 0), np.delete(largest, 2, 0) / LARGEST[code])
        ratios = (blocks / oracle.f64(found.scales)[..., None]).reshape(matrix.shape)
        least = abs(ratios[..., None] - all_values(code)).min(-1)
        self.assertTrue(
            np.all(abs(oracle.f64(found.values) - ratios) <= least + abs(ratios) * 2**-21)
        )
        self.assert_same(quantized_oracle.exact(found)[2], np.zeros(21))

    @parameterized.product(api=support.APIS, code=CODES)
    def test_ends_of_the_range(self, api, code):
        huge, tiny = np.finfo(F32).max, np.finfo(F32).tiny
        matrix = F32.type([[huge, -huge], [3 * tiny, tiny], [np.inf, 1], [0, np.nan]])
        exact = np.vstack([oracle.f64(matrix[:2]), np.full((2, 2), np.nan)])
        self.assert_close(api.quantize(matrix, code).dense(), exact)

    @parameterized.parameters((None, "vd"), (32, "vd"), (None, "dv"))
    def test_makes_no_wide_copy(self, block, layout):
        matrix = jax.ShapeDtypeStruct((8192, 2048), BF16)
        run = jax.jit(lambda x: jaxlp.quantize(x, INT8, block=block, layout=layout))
        scratch = run.lower(matrix).compile(AS_FOR_USERS).memory_analysis().temp_size_in_bytes
        self.assertLessEqual(scratch, matrix.size * BF16.itemsize * 1.1)

    def test_dense_and_sizes(self):
        matrix = quantized_oracle.draw(self, (6, 9), INT4, (2, 3), (3, 1), dtype=BF16)
        exact = quantized_oracle.exact(matrix)
        self.assert_close(matrix.dense(), exact, dtype=BF16)
        self.assert_close(matrix.dense(F32), exact, dtype=F32)
        self.assertEqual((matrix.shape, matrix.ndim, matrix.nbytes), ((6, 9), 2, 27 + 12 + 2))

    @parameterized.product(api=support.APIS, code=[INT8, FLOAT8])
    def test_it_is_a_constant(self, api, code):
        def loss(table):
            rows = api.embedding(table, [0, 1], max_norm=0.5, scale_grad_by_freq=True)
            rows += api.embedding_bag(table, [[0, 1], [2, 2]], mode="max") + table.dense()[:2]
            logits = jaxlp.Logits(rows, table)
            each = api.log_probs(logits).entropy + logits.take([[0]]).sum() + logits.dense().sum()
            return api.cross_entropy(logits, [1, 2]) + jax.lax.cond(True, jnp.sum, jnp.max, each)

        table = quantized_oracle.draw(self, (4, 6), code, (4, 1))
        gradient = jax.jit(jax.grad(loss, allow_int=True))(table)
        self.assert_same(gradient.scales, np.zeros((4, 1)))
        if code == FLOAT8:
            self.assert_same(gradient.values, np.zeros((4, 6)))

    @parameterized.parameters(
        ({"values": np.ones((4, 6), np.uint8)}, TypeError, "values .* int8, .*got uint8"),
        ({"values": np.ones((4, 6), jnp.float8_e5m2)}, TypeError, "values .*got float8_e5m2"),
        ({"values": np.ones(6, INT8)}, ValueError, "values .* matrix"),
        ({"scales": np.ones(4, F32)}, ValueError, r"scales .*\(4, 1\)"),
        ({"scales": np.ones((4, 4), F32)}, ValueError, r"scales .*divide .*\(4, 6\).*\(4, 4\)"),
        ({"scales": np.ones((0, 1), F32)}, ValueError, "scales .*divide"),
        ({"scales": np.ones((4, 1), np.int32)}, TypeError, "scales .*got int32"),
        ({"scales": None}, TypeError, "scales "),
        ({"zero_points": np.ones((3, 1), INT8)}, ValueError, "zero_points .*divide"),
        ({"zero_points": "x"}, TypeError, "zero_points "),
    )
    def test_mistakes_are_named(self, changes, error, message):
        wrong = dataclasses.replace(SOUND, **changes)
        for use in (
            wrong.dense,
            lambda: jaxlp.embedding(wrong, [0]),
            lambda: jaxlp.reference.embedding_bag(wrong, [0]),
            lambda: jaxlp.log_probs(jaxlp.Logits(np.ones(6, F32), wrong)),
        ):
            self.assertRaisesRegex(error, "^the " + message, use)

    @parameterized.parameters(*support.APIS)
    def test_rows_cannot_be_trained(self, api):
        self.assertRaisesRegex(TypeError, "^table .*Quantized", api.take_rows, SOUND, [0])
        for write in (api.add_rows, api.set_rows):
            self.assertRaisesRegex(
                TypeError, "^table .*Quantized", write, SOUND, [0], np.ones((1, 6))
            )

    def test_crosses_a_stored_function(self):
        matrix = self.normal((4, 6))
        function = jax.jit(lambda x: jaxlp.quantize(x, INT4, block=2))
        loaded = jax.export.deserialize(jax.export.export(function)(matrix).serialize())
        self.assert_same(loaded.call(matrix).dense(), function(matrix).dense())


class QwixTest(support.TestCase):
    @parameterized.parameters(
        (INT8, {"channelwise_axes": [0]}),
        (INT8, {"channelwise_axes": [1], "calibration_method": "minmax"}),
        (INT4, {"channelwise_axes": [0], "tiled_axes": {1: 8}, "calibration_method": "minmax"}),
        (FLOAT8, {"tiled_axes": {0: 4, 1: 16}}),
        (FLOAT8, {}),
    )
    def test_gives_the_numbers_of_qwix_which_needs_flax(self, code, options):
        import qwix

        theirs = qwix.quantize(jnp.asarray(self.normal((12, 32), mean=0.5)), code.type, **options)
        ours = jaxlp.Quantized(theirs.qvalue, theirs.scale, theirs.zero_point)
        expected, hidden = qwix.dequantize(theirs), self.normal((3, 32))
        self.assert_same(ours.dense(), expected)
        self.assert_same(jaxlp.embedding(ours, np.arange(12)), expected)
        logits = oracle.f64(hidden) @ oracle.f64(expected).T
        self.assert_close(jaxlp.Logits(hidden, ours).dense(), logits)


if __name__ == "__main__":
    absltest.main()
