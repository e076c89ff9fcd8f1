"""The small problem that the tests of sampled gradients share."""

import jax
import numpy as np

import jaxlp
from tests import oracle, sampling, support

TOKENS, DEPTH, CLASSES = 12, 6, 120


def logits_of(point, key, samples=8, **options):
    return jaxlp.Logits(*point, gradient_samples=samples, key=key, **options)


class ProblemTestCase(sampling.TestCase):
    def setUp(self):
        super().setUp()
        self.point = self.normal((TOKENS, DEPTH)), self.normal((CLASSES, DEPTH), scale=0.5)
        self.z = oracle.f64(self.point[0]) @ oracle.f64(self.point[1]).T
        self.labels = self.integers(TOKENS, CLASSES)
        self.labels[1] = -100

    def loss(self, point, key, reduction="sum", samples=8):
        logits = logits_of(point, key, samples, chunk_size=5)
        return jaxlp.cross_entropy(logits, self.labels, reduction=reduction).sum()

    def exact_gradients(self, point=None):
        loss = oracle.LinearCrossEntropy(*point or self.point, 0, self.labels, reduction="sum")
        return loss.gradients()[:2]

    def estimates(self, gradient):
        lowered = jax.jit(sampling.for_each_key(gradient)).lower(self.point)
        self.assertContainsSubset(sampling.SPARSE_KERNELS, support.kernels_in(lowered.as_text()))
        return lowered.compile()(self.point)

    def assert_all_close(self, found, expected):
        for actual, exact in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            np.testing.assert_allclose(actual, exact, atol=2e-5 * abs(exact).max())
