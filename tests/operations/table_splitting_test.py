"""Tables that are split over devices stay split, and give what one device gives."""

from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import AxisType

import jaxlp
from jaxlp import optim
from jaxlp._core.sharding.signature import Shard
from tests import support, table_oracle
from tests.compiler import AS_FOR_USERS
from tests.operations.meshes import make_mesh
from tests.rows.not_finite import BATCH, ROWS, NotFiniteTestCase
from tests.support import BF16, F16, F32

XY = ("x", "y")
# Four devices divide the rows of "even", only the columns of "odd", and nothing of "prime".
SHAPES = {"even": (1600, 8), "odd": (51, 8), "none": (0, 8), "prime": (7, 3)}
TABLES = jaxlp.TableSet(SHAPES, optimizer=optim.adam(0.1, row_wise=True))
NARROW, WIDE = jax.eval_shape(TABLES.init, jax.random.key(0))["tables"]


def called(function, traced):
    return jax.jit(function) if traced else function


def split(state, kind, spec):
    mesh = make_mesh(kind)
    shardings = jax.tree.map(lambda x: jax.NamedSharding(mesh, P(*spec[: x.ndim])), state)
    return jax.device_put(state, shardings)


class ConversionTest(support.TestCase):
    def arrays(self, shapes=SHAPES):
        return {name: self.normal(shape, BF16) for name, shape in shapes.items()}

    def assert_split(self, array, mesh, spec):
        wish = jax.NamedSharding(mesh, P(*spec.partitions[: array.ndim]))
        self.assertTrue(array.sharding.is_equivalent_to(wish, array.ndim), (array.sharding, spec))

    def assert_holds(self, state, arrays):
        wide = {name: array for name, array in arrays.items() if name != "prime"}
        self.assert_same(state["tables"][WIDE], table_oracle.as_stored(wide))
        self.assert_same(state["tables"][NARROW], table_oracle.as_stored({"": arrays["prime"]}))
        for rest in jax.tree.leaves(state | {"tables": None}):
            self.assert_same(rest, np.zeros(rest.shape))

    @parameterized.product(
        [
            {"kind": "explicit", "spec": P(XY), "odd": P(None, XY)},
            {"kind": "explicit", "spec": P("x", "y"), "odd": P(None, ("y", "x"))},
            {"kind": "auto", "spec": P(XY), "odd": P(None, XY)},
            {"kind": "auto", "spec": P("y"), "odd": P(None, "y")},
            {"kind": "auto", "spec": P(None, "x"), "odd": P(None, "x")},
            {"kind": "mixed", "spec": P("y"), "odd": P(None, "y")},
            {"kind": "mixed", "spec": P("x"), "odd": P(None, "x")},
        ],
        traced=[False, True],
    )
    def test_results_follow_the_arguments(self, kind, spec, odd, traced):
        """No mesh is set. Only the largest table is on one at first."""
        mesh, arrays = make_mesh(kind), self.arrays()
        largest = jax.device_put(arrays["even"], jax.NamedSharding(mesh, spec))
        state = called(TABLES.from_arrays, traced)(arrays | {"even": largest})
        self.assert_holds(state, arrays)
        for part in ("tables", "first_moments", "second_moments"):
            self.assert_split(state[part][WIDE], mesh, spec)
            self.assert_split(state[part][NARROW], mesh, P())

        by_rows = jax.NamedSharding(mesh, P(spec[0]))
        state["tables"][NARROW] = jax.device_put(state["tables"][NARROW], by_rows)
        found = called(TABLES.to_arrays, traced)(state)
        jax.tree.map(self.assert_same, found, arrays)
        for name, expected in {"even": spec, "odd": odd, "prime": P()}.items():
            self.assert_split(found[name], mesh, expected)
        again = called(TABLES.from_arrays, traced)(found)
        self.assert_holds(again, arrays)
        self.assert_split(again["tables"][WIDE], mesh, spec)

    @parameterized.product(kind=["auto", "explicit"], traced=[False, True])
    def test_out_sharding_overrides_them(self, kind, traced):
        mesh, arrays = make_mesh(kind), self.arrays()
        with jax.set_mesh(mesh):
            state = called(lambda x: TABLES.from_arrays(x, P("y")), traced)(arrays)
            found = called(lambda x: TABLES.to_arrays(x, P(XY)), traced)(state)
        self.assert_holds(state, arrays)
        for array in jax.tree.leaves(state):
            self.assert_split(array, mesh, P("y"))
        jax.tree.map(self.assert_same, found, arrays)
        for name, expected in {"even": P(XY), "odd": P(None, XY), "prime": P()}.items():
            self.assert_split(found[name], mesh, expected)

    @parameterized.product(api=support.APIS, kind=[AxisType.Auto, AxisType.Explicit])
    def test_three_devices_cut_through_the_stripes(self, api, kind):
        mesh = jax.make_mesh((3,), ("x",), (kind,), devices=jax.devices("cpu")[:3])
        tables = api.TableSet({"a": (5, 2), "b": (300, 2)}, optimizer=optim.sgd(1))
        arrays = self.arrays(tables.shapes)
        state = tables.from_arrays(arrays, jax.NamedSharding(mesh, P("x")))
        self.assert_same(*state["tables"].values(), table_oracle.as_stored(arrays))
        found = tables.to_arrays(state)
        jax.tree.map(self.assert_same, found, arrays)
        self.assert_split(found["b"], mesh, P("x"))

    @parameterized.product(
        [
            {"rows": 10**6, "spec": P(XY), "table_spec": P(XY)},
            {"rows": 10**6 + 1, "spec": P(XY), "table_spec": P(None, XY)},
            {"rows": 10**6, "spec": P(None, XY), "table_spec": P(None, XY)},
        ],
        kind=["auto", "explicit"],
    )
    def test_no_device_holds_more_than_its_share(self, rows, spec, table_spec, kind):
        tables = jaxlp.TableSet({"t": (rows, 128)}, optimizer=optim.sgd(1))
        share = rows * 128 * BF16.itemsize / 4
        (group,) = jax.eval_shape(tables.init, jax.random.key(0))["tables"].items()
        with jax.set_mesh(make_mesh(kind)):
            state = {"tables": {group[0]: group[1].update(sharding=spec)}}
            arrays = {"t": jax.ShapeDtypeStruct((rows, 128), BF16, sharding=table_spec)}
            programs = [
                jax.jit(tables.to_arrays).lower(state).compile(AS_FOR_USERS),
                jax.jit(tables.from_arrays).lower(arrays).compile(AS_FOR_USERS),
            ]
        for program in programs:
            self.assertEqual(support.kernels_in(program.as_text()), {"gather", "set_rows"})
            self.assertLess(program.memory_analysis().output_size_in_bytes, 1.01 * share)
            self.assertLess(program.memory_analysis().temp_size_in_bytes, share / 2)

    @parameterized.parameters("auto", "explicit")
    def test_vmap_of_a_gradient_through_both(self, kind):
        tables = jaxlp.TableSet({"t": (12, 2)}, optimizer=optim.adagrad(1), dtype=F32)
        stack = self.normal((3, 12, 2))

        def half_the_squares(table):
            return (tables.to_arrays(tables.from_arrays({"t": table}))["t"] ** 2).sum() / 2

        with jax.set_mesh(make_mesh(kind)):
            parts = jax.device_put(stack, P(None, XY))
            self.assert_same(jax.jit(jax.vmap(jax.grad(half_the_squares)))(parts), stack)

    @parameterized.parameters("auto", "explicit")
    def test_a_tangent_is_split_too(self, kind):
        tables = jaxlp.TableSet({"t": (12, 2)}, optimizer=optim.sgd(1), dtype=F32)
        mesh, arrays = make_mesh(kind), {"t": self.normal((12, 2))}
        state = {"tables": tables.from_arrays(arrays, jax.NamedSharding(mesh, P(XY)))["tables"]}
        with jax.set_mesh(mesh):
            _, tangent = jax.jit(lambda x: jax.jvp(tables.to_arrays, (x,), (x,)))(state)
        self.assert_same(tangent["t"], arrays["t"])
        self.assert_split(tangent["t"], mesh, P(XY))

    @parameterized.parameters(({"x", "y"}, P("x")), ({"x"}, P(XY)))
    def test_inside_shard_map(self, manual, spec):
        tables = jaxlp.TableSet({"t": (6, 2)}, optimizer=optim.adagrad(1), dtype=F32)
        table = self.normal((12, 2))

        @jax.shard_map(in_specs=P("x"), out_specs=P("x"), axis_names=manual)
        def there_and_back(table):
            return tables.to_arrays(tables.from_arrays({"t": table}))["t"]

        with jax.set_mesh(make_mesh("explicit")):
            self.assert_same(jax.jit(there_and_back)(jax.device_put(table, spec)), table)


