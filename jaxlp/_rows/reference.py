"""What lookups, bags and row updates mean. These hold the whole table, and every slot's row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp import _rows
from jaxlp._core.arguments import Data, Sharding, compiled, specifies
from jaxlp._core.arithmetic import magnitude, mean_of, positions
from jaxlp._core.jax_internals.tracing import max_dim
from jaxlp._core.sharding.specs import out_sharding, placed, resharded, rows_at, spec_of
from jaxlp._core.types import INT32, Size, sum_dtype
from jaxlp._rows.lookup import Lookup, check_bags, check_lookup
from jaxlp._rows.quantized import Matrices, Quantized
from jaxlp._rows.reference_quantized import as_floats
from jaxlp._rows.reference_rounding import rounded
from jaxlp._rows.sparse import check_take_rows
from jaxlp._rows.sums.updates import Write
from jaxlp._rows.types import Feature
from jaxlp._rows.writes import check_update, check_values


@specifies(_rows.embedding)
def embedding(
    table: Data | Quantized, ids: Data, out_sharding: Sharding | None, **keywords: Any
) -> Array:
    table, ids, lookup = check_lookup(table, ids, **keywords)
    return _embedding(table, ids, lookup.placing(out_sharding, ids.ndim + 1))


@specifies(_rows.embedding_bag)
def embedding_bag(
    table: Data | Quantized,
    ids: Data,
    offsets: Data | None,
    mode: str,
    weights: Data | None,
    out_sharding: Sharding | None,
    **keywords: Any,
) -> Array:
    table, ids, lookup = check_lookup(table, ids, **keywords)
    bags = check_bags(ids, offsets, weights, mode)
    return _embedding_bag(table, bags, lookup.placing(out_sharding, len(bags.bags_shape) + 1))


@specifies(_rows.take_rows)
def take_rows(
    table: Data, ids: Data, size: Size | None, **keywords: Any
) -> tuple[Array, Array, Array]:
    return _take_rows(*check_take_rows(table, ids, size, **keywords))


@specifies(_rows.add_rows)
def add_rows(table: Data, rows: Data, updates: Data, key: Array | None) -> Array:
    return _add_rows(check_update(table, rows, updates, key))


@specifies(_rows.set_rows)
def set_rows(table: Data, rows: Data, values: Data, key: Array | None) -> Array:
    return _set_rows(check_values(table, rows, values, key))


@compiled()
def _add_rows(x: Write) -> Array:
    table, wide = x.table, sum_dtype(x.table.dtype, x.values.dtype)
    exact = resharded(table).astype(wide) + _sums(x.values.astype(wide), x.ids, table.shape[0])
    stored = rounded(exact, table.dtype, x.seeds, positions(table.shape, 0))
    return resharded(stored, spec_of(table))


@compiled()
def _set_rows(x: Write) -> Array:
    table, ids = x.table, resharded(x.ids).ravel()
    values = resharded(x.values).reshape(ids.size, math.prod(table.shape[1:]))
    values = rounded(values, table.dtype, x.seeds, ids[:, None]).reshape(ids.size, *table.shape[1:])
    count = table.shape[0]
    named = jnp.where((ids >= 0) & (ids < count), ids, count)
    last = jnp.full(count + 1, -1, jnp.int32).at[named].max(positions(ids.shape, 0))[:-1]
    if ids.size == 0:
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


def _sums(terms: Array, ids: Array, count: Size) -> Array:
    """`[count, width]`: for each id below `count`, the sum of its `[*ids.shape, width]` terms."""
    ids = resharded(ids).ravel()
    terms = resharded(terms).reshape(ids.size, terms.shape[-1])
    if 0 in (count, *terms.shape):
        return jnp.zeros((count, terms.shape[1]), terms.dtype)
    # One long chain of additions would lose digits, so an id's terms take turns among several.
    chains = max_dim(ids.size // (8 * count), 1)
    inside = (ids >= 0) & (ids < count)
    index = jnp.where(inside, ids, 0), positions(ids.shape, 0) % chains
    zeros = jnp.zeros((count, chains, terms.shape[1]), terms.dtype)
    terms = jnp.where(inside[:, None], terms, 0)
    return zeros.at[index].add(terms, out_sharding=out_sharding((), terms, ids)).sum(1)


@jax.custom_jvp
def _with_scaled_tangent(rows: Array, factors: Array) -> Array:
    return rows


_with_scaled_tangent.defjvps(lambda tangent, _result, _rows, factors: factors * tangent, None)


def _limited(rows: Array, max_norm: float) -> Array:
    """`rows * min(1, max_norm / norm)`. A row that is not finite stays as it is."""
    finite_rows = jnp.where(jnp.isfinite(rows).all(-1, keepdims=True), rows, 0)
    # In these units, the squares neither overflow nor vanish.
    unit = magnitude(abs(finite_rows).max(-1, keepdims=True, initial=0))
    scaled = finite_rows / unit
    squares = (scaled * scaled).sum(-1, keepdims=True)
    too_long = jnp.sqrt(jax.lax.stop_gradient(squares)) > max_norm / unit
    direction = scaled * jax.lax.rsqrt(jnp.where(too_long, squares, 1))
    return jnp.where(too_long, direction * max_norm, rows)


def _rows_of(table: Matrices, ids: Array, counted: Array, lookup: Lookup) -> Array:
    """Unrounded rows, or zeros outside the table. Only `counted` slots add to a frequency."""
    vocabulary = lookup.vocabulary
    wide = sum_dtype(table.dtype, lookup.dtype)
    rows = _take(vocabulary.gathered(as_floats(table).astype(wide), axis=0), ids)
    if lookup.scale_grad_by_freq:
        counts = _sums(counted[..., None].astype(wide), ids, vocabulary.total)
        rows = _with_scaled_tangent(rows, 1 / jnp.maximum(_take(counts, ids), 1))
    return rows if lookup.max_norm is None else _limited(rows, lookup.max_norm)


@compiled("lookup")
def _embedding(table: Matrices, ids: Array, lookup: Lookup) -> Array:
    ids = lookup.agreed(ids)
    kept = lookup.is_kept(ids)
    rows = _rows_of(table, ids, kept, lookup)
    if lookup.padding_id is not None:
        rows = jnp.where(kept[..., None], rows, jax.lax.stop_gradient(rows))
    bad = kept & ~lookup.vocabulary.contains(ids)
    return placed(jnp.where(bad[..., None], jnp.nan, rows).astype(lookup.dtype), lookup.sharding)


@compiled("lookup")
def _embedding_bag(table: Matrices, bags: Feature, lookup: Lookup) -> Array:
    ids, offsets, weights, mode = bags.ids, bags.offsets, bags.weights, bags.mode
    vocabulary = lookup.vocabulary
    wide = sum_dtype(table.dtype, lookup.dtype)
    *lists, length = ids.shape
    shape = bags.bags_shape
    spec = spec_of(ids)[:-1]
    if offsets is None:
        offsets = jnp.broadcast_to(jnp.arange(2) * length, (*lists, 2))
    offsets = resharded(offsets).reshape(math.prod(lists), offsets.shape[-1])
    sound, bag_of = _bags_of_slots(vocabulary.agreed(offsets, -1), length)
    ids = lookup.agreed(resharded(ids).ravel())
    weights = jnp.ones(ids.size, wide) if weights is None else resharded(weights).ravel()
    weights = vocabulary.agreed(weights.astype(wide), jnp.nan)
    bag_of = jnp.where(lookup.is_kept(ids), bag_of, -1)
    kept = bag_of >= 0

    def sum_bags(terms: Array) -> Array:
        return _sums(terms, bag_of, sound.size)

    bad = (kept & ~vocabulary.contains(ids))[:, None]
    rows = jnp.where(kept[:, None], _rows_of(table, ids, kept, lookup), 0)
    weights = jnp.where(kept, weights, 0)[:, None]
    if mode == "sqrtn":  # In each bag's own units, the squares neither overflow nor vanish.
        weights *= _take(1 / magnitude(sum_bags(abs(weights))), bag_of)
    if mode == "max":
        rows = jnp.where(_is_first_max(jnp.where(bad, jnp.nan, rows), bag_of, sound.size), rows, 0)
    pooled = sum_bags(jnp.where(bad, jnp.nan, weights * rows))
    if mode == "mean":
        pooled = mean_of(pooled, sum_bags(weights))
    if mode == "sqrtn":
        squares = sum_bags(weights * weights)
        pooled *= jnp.where(squares == 0, 0, jax.lax.rsqrt(jnp.where(squares == 0, 1, squares)))
    pooled = jnp.where(sound[:, None], pooled, jnp.nan).astype(lookup.dtype)
    return placed(resharded(pooled.reshape(*shape, table.shape[1]), spec), lookup.sharding)


def _bags_of_slots(offsets: Array, slots: Size) -> tuple[Array, Array]:
    """With the lists end to end: whether each bag is sound, and each slot's sound bag or -1.

    A bag is sound if both its offsets are in range, and neither is below an earlier one that is.
    """
    in_range = (offsets >= 0) & (offsets <= slots)
    highest = jax.lax.cummax(jnp.where(in_range, offsets, 0), axis=1)
    is_good = in_range & (offsets >= highest)
    sound = is_good[:, :-1] & is_good[:, 1:]

    lists, bags = sound.shape
    list_numbers = positions((lists, 1), 0)
    starts = jnp.where(highest < slots, highest + list_numbers * slots, -1)
    begun = _sums(jnp.ones((*starts.shape, 1), INT32), starts, lists * slots)
    last_begun = jnp.cumsum(begun.reshape(lists, slots), axis=1, dtype=INT32) - 1
    is_bag = (last_begun >= 0) & (last_begun < bags)
    bag_of = jnp.where(is_bag, last_begun + list_numbers * bags, -1).ravel()
    is_held = _take(sound.reshape(lists * bags, 1).astype(INT32), bag_of)[:, 0] > 0
    return sound.ravel(), jnp.where(is_held, bag_of, -1)


def _is_first_max(rows: Array, bag_of: Array, bags: Size) -> Array:
    """Whether each element is the first with its column's maximum in a bag. NaN is the largest."""
    rows = jax.lax.stop_gradient(rows)
    group = bag_of + 1
    top = _take(jax.ops.segment_max(rows, group, bags + 1), group)
    slot = jnp.where((rows == top) | jnp.isnan(rows), positions(rows.shape, 0), rows.shape[0])
    return slot == _take(jax.ops.segment_min(slot, group, bags + 1), group)


@compiled("lookup", "size")
def _take_rows(table: Array, ids: Array, lookup: Lookup, size: Size) -> tuple[Array, Array, Array]:
    flat = resharded(ids).ravel()
    kept = lookup.is_kept(flat)
    count = table.shape[0]
    uses = _sums(kept[:, None].astype(INT32), flat, count)
    place_of_row = jnp.cumsum(uses > 0, axis=0, dtype=INT32) - 1
    has_room = (uses > 0) & (place_of_row < size)
    place_of_row = jnp.where(has_room, place_of_row, size)
    # Both count from the filler's value, which is what nothing adds to.
    distinct = count + _sums(positions(uses.shape, 0) - count, place_of_row[:, 0], size)[:, 0]
    places = size + _take(place_of_row - size, flat)[:, 0]
    rows = _take(table.astype(sum_dtype(table.dtype, lookup.dtype)), distinct).astype(lookup.dtype)
    return distinct, rows, resharded(jnp.where(kept, places, -1).reshape(ids.shape), spec_of(ids))
