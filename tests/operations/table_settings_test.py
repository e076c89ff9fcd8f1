"""Tables of one set that differ in their settings, and clipping by the norm of their gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from jaxlp import Bags, Table, optim
from tests import hlo, oracle, support, table_oracle
from tests.compiler import AS_FOR_USERS
from tests.operations.meshes import make_mesh
from tests.support import BF16, F16, F32

ADAM = {"learning_rate": 0.125, "weight_decay": 0.25}
ADAGRAD = {"learning_rate": 0.25, "row_wise": True, "initial_accumulator_value": 0.5}
# Each table's shape, dtype and optimizer. The set's own are bf16 and ADAM.
SETTINGS = {
    "item": ((40, 8), BF16, "adam", ADAM),
    "user": ((30, 8), BF16, "adam", ADAM),
    "slow": ((9, 8), BF16, "adam", {"learning_rate": 2**-5, "b1": 0.5}),
    "tag": ((7, 8), F32, "adagrad", ADAGRAD),
    "word": ((11, 8), BF16, "sgd", {"learning_rate": 0}),
    "bias": ((40, 1), F16, "sgd", {"learning_rate": 0.125}),
}
MODES = dict.fromkeys(SETTINGS, "mean") | {"item": None, "bias": None}
FEATURES = {name: (name, mode) for name, mode in MODES.items()}


def table_set(api=jaxlp, **options):
    shapes = {
        name: Table(*shape, dtype=dtype, optimizer=getattr(optim, kind)(**numbers))
        for name, (shape, dtype, kind, numbers) in SETTINGS.items()
    }
    shapes["item"] = SETTINGS["item"][0]
    shapes["word"] = Table(*SETTINGS["word"][0], optimizer=optim.adam(**ADAM), frozen=True)
    return api.TableSet(shapes, FEATURES, optimizer=optim.adam(**ADAM), **options)


def step(tables, state, batch, gradients):
    norm = tables.gradient_norm(batch, gradients)
    return tables.lookup(state, batch), norm, tables.update(state, batch, gradients)


class SettingsTestCase(support.TestCase):
    def problem(self):
        """Each table's values, ids and gradients."""
        arrays, batch, gradients = {}, {}, {}
        for name, ((rows, width), dtype, *_) in SETTINGS.items():
            arrays[name] = self.normal((rows, width), dtype, mean=3, scale=0.3)
            batch[name] = self.integers((4, 6), rows + 1) - 1
            leading = (4,) if MODES[name] else (4, 6)
            gradients[name] = self.normal((*leading, width), mean=1, scale=0.3)
        return arrays, batch, gradients


