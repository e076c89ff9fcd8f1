"""A `TableSet`'s learning rate is a value: no cache holds it, and a new one compiles nothing."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from tests import support
from tests.operations.meshes import make_mesh
from tests.support import F32

BATCH, GRADIENTS = {"t": np.int32([[0]])}, {"t": np.float32([[-1]])}


def table_set(rate, api=jaxlp):
    return api.TableSet({"t": (1, 1)}, optimizer=jaxlp.optim.sgd(rate), dtype=F32)


def first_move(tables):
    """The learning rate of the first step, by way of every method."""
    tables.init(jax.random.key(0))
    state = tables.update(tables.from_arrays({"t": np.zeros((1, 1), F32)}), BATCH, GRADIENTS)
    return (tables.lookup(state, BATCH)["t"] + tables.to_arrays(state)["t"]).sum() / 2


@dataclasses.dataclass
class Adjustable:
    """A schedule that cannot be hashed."""

    rate: float

    def __call__(self, step):
        return self.rate


class ScheduleTest(support.TestCase):
    @parameterized.product(api=support.APIS, how=["eager", "traced", "static"])
    def test_a_new_set_reads_its_schedule_afresh(self, api, how):
        config = {}

        def schedule(step):
            return config["rate"]

        run = {
            "eager": first_move,
            "traced": lambda tables: jax.jit(functools.partial(first_move, tables))(),
            "static": jax.jit(first_move, static_argnums=0),
        }[how]
        for config["rate"] in (0.5, 0.01):
            self.assertEqual(run(table_set(schedule, api)), F32.type(config["rate"]))

    def test_one_set_reads_any_callable_afresh(self):
        schedule = Adjustable(0.0)
        tables = table_set(schedule)
        self.assertLen({tables, tables}, 1)
        for schedule.rate in (0.5, 0.01):
            self.assertEqual(first_move(tables), F32.type(schedule.rate))

    @parameterized.parameters(float, Adjustable)
    def test_a_new_rate_compiles_nothing(self, kind):
        jax.clear_caches()
        with support.compilations() as compiled:
            first_move(table_set(kind(0.5)))
        self.assertNotEmpty(compiled)
        with support.compilations() as compiled:
            self.assertEqual(float(first_move(table_set(kind(0.25)))), 0.25)
        self.assertEmpty(compiled)

    def test_an_eager_step_on_a_mesh_makes_no_implicit_transfer(self):
        tables = jaxlp.TableSet({"t": (1, 1)}, optimizer=jaxlp.optim.sgd(0.5))
        whole = jax.NamedSharding(make_mesh("explicit"), jax.P())
        state = tables.from_arrays({"t": np.zeros((1, 1), F32)}, whole)
        inputs = jax.device_put((BATCH, GRADIENTS), whole)
        with jax.transfer_guard("disallow"):
            arrays = tables.to_arrays(tables.update(state, *inputs))
        self.assert_same(arrays["t"], [[0.5]])

    def test_a_schedule_may_close_over_a_traced_rate(self):
        def move(rate):
            return first_move(table_set(lambda step: rate**2))

        self.freeze_garbage()
        with jax.checking_leaks():
            found = self.run_kernels(["pool_rows", "step_rows"], move, 0.5)
            slopes = jax.vmap(jax.grad(move))(jnp.array([0.5, 2.0]))
        self.assertEqual(found, 0.25)
        self.assert_same(slopes, [1, 4])

    @parameterized.parameters(*support.APIS)
    def test_a_rate_and_a_decay_may_be_traced(self, api):
        def stepped(rate, decay):
            optimizer = jaxlp.optim.sgd(rate, weight_decay=decay)
            tables = api.TableSet({"t": (1, 1)}, optimizer=optimizer, dtype=F32)
            state = tables.from_arrays({"t": np.full((1, 1), 3, F32)})
            return tables.to_arrays(tables.update(state, BATCH, GRADIENTS))["t"].sum()

        rates, decays = F32.type([0.5, 0.25]), F32.type([0.125, 2])
        self.freeze_garbage()
        with jax.checking_leaks():
            kernels = ["step_rows"] if api is jaxlp else []
            found = self.run_kernels(kernels, jax.vmap(stepped), rates, decays)
            slopes = jax.jit(jax.vmap(jax.grad(stepped, (0, 1))))(rates, decays)
        self.assert_same(found, 3 - rates * (3 * decays - 1))
        self.assert_same(slopes, [1 - 3 * decays, -3 * rates])

    def test_tables_of_one_traced_rate_share_a_call(self):
        def step(rate):
            own = jaxlp.Table(1, 1, optimizer=jaxlp.optim.sgd(rate))
            tables = jaxlp.TableSet({"t": (1, 1), "u": own}, optimizer=jaxlp.optim.sgd(rate))
            inputs = ({"t": x["t"], "u": x["t"]} for x in (BATCH, GRADIENTS))
            return tables.update(tables.init(jax.random.key(0)), *inputs)

        self.assertEqual(jax.jit(step).lower(0.5).as_text().count("@jaxlp_step_rows"), 1)


if __name__ == "__main__":
    absltest.main()
