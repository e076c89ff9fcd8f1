"""The top-k kernel, called directly. See cc/loss/top_k/args.h."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core import backends
from tests import support
from tests.loss.softmax_calls import NO_CLASS, shaped
from tests.support import BF16, F16, F32


def expected_top(logits, k):
    logits = np.where(np.isnan(logits), -np.inf, logits)
    classes = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    missing = ((0, 0), (0, k - classes.shape[1]))
    top = np.take_along_axis(logits, classes, axis=1)
    return (
        np.pad(top, missing, constant_values=-np.inf),
        np.pad(classes, missing, constant_values=NO_CLASS),
    )


class TopKKernelTest(support.TestCase):
    def top_k(self, logits, k, *, class_limit=(), num_classes=0, scale=1, softcap=0):
        results = (
            jax.ShapeDtypeStruct((len(logits), k), F32),
            jax.ShapeDtypeStruct((len(logits), k), np.int32),
            jax.ShapeDtypeStruct((backends.cpu.top_k_scratch_bytes // 4,), F32),
        )
        top, classes, _ = jax.ffi.ffi_call("jaxlp_top_k", results)(
            logits,
            np.asarray(class_limit, np.int32),
            num_classes=np.int64(num_classes),
            scale=np.float32(scale),
            softcap=np.float32(softcap),
        )
        return np.asarray(top), np.asarray(classes)

    def hard_rows(self, width, dtype):
        rows = self.normal((9, width), scale=3)
        rows[1].sort()
        rows[2] = -np.sort(rows[2])
        rows[3] = self.rng.choice([-0.0, 0.0], width)
        rows[4] = -np.inf
        rows[5, self.rng.random(width) > 3 / width] = -np.inf
        rows[6, ::3] = self.rng.choice([np.nan, -np.nan, np.inf], len(rows[6, ::3]))
        rows[7, np.arange(width) % 2048 < 64] += 100  # The best crowd into a few cells.
        rows[8] = np.round(rows[8] / 4)
        return rows.astype(dtype)

    @parameterized.parameters(
        (BF16, 1, 1),
        (F16, 5, 9),  # More places than classes.
        (F32, 301, 301),
        (BF16, 9001, 64),  # A GPU's cell has a second pack.
        (F16, 4099, 128),  # The last k for which a GPU takes its floor from its threads,
        (BF16, 2111, 129),  # and the first and the last for which it takes it from cells.
        (F32, 17001, 1024),
        (F16, 4099, 300),  # Too few packs for cells.
        (BF16, 7001, 1025),
        (F32, 5003, 4500),  # The results take three tiles to sort.
        (F16, 2100, 2500),
        (BF16, 65539, 1),  # Blocks share a row, with more parts than places and with fewer.
        (F32, 98305, 100),
        (BF16, 65539, 600),
    )
    def test_hard_rows_at_each_threshold(self, dtype, width, k):
        logits = self.hard_rows(width, dtype)
        self.assert_same(self.top_k(logits, k), expected_top(logits.astype(np.float64), k))

    @parameterized.product(limit=[0, 3, 40000, 90000], k=[5, 1100])
    def test_padding_and_a_narrower_shard(self, limit, k):
        logits = self.normal((2, 70001), BF16)
        classes = min(limit, 69990)
        logits[:, classes:] = np.inf
        actual = self.top_k(logits, k, num_classes=69990, class_limit=[limit])
        self.assert_same(actual, expected_top(logits[:, :classes].astype(np.float64), k))

    @parameterized.parameters((-0.5, 0, 20), (2, 30, 20), (-2, 5, 20), (-0.5, 30, 200))
    def test_orders_the_shaped_logits(self, scale, softcap, k):
        logits = self.normal((3, 777), BF16, scale=3)
        logits[0, 5:] = -np.inf
        logits[1, 100:110] = np.sign(scale) * np.arange(1, 11) * 1e4  # A cap makes these equal.
        exact = shaped(logits.astype(np.float64), scale, softcap)
        expected, expected_classes = expected_top(np.where(np.isinf(logits), -np.inf, exact), k)
        top, classes = self.top_k(logits, k, scale=scale, softcap=softcap)
        self.assert_same(classes, expected_classes)
        np.testing.assert_allclose(top, expected, rtol=4 * np.finfo(F32).eps)

    @absltest.skipUnless(support.ON_EMULATOR, "only the emulator counts loads")
    @parameterized.parameters((64, 1.2), (256, 1.2), (257, 1.2), (1024, 1.6), (5000, 3.1))
    def test_loads_for_each_pack_of_a_row(self, k, most):
        logits = self.normal((1, 50257), BF16)
        before = backends.cpu.loads()
        self.top_k(logits, k)
        self.assertBetween((backends.cpu.loads() - before) / (logits.nbytes / 16), 1, most)

    @parameterized.parameters(1025, 3000)
    def test_top_k_calls_the_kernel_at_any_k(self, k):
        logits = self.normal((2, 3000))
        lowered = jax.jit(lambda x: jaxlp.top_k(x, k)[1]).lower(logits)
        self.assertIn("top_k", support.kernels_in(lowered.as_text()))
        self.assert_same(lowered.compile()(logits), expected_top(logits, k)[1].astype(np.int32))

    @parameterized.parameters((0, 7, 3), (2, 0, 3), (2, 7, 0))
    def test_empty(self, count, width, k):
        logits = self.normal((count, width))
        self.assert_same(self.top_k(logits, k), expected_top(logits, k))


if __name__ == "__main__":
    absltest.main()
