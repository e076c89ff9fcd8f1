"""`assert_accurate` has to fail when it should."""

import numpy as np
from absl.testing import absltest

from jaxlp.testing import assert_accurate
from tests import oracle, support
from tests.support import F16, F32


class AssertAccurateTest(support.TestCase):
    @support.with_dtypes()
    def test_accepts_one_rounding_and_rejects_wrong_gradients(self, dtype):
        exact = oracle.CrossEntropy(
            self.normal((4, 5000)), np.zeros(4, int), reduction="sum"
        ).gradient()
        assert_accurate(exact.astype(dtype), exact, roundings=1)
        only_the_labels, one_nan = np.where(exact < 0, exact, 0), exact.copy()
        one_nan[2, 7] = np.nan
        for wrong in (0 * exact, only_the_labels, 1.02 * exact, one_nan):
            self.assertRaisesRegex(
                AssertionError, "roundings off", assert_accurate, wrong.astype(dtype), exact
            )

    def test_roundings_sets_the_room(self):
        assert_accurate(F32.type(1 + 2**-20), 1.0, roundings=16)
        self.assertRaises(AssertionError, assert_accurate, F32.type(1 + 2**-20), 1.0, roundings=15)

    def test_values_that_are_not_finite_must_match(self):
        assert_accurate(np.array([np.nan, -np.inf, np.inf], F16), [np.nan, -np.inf, 1e6])
        for actual, expected in (
            (1, np.nan),
            (np.inf, 1.0),
            (np.inf, -np.inf),
            (1, np.inf),
            (1e-30, 0.0),
        ):
            self.assertRaises(AssertionError, assert_accurate, F32.type(actual), expected)

    def test_refuses_a_narrow_oracle_or_another_shape(self):
        self.assertRaisesRegex(TypeError, "float64", assert_accurate, F32.type(1), F32.type(1))
        self.assertRaisesRegex(AssertionError, "shape", assert_accurate, np.ones(2, F32), 1.0)


if __name__ == "__main__":
    absltest.main()
