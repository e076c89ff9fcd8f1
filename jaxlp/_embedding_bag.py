"""Pooled lookups."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxlp import _arguments, _lookup
from jaxlp._bags import FixedBags, RaggedBags
from jaxlp._dense.rows import BAD_ID, PADDING, Side, left_out
from jaxlp._lookup import Lookup
from jaxlp._types import positions, resharded, spec_of, sum_dtype

Bags = FixedBags | RaggedBags


def embedding_bag(
    table: ArrayLike | Sequence[Any],
    ids: ArrayLike | Sequence[Any],
    offsets: ArrayLike | Sequence[Any] | None = None,
    *,
    mode: str = "sum",
    weights: ArrayLike | Sequence[Any] | None = None,
    dtype: DTypeLike | None = None,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    scale_grad_by_freq: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> Array:
    """Pools bags of a table's rows in f32, and rounds once.

    Only `"max"` and `max_norm` hold all the gathered rows in memory.

    Args:
      table: `[V, D]` floats.
      ids: `[..., L]` integers, pooled over the last axis, or `[n]` with `offsets`. An id outside
        `[0, V)` makes its bag NaN, and gets no gradient.
      offsets: `[B + 1]` integers. Bag `b` is `ids[offsets[b]:offsets[b + 1]]`. If its offsets
        decrease, leave `[0, n]` or start before an earlier one, it is NaN and passes no gradient.
      mode: `"sum"`, `"mean"` or `"max"`. An empty bag is zeros. A tie for the maximum goes to the
        first entry.
      weights: differentiable factors shaped like `ids`; not for `"max"`. The mean divides by their
        sum, and is zeros if that is 0.
      dtype: the result's type, by default the table's.
      padding_idx: an id that is left out of the pool and of the mean's count.
      max_norm: as in `embedding`.
      scale_grad_by_freq: as in `embedding`.
      vocab_axis_name: as in `embedding`.

    Returns:
      `[..., D]` or `[B, D]` values of `dtype`.

    Example:
      >>> table = jnp.array([[1.0], [2.0], [4.0]])
      >>> jaxlp.embedding_bag(table, [0, 1, 2], [0, 2, 2, 3], mode="mean").tolist()
      [[1.5], [0.0], [4.0]]
    """
    table, ids, lookup = _lookup.check(
        table, ids, dtype, padding_idx, max_norm, scale_grad_by_freq, vocab_axis_name
    )
    mode = _arguments.choice("mode", mode, "sum", "mean", "max")
    if offsets is None and ids.ndim == 0:
        raise ValueError("ids must have shape [..., L]; got a scalar")
    if offsets is not None:
        offsets, _ = _arguments.indices("offsets", offsets, None)
        if ids.ndim != 1:
            raise ValueError(f"ids must have shape [n] when there are offsets; got {ids.shape}")
        if offsets.ndim != 1 or offsets.size == 0:
            raise ValueError(f"offsets must have shape [B + 1]; got {offsets.shape}")
    if weights is not None:
        if mode == "max":
            raise ValueError("weights need mode 'sum' or 'mean'; got 'max'")
        weights = _arguments.real_array("weights", weights)
        if weights.shape != ids.shape:
            raise ValueError(f"weights must have the ids' shape {ids.shape}; got {weights.shape}")
        weights = resharded(weights, spec_of(ids))
    return _pool(table, ids, offsets, weights, mode, lookup)


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)
def _pool(
    table: Array,
    ids: Array,
    offsets: Array | None,
    weights: Array | None,
    mode: str,
    lookup: Lookup,
) -> Array:
    ids, wide = ids[..., None], sum_dtype(table.dtype, lookup.dtype)
    kept = jnp.full_like(ids, True, bool) if lookup.padding_id is None else ids != lookup.padding_id
    bags: Bags = FixedBags(lookup.operations)
    if offsets is not None:
        bags = RaggedBags.from_offsets(lookup.operations, offsets, ids.shape[0])
        kept &= bags.holds
        ids = jnp.where(kept, jnp.where(ids < 0, BAD_ID, ids), PADDING)
        lookup = dataclasses.replace(lookup, padding_id=PADDING)
    factors = left_out(ids, wide) if weights is None else weights[..., None].astype(wide)

    dtype = wide if mode == "mean" else lookup.dtype
    if mode == "max" or lookup.max_norm is not None:
        rows = jnp.where(kept, lookup.rows(table, ids, wide), 0)
        if mode == "max":
            rows = jnp.where(_is_first_max(bags, jax.lax.stop_gradient(rows), kept), rows, 0)
        valid = (ids >= 0) & (ids < lookup.share(table).total)
        only_row = jnp.where(kept, jnp.where(valid, 0, BAD_ID), PADDING).astype(jnp.int32)
        pooled = bags.pool(rows[..., None, :], only_row, Side(PADDING), factors, dtype)
    else:
        pooled = _weighted_sum(table, ids, factors, bags, lookup, dtype)

    if mode == "mean":
        total = bags.total(kept.astype(wide) if weights is None else jnp.where(kept, factors, 0))
        pooled /= jnp.where(total == 0, jnp.inf, total)  # Zeros, unless the sum is NaN.
    if isinstance(bags, RaggedBags):
        pooled = jnp.where(bags.sound, pooled, jnp.nan)
    return pooled.astype(lookup.dtype)


def _weighted_sum(
    table: Array, ids: Array, factors: Array, bags: Bags, lookup: Lookup, dtype: Any
) -> Array:
    local, side = lookup.localize(table, ids)
    if not lookup.scale_grad_by_freq and not lookup.vocab_axes:
        return bags.pool(table, local, side, factors, dtype)

    def pool(table: Array, factors: Array) -> Array:
        return lookup.across_shards(bags.pool(table, local, side, factors, factors.dtype))

    if not lookup.scale_grad_by_freq:
        return pool(table, factors)
    # The value, and the derivative in the weights, come from the table as a constant. That in
    # the table comes from a sum with scaled weights, whose value is never computed.
    constant, scaled = (
        jax.lax.stop_gradient(table),
        lookup.inverse_counts(table, ids, factors.dtype),
    )
    if factors.shape[-1] != 0:
        scaled *= factors
    return pool(constant, factors) + _tangent_only(pool(table, scaled) - pool(constant, scaled))


@jax.custom_jvp
def _tangent_only(x: Array) -> Array:
    return jnp.where(False, x, 0)  # Unlike plain zeros, this is mapped under `vmap` if `x` is.


_tangent_only.defjvps(lambda tangent, *_: tangent)


def _is_first_max(bags: Bags, rows: Array, kept: Array) -> Array:
    """A NaN counts as the largest."""
    top = bags.spread_max(jnp.where(kept, rows, -jnp.inf), -jnp.inf)
    on_top = kept & ((rows == top) | jnp.isnan(rows))
    earliness, never = -positions(rows.shape, -2), jnp.iinfo(jnp.int32).min
    return on_top & (earliness == bags.spread_max(jnp.where(on_top, earliness, never), never))
