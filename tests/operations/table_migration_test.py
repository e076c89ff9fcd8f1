"""A state carries over to a set of other tables."""

import functools

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import P

import jaxlp
from jaxlp import Table, optim
from tests import support, table_oracle
from tests.compiler import AS_FOR_USERS
from tests.operations.meshes import make_mesh
from tests.support import BF16, F32

XY = ("x", "y")
ADAM = optim.adam(0.1, row_wise=True)
OLD_ROWS = {"dropped": 5, "frozen": 9, "grown": 1500, "kept": 70, "other": 20, "wider": 3}
OLD = jaxlp.TableSet({name: (rows, 8) for name, rows in OLD_ROWS.items()}, optimizer=ADAM)
NEW_SHAPES = {
    "added": (30, 8),
    "grown": (1700, 8),
    "kept": Table(70, 8, optimizer=optim.adam(0.5, b1=0.5, row_wise=True)),
    "frozen": Table(9, 8, frozen=True),
    "narrow": (6, 1),
    "other": Table(20, 8, optimizer=optim.adagrad(1, initial_accumulator_value=0.5)),
    "wider": Table(3, 8, dtype=F32),
}
# The tables of each matrix.
NEW_GROUPS = ["added", "grown", "kept"], ["frozen"], ["narrow"], ["other"], ["wider"]


def by_table(tables, state, groups):
    """Each part of a state, as an array for each table that has it."""
    parts = {part: {} for part in state if part != "step"}
    for names in groups:
        rows = {name: tables.shapes[name][0] for name in names}
        group = table_oracle.group_name(tables.shapes[names[0]][1], rows)
        for part, found in parts.items():
            if group in state[part]:
                found |= table_oracle.from_stored(state[part][group], rows)
    return parts


