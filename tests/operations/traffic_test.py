"""The bytes that cross devices are those that docs/sharding.md gives."""

import functools
import re
import sys

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import P
from jax.sharding import AxisType

import jaxlp
from tests import hlo, support

PAGE = (support.ROOT / "docs/sharding.md").read_text()
KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
DEVICES, DEPTH, BAG, TOP = 4, 64, 3, 5
FEW, MANY = {"N": 24, "V": 3072}, {"N": 16384, "V": 1536}
# The page's columns: the specs of the tokens and of the table, and the sizes.
LAYOUTS = {
    "Tokens": (P("x"), P(None, None), MANY),
    "Rows": (P(), P("x", None), FEW),
    "Columns": (P(), P(None, "x"), FEW),
    "Many tokens and rows": (P("x"), P("x", None), MANY),
    "Few tokens and rows": (P("x"), P("x", None), FEW),
    "Few tokens and columns": (P("x"), P(None, "x"), FEW),
}


def array(shape, spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=spec)


def squared(results):
    return sum((x**2).sum() for x in jax.tree.leaves(results) if x.dtype == jnp.float32)


def compiled_gradients(function, point, *constants):
    """As in a training step, the gradients are split like their primals."""
    step = jax.value_and_grad(lambda point, *rest: squared(function(*point, *rest)))
    shardings = None, tuple(x.sharding for x in point)
    return jax.jit(step, out_shardings=shardings).lower(point, *constants).compile()


def compiled_table_step(rows, width, spec, ids, row_wise):
    optimizer = jaxlp.optim.adagrad(0.1, row_wise=row_wise)
    tables = jaxlp.TableSet({"t": (rows, width)}, optimizer=optimizer, dtype=jnp.float32)
    state = jax.eval_shape(tables.init, jax.random.key(0))
    state = jax.tree.map(lambda x: array(x.shape, P(*spec[: x.ndim]), x.dtype), state)

    def step(state, ids):
        pooled = tables.lookup(state, {"t": ids})["t"]
        gradient = 2 * beside(ids, pooled)
        return tables.update(state, {"t": ids}, {"t": gradient})

    beside = functools.partial(_beside, ids.sharding)
    return jax.jit(step).lower(state, ids).compile()


def _beside(sharding, _ids, pooled):
    """Where the rest of a model would be. Explicit axes have put it there already."""
    is_split = any(sharding.spec) and sharding.mesh.auto_axes
    return jax.lax.with_sharding_constraint(pooled, sharding.spec) if is_split else pooled


def compiled_sparse_step(table, ids):
    def step(table, given):
        rows, values, local_ids = jaxlp.take_rows(table, given)

        def loss(values):
            return squared(_beside(ids.sharding, given, jaxlp.embedding_bag(values, local_ids)))

        return jaxlp.add_rows(table, rows, -jax.grad(loss)(values))

    return jax.jit(step).lower(table, ids).compile()


def compiled_row(name, layout):
    tokens, table_spec, sizes = LAYOUTS[layout]
    n, v = sizes["N"], sizes["V"]
    table, hidden = array((v, DEPTH), table_spec), array((n, DEPTH), tokens)
    ids, bags = array((n,), tokens, jnp.int32), array((n, BAG), tokens, jnp.int32)
    logits = array((n, v), P(*tokens) if any(tokens) else P(None, table_spec[0]))

    def head(hidden, table):
        return jaxlp.Logits(hidden, table, chunk_size=n)

    def pooled(function, table, given):
        return _beside(ids.sharding, given, function(table, given))

    def distilled(hidden, table, other_hidden, other_table):
        return jaxlp.divergence(head(hidden, table), head(other_hidden, other_table))

    point = hidden, table
    return {
        "`embedding`": lambda: compiled_gradients(
            functools.partial(pooled, jaxlp.embedding), (table,), ids
        ),
        "`embedding_bag`": lambda: compiled_gradients(
            functools.partial(pooled, jaxlp.embedding_bag), (table,), bags
        ),
        "`TableSet` step": lambda: compiled_table_step(v, DEPTH, table_spec, bags, False),
        "row-wise `TableSet` step": lambda: compiled_table_step(v, DEPTH, table_spec, bags, True),
        "step with `take_rows`": lambda: compiled_sparse_step(table, bags),
        "`cross_entropy` of an array": lambda: compiled_gradients(
            jaxlp.cross_entropy, (logits,), ids
        ),
        "`linear_cross_entropy`": lambda: compiled_gradients(
            lambda *x: jaxlp.cross_entropy(head(*x[:2]), x[2]), point, ids
        ),
        "`log_probs`": lambda: compiled_gradients(
            lambda *x: jaxlp.log_probs(head(*x[:2]), x[2]), point, ids
        ),
        "`divergence`": lambda: compiled_gradients(distilled, point, *point),
        "`top_k`": lambda: (
            jax.jit(lambda *x: jaxlp.top_k(head(*x), TOP)).lower(*point).compile()
        ),
    }[name]()


def bytes_sent(compiled):
    return sum(4 * transfer.sent for transfer in hlo.transfers(compiled) if transfer.size > 1)
