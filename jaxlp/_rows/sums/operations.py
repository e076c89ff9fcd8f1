"""Gathers, sums and inner products of the rows that slots name. See types.py for the shapes.

`SumRows` and `DotRows` are the three ways to differentiate one trilinear form,

    sum over slots i of  weights[i] * <left[left_ids[i]], right[right_ids[i]]>

so their derivatives of every order are again these two. `Gather` is a sum with one slot a row.

Both may take `rates`, which scale each slot's derivative in the first matrices but no value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arguments import MAX_COUNT, check_count
from jaxlp._core.arithmetic import added_up
from jaxlp._core.jax_internals.primitives import Target
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.operation.composite import Composite
from jaxlp._core.records import Paired, overlaid, record
from jaxlp._core.sharding.partitioning import ShardedOperation
from jaxlp._core.sharding.signature import Operand, Result, Shard, Signature, Sum
from jaxlp._core.sharding.specs import NO_SPEC, plainly_typed
from jaxlp._core.types import is_symbolic, sum_dtype
from jaxlp._rows.quantized import read_dtype
from jaxlp._rows.slots import (
    SinkType,
    as_more_slots,
    codes_not_to_copy,
    ids_on_shard,
    matrix_operand,
    slots_operand,
)
from jaxlp._rows.sums import kernels
from jaxlp._rows.sums.few_rows import summed_into
from jaxlp._rows.types import Source, slots_shape


@dataclass(frozen=True)
class Gather(ShardedOperation[Source, Array]):
    """Each id's row. With `linear`, padding and bad ids give zeros. `spec` is as in `Result`."""

    dtype: np.dtype
    linear: bool = False
    spec: jax.P = NO_SPEC

    def signature(self, x: Source) -> Signature:
        slots = slots_operand(x.ids)
        # The sum is exact in any dtype: one term is not zero.
        narrower = min(self.dtype, read_dtype(x.matrices), key=lambda dtype: dtype.itemsize)
        rows = Result((*slots.axes, "width"), self.dtype, Sum(("rows",), narrower), self.spec)
        return Signature.of(_source_operand(x, "rows", slots), rows)

    def run(self, shard: Shard, x: Source) -> Array:
        source = _on_shard(shard, "rows", x, read_padding=not self.linear)
        return kernels.gather(shard, source, shard.dtypes, self.linear)

    def jvp(self, x: Source, dx: Source) -> tuple[Array, Array]:
        return self(x), replace(self, linear=True)(overlaid(x, dx))

    def transpose(self, known: Source, linear: Source, cotangent: Array) -> Source:
        return _gradient(overlaid(known, linear), Source(cotangent))

    def batch(self, batch: Batch[Source]) -> Mapped[Array]:
        return as_more_slots(self, batch, batch.names.matrices)


def rows_or_zeros(table: Array, ids: Array, dtype: np.dtype) -> Array:
    """`table[ids]`, with zeros for ids outside the table."""
    return Gather(dtype, linear=True)(Source(table, ids))


@record
class Terms:
    """For each slot, a row to read, a row to add it to, and a factor. One of the two has ids."""

    source: Source
    sink_ids: Array | None = None
    weights: Array | None = None
    rates: Array | None = None


