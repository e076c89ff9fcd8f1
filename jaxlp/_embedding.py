"""The embedding lookup."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxlp import _lookup


def embedding(
    table: ArrayLike | Sequence[Any],
    ids: ArrayLike | Sequence[Any],
    *,
    dtype: DTypeLike | None = None,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    scale_grad_by_freq: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> Array:
    """Looks up rows of a table. The gradient is summed in f32 and rounded once.

    Args:
      table: `[V, D]` floats.
      ids: integers of any shape. An id outside `[0, V)` gives a row of NaNs and no gradient;
        negative ids do not wrap.
      dtype: the result's type, by default the table's. Only the gathered rows are cast.
      padding_idx: an id that is a constant, with zero tangent and gradient. It reads its stored
        row if it lies in the table, and zeros if it does not.
      max_norm: a gathered row with a larger L2 norm is scaled down to it, differentiably. The
        table is not changed.
      scale_grad_by_freq: divides each row's tangent and gradient by its id's count in this call.
      vocab_axis_name: inside `shard_map`, the mesh axis that splits the rows. `ids` and
        `padding_idx` then refer to the whole table.

    Returns:
      `[*ids.shape, D]` values of `dtype`.

    Example:
      >>> jaxlp.embedding(jnp.array([[10.0], [20.0]]), [1, -1, 2], padding_idx=-1).tolist()
      [[20.0], [0.0], [nan]]
    """
    return _embed(
        *_lookup.check(
            table, ids, dtype, padding_idx, max_norm, scale_grad_by_freq, vocab_axis_name
        )
    )


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _embed(table: Array, ids: Array, lookup: _lookup.Lookup) -> Array:
    return lookup.rows(table, ids[..., None], lookup.dtype)
