"""The operations of a step on some of a table's rows: finding the rows, and writing them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import are_floats
from jaxlp._core.arithmetic import positions
from jaxlp._core.jax_internals.primitives import Target
from jaxlp._core.operation.base import Operation
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.records import record
from jaxlp._core.sharding.partitioning import ShardedOperation
from jaxlp._core.sharding.signature import Operand, Result, Shard, Signature
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.types import INT32, Size, is_symbolic
from jaxlp._rows.rounding import seeds_on_shard
from jaxlp._rows.slots import matrix_operand, own_ids, slots_operand
from jaxlp._rows.sums import kernels, plain
from jaxlp._rows.sums.operations import rows_or_zeros
from jaxlp._rows.types import PADDING

# Up to here, four bytes for each row of a table take less room than a sort of the ids.
_MAX_ROWS_PER_ID = 8


@dataclass(frozen=True)
class Distinct(ShardedOperation[Array, tuple[Array, Array]]):
    """Along the last axis: the distinct ids below `row_count`, and each id's place there."""

    row_count: Size

    def signature(self, ids: Array) -> Signature:
        slots = slots_operand(ids)
        per_id = Result(slots.axes, INT32)
        return Signature.of(slots, (per_id, per_id), whole=slots.axes[-1:])

    def run(self, shard: Shard, ids: Array) -> tuple[Array, Array]:
        return kernels.distinct(shard, ids, self.row_count)

    def batch(self, batch: Batch[Array]) -> Mapped[tuple[Array, Array]]:
        return Mapped(self(batch.along(0)))


def compact_ids(ids: Array, row_count: Size) -> tuple[Array, Size]:
    """Ids into a table that is not much longer than they are many, and that table's length.

    Ids that were equal stay equal, and those that named no row still name none.
    """
    if not is_symbolic(ids.size, row_count) and row_count <= _MAX_ROWS_PER_ID * ids.size:
        return ids, row_count
    _, places = Distinct(row_count)(resharded(ids).ravel())
    return resharded(places.reshape(ids.shape), spec_of(ids)), ids.size


def last_of_each(ids: Array, row_count: Size) -> Array:
    """Of the slots along the last axis that name one row, only the last keeps its id."""
    if ids.ndim > 1:
        return jax.vmap(lambda own: last_of_each(own, row_count))(ids)
    places, count = compact_ids(ids, row_count)
    places = jnp.where((places >= 0) & (places < count), places, count)
    order = positions(ids.shape, 0)
    last = jnp.zeros(count + 1, INT32).at[places].max(order)
    return jnp.where(order == last[places], ids, PADDING)


@record
class Taken:
    ids: Array
    rows: Array


@dataclass(frozen=True)
class AfterReading(Operation[Taken, Array]):
    """Returns the ids as they are, but only once their rows have been read.

    XLA copies a donated table unless its write depends on every read. A step's updates need not
    depend on the rows, but its write always takes the ids.
    """

    def result_types(self, types: Taken) -> Array:
        return types.ids

    def lowering(self, target: Target, types: Taken) -> Callable[[Taken], Array]:
        def wait(x: Taken) -> Array:
            # Before jax 0.12, XLA drops a barrier on the CPU before it decides what to copy.
            rows = jax.lax.optimization_barrier(x.rows)
            never = (rows[..., :1, :] > jnp.inf).any()
            return jnp.where(never, 0, x.ids)

        return wait

    def jvp(self, x: Taken, dx: Taken) -> tuple[Array, None]:
        return self(x), None

    def batch(self, batch: Batch[Taken]) -> Mapped[Array]:
        ids = self(replace(batch.operands, rows=batch.along(0).rows))
        axis = batch.axes.get(batch.names.ids)
        return Mapped(ids, unmapped=ids) if axis is None else Mapped(ids, axis)

    def split(self, x: Taken, known: Taken) -> Array | None:
        """Where the table is the unknown of a linear function, the ids are still constants."""
        return x.ids if known.rows is None else None


