"""The kernels of a `TableSet`, against float64."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp import Bags
from tests import oracle, support, table_oracle
from tests.support import BF16, F16, F32

KERNELS = ["pool_rows", "row_squares", "step_rows"]
ROWS = {"small": 7, "large": 1700, "unused": 3}
FEATURES = {
    "plain": ("large", "sum"),
    "weighted": ("small", "sqrtn"),
    "ragged": ("large", "mean"),
    "lists": ("large", "sqrtn"),
    "padded": ("small", "mean"),
    "tokens": ("large", None),
}

with_each_api = parameterized.named_parameters(("kernels", jaxlp), ("reference", jaxlp.reference))


def step(tables, state, batch, gradients):
    norm = tables.gradient_norm(batch, gradients)
    return tables.lookup(state, batch), norm, tables.update(state, batch, gradients)


class StepTest(support.TestCase):
    def problem(self, width, dtype, optimizer, api=jaxlp, features=FEATURES, **options):
        """A set, its state, and its oracle."""
        arrays = {name: self.normal((rows, width), dtype, mean=1) for name, rows in ROWS.items()}
        tables = api.TableSet(
            {name: array.shape for name, array in arrays.items()},
            features,
            optimizer=getattr(jaxlp.optim, optimizer)(**options),
            dtype=dtype,
            rounding="nearest",
        )
        exact = table_oracle.Tables(arrays, features, optimizer, **options)
        return tables, tables.from_arrays(arrays), exact

    def weights(self, shape):
        return 0.5 + self.rng.random(shape, F32)

    def batch(self):
        offsets = np.int32([[0, 0, 9, 30], [2, 3, 3, 21]])
        return {
            "plain": 17 * self.integers((2, 150, 3), 100),  # More bags than one block of them.
            "weighted": Bags(self.integers((9, 4), 8) - 1, weights=self.weights((9, 4))),
            "ragged": Bags(
                self.integers(400, 1701) - 1, np.int32([3, 4, 4, 390]), self.weights(400)
            ),
            "lists": Bags(self.integers((2, 30), 41) - 1, offsets),
            "padded": np.maximum(self.integers((5, 2), 10) - 3, -1),
            "tokens": self.integers((3, 11), 41) - 1,
        }

    def gradients(self, exact, batch, dtype=F32):
        pooled = exact.lookup(batch)
        return {n: self.normal(x.shape, dtype, mean=1, scale=0.3) for n, x in pooled.items()}

    def check_step(self, tables, run, state, exact, batch, gradients):
        """The oracle goes on from the rounded tables, so that each step is judged by itself."""
        pooled, norm, state = run(state, batch, gradients)
        self.assert_close(norm, exact.gradient_norm(batch, gradients), dtype=F32)
        for name, expected in exact.lookup(batch).items():
            self.assert_close(pooled[name], expected)
        exact.update(batch, gradients)
        (table,) = state["tables"].values()
        self.assert_close(table, table_oracle.as_stored(exact.arrays))
        for part, expected in (("first_moments", exact.first), ("second_moments", exact.second)):
            for moment in state.get(part, {}).values():
                columns = slice(None) if moment.ndim == 2 else 0
                self.assert_close(moment, table_oracle.as_stored(expected)[:, columns], dtype=F32)
        exact.arrays = {n: oracle.f64(x) for n, x in tables.to_arrays(state).items()}
        self.assertEqual(state["step"], exact.steps)
        return state

    def compiled(self, tables, *arguments, kernels=KERNELS):
        lowered = jax.jit(functools.partial(step, tables)).lower(*arguments)
        self.assertSameElements(support.kernels_in(lowered.as_text()), kernels)
        return lowered.compile()

    # Widths of whole vectors and packs, of half packs, of neither, and of more than a warp's packs.
    @parameterized.parameters(
        (32, F16, F32, "adagrad", {"row_wise": True}),
        (12, BF16, BF16, "adagrad", {"eps": 0.1, "weight_decay": 0.2}),
        (19, F32, F16, "adam", {"b1": 0.5, "eps": 0.01, "weight_decay": 0.1}),
        (264, BF16, BF16, "adam", {"row_wise": True, "b2": 0.9}),
        (37, F32, F32, "adagrad", {"row_wise": True}),
        (67, BF16, F32, "adam", {}),
        (520, F16, F32, "adagrad", {"row_wise": True}),
        (8, F16, F16, "sgd", {"weight_decay": 0.5}),
    )
    def test_steps_with_each_pair_of_dtypes(self, width, dtype, gradient_dtype, optimizer, options):
        tables, state, exact = self.problem(
            width, dtype, optimizer, learning_rate=lambda step: 0.05 / (1 + step), **options
        )
        batches = [self.batch() for _ in range(3)]
        gradients = [self.gradients(exact, batch, gradient_dtype) for batch in batches]
        run = self.compiled(tables, state, batches[0], gradients[0])
        for arguments in zip(batches, gradients, strict=True):
            state = self.check_step(tables, run, state, exact, *arguments)

    def check_batch(self, batch, features=FEATURES, api=jaxlp, kernels=KERNELS):
        """Adam with decay moves any row that it visits, even with no gradient."""
        options = {"learning_rate": 0.1, "weight_decay": 0.5, "row_wise": True}
        tables, state, exact = self.problem(8, F32, "adam", api, features, **options)
        gradients = self.gradients(exact, batch)
        run = self.compiled(
            tables, state, batch, gradients, kernels=kernels if api is jaxlp else []
        )
        self.check_step(tables, run, state, exact, batch, gradients)

    @with_each_api
    def test_empty_and_all_padding_features(self, api):
        none = np.zeros(0, np.int32)
        batch = {
            "plain": np.zeros((0, 3), np.int32),
            "weighted": np.zeros((4, 0), np.int32),
            "ragged": Bags(none, [0, 0]),
            "lists": Bags([1, 2], [1]),
            "padded": np.full((3, 2), -1),
            "tokens": none,
        }
        self.check_batch(batch, api=api)

    @with_each_api
    def test_bad_ids_and_offsets_and_zero_weights(self, api):
        """The tables lie end to end, so an id past one table's end would land in the next."""
        batch = {
            "plain": np.int32([[1700, 1], [2, -2], [3, 2**31 - 1], [4, -(2**31)], [5, 1699]]),
            "weighted": Bags(
                np.int32([[7, 0], [1, 2], [3, 4]]), None, F32.type([[1, 2], [0, 0], [0, 1]])
            ),
            "ragged": Bags(np.arange(10, 22), np.int32([1, 5, 2, 4, 6, 8, 13, 9, 11, -1])),
            "lists": Bags(np.int32([[30, 31], [32, 33]]), np.int32([[0, 3], [0, 1]])),
            "padded": Bags(np.int32([[5, 6], [6, 9]]), None, F32.type([[1, -1], [1, 3]])),
            "tokens": Bags(np.int32([1700, -1, -2, 1699, 4]), None, F32.type([1, 2, 3, 4, 0])),
        }
        self.check_batch(batch, api=api)

    @with_each_api
    def test_one_id_that_is_not_pooled(self, api):
        self.check_batch({"tokens": np.int32(5)}, api=api)

    def test_one_hot_id_over_many_slices(self):
        offsets = np.int32([0, 1, 9000])
        ragged = Bags(np.full(9000, 5), offsets, self.weights(9000))
        self.check_batch({"plain": np.full((5000, 4), 5), "ragged": ragged})

    def test_runs_of_every_length_across_slices(self):
        """There are too many ids for a GPU's sample sort, and their rows have two digits."""
        ranks = (1700 ** self.rng.random((4200, 4))).astype(np.int32)
        self.check_batch({"plain": self.rng.permutation(1700).astype(np.int32)[ranks]})

    def test_more_features_than_one_launch_describes(self):
        features = {f"f{i}": ("large", ("sum", "mean")[i % 2]) for i in range(70)}
        batch = {name: self.integers((i % 3, 2), 1700) for i, name in enumerate(features)}
        cutting_apart = ["gather"] if jax.default_backend() == "cpu" else []
        self.check_batch(batch, features, kernels=KERNELS + cutting_apart)

    def test_many_tables_at_once(self):
        """Each has a small share of the ids, so threads take whole tables. Their runs are long."""
        arrays = {f"t{i}": self.normal((3 + 600 * (i % 2), 8), mean=1) for i in range(10)}
        shapes = {name: array.shape for name, array in arrays.items()}
        tables = jaxlp.TableSet(shapes, optimizer=jaxlp.optim.adagrad(0.1), dtype=F32)
        exact = table_oracle.Tables(arrays, tables.features, "adagrad", 0.1)
        batch = {name: self.integers((200, 9), rows) for name, (rows, _) in shapes.items()}
        arguments = tables.from_arrays(arrays), batch, self.gradients(exact, batch)
        self.check_step(
            tables, self.compiled(tables, *arguments), arguments[0], exact, *arguments[1:]
        )


if __name__ == "__main__":
    absltest.main()
