"""Pooled lookups."""

from collections.abc import Hashable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core.arguments import Data, Sharding, compiled
from jaxlp._core.sharding.specs import placed
from jaxlp._core.types import sum_dtype
from jaxlp._rows.bags.operations import Pool, TableBags
from jaxlp._rows.bags.segments import Segments
from jaxlp._rows.bags.winners import merge_maxima
from jaxlp._rows.lookup import Lookup, check_bags, check_lookup
from jaxlp._rows.quantized import Matrices, Quantized
from jaxlp._rows.slots import own_bag_ids
from jaxlp._rows.types import BAD_ID, Feature, Side


def embedding_bag(
    table: Data | Quantized,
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
    out_sharding: Sharding | None = None,
) -> Array:
    """Looks up bags of a table's rows, and pools each bag into one row.

    A bag is the last axis of `ids`, or with `offsets` a stretch of that axis. Its rows `r` and
    their weights `w` are pooled in f32, and the result is rounded once::

        "sum":    sum(w * r)
        "mean":   sum(w * r) / sum(w)
        "sqrtn":  sum(w * r) / sqrt(sum(w**2))
        "max":    max(r), in each column

    The rows are never all in memory at once, except in the derivatives of `max_norm`.

    Args:
      table: `[V, D]` floats, or a `Quantized`.
      ids: `[..., L]` integers for bags of `L` ids each, or `[..., n]` with `offsets`.
      offsets: `[..., B + 1]` integers that cut each list of `n` ids into `B` bags. Bag `b` is
        `ids[offsets[b]:offsets[b + 1]]`, and ids outside all bags are not read. The leading axes
        are those of `ids`.
      mode: `"sum"`, `"mean"`, `"sqrtn"` or `"max"`.
      weights: Differentiable factors shaped like `ids`, which are 1 by default. `"max"` takes none.
      dtype: The dtype of the result, by default the table's.
      padding_idx: An id that is left out of the pool and of its divisor.
      max_norm: As in `embedding`. It applies to each row before the pooling.
      scale_grad_by_freq: As in `embedding`.
      vocab_axis_name: As in `embedding`.
      out_sharding: The sharding of the result, as in `x.at[ids].get`. It is a `PartitionSpec` or a
        `NamedSharding`. By default the result is split like the ids and the table's width.

    Returns:
      The pooled rows, of shape `[..., D]`, or `[..., B, D]` with `offsets`.

    Edge cases:
      - An empty bag, or one whose divisor is 0, gives zeros.
      - An id outside `[0, V)`, other than `padding_idx`, makes its bag NaN and gets no gradient.
      - A bag whose offsets decrease, leave `[0, n]` or overlap an earlier bag is NaN, and passes no
        gradient.
      - Of entries that tie for a maximum, the first gets the derivative, in both modes.

    Example:
      >>> table = jnp.array([[1.0], [2.0], [4.0]])
      >>> jaxlp.embedding_bag(table, jnp.array([[0, 1], [2, -1]]), padding_idx=-1).tolist()
      [[3.0], [4.0]]
      >>> ids, offsets = jnp.array([0, 1, 2]), jnp.array([0, 2, 2, 3])  # Bags of 2, 0 and 1 ids.
      >>> jaxlp.embedding_bag(table, ids, offsets, mode="mean").tolist()
      [[1.5], [0.0], [4.0]]
    """
    table, ids, lookup = check_lookup(
        table, ids, dtype, padding_idx, max_norm, scale_grad_by_freq, vocab_axis_name
    )
    bags = check_bags(ids, offsets, weights, mode)
    return _pool(table, bags, lookup.placing(out_sharding, len(bags.bags_shape) + 1))


@compiled("lookup")
def _pool(table: Matrices, bags: Feature, lookup: Lookup) -> Array:
    vocabulary, side = lookup.vocabulary, Side(lookup.padding_id)
    wide = sum_dtype(table.dtype, lookup.dtype)
    bags = replace(bags, ids=lookup.agreed(bags.ids))
    if bags.offsets is not None:
        bags = replace(bags, offsets=vocabulary.agreed(bags.offsets, -1))
    if bags.weights is not None:
        bags = replace(bags, weights=vocabulary.agreed(bags.weights.astype(wide), jnp.nan))
    rates = None
    if lookup.scale_grad_by_freq:
        rates = lookup.inverse_counts(jnp.where(Segments(bags).is_held, bags.ids, BAD_ID), wide)

    if not vocabulary.axes:
        pool = Pool(side, lookup.dtype, lookup.max_norm, lookup.spec(table))
        return placed(pool(TableBags(table, bags, rates)).rows, lookup.sharding)
    ids, side = own_bag_ids(vocabulary, bags.ids, side)
    part = Pool(side, wide, lookup.max_norm)(TableBags(table, replace(bags, ids=ids), rates))
    if part.winners is None:
        pooled = vocabulary.sum(part.rows)
    else:
        pooled, _ = merge_maxima(vocabulary.axes, part.rows, part.winners)
    return placed(pooled.astype(lookup.dtype), lookup.sharding)