@record
class Write:
    """`values` has a row for each of `ids`. With `seeds`, 16 bits are rounded stochastically."""

    table: Array
    ids: Array
    values: Array
    seeds: Array | None = None


class _WriteRows(ShardedOperation[Write, Array]):
    """An operation that gives the new table, and is linear in the table and values together."""

    def jvp(self, x: Write, dx: Write) -> tuple[Array, Array]:
        table = jnp.zeros_like(x.table) if dx.table is None else dx.table
        values = jnp.zeros_like(x.values) if dx.values is None else dx.values
        return self(x), self(Write(table, x.ids, values))

    def batch(self, batch: Batch[Write]) -> Mapped[Array]:
        return Mapped(self(batch.along(0)))


def _ids_to_write(shard: Shard, ids: Array) -> Array:
    return own_ids(shard.split("rows"), ids, None) if shard.split("rows").axes else ids


@dataclass(frozen=True)
class AddRows(_WriteRows):
    """Adds the values to their rows."""

    def signature(self, x: Write) -> Signature:
        table, slots = matrix_operand(x.table), slots_operand(x.ids).axes
        stack = table.axes[:-2]
        operands = Write(table, Operand(*slots), Operand(*slots, "width"), Operand(*stack, "seed"))
        # Every shard of the table sees all the values, so that repeats are summed before rounding.
        whole = (*slots[len(stack) :], "seed")
        return Signature.of(operands, Result(table.axes, x.table.dtype), whole=whole)

    def run(self, shard: Shard, x: Write) -> Array:
        ids, seeds = _ids_to_write(shard, x.ids), seeds_on_shard(shard, x.seeds)
        return kernels.add_rows(shard, x.table, ids, x.values, seeds)

    def transpose(self, known: Write, linear: Write, cotangent: Array) -> Write:
        if linear.values is None:
            return replace(linear, table=cotangent)
        values = rows_or_zeros(cotangent, known.ids, linear.values.dtype)
        return replace(linear, table=cotangent, values=values)


@dataclass(frozen=True)
class SetRows(_WriteRows):
    """Stores values of the table's dtype in their rows.

    A row may have any number of axes, since XLA would copy a table to reshape it.

    Attributes:
      may_repeat: whether a row can be named twice. It then gets its last value.
    """

    may_repeat: bool = False

    def signature(self, x: Write) -> Signature:
        slots = slots_operand(x.ids).axes
        row = [f"column{i}" for i in range(x.table.ndim - len(slots))]
        table = (*slots[:-1], "rows", *row)
        operands = Write(Operand(*table), Operand(*slots), Operand(*slots, *row))
        return Signature.of(operands, Result(table, x.table.dtype), whole=slots[-1:])

    def run(self, shard: Shard, x: Write) -> Array:
        ids = _ids_to_write(shard, x.ids)
        if are_floats(x.table.dtype) and kernels.set_rows.runs_on(shard):
            return kernels.set_rows(shard, x.table, ids, x.values)
        return plain.set_rows(x.table, self._once_each(ids, x.table), x.values)

    def _once_each(self, ids: Array, table: Array) -> Array:
        return last_of_each(ids, table.shape[ids.ndim - 1]) if self.may_repeat else ids

    def transpose(self, known: Write, linear: Write, cotangent: Array) -> Write:
        ids = self._once_each(known.ids, cotangent)
        leading, row_shape = cotangent.shape[: ids.ndim], cotangent.shape[ids.ndim :]
        matrices = resharded(cotangent, spec_of(cotangent)[: ids.ndim])
        matrices = matrices.reshape(*leading, math.prod(row_shape))
        values = rows_or_zeros(matrices, ids, cotangent.dtype).reshape(*ids.shape, *row_shape)
        table = SetRows()(Write(cotangent, ids, jnp.zeros_like(values)))
        return replace(linear, table=table, values=values)
