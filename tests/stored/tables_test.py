"""States of a `TableSet` that an earlier release stored must go on meaning the same.

Each folder's make.py shows how they were made. A failure here is never mended by making them again.
"""

import functools
import os

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import oracle, support, table_oracle
from tests.stored.exported_test import load
from tests.stored.tables1 import make
from tests.stored.tables1.make import BATCH, GRADIENTS
from tests.stored.tables2 import make as make2
from tests.support import F16, F32


def load_state(name, folder=make.FOLDER):
    state = {}
    with np.load(folder / f"{name}.npz") as stored:
        for path, array in stored.items():
            part, _, group = path.partition(".")
            state[part] = state.get(part, {}) | {group: array} if group else array
    return state


def step(tables, state, batch, gradients):
    return tables.lookup(state, batch), tables.update(state, batch, gradients)


class Tables1Test(support.TestCase):
    def check_resumes(self, optimizer, run):
        tables, state = make.table_set(optimizer), load_state(optimizer)
        exact = table_oracle.Tables(
            make.ARRAYS, make.FEATURES, optimizer, **make.OPTIMIZERS[optimizer]
        )
        arrays = tables.to_arrays(state)
        for name, expected in exact.update(BATCH, GRADIENTS).items():
            self.assert_close(arrays[name], expected, dtype=F16)

        exact.arrays = jax.tree.map(oracle.f64, arrays)
        gradients = jax.tree.map(lambda x: x[::-1] / 2, GRADIENTS)
        pooled, state = run(state, BATCH, gradients)
        for name, expected in exact.lookup(BATCH).items():
            self.assert_close(pooled[name], expected)
        for name, expected in exact.update(BATCH, gradients).items():
            self.assert_close(tables.to_arrays(state)[name], expected)

    @parameterized.parameters(*make.OPTIMIZERS)
    def test_training_resumes(self, optimizer):
        stored = make.table_set(optimizer)
        options = {"optimizer": stored.optimizer, "dtype": stored.dtype, "rounding": "nearest"}
        tables = jaxlp.TableSet(stored.shapes, stored.features, **options)
        self.check_resumes(optimizer, jax.jit(functools.partial(step, tables)))

    def test_exported_step(self):
        function = load("step", make.FOLDER)
        self.assertEqual(support.kernels_in(function.mlir_module()), {"pool_rows", "step_rows"})
        self.check_resumes("adam", function.call)

    @absltest.skipIf(os.environ.get("JAXLP_TEST_EMULATOR"), "only the CPU has jaxlp_set_rows")
    def test_exported_set_rows(self):
        function = load("overwrite", make.FOLDER)
        self.assertIn("set_rows", support.kernels_in(function.mlir_module()))
        with jax.default_device(jax.devices("cpu")[0]):
            table = function.call(np.ones((3, 2), F32), np.int32([2, 2]), np.eye(2, dtype=F32))
        self.assert_same(table, [[1, 1], [1, 1], [0, 1]])


class Tables2Test(support.TestCase):
    @parameterized.parameters(False, True)
    def test_training_resumes(self, exported):
        tables, state = make2.table_set(), load_state("state", make2.FOLDER)
        run = load("step", make2.FOLDER).call if exported else jax.jit(make2.step)
        gradients = jax.tree.map(lambda x: x[::-1] / 2, make2.GRADIENTS)
        norm, stepped = run(state, make2.BATCH, gradients)
        before, after = map(tables.to_arrays, (state, stepped))
        squares = 0
        for name, (_, dtype, kind, numbers) in make2.SETTINGS.items():
            exact = table_oracle.Tables({name: make2.ARRAYS[name]}, make2.FEATURES, kind, **numbers)
            batch = {name: make2.BATCH[name]}
            self.assert_close(before[name], exact.update(batch, make2.GRADIENTS)[name], dtype=dtype)
            exact.arrays = {name: oracle.f64(before[name])}
            self.assert_close(after[name], exact.update(batch, gradients)[name], dtype=dtype)
            squares += 0 if name == "word" else exact.gradient_norm(batch, gradients) ** 2
        self.assert_close(norm, np.sqrt(squares))


if __name__ == "__main__":
    absltest.main()
