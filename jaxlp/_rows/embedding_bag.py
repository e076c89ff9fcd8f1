"""Pooled lookups."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.arithmetic import mean_of, positions
from jaxlp._core.types import resharded, spec_of, sum_dtype
from jaxlp._rows.bags import FixedBags, RaggedBags
from jaxlp._rows.lookup import Lookup, check_lookup
from jaxlp._rows.types import BAD_ID, PADDING, Side, Source


def embedding_bag(
    table: Data,
    ids: Data,
    offsets: Data | None = None,
    *,
    mode: str = "sum",
    weights: Data | None = None,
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
    table, ids, lookup = check_lookup(
        table,
        ids,
        dtype=dtype,
        padding_idx=padding_idx,
        max_norm=max_norm,
        scale_grad_by_freq=scale_grad_by_freq,
        vocab_axis_name=vocab_axis_name,
    )
    offsets, weights = check_bags(ids, offsets, weights, mode)
    return _pool(table, ids, offsets, weights, mode, lookup)


def check_bags(
    ids: Array, offsets: Data | None, weights: Data | None, mode: str
) -> tuple[Array | None, Array | None]:
    """Returns the offsets and the weights."""
    arguments.choice("mode", mode, "sum", "mean", "max")
    if offsets is None and ids.ndim == 0:
        raise ValueError("ids must have shape [..., L]; got a scalar")
    if offsets is not None:
        offsets, _ = arguments.indices("offsets", offsets)
        if ids.ndim != 1:
            raise ValueError(f"ids must have shape [n] when there are offsets; got {ids.shape}")
        if offsets.ndim != 1 or offsets.size == 0:
            raise ValueError(f"offsets must have shape [B + 1]; got {offsets.shape}")
    if weights is None:
        return offsets, None
    if mode == "max":
        raise ValueError("weights need mode 'sum' or 'mean'; got 'max'")
    weights = arguments.real_array("weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(f"weights must have the ids' shape {ids.shape}; got {weights.shape}")
    return offsets, resharded(weights, spec_of(ids))


@compiled("mode", "lookup")
def _pool(
    table: Array,
    ids: Array,
    offsets: Array | None,
    weights: Array | None,
    mode: str,
    lookup: Lookup,
) -> Array:
    vocabulary = lookup.vocabulary
    wide = sum_dtype(table.dtype, lookup.dtype)
    ids = lookup.agreed(ids)
    kept = lookup.is_kept(ids)
    if weights is not None:
        weights = vocabulary.agreed(weights.astype(wide), jnp.nan)
    bags: FixedBags | RaggedBags = FixedBags()
    if offsets is not None:
        bags = RaggedBags.from_offsets(vocabulary.agreed(offsets, -1), ids.size)
        kept &= bags.holds
        ids = jnp.where(kept, jnp.where(ids < 0, BAD_ID, ids), PADDING)
        lookup = dataclasses.replace(lookup, padding_id=PADDING)

    dtype = wide if mode == "mean" or vocabulary.axes else lookup.dtype
    if mode == "max" or lookup.max_norm is not None:
        rows = jnp.where(kept[..., None], lookup.rows(table, ids, wide), 0)
        if mode == "max":
            rows = jnp.where(_is_first_max(bags, jax.lax.stop_gradient(rows), kept), rows, 0)
        # Each slot now has a matrix of one row.
        only_row = jnp.where(kept, jnp.where(vocabulary.contains(ids), 0, BAD_ID), PADDING)
        source = Source(rows[..., None, :], only_row.astype(jnp.int32), Side(PADDING))
        pooled = bags.pool(source, dtype, weights)
    else:
        rates = lookup.inverse_counts(ids, wide) if lookup.scale_grad_by_freq else None
        pooled = vocabulary.sum(bags.pool(Source(table, *lookup.own(ids)), dtype, weights, rates))

    if mode == "mean":
        counted = kept.astype(wide) if weights is None else jnp.where(kept, weights, 0)
        pooled = mean_of(pooled, bags.total(counted))
    if isinstance(bags, RaggedBags):
        pooled = jnp.where(bags.sound[:, None], pooled, jnp.nan)
    return pooled.astype(lookup.dtype)


def _is_first_max(bags: FixedBags | RaggedBags, rows: Array, kept: Array) -> Array:
    """A NaN counts as the largest."""
    kept = kept[..., None]
    top = bags.spread_max(jnp.where(kept, rows, -jnp.inf), -jnp.inf)
    on_top = kept & ((rows == top) | jnp.isnan(rows))
    earliness = -positions(rows.shape, -2)
    never = jnp.iinfo(jnp.int32).min
    return on_top & (earliness == bags.spread_max(jnp.where(on_top, earliness, never), never))