class SettingsTest(SettingsTestCase):
    @parameterized.parameters(*support.APIS)
    def test_each_table_follows_its_own(self, api):
        tables = table_set(api, rounding="nearest")
        arrays, batch, gradients = self.problem()
        exact = {
            name: table_oracle.Tables({name: arrays[name]}, FEATURES, kind, **numbers)
            for name, (_, _, kind, numbers) in SETTINGS.items()
        }
        state = tables.from_arrays(arrays)
        run = jax.jit(functools.partial(step, tables)).lower(state, batch, gradients)
        kernels = {"pool_rows", "row_squares", "step_rows"} if api is jaxlp else set()
        self.assertEqual(support.kernels_in(run.as_text()), kernels)
        run = run.compile()
        for _ in range(2):
            pooled, norm, state = run(state, batch, gradients)
            stepped, norms = tables.to_arrays(state), {}
            for name, each in exact.items():
                own, dtype = {name: batch[name]}, SETTINGS[name][1]
                self.assert_close(pooled[name], each.lookup(own)[name], dtype=dtype)
                self.assert_close(stepped[name], each.update(own, gradients)[name], dtype=dtype)
                each.arrays = {name: oracle.f64(stepped[name])}
                norms[name] = each.gradient_norm(own, gradients)
            del norms["word"]
            self.assert_close(norm, np.linalg.norm(list(norms.values())), dtype=F32)

    def test_tables_that_agree_share_a_call(self):
        tables, (arrays, *inputs) = table_set(), self.problem()
        compiled = jax.jit(tables.update).lower(tables.from_arrays(arrays), *inputs).compile()
        # One for the items and the users, and one each for "slow", "tag" and "bias".
        self.assertEqual(compiled.as_text().count('custom_call_target="jaxlp_step_rows"'), 4)

    def test_a_frozen_table_has_no_moments_and_needs_no_gradients(self):
        tables, (arrays, batch, gradients) = table_set(), self.problem()
        state = tables.from_arrays(arrays)
        frozen = table_oracle.group_name(8, {"word": 11})
        self.assertEqual(
            [part for part in state.keys() - {"step"} if frozen in state[part]], ["tables"]
        )
        stepped = tables.update(state, batch, gradients)
        self.assert_same(tables.to_arrays(stepped)["word"], arrays["word"])
        del gradients["word"]
        jax.tree.map(self.assert_same, tables.update(state, batch, gradients), stepped)

    def test_a_frozen_table_stays_beside_one_that_moves_in_its_matrix(self):
        shapes = {"a": Table(2, 1, frozen=True), "b": (2, 1)}
        tables = jaxlp.TableSet(shapes, optimizer=optim.sgd(1, weight_decay=0.5))
        state = tables.from_arrays(dict.fromkeys(shapes, np.ones((2, 1))))
        self.assertLen(state["tables"], 1)
        inputs = (dict.fromkeys(shapes, x) for x in ([[0]], np.ones((1, 1))))
        stepped = tables.to_arrays(tables.update(state, *inputs))
        self.assert_same([stepped["a"], stepped["b"]], [[[1], [1]], [[-0.5], [1]]])

    def test_a_set_of_frozen_tables_needs_no_optimizer(self):
        tables = jaxlp.TableSet({"t": Table(3, 2, frozen=True)})
        state, batch = tables.init(jax.random.key(0)), {"t": [[0]]}
        jax.tree.map(self.assert_same, tables.update(state, batch, {}), state | {"step": 1})
        self.assertEqual(tables.gradient_norm(batch, {}), 0)

    def test_each_table_has_its_own_deviation(self):
        deviations = {"a": 0.02, "b": None, "c": 0, "d": 3}
        shapes = {name: Table(2000, 16, init_std=std) for name, std in deviations.items()}
        tables = jaxlp.TableSet(shapes, optimizer=optim.sgd(1), dtype=F32)
        arrays = tables.to_arrays(tables.init(jax.random.key(0)))
        found = [np.sqrt(np.mean(oracle.f64(arrays[name]) ** 2)) for name in deviations]
        np.testing.assert_allclose(found, [0.02, 0.25, 0, 3], rtol=4 / np.sqrt(2 * 2000 * 16))
        self.assertFalse(np.signbit(arrays["c"]).any())

    def test_each_table_has_its_own_accumulator(self):
        def table(rows, initial):
            return Table(rows, 2, optimizer=optim.adagrad(1, initial_accumulator_value=initial))

        tables = jaxlp.TableSet({"a": table(70, 0.5), "b": table(0, 9), "c": table(3, 2)})
        (moments,) = tables.init(jax.random.key(0))["second_moments"].values()
        found = table_oracle.from_stored(moments, {"a": 70, "c": 3})
        self.assert_same(found["a"], np.full((70, 2), 0.5))
        self.assert_same(found["c"], np.full((3, 2), 2))

    @parameterized.parameters(
        ("auto", P(None, "y")), ("explicit", P(("x", "y"))), ("mixed", P("x", "y"))
    )
    def test_split_tables_equal_one_device(self, kind, spec):
        """The biases are too narrow to split by columns."""
        tables, (_, batch, gradients) = table_set(), self.problem()
        run, key = jax.jit(functools.partial(step, tables)), jax.random.key(0)
        expected = run(tables.init(key), batch, gradients)
        with jax.set_mesh(make_mesh(kind)):
            arguments = tables.init(key, spec), *jax.device_put((batch, gradients), P("x"))
            compiled = run.lower(*arguments).compile()
            found = compiled(*arguments)
        self.assertEqual(found[2].pop("step"), expected[2].pop("step"))
        for pair in zip(*map(jax.tree.leaves, jax.device_get((found, expected))), strict=True):
            self.assert_close(*map(np.ravel, pair))
        for matrix in found[2]["tables"].values():
            own = spec if matrix.shape[1] > 1 else P(spec[0])
            wish = jax.NamedSharding(make_mesh(kind), own)
            self.assertTrue(matrix.sharding.is_equivalent_to(wish, 2), (matrix.sharding, own))
        self.assertLessEqual(max(t.size for t in hlo.transfers(compiled)), gradients["item"].size)


