"""A `TableSet` among other tools: optax, Orbax, control flow and meshes."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from jaxlp import optim
from tests import hlo, oracle, support, table_oracle
from tests.operations.meshes import make_mesh
from tests.operations.table_problem import (
    FEATURES,
    SHAPES,
    TABLES,
    TableSetTestCase,
    loss_of,
    train,
)
from tests.support import BF16, F32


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


if __name__ == "__main__":
    absltest.main()
