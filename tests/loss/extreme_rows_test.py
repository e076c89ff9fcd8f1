"""Rows of logits that are very long, and rows in which many or all classes are masked."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support
from tests.support import F32

# Equal terms all round the same way, so a plain f32 sum of them drifts. Near the maximum they weigh
# on the sum of exponentials, and far below it on the smoothing's sum.
EQUAL_LOGITS = ((-0.1, 0.0), (-2.3, 0.0), (-30.1, 1.0))


def equal_logits(classes, value):
    """One row and its tangent, each the same everywhere but in class 0, which is the largest."""
    logits = np.full((1, classes), value, F32)
    tangent = np.full((1, classes), 0.1, F32)
    logits[0, 0] = tangent[0, 0] = 0
    return logits, tangent


class ExtremeRowsTest(support.TestCase):
    def check_forward(self, loss, exact, logits, tangent):
        value, slope = jax.jit(lambda x, t: jax.jvp(loss, (x,), (t,)))(logits, tangent)
        counted = np.where(logits == -np.inf, 0, oracle.f64(tangent))
        self.assert_close(value, exact.loss)
        self.assert_close(slope, (exact.gradient() * counted).sum())

    def check(self, logits, labels, tangent, **options):
        exact = oracle.CrossEntropy(logits, labels, **options)
        loss = functools.partial(jaxlp.cross_entropy, labels=labels, **options)
        self.check_forward(loss, exact, logits, tangent)
        self.assert_close(jax.jit(jax.grad(loss))(logits), exact.gradient(), dtype=logits.dtype)

    # One block of the CPU's, and enough for it to halve its segments.
    @parameterized.product(classes=[2048, 1_100_000], case=EQUAL_LOGITS)
    def test_one_long_row(self, classes, case):
        value, smoothing = case
        logits, tangent = equal_logits(classes, value)
        self.check(logits, [0], tangent, label_smoothing=smoothing)

    def check_among_many(self, logits, label, tangent, **options):
        """From 512 rows on, one CUDA block takes a whole row. All but the second are ignored."""
        ignored = (1, 510)
        labels = np.pad([label], ignored, constant_values=-100)

        def loss(row):
            return jaxlp.cross_entropy(jnp.pad(row, (ignored, (0, 0))), labels, **options)

        self.check_forward(loss, oracle.CrossEntropy(logits, [label], **options), logits, tangent)

    def test_smoothing_of_a_long_row_among_many(self):
        logits, tangent = equal_logits(140_001, -30.1)
        self.check_among_many(logits, 0, tangent, label_smoothing=1.0)

    def test_tiny_terms_after_a_large_one_in_a_long_row_among_many(self):
        # Four of these, a pack, are 0.7 roundings of 1. So adding them to 1 does nothing.
        logits = np.full((1, 140_001), np.log(0.7 / 4 * 2.0**-24), F32)
        label = logits.size - 1
        logits[0, [100, label]] = 0, 4
        tangent = np.ones_like(logits)
        tangent[0, label] = 0
        self.check_among_many(logits, label, tangent)

    @parameterized.product(api=support.APIS, by=["logits", "excluded"])
    def test_row_with_no_class_left_has_a_gradient_of_nan(self, api, by):
        """Its padding and the other rows keep theirs."""
        logits = np.zeros((3, 3), F32)
        excluded = np.int32([[0, 1], [0, 1], [-1, -1]]) if by == "excluded" else None
        if by == "logits":
            logits[:2, :2] = -np.inf

        def loss(x):
            source = jaxlp.Logits(x, num_classes=2, excluded=excluded)
            return api.cross_entropy(source, [0, -100, 0], reduction="sum")

        expected = [[np.nan, np.nan, 0], [0, 0, 0], [-0.5, 0.5, 0]]
        self.assert_same(jax.jit(jax.grad(loss))(logits), expected)

    def test_smoothing_skips_a_masked_class_of_weight_zero(self):
        logits = np.array([[-np.inf, 0, 1]], F32)
        tangent = np.array([[5, -1, 2]], F32)
        self.check(logits, [1], tangent, label_smoothing=0.1, class_weights=[0.0, 1.0, 1.0])

    @support.with_dtypes((7, {}), (300, {"logit_scale": 0.5}), (40_001, {"softcap": 5.0}))
    def test_many_masked_classes_of_weight_zero(self, dtype, classes, options):
        masked = self.rng.random(classes) < 0.3
        masked[: classes // 2] = True  # Whole blocks, before the first finite logit.
        masked[-1] = False
        labels = np.full(3, classes - 1)
        logits = np.where(masked, -np.inf, self.normal((3, classes))).astype(dtype)
        class_weights = np.where(masked, 0, self.rng.uniform(0.5, 2, classes)).astype(F32)
        options = options | {"label_smoothing": 0.1, "class_weights": class_weights}
        tangent = self.uphill(oracle.CrossEntropy(logits, labels, **options).gradient(), dtype)
        tangent[:, masked] = np.inf  # As after log(0).
        self.check(logits, labels, tangent, **options)

    @parameterized.parameters(3, 40_001)
    def test_a_masked_class_with_weight_is_still_infinite(self, classes):
        logits = np.zeros((1, classes), F32)
        logits[0, :2] = -np.inf
        class_weights = np.ones(classes, F32)
        class_weights[0] = 0
        loss = jaxlp.cross_entropy(logits, [2], label_smoothing=0.1, class_weights=class_weights)
        self.assert_same(loss, np.inf)


if __name__ == "__main__":
    absltest.main()
