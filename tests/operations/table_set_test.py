"""A `TableSet` among other tools: optax, Orbax, control flow, meshes and the compiler."""

import functools
import pickle
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from jaxlp import Bags, optim
from jaxlp._core import backends
from tests import hlo, oracle, support, table_oracle
from tests.compiler import AS_FOR_USERS
from tests.operations.meshes import make_mesh
from tests.support import BF16, F32

SHAPES = {"user": (50, 8), "item": (1600, 8), "tag": (5, 4)}
FEATURES = {
    "user": ("user", "sum"),
    "history": ("item", "mean"),
    "target": ("item", "sqrtn"),
    "tags": ("tag", "mean"),
}
TABLES = jaxlp.TableSet(SHAPES, FEATURES, optimizer=optim.adam(0.1, row_wise=True))


def loss_of(pooled):
    return sum(((x.astype(F32) - 2) ** 2).sum() for x in pooled.values())


def train(tables, state, batch, key=None):
    loss, gradients = jax.value_and_grad(loss_of)(tables.lookup(state, batch, F32))
    return tables.update(state, batch, gradients, key), loss


class TableSetTestCase(support.TestCase):
    def batch(self):
        offsets = np.sort(self.integers((4, 3), 11))
        return {
            "user": self.integers((8, 1), 50),
            "history": Bags(
                self.integers((4, 10), 1601) - 1, offsets, 1 + self.rng.random((4, 10), F32)
            ),
            "target": 100 * self.integers((8, 3), 16),
            "tags": Bags(self.integers(12, 6) - 1, np.int32([0, 5, 11])),
        }

    def assert_trees_same(self, actual, expected):
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, strict=True), actual, expected
        )


class TrainingTest(TableSetTestCase):
    SCHEDULE = staticmethod(optax.linear_schedule(0.1, 0.01, 4))

    @parameterized.named_parameters(
        ("sgd", optim.sgd(SCHEDULE), optax.sgd(SCHEDULE)),
        ("adagrad", optim.adagrad(0.1, eps=0), optax.adagrad(0.1, 0, eps=0)),
        (
            "adagrad_with_an_accumulator",
            optim.adagrad(0.1, eps=0, initial_accumulator_value=0.1),
            optax.adagrad(0.1, eps=0),
        ),
        ("adam", optim.adam(0.1, b2=0.9, eps=0.1), optax.adam(0.1, b2=0.9, eps=0.1)),
        (
            "adamw",
            optim.adam(SCHEDULE, b2=0.9, weight_decay=0.3),
            optax.adamw(SCHEDULE, b2=0.9, weight_decay=0.3),
        ),
    )
    def test_equals_optax_when_every_row_is_named(self, ours, theirs):
        tables = jaxlp.TableSet({"t": (6, 5)}, optimizer=ours, dtype=F32)
        table = self.normal((6, 5), mean=-3, scale=0.3)
        batches = np.array([self.rng.permutation(12).reshape(6, 2) % 6 for _ in range(4)])

        def dense_step(carry, ids):
            table, moments = carry
            gradient = jax.grad(lambda table: loss_of({"t": table[ids].sum(1)}) / 16)(table)
            updates, moments = theirs.update(gradient, moments, table)
            return (table + updates, moments), None

        def fused_step(state, ids):
            gradients = jax.grad(lambda x: loss_of(x) / 16)(tables.lookup(state, {"t": ids}))
            return tables.update(state, {"t": ids}, gradients), None

        (expected, _), _ = jax.lax.scan(dense_step, (table, theirs.init(table)), batches)
        state, _ = jax.lax.scan(fused_step, tables.from_arrays({"t": table}), batches)
        self.assert_close(tables.to_arrays(state)["t"], expected)

    def test_float64_takes_the_stand_in(self):
        options = {"learning_rate": 0.125, "weight_decay": 0.5}
        arrays = {name: self.normal(shape, np.float64) for name, shape in SHAPES.items()}
        exact, batch = table_oracle.Tables(arrays, FEATURES, "sgd", **options), self.batch()
        batch["target"][0, 0] = 1600
        gradients = {n: self.normal(x.shape, np.float64) for n, x in exact.lookup(batch).items()}
        with jax.enable_x64():
            tables = jaxlp.TableSet(SHAPES, FEATURES, optimizer=optim.sgd(**options), dtype=float)
            state = self.run_kernels(
                [], tables.update, tables.from_arrays(arrays), batch, gradients
            )
            found = tables.to_arrays(state)
        for name, expected in exact.update(batch, gradients).items():
            self.assert_close(found[name], expected, dtype=np.float64)

    def test_cond_skips_a_step_that_is_not_finite(self):
        def guarded(state, batch):
            loss, gradients = jax.value_and_grad(loss_of)(TABLES.lookup(state, batch, F32))
            update = functools.partial(TABLES.update, batch=batch, gradients=gradients)
            return jax.lax.cond(jnp.isfinite(loss), update, lambda state: state, state)

        state, batch = TABLES.init(jax.random.key(0)), self.batch()
        guarded = jax.jit(guarded)
        self.assert_trees_same(guarded(state, batch | {"user": batch["user"] + 50}), state)
        expected, _ = jax.jit(functools.partial(train, TABLES))(state, batch)
        self.assert_trees_same(guarded(state, batch), expected)

    def test_resumes_from_orbax_bit_for_bit(self):
        import orbax.checkpoint

        def run(state, batches):
            for batch in batches:
                state, _ = step(state, batch, jax.random.key(1))
            return state

        step = jax.jit(functools.partial(train, TABLES), donate_argnums=0)
        batches = [self.batch() for _ in range(4)]
        state = run(TABLES.init(jax.random.key(0)), batches[:2])
        path = f"{self.enterContext(tempfile.TemporaryDirectory())}/state"
        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, state)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(path, TABLES.init(jax.random.key(2)))
        self.assert_trees_same(run(restored, batches[2:]), run(state, batches[2:]))

    def test_init_draws_independent_normal_values(self):
        shapes = {"a": (3000, 16), "b": (3000, 16), "c": (3000, 4)}
        tables = jaxlp.TableSet(shapes, optimizer=optim.sgd(1), dtype=F32)
        states = [tables.init(jax.random.key(seed)) for seed in (0, 1)]
        arrays = [x for state in states for x in tables.to_arrays(state).values()]
        columns = np.concatenate([oracle.f64(x) * np.sqrt(x.shape[1]) for x in arrays], 1)
        error = 1 / np.sqrt(3000)
        np.testing.assert_allclose(columns.mean(0), 0, atol=4.5 * error)
        np.testing.assert_allclose(np.cov(columns.T), np.eye(72), atol=5 * error)
        self.assertAlmostEqual((columns**4).mean(), 3, delta=0.1)
        self.assert_trees_same(tables.from_arrays(tables.to_arrays(states[0])), states[0])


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

        is_old = jax.__version_info__ < (0, 12)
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


