"""What the programs of a `TableSet` cost: calls, scratch and fusions."""

import functools
import re

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp import Bags, optim
from jaxlp._core import backends
from tests import support, table_oracle
from tests.compiler import AS_FOR_USERS
from tests.operations.table_problem import loss_of, train
from tests.support import BF16, F32


class CostTest(support.TestCase):
    @parameterized.parameters(False, True)
    def test_two_calls_a_width_in_place(self, guarded):
        shapes = {f"t{i}": (10**6 + i, 64 if i % 2 else 128) for i in range(26)}
        tables = jaxlp.TableSet(shapes, optimizer=optim.adam(0.1))
        state = jax.eval_shape(tables.init, jax.random.key(0))
        ragged = Bags(np.zeros(2**14, np.int32), np.zeros(2**8 + 1, np.int32))
        batch = dict.fromkeys(shapes, np.zeros((2**8, 2**6), np.int32)) | {"t0": ragged}

        def step(state, batch):
            pooled = tables.lookup(state, batch)
            update = functools.partial(tables.update, batch=batch, gradients=pooled)
            if guarded:
                return jax.lax.cond(pooled["t0"][0, 0] < 9, update, lambda state: state, state)
            return update(state)

        compiled = jax.jit(step, donate_argnums=0).lower(state, batch).compile(AS_FOR_USERS)
        calls = re.findall(r'custom_call_target="jaxlp_(\w+?)(?:_on_cpu)?"', compiled.as_text())
        self.assertCountEqual(calls, 2 * ["pool_rows", "step_rows"])
        # A row of either width for each id would take over 128 bytes.
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 26 * 2**14 * 64)

    @absltest.skipIf(jax.default_backend() != "cpu", "the option is the CPU compiler's")
    def test_second_lookup_of_the_old_state_copies_no_table(self):
        tables = jaxlp.TableSet({"t": (10**6, 64)}, optimizer=optim.adam(0.1))
        state = jax.eval_shape(tables.init, jax.random.key(0))
        batch = {"t": np.zeros((256, 8), np.int32)}

        def step(state, batch, other):
            return train(tables, state, batch), tables.lookup(state, other)

        is_old = jax.__version_info__ < (0, 12, 2)
        options = {"xla_cpu_copy_insertion_use_region_analysis": True} if is_old else None
        jitted = jax.jit(step, donate_argnums=0, compiler_options=options)
        compiled = jitted.lower(state, batch, batch).compile(AS_FOR_USERS)
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2**20)

    def test_init_needs_no_scratch_of_a_tables_size(self):
        tables = jaxlp.TableSet({"t": (10**7, 64)}, optimizer=optim.adam(0.1))
        compiled = jax.jit(tables.init).lower(jax.random.key(0)).compile(AS_FOR_USERS)
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 10**7 * 16)

    def test_features_share_one_dense_gradient(self):
        features = {f"f{i}": ("t", "sum") for i in range(16)}
        tables = jaxlp.TableSet({"t": (50000, 128)}, features, optimizer=optim.sgd(1), dtype=F32)
        state = jax.eval_shape(tables.init, jax.random.key(0))
        gradient = jax.grad(lambda x, batch: loss_of(tables.lookup({"tables": x}, batch)))
        batch = dict.fromkeys(features, np.zeros((32, 2), np.int32))
        compiled = jax.jit(gradient).lower(state["tables"], batch).compile(AS_FOR_USERS)
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2**22)


class ManyTablesTest(support.TestCase):
    """XLA compiles each fusion by itself, so there must not be one for each table."""

    SHAPES = {f"t{i}": (i, 2) for i in range(70)} | {"long": (70_000, 2)}
    TABLES = jaxlp.TableSet(SHAPES, optimizer=optim.sgd(0.5), rounding="nearest")

    def run_without_fusions(self, function, *arguments):
        compiled = jax.jit(function).lower(*arguments).compile(AS_FOR_USERS)
        if jax.default_backend() == "cpu" and "jaxlp_set_rows" in backends.cpu.handlers:
            self.assertLess(compiled.as_text().count(" fusion("), 10)
        return compiled(*arguments)

    def test_from_arrays_and_to_arrays(self):
        arrays = {name: self.normal(shape) for name, shape in self.SHAPES.items()}
        arrays["t2"][:] = [[-0.0, np.inf], [np.nan, 1]]
        state = self.run_without_fusions(self.TABLES.from_arrays, arrays)
        rounded = {name: array.astype(BF16) for name, array in arrays.items()}
        self.assert_same(*state["tables"].values(), table_oracle.as_stored(rounded))
        for name, array in self.run_without_fusions(self.TABLES.to_arrays, state).items():
            self.assert_same(array, rounded[name])
            self.assert_same(np.signbit(array), np.signbit(rounded[name]))

    def test_gradients_call_no_kernel_for_each_table(self):
        def loss(arrays):
            copies = self.TABLES.to_arrays(self.TABLES.from_arrays(arrays))
            return copies["t3"].sum() + 2 * copies["t9"].sum()

        arrays = {name: np.zeros(shape, BF16) for name, shape in self.SHAPES.items()}
        for name, found in self.run_kernels([], jax.grad(loss), arrays).items():
            self.assert_same(found, np.full(found.shape, {"t3": 1, "t9": 2}.get(name, 0)))

    def test_step(self):
        arrays = {name: self.normal(shape, BF16, mean=1) for name, shape in self.SHAPES.items()}
        batch = {name: self.integers((3, 2), len(x) + 1) - 1 for name, x in arrays.items()}
        exact = table_oracle.Tables(arrays, self.TABLES.features, "sgd", learning_rate=0.5)

        def step(state, batch):
            pooled = self.TABLES.lookup(state, batch, F32)
            return pooled, self.TABLES.update(state, batch, pooled)

        pooled, state = self.run_without_fusions(step, self.TABLES.from_arrays(arrays), batch)
        for name, expected in exact.lookup(batch).items():
            self.assert_close(pooled[name], expected)
        stepped = table_oracle.as_stored(exact.update(batch, jax.device_get(pooled)))
        self.assert_close(*state["tables"].values(), stepped)


if __name__ == "__main__":
    absltest.main()
