"""The operation that pools bags in one call, whatever their options."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.operation.base import pull_back
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.records import jvp_of, record
from jaxlp._core.sharding.partitioning import ShardedOperation
from jaxlp._core.sharding.signature import Operand, Result, Shard, Signature, Sum, token_axes
from jaxlp._core.sharding.specs import NO_SPEC, with_spec
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import INT32, sum_dtype
from jaxlp._rows.bags import kernels, scaling
from jaxlp._rows.bags.segments import Segments
from jaxlp._rows.bags.winners import TakeWinners, Won, merge_maxima
from jaxlp._rows.quantized import Matrices, Quantized
from jaxlp._rows.slots import as_more_slots, matrix_operand, own_bag_ids, slots_operand
from jaxlp._rows.sums.operations import Gather
from jaxlp._rows.types import BAD_ID, PADDING, BagSource, Feature, Side, Source, is_id


@record
class TableBags:
    """Bags of a table's rows. `rates` scale each slot's derivative in the table."""

    table: Matrices
    bags: Feature
    rates: Array | None = None


@record
class Pooled:
    """Only the mode "max" has `winners`, which winners.py describes."""

    rows: Array
    winners: Array | None = None


@dataclass(frozen=True)
class Pool(ShardedOperation[TableBags, Pooled]):
    """Pools each bag. Its derivatives are those of `_from_sums`. `spec` is as in `Result`."""

    side: Side
    dtype: np.dtype
    max_norm: float | None = None
    spec: jax.P = NO_SPEC

    def signature(self, x: TableBags) -> Signature:
        slots = slots_operand(x.bags.ids)
        *lists, in_list = slots.axes
        bags = {} if x.bags.offsets is None else {"bags": x.bags.bags_shape[-1]}
        axes = (*lists, *bags, "width")
        feature = Feature(slots, Operand(*lists, "offsets"), slots)
        operands = TableBags(matrix_operand(x.table), feature, slots)
        if x.bags.mode == "max":
            results = Pooled(Result(axes, self.dtype, spec=self.spec), Result(axes, INT32))
        else:
            terms = Sum(("rows", in_list), sum_dtype(self.dtype))
            results = Pooled(Result(axes, self.dtype, terms, self.spec))
        return Signature.of(operands, results, whole=("offsets", "bags"), new_sizes=bags)

    def run(self, shard: Shard, x: TableBags) -> Pooled:
        in_list = token_axes(x.bags.ids.ndim)[-1]
        shared_over = shard.mesh_axes(["rows", in_list])
        slots = shard.split(in_list)
        # A divisor needs all of a bag's slots, so each device sees them and pools its own.
        ids = _whole_lists(slots, x.bags.ids)
        weights = None if x.bags.weights is None else _whole_lists(slots, x.bags.weights)
        side, dtype = self.side, self.dtype
        if shared_over:
            is_own = slots.local(positions(ids.shape, -1), elsewhere=-1) >= 0
            ids, side = own_bag_ids(shard.split("rows"), ids, side, is_own)
            dtype = sum_dtype(dtype)

        bags = replace(x.bags, ids=ids, weights=weights)
        shrinks = None
        if self.max_norm is not None:
            width = shard.split("width")
            shrinks = kernels.shrink_rows(shard, x.table, ids, side, self.max_norm, width)
        source = BagSource(x.table, side, shrinks)
        if bags.mode == "max":
            maxima, winners = kernels.max_rows(shard, source, bags, dtype)
            return Pooled(*merge_maxima(shared_over, maxima, winners))
        return Pooled(*kernels.pool_rows(shard, source, [bags], dtype))

    def jvp(self, x: TableBags, dx: TableBags) -> tuple[Pooled, Pooled]:
        y = self(x)
        _, dy = jvp_of(lambda x: self._from_sums(x, y.winners), x, replace(dx, rates=None))
        return y, dy

    def transpose(self, known: TableBags, linear: TableBags, cotangents: Pooled) -> TableBags:
        mode = known.bags.mode
        if linear.table is not None and (mode == "max" or self.max_norm is not None):
            raise TypeError("these bags are not linear in table")
        if linear.bags.weights is not None and mode != "sum":
            raise TypeError("these bags are not linear in weights")
        return pull_back(self._from_sums, known, linear, cotangents)

    def batch(self, batch: Batch[TableBags]) -> Mapped[Pooled]:
        return as_more_slots(self, batch, batch.names.table)

    def _from_sums(self, x: TableBags, winners: Array | None = None) -> Pooled:
        """The same rows from operations that have derivatives, but 0 for a bag that is unsound."""
        mode, ids, weights, rates = x.bags.mode, x.bags.ids, x.bags.weights, x.rates
        wide = sum_dtype(x.table.dtype, self.dtype)
        segments = Segments(x.bags)
        counts = ~is_id(ids, self.side.padding_id) & segments.is_held
        table, side = x.table, Side(self.side.padding_id)
        if segments.located is not None or self.side.elsewhere_id is not None:
            adds = counts & ~is_id(ids, self.side.elsewhere_id)
            ids, side = jnp.where(adds, jnp.where(ids < 0, BAD_ID, ids), PADDING), Side(PADDING)
        if self.max_norm is not None:
            table, ids = _limited(table, ids, side, self.max_norm, rates, wide)
            side, rates = Side(PADDING), None
            if mode == "max":  # Each list of rows becomes one matrix.
                table = table[..., 0, :]
                ids = jnp.where(ids == 0, positions(ids.shape, -1), PADDING)

        if winners is not None:
            assert not isinstance(table, Quantized)  # Nothing moves in the maxima of a constant.
            rows = TakeWinners(side, self.dtype)(Won(table, ids, winners, segments.located, rates))
        elif mode == "sum":
            rows = segments.pool(Source(table, ids, side), self.dtype, weights, rates)
        else:
            counted = jnp.where(counts, 1 if weights is None else weights, 0).astype(wide)
            if mode == "sqrtn" and weights is not None:
                weights = counted = scaling.in_own_units(counted, segments.sum, segments.spread)
            sums = segments.pool(Source(table, ids, side), wide, weights, rates)
            rows = scaling.divided(mode, sums, counted, segments.sum).astype(self.dtype)
        result: Any = self.result_types(jax.tree.map(jax.typeof, x)).rows
        return Pooled(with_spec(rows, result.sharding.spec))


def _whole_lists(slots: Split, per_slot: Array) -> Array:
    if not slots.axes:
        return per_slot
    gathered = jax.lax.all_gather(per_slot, slots.axes, axis=per_slot.ndim - 1, tiled=True)
    return gathered[..., : slots.total]


def _limited(
    table: Matrices, ids: Array, side: Side, max_norm: float, rates: Array | None, dtype: np.dtype
) -> tuple[Array, Array]:
    """For each slot, its row under `max_norm` as a matrix of one row, and its id in that matrix."""
    rows = Gather(dtype, linear=True)(Source(table, ids, side))
    if rates is not None:
        rows = scaling.scale_tangent(rows, rates[..., None])
    only_row = jnp.where((ids >= 0) & (ids < table.shape[-2]), 0, BAD_ID)
    only_row = jnp.where(is_id(ids, side.padding_id), PADDING, only_row).astype(INT32)
    return scaling.limit_norm(rows, max_norm)[..., None, :], only_row
