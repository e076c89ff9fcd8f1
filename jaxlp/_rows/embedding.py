"""The embedding lookup."""

import functools
from collections.abc import Hashable

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core.arguments import Data, compiled
from jaxlp._rows.lookup import Lookup, check_lookup
from jaxlp._rows.pool import Pool
from jaxlp._rows.slots import own_ids
from jaxlp._rows.types import PADDING, Side


def embedding(
    table: Data,
    ids: Data,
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
    table, ids, lookup = check_lookup(
        table,
        ids,
        dtype=dtype,
        padding_idx=padding_idx,
        max_norm=max_norm,
        scale_grad_by_freq=scale_grad_by_freq,
        vocab_axis_name=vocab_axis_name,
    )
    return _embed(table, ids, lookup)


@compiled("lookup")
def _embed(table: Array, ids: Array, lookup: Lookup) -> Array:
    ids = lookup.agreed(ids)
    if lookup.max_norm is None:
        return lookup.rows(table, ids, lookup.dtype)
    return _limited_rows(lookup, table, ids)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _limited_rows(lookup: Lookup, table: Array, ids: Array) -> Array:
    """As bags of one, which hold no f32 copy of the rows."""
    own = own_ids(lookup.vocabulary, ids, lookup.padding_id, read_padding=True)
    pool = Pool("sum", Side(PADDING), lookup.dtype, lookup.max_norm)
    return lookup.vocabulary.sum(pool(table=table, ids=own[..., None])["pooled"])


@_limited_rows.defjvp
def _limited_rows_jvp(
    lookup: Lookup, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    table, ids = primals
    d_table, _ = tangents
    return jax.jvp(lambda table: lookup.rows(table, ids, lookup.dtype), (table,), (d_table,))