@dataclass(frozen=True)
class SumRows(ShardedOperation[Terms, Array]):
    """Adds up the terms. A bad id in the source adds NaNs, or with `linear` zeros."""

    sink: SinkType
    linear: bool = False

    @property
    def pools(self) -> bool:
        """Whether its rows are bags, and not those of a table's gradient."""
        return self.sink.row_count is None or self.sink.side.ascending

    def signature(self, x: Terms) -> Signature:
        sink = self.sink
        stack = slots_shape(x.source.ids, x.sink_ids)[: sink.stack_ndim]
        check_count("table", math.prod([*stack, *sink.new_sizes.values()]), "rows")
        slots = slots_operand(x.source.ids, x.sink_ids)
        summed = slots.axes[sink.stack_ndim :]
        # Parts of bags cross devices in f32, and parts of a table's gradient in its own dtype.
        terms = Sum(("source_rows", *summed), sum_dtype(sink.dtype) if self.pools else sink.dtype)
        return Signature.of(
            Terms(_source_operand(x.source, "source_rows", slots), slots, slots, slots),
            Result(sink.axes, sink.dtype, terms, sink.spec),
            new_sizes=sink.new_sizes,
            repeatable=() if self.pools else summed,
        )

    def run(self, shard: Shard, x: Terms) -> Array:
        source = _on_shard(shard, "source_rows", x.source)
        are_fixed_bags = x.sink_ids is None and source.matrices.ndim - 2 <= self.sink.stack_ndim
        kernel = kernels.sum_fixed_bags if are_fixed_bags else kernels.sum_rows
        sink = self.sink.on_shard(shard, x.sink_ids)
        return summed_into(shard, sink, lambda s: kernel(shard, source, s, x.weights, self.linear))

    def jvp(self, x: Terms, dx: Terms) -> tuple[Array, Array | None]:
        linear = replace(self, linear=True)
        if dx.source.matrices is not None and dx.weights is not None:
            return self(x), _SumBothTangents(linear)(Paired(x, replace(dx, rates=None)))
        terms = _tangent_terms(x, dx)
        return self(x), linear(terms[0]) if terms else None

    def transpose(self, known: Terms, linear: Terms, cotangent: Array) -> Terms:
        source = overlaid(known.source, linear.source)
        sums = Source(cotangent, known.sink_ids, self.sink.side)
        if linear.weights is not None:
            return replace(linear, weights=DotRows()(Factors(source, sums, known.rates)))
        return replace(linear, source=_gradient(source, sums, known.weights))

    def batch(self, batch: Batch[Terms]) -> Mapped[Array]:
        # The mapped axis goes after the shortest stack, so that an unmapped source is not copied.
        source = batch.names.source
        if codes := codes_not_to_copy(batch, source.matrices):
            return batch.in_a_loop(self, codes)
        axis = min(_stack_ndim(batch, source), self.sink.stack_ndim)
        shared = [source.matrices] if _stack_ndim(batch, source) == axis else []
        return Mapped(replace(self, sink=self.sink.under_vmap())(batch.along(axis, shared)), axis)


def _tangent_terms(x: Terms, dx: Terms) -> list[Terms]:
    """The product rule: the terms with the source's tangent, and those with the weights'."""
    terms = []
    if dx.source.matrices is not None:
        weights = x.weights
        if x.rates is not None:
            weights = x.rates if weights is None else weights * x.rates
        terms.append(Terms(overlaid(x.source, dx.source), x.sink_ids, weights))
    if dx.weights is not None:
        terms.append(replace(x, weights=dx.weights))
    return terms


@dataclass(frozen=True)
class _SumBothTangents(Composite[Paired[Terms], Array]):
    """The tangent of `SumRows` where both the source and the weights move, rounded once."""

    operation: SumRows

    def result_types(self, types: Paired[Terms]) -> Array:
        return self.operation.result_types(types.primal)

    def parts(self, x: Paired[Terms]) -> Array:
        sink = self.operation.sink
        wide = replace(self.operation, sink=sink._replace(dtype=sum_dtype(sink.dtype)))
        return added_up(map(wide, _tangent_terms(x.primal, x.tangent))).astype(sink.dtype)

    def lowering(self, target: Target, types: Paired[Terms]) -> Callable[[Paired[Terms]], Array]:
        """Apart, each sum of a table's gradient is a table in f32. One sum often takes less."""
        source = types.primal.source
        stack_ndim = source.matrices.ndim - (1 if source.ids is None else 2)
        if self.operation.pools or stack_ndim < self.operation.sink.stack_ndim:
            return self.parts
        slot_count = math.prod(slots_shape(types.primal.weights))
        sums_size = self.result_types(types).size
        source_size = math.prod(source.matrices.shape)
        if is_symbolic(source_size, slot_count, sums_size) or 2 * slot_count > MAX_COUNT:
            return self.parts
        return self._in_one_sum if source_size < sums_size else self.parts

    def _in_one_sum(self, x: Paired[Terms]) -> Array:
        x = jax.tree.map(plainly_typed, x)
        first, second = (replace(t, rates=None) for t in _tangent_terms(x.primal, x.tangent))
        axis = self.operation.sink.stack_ndim
        return self.operation(jax.tree.map(lambda *both: jnp.stack(both, axis), first, second))


