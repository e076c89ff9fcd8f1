"""The embedding lookup."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core.arguments import Data, Sharding, compiled
from jaxlp._core.sharding.specs import NO_SPEC, placed
from jaxlp._core.types import sum_dtype
from jaxlp._rows.bags.operations import Pool, TableBags
from jaxlp._rows.bags.scaling import limit_norm, scale_tangent
from jaxlp._rows.lookup import Lookup, check_lookup
from jaxlp._rows.quantized import Matrices, Quantized
from jaxlp._rows.slots import own_ids
from jaxlp._rows.sums.operations import Gather
from jaxlp._rows.types import PADDING, Feature, Side, Source


def embedding(
    table: Data | Quantized,
    ids: Data,
    *,
    dtype: DTypeLike | None = None,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    scale_grad_by_freq: bool = False,
    vocab_axis_name: Hashable | None = None,
    out_sharding: Sharding | None = None,
) -> Array:
    """Looks up rows of a table.

    It has the meaning of::

        table[ids].astype(dtype)

    Each row's gradient is summed in f32 over all its uses, and is rounded once to the table's
    dtype. So an f32 table that is read in bf16 gets a gradient that never met a 16-bit sum.

    Args:
      table: `[V, D]` floats, or a `Quantized`.
      ids: Integers of any shape.
      dtype: The dtype of the result, by default the table's. Only the rows that are read are cast.
      padding_idx: An id whose row is a constant, with a tangent and gradient of zero. It reads its
        stored row if it lies in the table, and zeros if it does not, as -1 does.
      max_norm: A row that is read with a larger L2 norm is scaled down to this norm,
        differentiably. The table is not changed.
      scale_grad_by_freq: Whether to divide each row's tangent and gradient by the number of times
        that its id occurs in this call.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the rows. `ids` and
        `padding_idx` then refer to the whole table.
      out_sharding: The sharding of the result, as in `x.at[ids].get`. It is a `PartitionSpec` or a
        `NamedSharding`. By default the result is split like the ids and the table's width.

    Returns:
      The rows, of shape `[*ids.shape, D]`.

    Edge cases:
      - An id outside `[0, V)`, other than `padding_idx`, gives a row of NaNs and no gradient.
        Negative ids do not count from the end.
      - A row that holds an infinity passes through `max_norm` unscaled.
      - `scale_grad_by_freq` scales only derivatives, so `jax.linear_transpose` of the lookup itself
        does not see it.

    Example:
      >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0]])
      >>> jaxlp.embedding(table, jnp.array([1, 0, -1]), padding_idx=-1).tolist()
      [[3.0, 4.0], [1.0, 2.0], [0.0, 0.0]]
    """
    table, ids, lookup = check_lookup(
        table, ids, dtype, padding_idx, max_norm, scale_grad_by_freq, vocab_axis_name
    )
    return _embed(table, ids, lookup.placing(out_sharding, ids.ndim + 1))


@compiled("lookup")
def _embed(table: Matrices, ids: Array, lookup: Lookup) -> Array:
    look_up = _gathered if lookup.max_norm is None else _limited_in_one_call
    return placed(look_up(lookup, table, lookup.agreed(ids)), lookup.sharding)


def _gathered(lookup: Lookup, table: Matrices, ids: Array) -> Array:
    """Gathers the rows, and then applies the options to them."""
    vocabulary = lookup.vocabulary
    is_scaled = lookup.max_norm is not None or lookup.scale_grad_by_freq
    dtype = sum_dtype(table.dtype, lookup.dtype) if is_scaled else lookup.dtype
    if vocabulary.axes:
        own = own_ids(vocabulary, ids, lookup.padding_id, read_padding=True)
        rows = Gather(dtype)(Source(table, own, Side(PADDING)))
        if lookup.padding_id is not None:
            rows = jnp.where(lookup.is_kept(ids)[..., None], rows, jax.lax.stop_gradient(rows))
        rows = vocabulary.sum(rows)
    else:
        spec = NO_SPEC if is_scaled else lookup.spec(table)
        rows = Gather(dtype, spec=spec)(Source(table, ids, Side(lookup.padding_id)))
    if lookup.scale_grad_by_freq:
        rows = scale_tangent(rows, lookup.inverse_counts(ids, dtype)[..., None])
    if lookup.max_norm is not None:
        rows = limit_norm(rows, lookup.max_norm)
    return rows.astype(lookup.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _limited_in_one_call(lookup: Lookup, table: Matrices, ids: Array) -> Array:
    """The value of `_gathered` with `max_norm`, as bags of one, which need no f32 copy of rows."""
    own = own_ids(lookup.vocabulary, ids, lookup.padding_id, read_padding=True)
    pool = Pool(Side(PADDING), lookup.dtype, lookup.max_norm)
    return lookup.vocabulary.sum(pool(TableBags(table, Feature(own[..., None]))).rows)


@_limited_in_one_call.defjvp
def _limited_jvp(
    lookup: Lookup, primals: tuple[Matrices, Array], tangents: tuple[Matrices, Array]
) -> tuple[Array, Array]:
    (table, ids), (d_table, _) = primals, tangents
    return jax.jvp(lambda table: _gathered(lookup, table, ids), (table,), (d_table,))