class MeshTest(TableSetTestCase):
    @parameterized.parameters(
        ("auto", P("x", "y"), False),
        ("auto", P(None, "y"), True),
        ("explicit", P("x"), False),
        ("explicit", P("y", "x"), True),
        ("mixed", P("x", "y"), True),
    )
    def test_equals_one_device(self, kind, spec, row_wise):
        optimizer = optim.adam(0.1, row_wise=row_wise)
        tables = jaxlp.TableSet(SHAPES, FEATURES, optimizer=optimizer)
        batch, key = self.batch(), jax.random.key(0)
        batch["target"][0, 0] = 1600
        start = tables.init(key)
        exact = table_oracle.Tables(tables.to_arrays(start), FEATURES).lookup(batch)
        gradients = {name: self.normal(x.shape) for name, x in exact.items()}

        def step(state, batch, gradients):
            return tables.lookup(state, batch, F32), tables.update(state, batch, gradients, key)

        expected = tables.update(start, batch, gradients, key)
        arrays = jax.device_get(tables.to_arrays(start))
        with jax.set_mesh(make_mesh(kind)):
            state = tables.init(key, spec)
            self.assert_trees_same(jax.device_get(state), jax.device_get(start))
            self.assert_trees_same(tables.from_arrays(arrays, spec), state)
            self.assert_trees_same(jax.device_get(tables.to_arrays(state)), arrays)
            specs = {name: P() if name == "tags" else P("x") for name in batch}
            arguments = state, *jax.device_put((batch, gradients), (specs, specs))
            compiled = jax.jit(step).lower(*arguments).compile()
            pooled, stepped = compiled(*arguments)

        self.assertEqual({"pool_rows", "step_rows"} - support.kernels_in(compiled.as_text()), set())
        for name in exact:
            self.assert_close(pooled[name], exact[name])
        if row_wise and len(spec) == 2:  # The squares of a row add up in another order.
            for part in ("first_moments", "second_moments"):
                jax.tree.map(self.assert_close, stepped[part], expected[part])
            stepped_tables = jax.device_get(stepped["tables"])
            self.assert_trees_same(stepped_tables, jax.device_get(expected["tables"]))
        else:
            self.assert_trees_same(jax.device_get(stepped), jax.device_get(expected))
        for array in (x for s in (state, stepped) for x in jax.tree.leaves(s)):
            wish = jax.NamedSharding(make_mesh(kind), P(*spec[: array.ndim]))
            self.assertEqual(array.sharding.shard_shape(array.shape), wish.shard_shape(array.shape))
        self.assertLess(max(t.size for t in hlo.transfers(compiled)), 1536 // 4)

    def test_row_wise_moments_of_a_width_that_does_not_divide_the_mesh(self):
        optimizer = optim.adagrad(0.1, row_wise=True, weight_decay=0.1)
        tables = jaxlp.TableSet({"t": (9, 5)}, optimizer=optimizer, dtype=F32)
        state, batch = tables.init(jax.random.key(0)), {"t": self.integers((4, 3), 10) - 1}
        gradient = self.normal((4, 5))

        def split(matrix):  # After `log`, XLA's padding is no longer harmless.
            constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=P(None, "x"))
            return constrain(jnp.log(constrain(jnp.exp(matrix))))

        def two_steps(state, gradient, split):
            for _ in range(2):
                state = state | {"tables": jax.tree.map(split, state["tables"])}
                state = tables.update(state, batch, {"t": split(gradient)})
            return state

        expected = jax.jit(two_steps, static_argnums=2)(state, gradient, lambda x: x)
        with jax.set_mesh(make_mesh("auto")):
            found = jax.jit(two_steps, static_argnums=2)(jax.device_get(state), gradient, split)
        for part in ("tables", "second_moments"):
            jax.tree.map(self.assert_close, found[part], expected[part])

    @parameterized.parameters("auto", "explicit")
    def test_gradient_of_a_lookup(self, kind):
        tables = jaxlp.TableSet({"t": (9, 4)}, optimizer=optim.sgd(1), dtype=F32)
        ids = self.integers((4, 3), 9)
        gradient = jax.grad(lambda x, ids: tables.lookup({"tables": x}, {"t": ids})["t"].sum())
        with jax.set_mesh(make_mesh(kind)):
            state = tables.init(jax.random.key(0), P("x", "y"))
            (found,) = jax.jit(gradient)(state["tables"], jax.device_put(ids, P("x"))).values()
        exact = oracle.embedding_gradient(np.ones((4, 3, 4)), ids, 9)
        self.assert_same(found, table_oracle.as_stored({"t": exact}))

    def test_bags_are_split_like_their_own_ids(self):
        specs = {"user": P("x"), "history": P("y"), "target": P("x"), "tags": P()}
        batch = self.batch() | {"target": self.integers((2, 3), 16)}
        state = TABLES.init(jax.random.key(0))
        expected = TABLES.lookup(state, batch)
        with jax.set_mesh(make_mesh("explicit")):
            pooled = TABLES.lookup(*jax.device_put((state, batch), (P(), specs)))
        for name, spec in specs.items():
            self.assertEqual(jax.typeof(pooled[name]).sharding.spec[0], (*spec, None)[0])
            self.assert_same(pooled[name], expected[name])

    def test_each_device_has_a_share_of_each_table(self):
        arrays = {name: np.full(shape, shape[0], F32) for name, shape in SHAPES.items()}
        sharding = jax.NamedSharding(make_mesh("explicit"), P(("x", "y")))
        state = TABLES.from_arrays(arrays, sharding)
        for shard in state["tables"][max(state["tables"])].addressable_shards:
            self.assertEqual(np.sum(shard.data[:, 0] == BF16.type(1600)), 400)


