"""The embedding lookup."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxlp import _arguments, _dense, _route
from jaxlp._primitives import embedding as primitives


def embedding(
    table: ArrayLike | Sequence[Any],
    ids: ArrayLike | Sequence[Any],
    *,
    dtype: DTypeLike | None = None,
    padding_idx: int | None = None,
) -> Array:
    """Looks up rows of a table. The gradient is summed in f32 and rounded once.

    Args:
      table: `[V, D]` floats.
      ids: integers of any shape. An id outside `[0, V)` gives a row of NaNs and no gradient;
        negative ids do not wrap.
      dtype: the result's type, by default the table's. Only the gathered rows are cast.
      padding_idx: an id that is a constant, with zero tangent and gradient. It reads its stored
        row if it lies in the table, and zeros if it does not.

    Returns:
      `[*ids.shape, D]` values of `dtype`.

    Example:
      >>> jaxlp.embedding(jnp.array([[10.0], [20.0]]), [1, -1, 2], padding_idx=-1).tolist()
      [[20.0], [0.0], [nan]]
    """
    table = _arguments.float_array("table", table)
    if table.ndim != 2:
        raise ValueError(f"table must have shape [V, D]; got {table.shape}")
    dtype = _arguments.float_dtype("dtype", table.dtype if dtype is None else dtype)
    ids, padding_id = _arguments.indices("ids", ids, _arguments.integer("padding_idx", padding_idx))
    _arguments.check_count("table", table.shape[0], "rows")
    _arguments.check_count("table", table.shape[1], "columns")
    _arguments.check_count("ids", ids.size, "ids")
    return _lookup(table, ids, dtype, padding_id, _route.use_kernels(table.dtype, dtype))


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=True)
def _lookup(table: Array, ids: Array, dtype: Any, padding_id: int | None, kernels: bool) -> Array:
    gather = primitives.gather if kernels else _dense.gather
    return gather(table, ids, dtype=dtype, padding_id=padding_id, linear=False)
