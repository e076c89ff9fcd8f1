"""Steps of a `TableSet` with gradients that are not finite."""

import jax
import numpy as np

import jaxlp
from tests import oracle, support, table_oracle
from tests.support import F16

ROWS = 12
BATCH = {"t": np.int32([[row, -1] for row in (*range(ROWS), 1)])}  # The last bag repeats row 1.


class NotFiniteTestCase(support.TestCase):
    def problem(self, table, optimizer, api=jaxlp, rounding="nearest", **options):
        """A set, its state, and its oracle."""
        made = getattr(jaxlp.optim, optimizer)(**options)
        tables = api.TableSet(
            {"t": table.shape}, optimizer=made, dtype=table.dtype, rounding=rounding
        )
        exact = table_oracle.Tables({"t": table}, tables.features, optimizer, **options)
        return tables, tables.from_arrays({"t": table}), exact

    def bad_gradients(self, width, dtype):
        """A sound step, one with bad elements in rows 1 to 5, and another sound one."""
        gradients = self.normal((3, ROWS + 1, width), dtype, mean=1, scale=0.2)
        gradients[1, [ROWS, 2, 3], [0, width // 2, -1]] = np.inf, -np.inf, np.nan
        gradients[1, 4] = np.nan
        gradients[1, 5, 1] = np.inf if dtype == F16 else 1e30  # Its square is not finite.
        return gradients

    def check_steps(self, tables, update, state, exact, gradients):
        """The oracle goes on from the rounded tables, so that each step is judged by itself."""
        for gradient in gradients:
            state = update(state, BATCH, {"t": gradient})
            exact.update(BATCH, {"t": gradient})
            parts = {
                "tables": exact.arrays,
                "first_moments": exact.first,
                "second_moments": exact.second,
            }
            for part in parts.keys() & state.keys():
                (found,) = jax.device_get(state[part]).values()
                expected = table_oracle.as_stored(parts[part])
                self.assertTrue(np.isfinite(oracle.f64(found)).all())
                self.assert_close(found, expected if found.ndim == 2 else expected[:, 0])
            exact.arrays = {"t": oracle.f64(tables.to_arrays(jax.device_get(state))["t"])}
        self.assertEqual(state["step"], len(gradients))
