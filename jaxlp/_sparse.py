"""Training steps that touch only the rows of a table that they use."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxlp import _arguments, _lookup, _route
from jaxlp._dense.rows import PADDING, Side
from jaxlp._types import resharded, spec_of


def take_rows(
    table: ArrayLike | Sequence[Any],
    ids: ArrayLike | Sequence[Any],
    *,
    dtype: DTypeLike | None = None,
    padding_idx: int | None = None,
) -> tuple[Array, Array, Array]:
    """Takes a small table of the rows that `ids` names, to differentiate in place of the whole.

    `embedding(values, local_ids, padding_idx=-1)` then stands for `embedding(table, ids)`.

    Args:
      table: `[V, D]` floats.
      ids: integers of any shape.
      dtype: the type of `values`, by default the table's.
      padding_idx: an id that is not taken.

    Returns:
      `rows`, int32 `[ids.size]`: the distinct valid ids, ascending, then `V` as filler.
      `values`, `[ids.size, D]`: those rows, with zeros for filler.
      `local_ids`, int32 like `ids`: each id's place in `rows`. Padding is -1, and an id outside the
      table is `ids.size`, which is out of range.

    Example:
      >>> rows, values, local_ids = jaxlp.take_rows(jnp.arange(5.0)[:, None], [3, 1, 3])
      >>> rows.tolist(), values.tolist(), local_ids.tolist()
      ([1, 3, 5], [[1.0], [3.0], [0.0]], [1, 0, 1])
    """
    return _take(*_lookup.check(table, ids, dtype, padding_idx))


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _take(table: Array, ids: Array, lookup: _lookup.Lookup) -> tuple[Array, Array, Array]:
    flat = resharded(ids).ravel()
    padding = jnp.zeros_like(flat, bool) if lookup.padding_id is None else flat == lookup.padding_id
    rows, places = lookup.operations.distinct(
        jnp.where(padding, PADDING, flat), rows=table.shape[0]
    )
    values = lookup.operations.gather(
        table, rows[:, None], side=Side(), dtype=lookup.dtype, linear=True
    )
    return (
        rows,
        values,
        resharded(jnp.where(padding, PADDING, places).reshape(ids.shape), spec_of(ids)),
    )


def add_rows(
    table: ArrayLike | Sequence[Any],
    rows: ArrayLike | Sequence[Any],
    updates: ArrayLike | Sequence[Any],
    *,
    key: Array | None = None,
) -> Array:
    """Adds `updates[i]` to row `rows[i]` in f32, and rounds once. In place if `table` is donated.

    Args:
      table: `[V, D]` floats.
      rows: integers of any shape. Repeats are summed first, and rows outside the table are dropped.
      updates: `[*rows.shape, D]` floats.
      key: a PRNG key. With one, a 16-bit table is rounded stochastically, so that updates smaller
        than its spacing still move it on average. Use a new key for each step.

    Returns:
      The new table.

    Example:
      >>> jaxlp.add_rows(jnp.zeros((2, 1)), [1, 1, 2], [[1.0], [2.0], [4.0]]).tolist()
      [[0.0], [3.0]]
    """
    table, updates = _arguments.table(table), _arguments.float_array("updates", updates)
    rows, _ = _arguments.indices("rows", rows, None)
    if updates.shape != (needed := (*rows.shape, table.shape[1])):
        raise ValueError(
            f"updates must have shape {needed}, a row for each of rows; got {updates.shape}"
        )
    try:
        seeds = jnp.zeros(0, jnp.uint32) if key is None else jax.random.bits(key, (2,), jnp.uint32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one PRNG key or None; got {key!r}") from error
    return _add(table, rows, updates, seeds, _route.use_kernels(table.dtype, updates.dtype))


@functools.partial(jax.jit, static_argnums=4, inline=True)
def _add(table: Array, rows: Array, updates: Array, seeds: Array, kernels: bool) -> Array:
    operations = _route.row_operations(kernels)
    return operations.add_rows(
        table, rows[..., None], updates[..., None, :], seeds.astype(jnp.int32)
    )