@record
class Factors:
    """For each slot, two rows to multiply. One of the two has ids."""

    left: Source
    right: Source
    rates: Array | None = None


@dataclass(frozen=True)
class DotRows(ShardedOperation[Factors, Array]):
    """The inner product of each slot's two rows, or 0 if it lacks one."""

    def signature(self, x: Factors) -> Signature:
        slots = slots_operand(x.left.ids, x.right.ids)
        left = _source_operand(x.left, "left_rows", slots)
        right = _source_operand(x.right, "right_rows", slots)
        dtype = sum_dtype(x.left.matrices.dtype, x.right.matrices.dtype)
        dots = Result(slots.axes, dtype, Sum(("left_rows", "right_rows", "width"), dtype))
        return Signature.of(Factors(left, right, slots), dots)

    def run(self, shard: Shard, x: Factors) -> Array:
        def unpadded(array: Array) -> Array:
            has_columns = array.shape[-1] == shard.split("width").length  # Not so a block's scale.
            return shard.unpad(array, ("width",), 0) if has_columns else array

        def own(row_axis: str, source: Source) -> Source:
            matrices = jax.tree.map(unpadded, source.matrices)
            return _on_shard(shard, row_axis, replace(source, matrices=matrices))

        return kernels.dot_rows(shard, own("left_rows", x.left), own("right_rows", x.right))

    def jvp(self, x: Factors, dx: Factors) -> tuple[Array, Array | None]:
        terms = []
        if dx.left.matrices is not None:
            dots = self(Factors(overlaid(x.left, dx.left), x.right))
            terms.append(dots if x.rates is None else dots * x.rates)
        if dx.right.matrices is not None:
            terms.append(self(replace(x, right=overlaid(x.right, dx.right))))
        return self(x), added_up(terms) if terms else None

    def transpose(self, known: Factors, linear: Factors, cotangent: Array) -> Factors:
        x = overlaid(known, linear)
        if linear.left.matrices is not None:
            return replace(linear, left=_gradient(x.left, x.right, cotangent))
        return replace(linear, right=_gradient(x.right, x.left, cotangent, x.rates))

    def batch(self, batch: Batch[Factors]) -> Mapped[Array]:
        if codes := codes_not_to_copy(batch, batch.names.left.matrices):
            return batch.in_a_loop(self, codes)
        sources = batch.names.left, batch.names.right
        axis = min(_stack_ndim(batch, source) for source in sources)
        shared = [source.matrices for source in sources if _stack_ndim(batch, source) == axis]
        return Mapped(self(batch.along(axis, shared)), axis)


def _gradient(
    read: Source, other: Source, weights: Array | None = None, rates: Array | None = None
) -> Source:
    """The trilinear form's gradient in the matrices of `read`, which need only be a type."""
    sink = SinkType.of_gradient(read.matrices, read.side, has_ids=read.ids is not None)
    return Source(SumRows(sink, linear=True)(Terms(other, read.ids, weights, rates)))


def _source_operand(source: Source, row_axis: str, slots: Operand) -> Source:
    return Source(matrix_operand(source.matrices, None if source.ids is None else row_axis), slots)


def _on_shard(shard: Shard, row_axis: str, source: Source, read_padding: bool = False) -> Source:
    if source.ids is None:
        return source
    ids, side = ids_on_shard(shard, row_axis, source.ids, source.side, read_padding)
    return Source(source.matrices, ids, side)


def _stack_ndim(batch: Batch[Terms] | Batch[Factors], names: Source) -> int:
    return batch.ndim(names.matrices) - (1 if names.ids is None else 2)
