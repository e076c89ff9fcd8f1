"""What the operations on rows share: the names of their axes, and their ids on one shard."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.jax_internals.tracing import gradient_spec
from jaxlp._core.operation.base import Operation, X, Y
from jaxlp._core.operation.batch import Batch, Mapped, Name
from jaxlp._core.sharding.signature import Axes, Operand, Shard, token_axes
from jaxlp._core.sharding.specs import NO_SPEC
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import Size
from jaxlp._rows.quantized import Matrices, Quantized, operand_like
from jaxlp._rows.types import BAD_ID, ELSEWHERE, PADDING, Side, Sink, is_id, slots_shape


def slots_operand(*ids: Array | None) -> Operand:
    """The axes of the slots, from their ids on either side."""
    shape = slots_shape(*ids)
    arguments.check_count("ids", math.prod(shape), "ids")
    return Operand(*token_axes(len(shape)))


def matrix_operand(matrices: Matrices, row_axis: str | None = "rows") -> Operand:
    """The axes of a stack of matrices. Those that have no ids have no `row_axis`."""
    arguments.check_count("table", math.prod(matrices.shape[:-1]), "rows")
    own = ("width",) if row_axis is None else (row_axis, "width")
    return operand_like(matrices, "table", *token_axes(matrices.ndim - len(own)), *own)


def own_ids(held: Split, ids: Array, padding_id: int | None, read_padding: bool = False) -> Array:
    """Ids into the rows `held` here. Padding, and the ids of other devices, become PADDING."""
    valid = held.contains(ids)
    local = held.local(ids, elsewhere=jnp.where(valid, PADDING, BAD_ID))
    if padding_id is None:
        return local
    return jnp.where((ids == padding_id) & ~(valid & read_padding), PADDING, local)


def own_bag_ids(
    held: Split, ids: Array, side: Side, is_own: Array | bool = True
) -> tuple[Array, Side]:
    """A bag's ids into the rows `held` here. Slots that other devices pool become ELSEWHERE."""
    local = held.local(ids, elsewhere=jnp.where(held.contains(ids), ELSEWHERE, BAD_ID))
    local = jnp.where(is_own & ~is_id(ids, side.elsewhere_id), local, ELSEWHERE)
    local = jnp.where(is_id(ids, side.padding_id), PADDING, local)
    return local, Side(PADDING, elsewhere_id=ELSEWHERE)


def ids_on_shard(
    shard: Shard, row_axis: str, ids: Array, side: Side, read_padding: bool = False
) -> tuple[Array, Side]:
    """Ids into a shard's rows. Slots that are another shard's, or nobody's, become padding."""
    slots = token_axes(ids.ndim)
    if not shard.split(row_axis).axes and not any(shard.split(axis).is_padded for axis in slots):
        return ids, side
    ids = own_ids(shard.split(row_axis), ids, side.padding_id, read_padding)
    return shard.unpad(ids, slots, PADDING), Side(PADDING)


def codes_not_to_copy(batch: Batch[X], table: Name) -> Name | None:
    """A kernel's codes and grids have one stack, so mapping only a grid would copy the codes."""
    if not isinstance(table, Quantized) or batch.can_copy(table.values):
        return None
    return table.values if any(name in batch.axes for name in jax.tree.leaves(table)) else None


def as_more_slots(operation: Operation[X, Y], batch: Batch[X], table: Name) -> Mapped[Y]:
    """Runs a `vmap` as one more axis of slots. After the table's stack, that copies no table."""
    if codes := codes_not_to_copy(batch, table):
        return batch.in_a_loop(operation, codes)
    axis = batch.ndim(table) - 2
    return Mapped(operation(batch.along(axis, shared=[table])), axis)


class SinkType(NamedTuple):
    """The static part of a `Sink`, for an operation that makes one.

    Attributes:
      row_count: the rows of each matrix, or None for a sink without ids.
      spec: as in `Result`.
    """

    side: Side
    stack_ndim: int
    row_count: Size | None
    dtype: np.dtype
    spec: jax.P = NO_SPEC

    @classmethod
    def of_gradient(cls, matrices: Matrices, side: Side, has_ids: bool = True) -> "SinkType":
        """The type of the gradient of matrices that slots have read."""
        stack_ndim = matrices.ndim - (2 if has_ids else 1)
        spec = gradient_spec(matrices)
        # The spec leaves out the stack, since `vmap` adds its axis after that.
        spec = spec.update(partitions=spec.partitions[stack_ndim:])
        return cls(side, stack_ndim, matrices.shape[-2] if has_ids else None, matrices.dtype, spec)

    @property
    def new_sizes(self) -> dict[str, Size]:
        return {} if self.row_count is None else {"sink_rows": self.row_count}

    @property
    def axes(self) -> Axes:
        return (*token_axes(self.stack_ndim), *self.new_sizes, "width")

    def under_vmap(self) -> "SinkType":
        return self._replace(stack_ndim=self.stack_ndim + 1)

    def on_shard(self, shard: Shard, ids: Array | None) -> Sink:
        side = self.side
        if ids is not None:
            ids, side = ids_on_shard(shard, "sink_rows", ids, side)
        return Sink(shard.shape(self.axes), shard.dtypes, ids, side)
