"""Training steps that are compiled but never run, so that their sizes can be real ones."""

import jax
import jax.numpy as jnp
from jax import P

import jaxlp
from tests import hlo


def array(shape, spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=spec)


def compiled_gradients(function, point, *constants):
    """As in a training step, the gradients are split like their primals."""
    step = jax.value_and_grad(lambda point, *rest: _squared(function(*point, *rest)))
    shardings = None, tuple(x.sharding for x in point)
    return jax.jit(step, out_shardings=shardings).lower(point, *constants).compile()


def compiled_lookup(function, table, ids):
    sharding = ids.sharding
    return compiled_gradients(lambda *x: _for_a_model(function(*x), sharding), (table,), ids)


def compiled_table_step(table, ids):
    optimizer = jaxlp.optim.adagrad(0.1, row_wise=True)
    tables = jaxlp.TableSet({"t": table.shape}, optimizer=optimizer, dtype=table.dtype)
    state = jax.eval_shape(tables.init, jax.random.key(0))
    spec = table.sharding.spec.partitions
    state = jax.tree.map(lambda x: array(x.shape, P(*spec[: x.ndim]), x.dtype), state)

    def step(state, batch):
        pooled = _for_a_model(tables.lookup(state, batch), ids.sharding)
        return tables.update(state, batch, jax.grad(_squared)(pooled))

    return jax.jit(step).lower(state, {"t": ids}).compile()


def compiled_sparse_step(table, ids):
    sharding = ids.sharding

    def loss(values, local_ids):
        return _squared(_for_a_model(jaxlp.embedding_bag(values, local_ids), sharding))

    def step(table, ids):
        rows, values, local_ids = jaxlp.take_rows(table, ids)
        return jaxlp.add_rows(table, rows, -jax.grad(loss)(values, local_ids))

    return jax.jit(step).lower(table, ids).compile()


def bytes_sent(compiled):
    """Apart from scalars. On a CPU, 16-bit floats cross in f32 too."""
    return sum(4 * transfer.sent for transfer in hlo.transfers(compiled) if transfer.size > 1)


def _squared(results):
    return sum((x**2).sum() for x in jax.tree.leaves(results))


def _for_a_model(rows, sharding):
    """Where the ids are split, the rest of a model wants their rows beside them."""
    is_open = any(sharding.spec.partitions) and sharding.mesh.auto_axes
    return jax.lax.with_sharding_constraint(rows, sharding.spec) if is_open else rows
