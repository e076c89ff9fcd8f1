"""A small table of the rows that a training step uses."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.sharding.specs import resharded, spec_of, varying_axes
from jaxlp._core.types import Size, is_symbolic
from jaxlp._rows.lookup import Lookup, check_lookup
from jaxlp._rows.sums.operations import rows_or_zeros
from jaxlp._rows.sums.updates import AfterReading, Distinct, Taken
from jaxlp._rows.types import PADDING


def take_rows(
    table: Data,
    ids: Data,
    *,
    dtype: DTypeLike | None = None,
    padding_idx: int | None = None,
    size: int | None = None,
) -> tuple[Array, Array, Array]:
    """Takes the distinct rows that a batch names, as a small table.

    A model that is differentiated in the small table gets a gradient for only those rows, which
    `add_rows` or `set_rows` can then write back. The small table stands in for the whole one::

        embedding(values, local_ids, padding_idx=-1) == embedding(table, ids)

    Args:
      table: `[V, D]` floats.
      ids: Integers of any shape.
      dtype: The dtype of `values`, by default the table's.
      padding_idx: An id whose row is not taken.
      size: How many distinct rows there is room for, by default `ids.size`. The lowest ids get the
        room first.

    Returns:
      The triple `(rows, values, local_ids)`.

      - `rows` is int32 `[size]`. It holds the distinct valid ids in ascending order, and then `V`
        as filler.
      - `values` is `[size, D]`. It holds those rows of the table, and zeros for the filler.
      - `local_ids` is int32 and shaped like `ids`. It holds each id's place in `rows`.

    Edge cases:
      - Padding becomes -1 in `local_ids`, whatever `padding_idx` was. So pass `padding_idx=-1` to
        the lookup that follows, where padding reads zeros and not its stored row.
      - An id that is outside the table, or that finds no room, becomes `size`. That is outside the
        small table, so it reads NaN.

    Example:
      >>> table = jnp.array([[0.0], [10.0], [20.0], [30.0]])
      >>> rows, values, local_ids = jaxlp.take_rows(table, jnp.array([3, 1, 3]))
      >>> rows.tolist(), values.tolist(), local_ids.tolist()
      ([1, 3, 4], [[10.0], [30.0], [0.0]], [1, 0, 1])
    """
    return _take(*check_take_rows(table, ids, size, dtype, padding_idx))


def check_take_rows(
    table: Data, ids: Data, size: Size | None, dtype: DTypeLike | None, padding_idx: int | None
) -> tuple[Array, Array, Lookup, Size]:
    table = arguments.matrix("table", table)  # One that is quantized has no rows to train.
    _, ids, lookup = check_lookup(table, ids, dtype, padding_idx)
    return table, ids, lookup, _check_size(size, ids)


def _check_size(size: Size | None, ids: Array) -> Size:
    if size is not None and is_symbolic(size):
        return size
    size = arguments.optional_integer("size", size)
    if size is not None and not 0 <= size <= arguments.MAX_COUNT:
        raise ValueError(f"size must be from 0 to {arguments.MAX_COUNT}, or None; got {size}")
    return ids.size if size is None else size


@compiled("lookup", "size")
def _take(table: Array, ids: Array, lookup: Lookup, size: Size) -> tuple[Array, Array, Array]:
    flat = resharded(ids).ravel()
    kept = lookup.is_kept(flat)
    distinct, places = Distinct(table.shape[0])(jnp.where(kept, flat, PADDING))
    room = min_dim(size, distinct.size)
    distinct = jnp.pad(distinct[:room], (0, size - room), constant_values=table.shape[0])
    places = jnp.where(places < room, places, size)
    rows = rows_or_zeros(table, distinct, lookup.dtype)
    if varying_axes(rows) == varying_axes(distinct):  # Otherwise this would change the ids' type.
        distinct = AfterReading()(Taken(distinct, rows))
    local_ids = jnp.where(kept, places, PADDING).reshape(ids.shape)
    return distinct, rows, resharded(local_ids, spec_of(ids))
