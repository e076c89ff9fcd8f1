"""Parts of a head, for XLA, which would otherwise hold a copy of all of it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.loop.chunks import in_this_turn, sliced_in_a_loop
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.types import INT32, Size
from jaxlp._rows.quantized import Matrices, Quantized, block_size, with_grids


def sliced(shard: Shard, head: Matrices, axis: int, start: Array, length: Size) -> Matrices:
    if not isinstance(head, Quantized):
        return sliced_in_a_loop(shard, head, start, length, axis)
    values = sliced_in_a_loop(shard, head.values, start, length, axis)
    if shard.platform == "cuda" and shard.kernels and values.dtype == jnp.int4 and axis % 2 == 1:
        values = _widened_as_it_lies(values)
    return _with_their_grids(shard, head, axis, start + jnp.arange(length, dtype=INT32), values)


def taken(shard: Shard, head: Matrices, axis: int, places: Array) -> Matrices:
    if not isinstance(head, Quantized):
        return _taken(shard, head, axis, places)
    return _with_their_grids(shard, head, axis, places, _taken(shard, head.values, axis, places))


def _widened_as_it_lies(columns: Array) -> Array:
    """For a product with int4 columns, XLA would transpose the whole head before a loop."""
    flat = jax.lax.optimization_barrier(columns.astype(jnp.int8).ravel())
    return flat.reshape(columns.shape)


def _taken(shard: Shard, array: Array, axis: int, places: Array) -> Array:
    return jnp.take(in_this_turn(shard, array, places), places, axis, mode="clip")


def _with_their_grids(
    shard: Shard, head: Quantized, axis: int, places: Array, values: Array
) -> Quantized:
    def of_grid(grid: Array) -> Array:
        blocks = grid.shape[axis]
        if blocks == 1:
            return grid
        return _taken(shard, grid, axis, places // block_size(blocks, head.shape[axis]))

    return with_grids(head, of_grid, values)


def over_slabs(
    length: int, size: int, step: Callable[[Array, Array, Array], Array], found: Array
) -> Array:
    """Calls `step(start, is_new, found)` for each slab. The last may overlap the one before."""

    def turn(index: Array, found: Array) -> Array:
        start = jnp.minimum(index * size, length - size)
        return step(start, start + jnp.arange(size, dtype=INT32) >= index * size, found)

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(ceil_div(length, size)), turn, found)
