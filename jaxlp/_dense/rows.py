"""Gathers and sums of the rows that a list of slots names.

Matrices are `[*stack, rows, width]`, where `stack` is the first few axes of the slots. An array
with a value for each slot is `[*slots, 1]`, or `[*slots, 0]` to leave it out: ids are then 0, and
weights 1.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._types import out_sharding, positions, spec_of, sum_dtype

PADDING = -1
BAD_ID = -2


@dataclasses.dataclass(frozen=True)
class Side:
    """How slots name the rows of one stack of matrices.

    Attributes:
      padding_id: an id that names no row.
      bags: the rows are bags, whose ids are all valid and never decrease.
    """

    padding_id: int | None = None
    bags: bool = False


@dataclasses.dataclass(frozen=True)
class Target:
    """The matrices that a sum makes. `spec` shards their rows and columns on Explicit mesh axes."""

    stack_ndim: int
    rows: Any
    dtype: Any
    spec: tuple[Any, Any] = (None, None)


def left_out(like: Array, dtype: Any = jnp.int32) -> Array:
    return like[..., :0].astype(dtype)


def _index(
    shape: tuple[Any, ...], ids: Array, side: Side
) -> tuple[tuple[Array, ...], Array, Array]:
    """Each slot's index into matrices of `shape`, whether it is padding, and whether in range."""
    ids = ids.sum(-1, dtype=jnp.int32)
    padding = jnp.zeros_like(ids, bool) if side.padding_id is None else ids == side.padding_id
    stack = (positions(ids.shape, axis) + jnp.zeros_like(ids) for axis in range(len(shape) - 2))
    return (*stack, ids), padding[..., None], ((ids >= 0) & (ids < shape[-2]))[..., None]


def _read(matrices: Array, ids: Array, side: Side, dtype: Any) -> tuple[Array, Array, Array]:
    index, padding, in_range = _index(matrices.shape, ids, side)
    wide = matrices.astype(sum_dtype(matrices.dtype, dtype))  # So that the transpose sums in f32.
    if 0 in wide.shape[:-1]:  # JAX refuses to index an empty axis, even for no slots.
        wide = jnp.pad(wide, [(0, int(size == 0)) for size in wide.shape[:-1]] + [(0, 0)])
    sharding = out_sharding(spec_of(ids), ids, matrices)
    return wide.at[index].get(mode="clip", out_sharding=sharding), padding, in_range


def gather(table: Array, ids: Array, *, side: Side, dtype: Any, linear: bool) -> Array:
    """With `linear`, padding and bad ids give zeros: that is the lookup's derivative."""
    rows, padding, in_range = _read(table, ids, side, dtype)
    constant: Any = 0.0
    if not linear:
        constant = jnp.where(padding, jnp.where(in_range, jax.lax.stop_gradient(rows), 0), jnp.nan)
    return jnp.where(in_range & ~padding, rows, constant).astype(dtype)


def sum_rows(
    matrices: Array,
    from_ids: Array,
    to_ids: Array,
    weights: Array,
    *,
    sides: tuple[Side, Side],
    target: Target,
    linear: bool,
) -> Array:
    rows, padding, in_range = _read(matrices, from_ids, sides[0], target.dtype)
    counts = in_range & ~padding
    terms = jnp.where(counts, rows, 0)
    if weights.shape[-1] != 0:
        terms *= jnp.where(counts, weights, 0).astype(terms.dtype)
    if not linear:
        terms = jnp.where(in_range | padding, terms, jnp.nan)
    shape = (*to_ids.shape[: target.stack_ndim], target.rows, terms.shape[-1])
    if 0 in shape:
        return jnp.zeros(shape, target.dtype)
    (*stack, ids), padding, in_range = _index(shape, to_ids, sides[1])
    index = (*stack, jnp.where((in_range & ~padding)[..., 0], ids, target.rows))
    sharding = out_sharding(spec_of(terms)[: target.stack_ndim], terms)
    sums = jnp.zeros(shape, terms.dtype).at[index].add(terms, mode="drop", out_sharding=sharding)
    return sums.astype(target.dtype)


def dot_rows(left: Array, right: Array, *ids: Array, sides: tuple[Side, Side]) -> Array:
    (a, a_padding, a_in_range), (b, b_padding, b_in_range) = (
        _read(*operands, jnp.float32) for operands in zip((left, right), ids, sides, strict=True)
    )
    counts = a_in_range & b_in_range & ~a_padding & ~b_padding
    return jnp.where(counts, (a * b).sum(-1, keepdims=True), 0)


def distinct(ids: Array, *, rows: Any) -> tuple[Array, Array]:
    """Along the last axis: the distinct ids below `rows`, and the place of each id among them."""
    if ids.ndim > 1:
        return jax.vmap(functools.partial(distinct, rows=rows))(ids)
    (length,) = ids.shape
    keys = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    keys, order = jax.lax.sort_key_val(keys, positions(ids.shape, 0))
    places = jnp.cumsum(jnp.pad(keys, (1, 0), constant_values=-1)[:-1] != keys, dtype=jnp.int32) - 1
    found = jnp.full_like(keys, rows).at[places].min(keys, indices_are_sorted=True)
    places = jnp.where(keys < rows, places, length)
    return found, jnp.zeros_like(keys).at[order].set(places, unique_indices=True)


def add_rows(table: Array, ids: Array, updates: Array, seeds: Array) -> Array:
    """`updates` is `[*slots, 1, width]`. `seeds` is `[*stack, 2]`, or `[*stack, 0]` for none."""
    target = Target(table.ndim - 2, table.shape[-2], sum_dtype(table.dtype, updates.dtype))
    absent = left_out(ids)
    sums = sum_rows(
        updates, absent, ids, absent, sides=(Side(), Side()), target=target, linear=True
    )
    exact = table.astype(sums.dtype) + sums
    if seeds.shape[-1] != 0 and table.dtype.itemsize == 2:
        exact = _round_stochastically(exact.astype(jnp.float32), seeds, table.dtype)
    return exact.astype(table.dtype)


def _mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _round_stochastically(x: Array, seeds: Array, dtype: Any) -> Array:
    """Draws the same bits as cc/embedding/math.h."""
    row, column = (
        (positions(x.shape, i) + seeds[..., i, None, None]).view(jnp.uint32) for i in (-2, -1)
    )
    noise = _mix(column * np.uint32(0x9E3779B9) + _mix(row))
    dropped = np.uint32(2 ** (23 - jnp.finfo(dtype).nmant) - 1)
    smallest = np.float32(2**-14 if dtype == jnp.float16 else 0)
    offset = jnp.where(abs(x) < smallest, smallest, np.float32(0))
    bits = ((abs(x) + offset).view(jnp.uint32) + (noise & dropped)) & ~dropped
    return jnp.where(jnp.isnan(x), x, jnp.copysign(bits.view(jnp.float32) - offset, x))


@_round_stochastically.defjvp
def _rounding_jvp(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _round_stochastically(primals[0], primals[1], dtype), tangents[0]
