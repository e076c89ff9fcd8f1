"""The linear loss's tests with no jaxlp kernel, for the sanitizer experiment in docs/gpu.md."""

import jaxlp
from tests.loss import linear_cross_entropy_test


class OnReferenceTest(linear_cross_entropy_test.LinearCrossEntropyTest):
    def check(self, *arrays, **options):
        super().check(*arrays, **options | {"api": jaxlp.reference})
