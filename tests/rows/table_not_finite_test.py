"""A `TableSet` stores nothing that is not finite, on each back end and against float64."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core.sharding.signature import Shard
from tests import support, table_oracle
from tests.rows.not_finite import BATCH, ROWS, NotFiniteTestCase
from tests.support import BF16, F16, F32

BACK_ENDS = ("kernels", "stand-ins", "reference")


@parameterized.parameters(*BACK_ENDS)
class OneDeviceTest(NotFiniteTestCase):
    def compiled(self, back_end, table, optimizer, gradient, **options):
        api = jaxlp.reference if back_end == "reference" else jaxlp
        tables, state, exact = self.problem(table, optimizer, api, **options)
        with mock.patch.object(Shard, "has_kernel", return_value=back_end == "kernels"):
            lowered = jax.jit(tables.update).lower(state, BATCH, {"t": gradient})
        kernels = {"step_rows"} if back_end == "kernels" else set()
        self.assertEqual(support.kernels_in(lowered.as_text()), kernels)
        return tables, lowered.compile(), state, exact

    def test_bad_gradients_and_moments(self, back_end):
        # Widths of whole vectors and packs, of half packs, of neither, and beyond a warp's packs.
        for width, dtype, gradient_dtype, optimizer, options in (
            (32, BF16, F16, "sgd", {"weight_decay": 0.5}),
            (12, F16, F32, "adagrad", {}),
            (19, F32, BF16, "adam", {"weight_decay": 0.1}),
            (37, F16, F16, "adagrad", {"row_wise": True, "weight_decay": 0.1}),
            (264, BF16, BF16, "adam", {"row_wise": True}),
            (1029, F32, F32, "adam", {"row_wise": True}),  # The CPU's backup is on the heap.
        ):
            table = self.normal((ROWS, width), dtype, mean=2, scale=0.2)
            gradients = self.bad_gradients(width, gradient_dtype)
            options |= {"learning_rate": 0.125}
            with self.subTest(width=width):
                problem = self.compiled(back_end, table, optimizer, gradients[0], **options)
                self.check_steps(*problem, gradients)

    def test_weights_that_overflow_when_rounded(self, back_end):
        """Each weight grows by 0.4 spacings, which rounds back, and then by 0.6."""
        for width, dtype, row_wise in ((8, F16, False), (37, F16, True), (20, BF16, True)):
            info = jnp.finfo(dtype)
            spacing = float(info.eps) * 2.0 ** (info.maxexp - 1)
            table = np.full((ROWS, width), spacing, dtype)
            table[[2, 3], [0, -1]] = info.max
            gradients = np.full((2, ROWS + 1, width), -8, F32)

            def rate(step, spacing=spacing):
                return spacing * (0.4 + 0.2 * step)

            options = {"learning_rate": rate, "row_wise": row_wise}
            with self.subTest(width=width):
                problem = self.compiled(back_end, table, "adam", gradients[0], **options)
                self.check_steps(*problem, gradients)

    def test_a_row_stays_if_stochastic_rounding_overflows(self, back_end):
        """The last column moves half a spacing beyond the largest fp16, and the others by 16."""
        table = np.zeros((ROWS, 20), F16)
        table[:, -1] = np.finfo(F16).max
        gradient = np.full((ROWS + 1, 20), -1, F32)
        options = {"learning_rate": 16, "eps": 0, "row_wise": True, "rounding": "stochastic"}
        tables, update, state, _ = self.compiled(back_end, table, "adagrad", gradient, **options)
        state = update(state, BATCH, {"t": gradient})
        found = np.asarray(tables.to_arrays(state)["t"])
        moved = found[:, 0] != 0
        self.assertBetween(moved.sum(), 1, ROWS - 1)
        self.assert_same(found[:, :-1], np.outer(moved, np.full(19, 16)))
        self.assert_same(found[:, -1], table[:, -1])
        (moments,) = state["second_moments"].values()
        self.assert_same(moments != 0, table_oracle.as_stored({"t": moved}))


class DerivativeTest(NotFiniteTestCase):
    @parameterized.product(api=support.APIS, row_wise=[False, True])
    def test_what_stays_has_the_derivative_of_a_copy(self, api, row_wise):
        table = self.normal((ROWS, 3))
        tables, _, _ = self.problem(table, "adagrad", api, learning_rate=1, row_wise=row_wise)
        gradient = self.normal((ROWS + 1, 3))
        gradient[2, 0] = np.inf

        def total(table, gradient):
            state = tables.update(tables.from_arrays({"t": table}), BATCH, {"t": gradient})
            return tables.to_arrays(state)["t"].sum()

        in_table, in_gradient = jax.jit(jax.grad(total, (0, 1)))(table, gradient)
        self.assert_same(in_table, np.ones_like(table))
        self.assertTrue(np.isfinite(in_gradient).all())
        self.assertEqual(in_gradient[2, 0], 0)


if __name__ == "__main__":
    absltest.main()
