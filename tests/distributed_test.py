"""Two real processes, over gloo on the loopback interface, train as one does."""

import concurrent.futures
import json
import socket
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax import P

import jaxlp
from examples import sharded, text, training
from examples.sharded import AXIS
from tests import compiler, support

TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}  # How closely the curves agree.
RUNS = [(split, dtype) for split in ("data", "vocabulary") for dtype in TOLERANCES]
RUNS += [(split, "float32") for split in ("fsdp", "shard_map", "stages")]


def curve(split, dtype, devices):
    """Twelve losses, then a forward-mode derivative."""
    mesh = sharded.make_mesh(devices)
    loss, params, batches = sharded.set_up(split, dtype, text.read(None), mesh)
    with jax.set_mesh(mesh):
        step = training.make_step(loss, sharded.RATE)
        params, losses = training.run(step, params, batches, 12, quiet=True)
        if dtype == "float32":
            slope = jax.jit(lambda p, batch: jax.jvp(lambda p: loss(p, batch), (p,), (p,))[1])
            losses.append(float(slope(params, next(batches))))
    return losses


def trained(step, state, batch, specs, devices):
    """The losses of four steps on one batch."""
    mesh = sharded.make_mesh(devices)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
    state, batch = jax.device_put(jax.device_get((state, batch)), shardings)
    losses = []
    with jax.set_mesh(mesh):
        compiled = jax.jit(step, out_shardings=(shardings[0], None)).lower(state, batch).compile()
        assert support.kernels_in(compiled.as_text())
        for _ in range(4):
            state, loss = compiled(state, batch)
            losses.append(float(loss))
    return losses


def distillation_curve(devices):
    """The tokens and the classes of both heads are on the one mesh axis."""
    rng = np.random.default_rng(0)
    shapes = (64, 8), (16, 8), (16, 12), (64, 12)
    head, *batch = (rng.standard_normal(shape, np.float32) for shape in shapes)

    def step(head, batch):
        hidden, *teacher = batch

        def loss(head):
            return jaxlp.divergence(jaxlp.Logits(hidden, head), jaxlp.Logits(*teacher), beta=0.5)

        value, gradient = jax.value_and_grad(loss)(head)
        return head - 20 * gradient, value

    return trained(step, head, batch, (P(AXIS), P(AXIS)), devices)


def table_curve(spec, devices):
    optimizer = jaxlp.optim.adagrad(0.1, row_wise=True)
    tables = jaxlp.TableSet(
        {"user": (9, 8), "item": (99, 8)}, optimizer=optimizer, dtype=jnp.float32
    )
    rng = np.random.default_rng(0)
    batch = {name: rng.integers(rows, size=(8, 3)) for name, (rows, _) in tables.shapes.items()}
    state = tables.init(jax.random.key(0))

    def loss(pooled):
        return ((pooled["user"] - pooled["item"]) ** 2).mean()

    def step(state, batch):
        value, gradients = jax.value_and_grad(loss)(tables.lookup(state, batch))
        return tables.update(state, batch, gradients), value

    specs = jax.tree.map(lambda array: P(*spec[: array.ndim]), state)
    return trained(step, state, batch, (specs, P(AXIS)), devices)


def other_curves(devices):
    by_rows, by_columns = (table_curve(spec, devices) for spec in (P(AXIS), P(None, AXIS)))
    return [distillation_curve(devices), by_rows, by_columns]


def work(port, index):
    jax.config.update("jax_num_cpu_devices", 1)
    compiler.set_quick(True)
    sharded.join(f"127.0.0.1:{port}", 2, index)
    curves = [curve(*run, jax.devices()) for run in RUNS]
    print("curves:", json.dumps([curves, other_curves(jax.devices())]))
    jax.distributed.shutdown()


class DistributedTest(support.TestCase):
    def test_two_processes_follow_the_curve_of_one(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def process(index):
            program = f"from tests import distributed_test; distributed_test.work({port}, {index})"
            output = self.assert_succeeds(sys.executable, "-c", program, JAX_PLATFORMS="cpu")
            return json.loads(output.split("curves:")[1].splitlines()[0])

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            first, second = pool.map(process, range(2))
        self.assertEqual(first, second)
        curves, others = first
        alone = {dtype: curve("data", dtype, jax.devices("cpu")[:1]) for dtype in TOLERANCES}
        for (split, dtype), losses in zip(RUNS, curves, strict=True):
            self.assertLess(losses[11], losses[0] - 0.5)
            np.testing.assert_allclose(
                losses, alone[dtype], rtol=TOLERANCES[dtype], err_msg=f"{split}, {dtype}"
            )
        for losses, expected in zip(others, other_curves(jax.devices("cpu")[:1]), strict=True):
            self.assertLess(losses[-1], 0.95 * losses[0])
            np.testing.assert_allclose(losses, expected, rtol=TOLERANCES["float32"])


if __name__ == "__main__":
    absltest.main()
