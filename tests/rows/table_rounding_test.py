"""How a `TableSet` rounds its weights."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp import optim
from tests import oracle, support
from tests.support import BF16, F16, F32

ROWS = 256


def every_row(tables, gradient):
    """A batch that names each row once, and its gradients."""
    batch = {name: np.arange(rows)[:, None] for name, (rows, _) in tables.shapes.items()}
    return batch, {name: np.full(shape, gradient, F32) for name, shape in tables.shapes.items()}


def ones_of(tables):
    return tables.from_arrays({name: np.ones(shape) for name, shape in tables.shapes.items()})


class RoundingTest(support.TestCase):
    def moves(self, shapes, api=jaxlp, dtype=BF16, step=0, key=None, **options):
        """In spacings, after one step of a quarter of a spacing."""
        spacing = float(jnp.finfo(dtype).eps)
        tables = api.TableSet(shapes, optimizer=optim.sgd(1), dtype=dtype, **options)
        state = ones_of(tables) | {"step": np.int32(step)}
        kernels = ["step_rows"] if api is jaxlp else []
        arguments = state, *every_row(tables, -spacing / 4), key
        arrays = tables.to_arrays(self.run_kernels(kernels, tables.update, *arguments))
        return {name: (oracle.f64(array) - 1) / spacing for name, array in arrays.items()}

    def assert_independent(self, moves, other):
        self.assertBetween(np.mean(moves != other), 0.33, 0.42)  # 3/8 if independent.

    def test_a_thousand_small_steps_add_up(self):
        rows, width = 8, 32
        tables = jaxlp.TableSet({"t": (rows, width)}, optimizer=optim.adam(1e-4))

        def train(state):
            inputs = every_row(tables, 1)
            return jax.lax.fori_loop(0, 1000, lambda _, x: tables.update(x, *inputs), state)

        state = self.run_kernels(["step_rows"], train, ones_of(tables))
        moved = 1 - oracle.f64(tables.to_arrays(state)["t"])
        # A weight moves by a spacing of 2**-8, in each step with a chance of 1e-4 over that.
        error = np.sqrt(0.1 * 2**-8 / moved.size)
        self.assertAlmostEqual(moved.mean(), 0.1, delta=4 * error)
        self.assertGreater(moved.min(), 0)
        for part in ("first_moments", "second_moments"):
            self.assertEqual([x.dtype for x in state[part].values()], [F32])

    @parameterized.parameters((BF16, 24), (F16, 13))
    def test_key_decides_the_bits(self, dtype, width):
        """The sums are exact, so every back end rounds the same values, as the reference does."""

        def moves(seed, **options):
            key = jax.random.key(seed)
            return self.moves({"t": (ROWS, width)}, dtype=dtype, key=key, **options)["t"]

        first = moves(0)
        self.assert_same(moves(0, api=jaxlp.reference), first)
        self.assertSameElements(np.unique(first), [0, 1])
        self.assertAlmostEqual(first.mean(), 0.25, delta=4 * np.sqrt(0.25 * 0.75 / first.size))
        self.assert_independent(first, moves(1))
        self.assert_independent(first, moves(0, step=1))

    @parameterized.parameters((BF16, 24), (F16, 13))
    def test_step_count_decides_the_bits(self, dtype, width):
        def moves(**options):
            return self.moves({"t": (ROWS, width)}, dtype=dtype, **options)["t"]

        first = moves()
        self.assertSameElements(np.unique(first), [0, 1])
        self.assertAlmostEqual(first.mean(), 0.25, delta=4 * np.sqrt(0.25 * 0.75 / first.size))
        self.assert_same(moves(api=jaxlp.reference), first)
        self.assert_independent(first, moves(step=1))
        self.assert_independent(first, moves(key=jax.random.key(0)))

    def test_groups_share_no_noise(self):
        moves = self.moves({"a": (ROWS, 16), "b": (ROWS, 24)})
        self.assert_independent(moves["a"], moves["b"][:, :16])
        self.assert_independent(moves["a"], self.moves({"c": (ROWS, 16)})["c"])

    @parameterized.parameters(None, 0)
    def test_groups_of_one_width_share_no_noise(self, seed):
        """With so large an eps, a step of Adagrad is one of SGD."""
        key = None if seed is None else jax.random.key(seed)
        other = jaxlp.Table(ROWS, 16, optimizer=optim.adagrad(2.0**30, eps=2.0**30))
        moves = self.moves({"a": (ROWS, 16), "b": other}, key=key)
        self.assert_independent(moves["a"], moves["b"])

    @parameterized.parameters(None, 0)
    def test_nearest_with_or_without_a_key(self, seed):
        key = None if seed is None else jax.random.key(seed)
        moves = self.moves({"t": (ROWS, 8)}, key=key, rounding="nearest")
        self.assert_same(moves["t"], np.zeros((ROWS, 8)))


if __name__ == "__main__":
    absltest.main()
