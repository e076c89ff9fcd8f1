"""What lookups, bags and row updates mean. These hold the whole table, and every slot's row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp import _rows
from jaxlp._core.arguments import Data, Sharding, compiled, specifies
from jaxlp._core.arithmetic import positions
from jaxlp._core.specs import placed, resharded, rows_at, spec_of
from jaxlp._core.types import Size, sum_dtype
from jaxlp._rows import plain
from jaxlp._rows.embedding_bag import check_bags
from jaxlp._rows.lookup import Lookup, check_lookup
from jaxlp._rows.plain_bags import find_bags
from jaxlp._rows.scaling import divided, in_own_units, limit_norm, scale_tangent
from jaxlp._rows.sparse import check_size, resized
from jaxlp._rows.writes import check_update, check_values, flattened


@specifies(_rows.embedding)
def embedding(table: Data, ids: Data, out_sharding: Sharding | None, **keywords: Any) -> Array:
    table, ids, lookup = check_lookup(table, ids, **keywords)
    return _embedding(table, ids, lookup.placing(out_sharding, ids.ndim + 1))


@specifies(_rows.embedding_bag)
def embedding_bag(
    table: Data,
    ids: Data,
    offsets: Data | None,
    mode: str,
    weights: Data | None,
    out_sharding: Sharding | None,
    **keywords: Any,
) -> Array:
    table, ids, lookup = check_lookup(table, ids, **keywords)
    offsets, weights = check_bags(ids, offsets, weights, mode)
    lookup = lookup.placing(out_sharding, ids.ndim + (offsets is not None))
    return _embedding_bag(table, ids, offsets, weights, mode, lookup)


@specifies(_rows.take_rows)
def take_rows(
    table: Data, ids: Data, size: Size | None, **keywords: Any
) -> tuple[Array, Array, Array]:
    table, ids, lookup = check_lookup(table, ids, **keywords)
    return _take_rows(table, ids, lookup, check_size(size, ids))


@specifies(_rows.add_rows)
def add_rows(table: Data, rows: Data, updates: Data, key: Array | None) -> Array:
    return _add_rows(*check_update(table, rows, updates, key))


@specifies(_rows.set_rows)
def set_rows(table: Data, rows: Data, values: Data, key: Array | None) -> Array:
    return _set_rows(*check_values(table, rows, values, key))


_add_rows = compiled()(plain.add_rows)


@compiled()
def _set_rows(table: Array, rows: Array, values: Array, seeds: Array | None) -> Array:
    rows, values = flattened(table, rows, values, seeds)
    count = table.shape[0]
    named = jnp.where((rows >= 0) & (rows < count), rows, count)
    last = jnp.full(count + 1, -1, jnp.int32).at[named].max(positions(rows.shape, 0))[:-1]
    if rows.size == 0:
        return table
    is_named = jnp.expand_dims(last >= 0, range(1, table.ndim))
    stored = jnp.where(is_named, values[jnp.maximum(last, 0)], resharded(table))
    return resharded(stored, spec_of(table))


def _take(matrix: Array, ids: Array) -> Array:
    """`matrix[ids]`, with zeros for ids outside it."""
    inside = (ids >= 0) & (ids < matrix.shape[0])
    if matrix.shape[0] == 0:
        matrix = jnp.pad(matrix, [(0, 1), (0, 0)])
    return jnp.where(inside[..., None], rows_at(matrix, jnp.where(inside, ids, 0)), 0)


def _rows_of(table: Array, ids: Array, counted: Array, lookup: Lookup) -> Array:
    """Unrounded, with zeros for ids outside the table. Only `counted` slots make a frequency."""
    vocabulary = lookup.vocabulary
    wide = sum_dtype(table.dtype, lookup.dtype)
    rows = _take(vocabulary.gathered(table.astype(wide), axis=0), ids)
    if lookup.scale_grad_by_freq:
        counts = plain.scatter_sum(counted[..., None].astype(wide), ids, (vocabulary.total, 1))
        rows = scale_tangent(rows, 1 / jnp.maximum(_take(counts, ids), 1))
    return rows if lookup.max_norm is None else limit_norm(rows, lookup.max_norm)


@compiled("lookup")
def _embedding(table: Array, ids: Array, lookup: Lookup) -> Array:
    ids = lookup.agreed(ids)
    kept = lookup.is_kept(ids)
    rows = _rows_of(table, ids, kept, lookup)
    if lookup.padding_id is not None:
        rows = jnp.where(kept[..., None], rows, jax.lax.stop_gradient(rows))
    bad = kept & ~lookup.vocabulary.contains(ids)
    return placed(jnp.where(bad[..., None], jnp.nan, rows).astype(lookup.dtype), lookup.sharding)


@compiled("mode", "lookup")
def _embedding_bag(
    table: Array,
    ids: Array,
    offsets: Array | None,
    weights: Array | None,
    mode: str,
    lookup: Lookup,
) -> Array:
    vocabulary = lookup.vocabulary
    wide = sum_dtype(table.dtype, lookup.dtype)
    *lists, length = ids.shape
    shape = lists if offsets is None else [*lists, offsets.shape[-1] - 1]
    spec = spec_of(ids)[:-1]
    if offsets is None:
        offsets = jnp.broadcast_to(jnp.arange(2) * length, (*lists, 2))
    offsets = resharded(offsets).reshape(math.prod(lists), offsets.shape[-1])
    sound, bag_of = find_bags(vocabulary.agreed(offsets, -1), length)
    # From here on, the bags and the slots of all lists follow each other.
    bag_of = jnp.where(bag_of >= 0, bag_of + positions(bag_of.shape, 0) * sound.shape[1], -1)
    sound, bag_of = sound.ravel(), bag_of.ravel()
    ids = lookup.agreed(resharded(ids).ravel())
    weights = jnp.ones(ids.size, wide) if weights is None else resharded(weights).ravel()
    weights = vocabulary.agreed(weights.astype(wide), jnp.nan)
    bag_of = jnp.where(lookup.is_kept(ids), bag_of, -1)
    kept = bag_of >= 0

    def total(terms: Array) -> Array:
        return plain.scatter_sum(terms, bag_of, (sound.size, terms.shape[-1]))

    bad = (kept & ~vocabulary.contains(ids))[:, None]
    rows = jnp.where(kept[:, None], _rows_of(table, ids, kept, lookup), 0)
    weights = jnp.where(kept, weights, 0)[:, None]
    if mode == "sqrtn":
        weights = in_own_units(weights, total, lambda units: _take(units, bag_of))
    if mode == "max":
        rows = jnp.where(_is_first_max(jnp.where(bad, jnp.nan, rows), bag_of, sound.size), rows, 0)
    pooled = total(jnp.where(bad, jnp.nan, weights * rows))
    pooled = divided(mode, pooled, weights, total)
    pooled = jnp.where(sound[:, None], pooled, jnp.nan).astype(lookup.dtype)
    return placed(resharded(pooled.reshape(*shape, table.shape[1]), spec), lookup.sharding)


def _is_first_max(rows: Array, bag_of: Array, bags: Size) -> Array:
    """A NaN counts as the largest."""
    rows = jax.lax.stop_gradient(rows)
    group = bag_of + 1
    top = _take(jax.ops.segment_max(rows, group, bags + 1), group)
    slot = jnp.where((rows == top) | jnp.isnan(rows), positions(rows.shape, 0), rows.shape[0])
    return slot == _take(jax.ops.segment_min(slot, group, bags + 1), group)


@compiled("lookup", "size")
def _take_rows(table: Array, ids: Array, lookup: Lookup, size: Size) -> tuple[Array, Array, Array]:
    flat = resharded(ids).ravel()
    kept = lookup.is_kept(flat)
    rows, places = plain.distinct(jnp.where(kept, flat, -1), table.shape[0])
    rows, places = resized(rows, places, size, filler=table.shape[0])
    values = _take(table.astype(sum_dtype(table.dtype, lookup.dtype)), rows).astype(lookup.dtype)
    return rows, values, resharded(jnp.where(kept, places, -1).reshape(ids.shape), spec_of(ids))
