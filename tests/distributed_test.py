"""Two real processes, over gloo on the loopback interface, train as one does."""

import concurrent.futures
import json
import socket
import sys

import jax
import numpy as np
from absl.testing import absltest

from examples import sharded, text, training
from tests import support

DTYPES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}  # How closely the curves agree.
RUNS = [(split, dtype) for split in ("data", "vocabulary") for dtype in DTYPES]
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


def work(port, index):
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_disable_most_optimizations", True)
    sharded.join(f"127.0.0.1:{port}", 2, index)
    print("curves:", json.dumps([curve(*run, jax.devices()) for run in RUNS]))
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
        alone = {dtype: curve("data", dtype, jax.devices("cpu")[:1]) for dtype in DTYPES}
        for (split, dtype), losses in zip(RUNS, first, strict=True):
            self.assertLess(losses[11], losses[0] - 0.5)
            np.testing.assert_allclose(
                losses, alone[dtype], rtol=DTYPES[dtype], err_msg=f"{split}, {dtype}"
            )


if __name__ == "__main__":
    absltest.main()