class ClippingTest(support.TestCase):
    @parameterized.parameters(0.5, 1e6)
    def test_equals_optax_when_every_row_is_named(self, limit):
        features = {"first": ("a", "mean"), "second": ("a", None), "other": ("b", "sum")}
        shapes = {"a": (6, 5), "b": (4, 3)}
        ours, theirs = (api.adam(0.1, b2=0.9, eps=0.1) for api in (optim, optax))
        tables = jaxlp.TableSet(shapes, features, optimizer=ours, dtype=F32)
        theirs = optax.chain(optax.clip_by_global_norm(limit), theirs)
        arrays = {name: self.normal(shape, mean=-3, scale=0.3) for name, shape in shapes.items()}
        batches = {
            "first": self.integers((4, 5, 3), 6),
            "second": np.array([self.rng.permutation(12) % 6 for _ in range(4)]),
            "other": np.array([self.rng.permutation(8).reshape(4, 2) % 4 for _ in range(4)]),
        }

        def loss(pooled):
            return sum(((x - 2) ** 2).mean() for x in pooled)

        def dense_step(carry, ids):
            def pooled(a, b):
                return a[ids["first"]].mean(1), a[ids["second"]], b[ids["other"]].sum(1)

            arrays, moments = carry
            gradient = jax.grad(lambda arrays: loss(pooled(**arrays)))(arrays)
            updates, moments = theirs.update(gradient, moments)
            return (optax.apply_updates(arrays, updates), moments), optax.tree.norm(gradient)

        def fused_step(state, batch):
            gradients = jax.grad(lambda x: loss(x.values()))(tables.lookup(state, batch))
            norm = tables.gradient_norm(batch, gradients)
            clipped = jax.tree.map(lambda x: x * jnp.minimum(1, limit / norm), gradients)
            return tables.update(state, batch, clipped), norm

        (expected, _), norms = jax.lax.scan(dense_step, (arrays, theirs.init(arrays)), batches)
        state, found = jax.lax.scan(fused_step, tables.from_arrays(arrays), batches)
        self.assertGreater(norms.min(), 0.5)
        self.assert_close(found, norms)
        jax.tree.map(self.assert_close, tables.to_arrays(state), expected)

    @parameterized.product(api=support.APIS, bad=[np.nan, np.inf])
    def test_only_a_gradient_that_reaches_a_row_counts(self, api, bad):
        tables = api.TableSet({"t": (3, 2)}, {"t": ("t", None)}, optimizer=optim.sgd(1))
        gradients = {"t": F32.type([[3, 4], [bad, 0], [bad, bad]])}
        self.assert_same(tables.gradient_norm({"t": [0, -1, 3]}, gradients), 5)
        self.assert_same(tables.gradient_norm({"t": [0, 1, -1]}, gradients), bad)

    def test_a_norm_of_zero_has_a_finite_derivative(self):
        tables = jaxlp.TableSet({"t": (3, 2)}, optimizer=optim.sgd(1))
        norm = functools.partial(tables.gradient_norm, {"t": [[0]]})
        self.assert_same(jax.grad(norm)({"t": jnp.zeros((1, 2))})["t"], [[0, 0]])

    def test_no_array_has_a_row_for_each_id_or_each_row(self):
        tables = jaxlp.TableSet({"t": (10**7, 128)}, optimizer=optim.sgd(1))
        ids = np.zeros((2**10, 2**8), np.int32)
        inputs = {"t": Bags(ids, None, F32.type(ids))}, {"t": np.zeros((len(ids), 128), F32)}
        compiled = jax.jit(tables.gradient_norm).lower(*inputs).compile(AS_FOR_USERS)
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, ids.size * 64)

    @parameterized.product(kind=["auto", "explicit"], width=[8, 3])
    def test_a_row_adds_up_its_uses_on_all_devices(self, kind, width):
        tables = jaxlp.TableSet({"t": (5, width)}, optimizer=optim.sgd(1))
        inputs = {"t": self.integers((8, 3), 6) - 1}, {"t": self.normal((8, width))}
        exact = table_oracle.Tables({"t": np.zeros((5, width))}, tables.features)
        with jax.set_mesh(make_mesh(kind)):
            split = jax.device_put(inputs, P(("x", "y")))
            compiled = jax.jit(tables.gradient_norm).lower(*split).compile()
            self.assert_close(compiled(*split), exact.gradient_norm(*inputs))
        self.assertIn("row_squares", support.kernels_in(compiled.as_text()))


if __name__ == "__main__":
    absltest.main()