class StepTest(NotFiniteTestCase):
    def split_update(self, tables, state, gradient, kind, spec):
        state = split(state, kind, spec)
        update = jax.jit(tables.update, out_shardings=jax.tree.map(lambda x: x.sharding, state))
        compiled = update.lower(state, BATCH, {"t": gradient}).compile()
        self.assertIn("step_rows", support.kernels_in(compiled.as_text()))
        return compiled, state

    @parameterized.parameters(
        ("explicit", P(None, XY), "adam", True),
        ("auto", P("x", "y"), "adagrad", True),
        ("explicit", P("x", "y"), "adam", False),
    )
    def test_what_is_not_finite_on_one_device_stays_on_all(self, kind, spec, optimizer, row_wise):
        table = self.normal((ROWS, 8), F16, mean=2000, scale=100)
        table[[7, 8], [0, -1]] = -np.finfo(F16).max  # The steps push these over the edge.
        gradients = self.bad_gradients(8, F32)
        gradients[2, 9] = 0
        options = {"learning_rate": 128, "weight_decay": 1e-6, "row_wise": row_wise}
        tables, state, exact = self.problem(table, optimizer, **options)
        update, state = self.split_update(tables, state, gradients[0], kind, spec)
        self.check_steps(tables, update, state, exact, gradients)

    def test_stand_ins_on_split_columns(self):
        gradients = self.bad_gradients(8, F32)
        gradients[0, 9] = 0  # A moment of 0 has to keep its sign.
        options = {"learning_rate": 0.125, "weight_decay": 0.5, "row_wise": True}
        tables, state, exact = self.problem(self.normal((ROWS, 8), mean=4), "adagrad", **options)
        state = split(state, "explicit", P(None, XY))
        with mock.patch.object(Shard, "has_kernel", return_value=False):
            update = jax.jit(tables.update).lower(state, BATCH, {"t": gradients[0]}).compile()
        self.assertEmpty(support.kernels_in(update.as_text()))
        self.check_steps(tables, update, state, exact, gradients)

    def test_an_empty_batch_on_split_columns(self):
        table, gradient = self.normal((ROWS, 8), mean=4), np.zeros((0, 8), F32)
        tables, state, _ = self.problem(table, "adagrad", learning_rate=0.125, row_wise=True)
        state = split(state, "explicit", P(None, XY))
        unmoved = tables.update(state, {"t": BATCH["t"][:0]}, {"t": gradient})
        self.assert_same(tables.to_arrays(unmoved)["t"], table)

    @parameterized.parameters(("explicit", P(XY)), ("auto", P("x", "y")))
    def test_rounding_without_a_key_is_that_of_one_device(self, kind, spec):
        table, gradient = self.normal((ROWS, 8), BF16), self.normal((ROWS + 1, 8))
        tables, state, _ = self.problem(table, "sgd", rounding="stochastic", learning_rate=0.01)
        update, parts = self.split_update(tables, state, gradient, kind, spec)
        expected = tables.update(state, BATCH, {"t": gradient})
        jax.tree.map(self.assert_same, update(parts, BATCH, {"t": gradient}), expected)

    @parameterized.parameters("auto", "explicit")
    def test_row_wise_step_on_split_columns_is_in_place(self, kind):
        tables = jaxlp.TableSet({"t": (10**7, 64)}, optimizer=optim.adam(0.1, row_wise=True))
        state = jax.eval_shape(tables.init, jax.random.key(0))
        with jax.set_mesh(make_mesh(kind)):
            state = jax.tree.map(lambda x: x.update(sharding=P(*(None, XY)[: x.ndim])), state)
            update = jax.jit(tables.update, donate_argnums=0)
            compiled = update.lower(state, BATCH, {"t": np.ones((ROWS + 1, 64), F32)}).compile(
                AS_FOR_USERS
            )
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 2**21)
        self.assertNotRegex(compiled.as_text(), r"\[10000896\S* copy\(")


if __name__ == "__main__":
    absltest.main()
