"""A head's two backward products from samples: a bag of its rows, and that bag's gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.jax_internals.tracing import max_dim
from jaxlp._core.loop.body import Chunk
from jaxlp._core.records import added, emptied
from jaxlp._core.sharding.signature import Shard, Sizes
from jaxlp._core.types import INT32, Size, is_symbolic
from jaxlp._loss.head.body import Inputs, OnLogits, depth_axis
from jaxlp._loss.head.head import Head
from jaxlp._loss.head.sparsify import Samples
from jaxlp._rows.quantized import Matrices, in_floats, read_dtype
from jaxlp._rows.sums import kernels, plain
from jaxlp._rows.types import PADDING, Side, Sink, Source

# A "dv" head is transposed in slabs of up to this many elements, unless they would be too narrow.
SLAB_ELEMENTS = 2**23
_NARROWEST_SLAB = 8
# The samples, their sort and the bags' lists hold about this many f32 for each slot.
_FLOATS_PER_SLOT = 13
# More slots than these go in parts, unless the head's f32 total would take more room than they do.
_SLOTS_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True)
class OnSlots(OnLogits):
    """A body for these products.

    Its chunk is usually all of a device's tokens, so the head's gradient needs no f32 total.
    """

    slots: Size  # For each token.

    def chunk_size(self, shard: Shard, asked: Size | None) -> Size:
        first = self.heads[0]
        elements = shard.split(self.class_axes[first]).length * shard.sizes[depth_axis(first)]
        as_large_as_the_total = 0 if is_symbolic(elements) else elements // _FLOATS_PER_SLOT
        return max_dim(max(_SLOTS_AT_ONCE, as_large_as_the_total) // max_dim(self.slots, 1), 1)

    def padding(self, shard: Shard, tokens: Size) -> Sizes:
        return {}

    def prepared(self, chunk: Chunk, x: Inputs, is_derivative: bool) -> Inputs:
        return x


def pull_samples(shard: Shard, head: Head, samples: Samples, wanted: Head, totals: Head) -> Head:
    """As in `Head.pull`. Each sum is in f32, and is rounded once."""
    slots = Samples(jnp.where(samples.values == 0, PADDING, samples.ids), samples.values)
    rows = _Kernels(shard, slots) if kernels.sum_rows.runs_on(shard) else _SlotBySlot(slots)
    classes = head.matrix.shape[head.projection.class_axis]
    on_columns = functools.partial(_on_columns, shard, classes)
    is_by_rows = head.projection.layout == "vd"

    hidden = matrix = bias = None
    if wanted.hidden is not None:
        pooled = functools.partial(rows.pooled, dtype=wanted.hidden.dtype)
        hidden = pooled(head.matrix) if is_by_rows else on_columns(pooled, head.matrix).T
    if wanted.matrix is not None:
        spread = functools.partial(rows.spread, classes=classes, dtype=wanted.matrix.dtype)
        matrix = spread(head.hidden) if is_by_rows else on_columns(spread, head.hidden.T)
    if wanted.bias is not None:
        ones = jnp.ones_like(slots.values[:, :1])
        bias = rows.spread(ones, classes, wanted.bias.dtype)[:, 0]
    found = dataclasses.replace(emptied(head), hidden=hidden, matrix=matrix, bias=bias)
    found = added(found, totals)
    return found.with_thin(
        lambda _: pull_samples(shard, head.thin, samples, wanted.thin, totals.thin)
    )


@dataclasses.dataclass(frozen=True)
class _Kernels:
    shard: Shard
    slots: Samples

    def pooled(self, table: Matrices, dtype: np.dtype) -> Array:
        """For each token, the weighted sum of its classes' rows."""
        source = Source(table, self.slots.ids, Side(PADDING))
        sink = Sink((self.slots.ids.shape[0], table.shape[1]), dtype, None)
        return kernels.sum_fixed_bags(self.shard, source, sink, self.slots.values, linear=True)

    def spread(self, rows: Array, classes: Size, dtype: np.dtype) -> Array:
        """For each class, the weighted sum of its tokens' rows."""
        sink = Sink((classes, rows.shape[1]), dtype, self.slots.ids, Side(PADDING))
        return kernels.sum_rows(self.shard, Source(rows), sink, self.slots.values, linear=True)


@dataclasses.dataclass(frozen=True)
class _SlotBySlot:
    """The kernels' usual stand-ins would hold a row for every slot."""

    slots: Samples

    def pooled(self, table: Matrices, dtype: np.dtype) -> Array:
        def add(total: Array, ids: Array, values: Array) -> Array:
            return total + values * plain.gather(Source(table, ids), values.dtype, linear=True)

        return self._summed(add, (self.slots.ids.shape[0], table.shape[1])).astype(dtype)

    def spread(self, rows: Array, classes: Size, dtype: np.dtype) -> Array:
        def add(total: Array, ids: Array, values: Array) -> Array:
            terms = values * rows.astype(values.dtype)
            return total.at[ids].add(terms, mode="drop", wrap_negative_indices=False)

        return self._summed(add, (classes, rows.shape[1])).astype(dtype)

    def _summed(
        self, add: Callable[[Array, Array, Array], Array], shape: tuple[Size, Size]
    ) -> Array:
        ids, values = self.slots.ids, self.slots.values

        def step(slot: Array, total: Array) -> Array:
            return add(total, ids[:, slot], values[:, slot, None])

        return jax.lax.fori_loop(0, ids.shape[1], step, jnp.zeros_like(values, shape=shape))


def slab_size(classes: int, depth: int) -> int:
    """How much of a head's depth to copy at once."""
    widest = max(SLAB_ELEMENTS // classes, _NARROWEST_SLAB)
    return depth if depth <= widest else 2 ** int(math.log2(widest))  # Whole vectors.


def _on_columns(
    shard: Shard, classes: Size, function: Callable[[Array], Array], array: Matrices
) -> Array:
    """`function(array.T).T`, for a function that takes each of the depth's columns by itself."""
    depth = array.shape[0]
    size = depth if is_symbolic(depth, classes) else slab_size(classes, depth)
    if size == depth:
        return function(in_floats(array).T).T

    # Kernels move the slabs. On a CPU, XLA would widen all of a bf16 result to update one.
    def step(index: Array, result: Array) -> Array:
        rows = index * size + jnp.arange(size, dtype=INT32)
        slab = kernels.gather(shard, Source(array, rows), read_dtype(array), linear=True)
        return kernels.set_rows(shard, result, rows, function(slab.T).T)

    whole = jax.eval_shape(lambda: function(in_floats(array).T).T)
    start = jnp.zeros_like(jax.tree.leaves(array)[0], whole.dtype, whole.shape)
    return jax.lax.fori_loop(np.int32(0), np.int32(ceil_div(depth, size)), step, start)