class ArgumentsTest(TableSetTestCase):
    def test_equal_sets_are_one_static_value(self):
        shapes, features = (dict(reversed(x.items())) for x in (SHAPES, FEATURES))
        other = jaxlp.TableSet(shapes, features, optimizer=optim.adam(0.1, row_wise=True))
        self.assertLen({TABLES, other, pickle.loads(pickle.dumps(TABLES))}, 1)
        self.assertEqual((other.shapes, other.features), (SHAPES, FEATURES))

    def test_a_batch_may_leave_features_out(self):
        state = TABLES.init(jax.random.key(0))
        batch = {"user": np.array([[2**32 + 1], [3]])}
        pooled = TABLES.lookup({"tables": state["tables"]}, batch)
        self.assertEqual(list(pooled), ["user"])
        self.assert_same(pooled["user"], oracle.embedding(TABLES.to_arrays(state)["user"], [50, 3]))
        last = np.int32(2**31 - 1)
        self.assert_trees_same(
            TABLES.update(state | {"step": last}, {}, {}), state | {"step": last}
        )

    def test_a_set_may_have_no_tables(self):
        tables = jaxlp.TableSet({}, optimizer=jaxlp.optim.sgd(0.5))
        self.assertEqual(tables.update(tables.from_arrays({}), {}, {}), {"step": 1, "tables": {}})

    def test_mistakes_are_named(self):
        def make(shapes=SHAPES, features=None, optimizer=TABLES.optimizer, **options):
            return jaxlp.TableSet(shapes, features, optimizer=optimizer, **options)

        def decay(rate):
            optim.sgd(1, weight_decay=rate)

        key = jax.random.key(0)
        state, batch, ones = TABLES.init(key), {"user": [[0]]}, {"user": np.ones((1, 8), F32)}
        renamed = make({"User" if name == "user" else name: SHAPES[name] for name in SHAPES})
        for message, mistake in (
            ("^shapes must", lambda: make([(3, 4)])),
            (r"^shapes\['t'\] must be a pair", lambda: make({"t": 3})),
            (r"^shapes\['t'\] must be a Python int", lambda: make({"t": (1e6, 4)})),
            (r"^shapes\['t'\] must have", lambda: make({"t": (3, 0)})),
            ("^shapes has", lambda: make({"a": (2**30, 1), "b": (2**30, 1)})),
            (r"^features\['f'\] must be a pair", lambda: make(features={"f": "user"})),
            ("^the table of", lambda: make(features={"f": ("users", "sum")})),
            ("^the mode of", lambda: make(features={"f": ("user", "max")})),
            ("^optimizer ", lambda: make(optimizer=optax.sgd(1))),
            ("^dtype ", lambda: make(dtype=int)),
            ("^a Table's size must have", lambda: jaxlp.Table(-1, 4)),
            ("^optimizer ", lambda: jaxlp.Table(3, 4, optimizer=optax.sgd(1))),
            ("^dtype ", lambda: jaxlp.Table(3, 4, dtype=int)),
            ("^init_std ", lambda: jaxlp.Table(3, 4, init_std=-1)),
            ("^frozen ", lambda: jaxlp.Table(3, 4, frozen=1)),
            ("optimizer.*'item'|'item'.*optimizer", lambda: make(optimizer=None)),
            (
                r"^batch\['f'\].*offsets",
                lambda: make(features={"f": ("user", None)}).lookup(
                    state, {"f": Bags([0], [0, 1])}
                ),
            ),
            ("^initial_accumulator_value ", lambda: optim.adagrad(1, initial_accumulator_value=-1)),
            ("^weight_decay must be a scalar", lambda: jax.jit(decay)(jnp.ones(2))),
            ("^gradients must have the keys", lambda: TABLES.gradient_norm(batch, {})),
            ("^rounding ", lambda: make(rounding="up")),
            ("^learning_rate ", lambda: optim.sgd(-1)),
            ("^weight_decay ", lambda: optim.sgd(1, weight_decay=np.nan)),
            ("^eps ", lambda: optim.adagrad(1, eps=-1)),
            ("^row_wise ", lambda: optim.adagrad(1, row_wise=1)),
            ("^b2 ", lambda: optim.adam(1, b2=1)),
            (
                "^learning_rate ",
                lambda: make(optimizer=optim.adam(jnp.atleast_1d, row_wise=True)).update(
                    state, {}, {}
                ),
            ),
            ("^key ", lambda: TABLES.init(0)),
            ("^key ", lambda: TABLES.update(state, batch, ones, key=0)),
            ("^out_sharding ", lambda: TABLES.init(key, P("x"))),
            ("^out_sharding ", lambda: TABLES.init(key, "x")),
            ("^out_sharding ", lambda: TABLES.to_arrays(state, "x")),
            ("^arrays must have the keys", lambda: TABLES.from_arrays(ones)),
            ("^batch must have keys among", lambda: TABLES.lookup(state, {"item": [[0]]})),
            (r"^batch\['user'\]: ids", lambda: TABLES.lookup(state, {"user": [[0.5]]})),
            (
                r"^batch\['user'\]: weights",
                lambda: TABLES.lookup(state, {"user": Bags([0], None, [1, 2])}),
            ),
            ("^gradients must have the keys", lambda: TABLES.update(state, batch, {})),
            (
                r"^gradients\['user'\] must have shape",
                lambda: TABLES.update(state, {"user": [0]}, ones),
            ),
            ("^state.*other tables", lambda: renamed.lookup(state, {})),
            (
                "^state.*another optimizer",
                lambda: make(optimizer=optim.sgd(1)).update(state, {}, {}),
            ),
            ("^state.*must be float32", lambda: make(dtype=F32).to_arrays(state)),
        ):
            self.assertRaisesRegex((TypeError, ValueError), message, mistake)


if __name__ == "__main__":
    absltest.main()
