"""What a `TableSet` takes, and what it refuses."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest
from jax import P

import jaxlp
from jaxlp import Bags, optim
from tests import oracle
from tests.operations.table_problem import (
    FEATURES,
    SHAPES,
    TABLES,
    TableSetTestCase,
)
from tests.support import F32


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
