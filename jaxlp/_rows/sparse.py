"""Training steps that touch only the rows of a table that they use."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.partitioning import ShardedOperation
from jaxlp._core.signature import Result, Shard, Signature
from jaxlp._core.types import INT32, Arrays, Size, Types, resharded, spec_of
from jaxlp._rows import kernels
from jaxlp._rows.lookup import Lookup, check_lookup
from jaxlp._rows.slots import matrix_axes, own_ids, slot_axes
from jaxlp._rows.sums import Gather
from jaxlp._rows.types import PADDING, Side


def take_rows(
    table: Data,
    ids: Data,
    *,
    dtype: DTypeLike | None = None,
    padding_idx: int | None = None,
) -> tuple[Array, Array, Array]:
    """Takes a small table of the rows that `ids` names, to differentiate in place of the whole.

    `embedding(values, local_ids, padding_idx=-1)` then stands for `embedding(table, ids)`.

    Args:
      table: `[V, D]` floats.
      ids: integers of any shape.
      dtype: the type of `values`, by default the table's.
      padding_idx: an id that is not taken.

    Returns:
      `rows`, int32 `[ids.size]`: the distinct valid ids, ascending, then `V` as filler.
      `values`, `[ids.size, D]`: those rows, with zeros for filler.
      `local_ids`, int32 like `ids`: each id's place in `rows`. Padding is -1, and an id outside the
      table is `ids.size`, which is out of range.

    Example:
      >>> rows, values, local_ids = jaxlp.take_rows(jnp.arange(5.0)[:, None], [3, 1, 3])
      >>> rows.tolist(), values.tolist(), local_ids.tolist()
      ([1, 3, 5], [[1.0], [3.0], [0.0]], [1, 0, 1])
    """
    return _take(*check_lookup(table, ids, dtype=dtype, padding_idx=padding_idx))


@compiled("lookup")
def _take(table: Array, ids: Array, lookup: Lookup) -> tuple[Array, Array, Array]:
    flat = resharded(ids).ravel()
    kept = lookup.is_kept(flat)
    found = Distinct(table.shape[0])(ids=jnp.where(kept, flat, PADDING))
    values = Gather(Side(), lookup.dtype, linear=True)(table=table, ids=found["distinct"])["rows"]
    local_ids = jnp.where(kept, found["places"], PADDING).reshape(ids.shape)
    return found["distinct"], values, resharded(local_ids, spec_of(ids))


def add_rows(
    table: Data,
    rows: Data,
    updates: Data,
    *,
    key: Array | None = None,
) -> Array:
    """Adds `updates[i]` to row `rows[i]` in f32, and rounds once. In place if `table` is donated.

    Args:
      table: `[V, D]` floats.
      rows: integers of any shape. Repeats are summed first, and rows outside the table are dropped.
      updates: `[*rows.shape, D]` floats.
      key: a PRNG key. With one, a 16-bit table is rounded stochastically, so that updates smaller
        than its spacing still move it on average. Use a new key for each step.

    Returns:
      The new table.

    Example:
      >>> jaxlp.add_rows(jnp.zeros((2, 1)), [1, 1, 2], [[1.0], [2.0], [4.0]]).tolist()
      [[0.0], [3.0]]
    """
    return _add(*check_update(table, rows, updates, key))


def check_update(
    table: Data, rows: Data, updates: Data, key: Array | None
) -> tuple[Array, Array, Array, Array | None]:
    """Returns the table, the rows, the updates and the seeds for rounding."""
    table = arguments.matrix("table", table)
    updates = arguments.float_array("updates", updates)
    rows, _ = arguments.indices("rows", rows)
    needed = (*rows.shape, table.shape[1])
    if updates.shape != needed:
        raise ValueError(
            f"updates must have shape {needed}, a row for each of rows; got {updates.shape}"
        )
    try:
        seeds = None if key is None else jax.random.bits(key, (2,), jnp.uint32).astype(INT32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one PRNG key or None; got {key!r}") from error
    return table, rows, updates, seeds


@compiled()
def _add(table: Array, rows: Array, updates: Array, seeds: Array | None) -> Array:
    return AddRows()(table=table, ids=rows, updates=updates, seeds=seeds)["table"]


@dataclasses.dataclass(frozen=True)
class Distinct(ShardedOperation):
    """Along the last axis of `ids`: the `distinct` ones below `rows`, and each id's place there."""

    rows: Size

    def signature(self, x: Types) -> Signature:
        axes = slot_axes(x["ids"].shape)
        results = dict.fromkeys(("distinct", "places"), Result(axes, INT32))
        return Signature({"ids": axes}, results, whole=axes[-1:])

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        distinct, places = kernels.distinct(shard, x["ids"], self.rows)
        return {"distinct": distinct, "places": places}

    def batch(self, batch: Batch) -> Mapped:
        return Mapped(self(**batch.along(0)))


@dataclasses.dataclass(frozen=True)
class AddRows(ShardedOperation):
    """Adds `updates` to the rows of `table` that `ids` names. `seeds` round stochastically."""

    def signature(self, x: Types) -> Signature:
        table = matrix_axes(x["table"].shape, "rows")
        stack = table[:-2]
        slots = slot_axes(x["ids"].shape)
        operands = {
            "table": table,
            "ids": slots,
            "updates": (*slots, "width"),
            "seeds": (*stack, "seed"),
        }
        # Every shard of the table sees all the updates, so that repeats are summed before rounding.
        whole = (*slots[len(stack) :], "seed")
        return Signature(operands, {"table": Result(table, x["table"].dtype)}, whole)

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        rows = shard.split("rows")
        ids = own_ids(rows, x["ids"], None) if rows.axes else x["ids"]
        seeds = x.get("seeds")
        if seeds is not None:
            corner = jnp.array([rows.start, shard.split("width").start], INT32)
            seeds += jnp.broadcast_to(corner, seeds.shape)
        return {"table": kernels.add_rows(shard, x["table"], ids, x["updates"], seeds)}

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        zeros = {name: jnp.zeros_like(x[name]) for name in ("table", "updates")}
        return self(**x), self(ids=x["ids"], **zeros | dx)

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        if "updates" not in linear:
            return cotangents
        gather = Gather(Side(), linear["updates"].dtype, linear=True)
        return cotangents | {"updates": gather(**cotangents, ids=known["ids"])["rows"]}

    def batch(self, batch: Batch) -> Mapped:
        return Mapped(self(**batch.along(0)))
