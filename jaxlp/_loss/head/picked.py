"""A head's logits at a few classes of each token: inner products with some of its rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import rounded_value
from jaxlp._core.loop.body import TOKENS, Chunk
from jaxlp._core.loop.chunks import sliced_in_a_loop
from jaxlp._core.loop.loop import in_chunks
from jaxlp._core.records import along, emptied, record
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.types import F16, F32, F64, INT32, is_symbolic
from jaxlp._loss.function import PerToken
from jaxlp._loss.head import slabs
from jaxlp._loss.head.body import Inputs
from jaxlp._loss.head.head import Head
from jaxlp._loss.head.sparse_products import SLAB_ELEMENTS, OnSlots, pull_samples, slab_size
from jaxlp._loss.head.sparsify import Samples
from jaxlp._rows.quantized import Matrices, Quantized, in_floats
from jaxlp._rows.sums.operations import DotRows, Factors, rows_or_zeros
from jaxlp._rows.types import PADDING, Side, Source


@record
class _Picks:
    ids: Array = along(TOKENS, ...)


def picked_logits(head: Head, kept: Array, ids: Array) -> Array:
    """This device's terms of them, before their shaping. An id that is no class gives 0."""
    x = Inputs(kept, (head.as_operand(),), _Picks(ids))
    return in_chunks(_Picking.of(x.logits, False, ids.shape[-1]), x, chunk_size=None).aux


@dataclasses.dataclass(frozen=True)
class _Picking(OnSlots):
    def results(self, x: Inputs) -> PerToken:
        return PerToken(aux=jax.ShapeDtypeStruct((1, self.slots), x.logits[0].wide))

    def values(self, chunk: Chunk, x: Inputs) -> PerToken:
        head, ids = self._own(chunk, x)
        found = _inner_products(chunk.shard, head, ids).astype(head.wide)
        if head.low_rank is not None:
            rounded = _rounded(head.thin.hidden, head.projection.dtype)
            thin = dataclasses.replace(head.thin, hidden=rounded)
            found += _inner_products(chunk.shard, thin, ids).astype(head.wide)
        if head.bias is not None:
            found += rows_or_zeros(head.bias[:, None], ids, head.wide)[..., 0]
        return PerToken(aux=found)

    def estimator(self, wanted: Inputs) -> "_Pulling":
        return _Pulling(self.class_axes, self.heads, self.may_ignore, self.slots)

    def _own(self, chunk: Chunk, x: Inputs) -> tuple[Head, Array]:
        (head,) = self.on_shard(chunk, x)
        return head, jnp.where(x.kept[:, None], head.classes.local(x.given.ids, PADDING), PADDING)


@dataclasses.dataclass(frozen=True)
class _Pulling(_Picking):
    """For a first gradient. It is exact, but made of calls that have no derivatives."""

    def pull(
        self, chunk: Chunk, x: Inputs, cotangents: PerToken, wanted: Inputs, totals: Inputs
    ) -> tuple[PerToken, Inputs]:
        head, ids = self._own(chunk, x)
        samples = Samples(ids, jnp.where(ids == PADDING, 0, cotangents.aux))
        gradient = pull_samples(chunk.shard, head, samples, wanted.head(0), totals.head(0))
        return PerToken(), emptied(x).with_side(0, gradient)


def _inner_products(shard: Shard, head: Head, ids: Array) -> Array:
    """A head that has to be transposed or rounded first is copied a little at a time."""
    projection, matrix = head.projection, head.matrix
    hidden = head.hidden.astype(F64) if projection.dtype == F64 else head.hidden
    is_by_rows = projection.layout == "vd"
    is_held = isinstance(matrix, Quantized) or _holds(projection.dtype, projection.head_dtype)

    def with_rows(rows: Matrices, ids: Array, hidden: Array) -> Array:
        return DotRows()(Factors(Source(rows, ids, Side(PADDING)), Source(hidden)))

    def with_part(part: Matrices, ids: Array, hidden: Array) -> Array:
        rows = in_floats(part) if is_by_rows else in_floats(part).T
        return with_rows(rows if is_held else _rounded(rows, projection.dtype), ids, hidden)

    if is_by_rows and is_held:
        return with_rows(matrix, ids, hidden)
    depth = hidden.shape[-1]
    classes = matrix.shape[projection.class_axis]
    if is_symbolic(classes, depth):
        return with_part(matrix, ids, hidden)

    if not is_symbolic(ids.size) and ids.size * depth <= SLAB_ELEMENTS and ids.size < classes:
        named = slabs.taken(shard, matrix, projection.class_axis, ids.ravel())
        places = jnp.arange(ids.size, dtype=INT32).reshape(ids.shape)
        return with_part(named, jnp.where(ids == PADDING, PADDING, places), hidden)

    size = slab_size(classes, depth)
    if size == depth:
        return with_part(matrix, ids, hidden)

    def add_slab(start: Array, is_new: Array, total: Array) -> Array:
        slab = slabs.sliced(shard, matrix, 1 if is_by_rows else 0, start, size)
        part = jnp.where(is_new[None], sliced_in_a_loop(shard, hidden, start, size, 1), 0)
        return total + with_part(slab, ids, part).astype(head.wide)

    return slabs.over_slabs(depth, size, add_slab, jnp.zeros_like(ids, head.wide))


def _rounded(array: Array, dtype: np.dtype) -> Array:
    """fp16 might not hold its derivatives, so those stay wide."""
    if dtype != F16 or array.dtype == F16:
        return array.astype(dtype)
    return rounded_value(array.astype(F32), F16)


def _holds(dtype: np.dtype, other: np.dtype) -> bool:
    return jnp.promote_types(other, dtype) == dtype
