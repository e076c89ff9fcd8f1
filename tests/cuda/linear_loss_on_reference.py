"""The linear loss's tests with no jaxlp kernel, for the experiment in `make gpu-check`."""

import jaxlp
from tests.loss import linear_cross_entropy_test


class LinearCrossEntropyTest(linear_cross_entropy_test.LinearCrossEntropyTest):
    """A test's data comes from its name, so this class has the same one."""

    def check(self, *arrays, **options):
        super().check(*arrays, **options | {"api": jaxlp.reference})
