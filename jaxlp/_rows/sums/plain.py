"""What the kernels compute, in `jax.numpy`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.jax_internals.tracing import max_dim
from jaxlp._core.sharding.specs import out_sharding, rows_at, spec_of
from jaxlp._core.types import Shape, Size, sum_dtype
from jaxlp._rows.quantized import Matrices, Quantized, block_size, dequantized, repeated, with_grids
from jaxlp._rows.rounding import rounded
from jaxlp._rows.types import BAD_ID, PADDING, Side, Sink, Source, is_id, slots_shape


def stack_index(slots: Array, stack_ndim: int) -> list[Array]:
    return [positions(slots.shape, axis) + jnp.zeros_like(slots) for axis in range(stack_ndim)]


def read(source: Source, ndim: int, dtype: np.dtype, bad: float) -> tuple[Array, Array]:
    """Each slot's row, and whether it names one. The slots have `ndim` axes.

    Padding reads zeros, and any other id outside the matrices reads `bad`.
    """
    matrices, ids = source.matrices, source.ids
    if ids is None:
        assert not isinstance(matrices, Quantized)
        rows = jnp.expand_dims(matrices, range(matrices.ndim - 1, ndim))
        return rows.astype(dtype), jnp.ones((1,) * (ndim + 1), bool)
    padding = is_id(ids, source.side.padding_id)[..., None]
    named = ((ids >= 0) & (ids < matrices.shape[-2]))[..., None] & ~padding
    rows = _rows(matrices, ids).astype(dtype)
    return jnp.where(named, rows, jnp.where(padding, 0, jnp.array(bad, dtype))), named


def _rows(matrices: Matrices, ids: Array) -> Array:
    if isinstance(matrices, Quantized):
        return _dequantized_rows(matrices, ids)
    if 0 in matrices.shape[:-1]:  # JAX refuses to index an empty axis, even for no slots.
        sizes = matrices.shape[:-1]
        matrices = jnp.pad(matrices, [(0, int(size == 0)) for size in sizes] + [(0, 0)])
    return rows_at(matrices, *stack_index(ids, matrices.ndim - 2), ids)


def _dequantized_rows(matrices: Quantized, ids: Array) -> Array:
    *_, count, width = matrices.shape

    def of_grid(grid: Array) -> Array:
        return repeated(_rows(grid, ids // block_size(grid.shape[-2], count)), -1, width)

    return dequantized(with_grids(matrices, of_grid, values=_rows(matrices.values, ids)))


def gather(source: Source, dtype: np.dtype, linear: bool) -> Array:
    """With `linear`, padding and bad ids give zeros: that is the lookup's derivative."""
    ids, padding_id = source.ids, source.side.padding_id
    assert ids is not None
    if not linear and padding_id is not None:  # Padding inside the table reads its row.
        reads_zeros = (ids == padding_id) & ((ids < 0) | (ids >= source.matrices.shape[-2]))
        ids = jnp.where(reads_zeros, PADDING, jnp.where(ids < 0, BAD_ID, ids))
        source = Source(source.matrices, ids, Side(PADDING))
    return read(source, ids.ndim, dtype, bad=0 if linear else np.nan)[0]


def sum_rows(source: Source, sink: Sink, weights: Array | None, linear: bool) -> Array:
    """With `linear`, a bad id in the source adds zeros. Otherwise it adds NaNs."""
    slots = next(x for x in (source.ids, sink.ids, weights) if x is not None)
    wide = sum_dtype(source.matrices.dtype, sink.dtype)
    terms, named = read(source, slots.ndim, wide, bad=0 if linear else np.nan)
    factors = jnp.ones_like(slots, wide) if weights is None else weights.astype(wide)
    terms *= jnp.where(named, factors[..., None], 1)
    if sink.ids is None:
        return terms.sum(range(len(sink.shape) - 1, slots.ndim)).astype(sink.dtype)
    ids = jnp.where(is_id(sink.ids, sink.side.padding_id), PADDING, sink.ids)
    return scatter_sum(terms, ids, sink.shape).astype(sink.dtype)


def scatter_sum(terms: Array, ids: Array, shape: Shape) -> Array:
    """Matrices whose rows are the sums of the terms that name them. Other ids are dropped."""
    *stack, row_count, width = shape
    if 0 in shape or ids.size == 0:
        return jnp.zeros(shape, terms.dtype)
    named = (ids >= 0) & (ids < row_count)
    # XLA adds one term after another, so the error of a long sum would grow with its length.
    # Where there are many terms a row, they take turns among copies of it.
    copies = max_dim(math.prod(ids.shape[len(stack) :]) // (8 * row_count), 1)
    turn = (positions(ids.shape, -1) + jnp.zeros_like(ids)) % copies if ids.ndim else ids * 0
    index = (*stack_index(ids, len(stack)), turn, jnp.where(named, ids, 0))
    sharding = out_sharding(spec_of(terms)[: len(stack)], terms)
    zeros = jnp.zeros((*stack, copies, row_count, width), terms.dtype)
    sums = zeros.at[index].add(jnp.where(named[..., None], terms, 0), out_sharding=sharding)
    return sums.sum(-3)


def dot_rows(left: Source, right: Source) -> Array:
    ndim = len(slots_shape(left.ids, right.ids))
    wide = sum_dtype(left.matrices.dtype, right.matrices.dtype)
    left_rows, left_named = read(left, ndim, wide, bad=0)
    right_rows, right_named = read(right, ndim, wide, bad=0)
    return jnp.where(left_named & right_named, left_rows * right_rows, 0).sum(-1)


def distinct(ids: Array, row_count: Size) -> tuple[Array, Array]:
    """Along the last axis: the distinct ids below `row_count`, and each id's place there."""
    if ids.ndim > 1:
        return jax.vmap(functools.partial(distinct, row_count=row_count))(ids)
    (length,) = ids.shape
    keys = jnp.where((ids >= 0) & (ids < row_count), ids, row_count)
    keys, order = jax.lax.sort_key_val(keys, positions(ids.shape, 0))
    is_new = jnp.pad(keys, (1, 0), constant_values=-1)[:-1] != keys
    places = jnp.cumsum(is_new, dtype=jnp.int32) - 1
    found = jnp.full_like(keys, row_count).at[places].min(keys, indices_are_sorted=True)
    places = jnp.where(keys < row_count, places, length)
    return found, jnp.zeros_like(keys).at[order].set(places, unique_indices=True)


def add_rows(table: Array, ids: Array, updates: Array, seeds: Array | None) -> Array:
    """`updates` is `[*slots, width]`, and `seeds` is `[*stack, 2]`."""
    wide = sum_dtype(table.dtype, updates.dtype)
    exact = table.astype(wide) + scatter_sum(updates.astype(wide), ids, table.shape)
    return rounded(exact, table.dtype, seeds, positions(table.shape, -2))


def set_rows(table: Array, ids: Array, values: Array) -> Array:
    """`ids` is `[*stack, n]`, and names no row twice."""
    if ids.ndim > 1:
        return jax.vmap(set_rows)(table, ids, values)
    if 0 in table.shape:
        return table
    sharding = out_sharding(spec_of(table), table)
    return table.at[ids].set(
        values, mode="drop", wrap_negative_indices=False, out_sharding=sharding
    )