class MigrationTest(support.TestCase):
    def old_state(self):
        types = jax.eval_shape(OLD.init, jax.random.key(0))
        return jax.tree.map(lambda x: self.normal(x.shape, x.dtype, mean=9), types)

    @parameterized.parameters(*support.APIS)
    def test_what_carries_over(self, api):
        new, state, key = (
            api.TableSet(NEW_SHAPES, optimizer=ADAM),
            self.old_state(),
            jax.random.key(1),
        )
        migrated = new.migrate(OLD, state, key)
        self.assertEqual(migrated["step"], state["step"])
        self.assertEqual(
            jax.tree.map(jax.typeof, migrated), jax.tree.map(jax.typeof, new.init(key))
        )

        old = by_table(OLD, state, [list(OLD_ROWS)])
        expected = by_table(new, new.init(key), NEW_GROUPS)
        for part, arrays in expected.items():
            with_moments = ["grown", "kept", "wider"]
            for name in with_moments + (["frozen", "other"] if part == "tables" else []):
                arrays[name][: OLD_ROWS[name]] = old[part][name]
        jax.tree.map(self.assert_same, by_table(new, migrated, NEW_GROUPS), expected)

    def test_adding_a_table_changes_no_step_of_the_others(self):
        def train(tables, state):
            for ids, gradient in zip(batches, gradients, strict=True):
                state = tables.update(state, {"t": ids}, {"t": gradient})
            return state

        options = {"optimizer": optim.adam(0.1), "dtype": F32}
        old = jaxlp.TableSet({"t": (9, 4)}, **options)
        new = jaxlp.TableSet({"a": Table(5, 4, init_std=0), "t": (9, 4)}, **options)
        batches, gradients = self.integers((3, 6, 2), 9), self.normal((3, 6, 4))
        state = train(old, old.init(jax.random.key(0)))
        found = new.to_arrays(train(new, new.migrate(old, state)))
        self.assert_same(found["t"], old.to_arrays(train(old, state))["t"])
        self.assert_same(found["a"], np.zeros((5, 4)))

    @parameterized.parameters(
        ("explicit", P(XY), False),
        ("explicit", P("x", "y"), True),
        ("auto", P(None, "y"), False),
        ("auto", P(XY), True),
        ("mixed", P("x", "y"), True),
    )
    def test_the_sharding_carries_over(self, kind, spec, traced):
        new, state = jaxlp.TableSet(NEW_SHAPES, optimizer=ADAM), self.old_state()
        migrate = functools.partial(new.migrate, OLD, key=jax.random.key(1))
        mesh = make_mesh(kind)

        def sharding(array):
            axes = spec[:1] if array.shape[1:] == (1,) else spec
            return jax.NamedSharding(mesh, P(*axes[: array.ndim]))

        split = jax.device_put(state, jax.tree.map(sharding, state))
        found = (jax.jit(migrate) if traced else migrate)(split)
        jax.tree.map(self.assert_same, found, migrate(state))
        for array in jax.tree.leaves(found):
            shape = array.shape
            # Rows take over the mesh axes that a width of 1 cannot.
            self.assertLessEqual(
                np.prod(array.sharding.shard_shape(shape)),
                np.prod(sharding(array).shard_shape(shape)),
            )
            if shape[1:] == (8,):
                self.assertTrue(array.sharding.is_equivalent_to(sharding(array), 2), array.sharding)

    def test_a_new_width_follows_a_table_that_is_split(self):
        old = jaxlp.TableSet({"item": (100, 16), "bias": (6000, 1)}, optimizer=ADAM)
        new = jaxlp.TableSet(old.shapes | {"new": (50, 32)}, optimizer=ADAM)
        with jax.set_mesh(make_mesh("explicit")):
            state = old.init(jax.random.key(0), P(None, "x"))
            found = new.to_arrays(new.migrate(old, state, jax.random.key(1)))
        self.assertEqual(found["new"].sharding.spec, P(None, "x"))

    def test_rows_stay_split_over_an_explicit_and_an_auto_axis(self):
        mesh = make_mesh("mixed")
        new = jaxlp.TableSet(OLD.shapes | {"added": (3000, 8)}, optimizer=ADAM)
        with jax.set_mesh(mesh):
            state = OLD.init(jax.random.key(0), P((*mesh.explicit_axes, *mesh.auto_axes)))
            migrate = functools.partial(new.migrate, OLD, key=jax.random.key(1))
            kept = state, migrate(state), jax.jit(migrate)(state)["tables"]
        for array in jax.tree.leaves(kept):
            if array.ndim:
                self.assertEqual(array.sharding.shard_shape(array.shape)[0], len(array) // 4)

    @parameterized.product(kind=["auto", "explicit"], spec=[P(), P(XY), P(None, XY)])
    def test_a_device_holds_at_most_three_times_its_share(self, kind, spec):
        old = jaxlp.TableSet({"b": (10**6, 64), "c": (10**5, 64)}, optimizer=optim.adam(0.1))
        new = jaxlp.TableSet(old.shapes | {"a": (999, 64)}, optimizer=optim.adam(0.1))
        key = jax.random.key(0)
        types = jax.eval_shape(old.init, key)
        with jax.set_mesh(make_mesh(kind)):
            state = jax.tree.map(lambda x: x.update(sharding=spec if x.ndim else P()), types)
            compiled = (
                jax.jit(functools.partial(new.migrate, old)).lower(state, key).compile(AS_FOR_USERS)
            )
        share = 1.11e6 * 64 * (BF16.itemsize + 2 * F32.itemsize) / (4 if spec else 1)
        memory = compiled.memory_analysis()
        self.assertLess(memory.argument_size_in_bytes, share)
        self.assertLess(memory.output_size_in_bytes, share)
        self.assertLess(memory.temp_size_in_bytes, share)

    def test_from_and_to_a_set_of_no_tables(self):
        empty, key = jaxlp.TableSet({}), jax.random.key(0)
        state = self.old_state()
        none = empty.migrate(OLD, state)
        self.assertEqual(none, {"step": state["step"], "tables": {}})
        expected = OLD.init(key) | {"step": state["step"]}
        jax.tree.map(self.assert_same, OLD.migrate(empty, none, key), expected)

    def test_mistakes_are_named(self):
        def migrate(shapes, old=OLD, state=None):
            return jaxlp.TableSet(shapes, optimizer=ADAM).migrate(old, state or self.old_state())

        for message, mistake in (
            ("^the table 'kept' must keep", lambda: migrate({"kept": (69, 8)})),
            ("^the table 'kept' must keep", lambda: migrate({"kept": (70, 4)})),
            ("^key .*'kept'", lambda: migrate({"kept": (71, 8)})),
            ("^key .*'added'", lambda: migrate({"added": (1, 8)})),
            ("^old_tables ", lambda: migrate({}, old=OLD.shapes)),
            ("^old_state.*other tables", lambda: migrate({}, state={"step": 0, "tables": {}})),
        ):
            self.assertRaisesRegex((TypeError, ValueError), message, mistake)


if __name__ == "__main__":
    absltest.main()
