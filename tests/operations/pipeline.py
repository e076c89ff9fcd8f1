"""Each function inside a `shard_map` over one of three Auto axes, against one device."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType

import jaxlp
from tests import compiler


def sparse_step(table, ids):
    rows, values, _ = jaxlp.take_rows(table, ids)
    return jaxlp.add_rows(table, rows, values)


FUNCTIONS = {
    "embedding": jaxlp.embedding,
    "counted embedding": lambda t, ids: jaxlp.embedding(t, ids.ravel(), scale_grad_by_freq=True),
    "bags": lambda t, ids: jaxlp.embedding_bag(t, ids, weights=t[0, 0] * ids / 4096),
    "ragged bags": lambda t, ids: jaxlp.embedding_bag(t, ids.ravel(), [0, 9, 64], mode="max"),
    "sparse step": sparse_step,
    "few tokens": lambda t, ids: jaxlp.linear_cross_entropy(t[:4], t, ids[:, 0], chunk_size=2) / 9,
    "loss": lambda t, ids: jaxlp.cross_entropy(t.T, ids[:2].ravel(), class_weights=t[:, 0]) / 9,
    "linear loss": lambda t, ids: (
        jaxlp.linear_cross_entropy(t[:64] / 9, t, ids.ravel(), chunk_size=16) / 9
    ),
}
TABLE_SPECS = (P("tensor"), P(None, "tensor"), P("tensor", "data"))


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    compiler.set_quick(True)
    warnings.filterwarnings("ignore", ".*leaves Auto axes open")
    mesh = jax.make_mesh((2, 2, 2), ("stage", "data", "tensor"), 3 * (AxisType.Auto,))
    rng = np.random.default_rng(0)
    table, ids = rng.random((512, 32), np.float32), rng.integers(512, size=(8, 16), dtype=np.int32)

    for name, function in FUNCTIONS.items():

        def stage(table, ids, function=function):
            return jnp.tanh(function(table, ids)).sum()

        def alone(table):
            return (stage(table, ids[:4]) + stage(table, ids[4:])) / 2

        @jax.shard_map(in_specs=(P(), P("stage")), out_specs=P(), axis_names={"stage"})
        def pipeline(table, ids):
            return jax.lax.pmean(stage(table, ids), "stage")

        expected = jax.jit(jax.value_and_grad(alone))(table)
        for spec in TABLE_SPECS:
            print(name, spec, flush=True)
            with jax.set_mesh(mesh):
                arrays = jax.device_put((table, ids), (spec, P(("stage", "data"))))
                found = jax.jit(jax.value_and_grad(pipeline))(*arrays)
            for actual, exact in zip(found, expected, strict=True):
                np.testing.assert_allclose(actual, exact, atol=1e-5 * abs(exact).max())
