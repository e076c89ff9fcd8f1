"""Gathering rows of a table and summing rows into one: linear maps that transpose into each other.

Tables are `[*stack, V, D]`, ids `[*stack, *tokens]` and gathered rows `[*stack, *tokens, D]`. The
`stack` axes come from `vmap`.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray, max_dim, min_dim
from jax.interpreters import ad, batching

from jaxlp import _arguments, _dense
from jaxlp._primitives import backends, kernel

_NO_PADDING = 2**32

# The scatter cuts its sorted ids into slices, each with two rows of f32 scratch. More slices mean
# more threads at work. The order of the sums follows from these numbers.
_MIN_SLICE_LENGTH = 32
_MAX_SLICES = 2048
_MAX_SLICE_COLUMNS = 2**22


def gather(table: Array, ids: Array, *, dtype: Any, padding_id: int | None, linear: bool) -> Array:
    """With `linear`, padding and bad ids give zeros: that is the lookup's derivative."""
    operands = kernel.vary_together(table, ids)
    return gather_p.bind(*operands, dtype=dtype, padding_id=padding_id, linear=linear)[0]


def _scatter_sum(updates: Array, ids: Array, **params: Any) -> Array:
    return scatter_sum_p.bind(*kernel.vary_together(updates, ids), **params)[0]


def _check_sizes(table_shape: Sequence[Any], ids: ShapedArray) -> None:
    _arguments.check_count("table", math.prod(table_shape[:-1]), "rows")
    _arguments.check_count("ids", ids.size, "ids")


def _gather_type(table: ShapedArray, ids: ShapedArray, *, dtype: Any, **_: Any) -> list[Any]:
    _check_sizes(table.shape, ids)
    like = table if ids.sharding.mesh.empty else ids
    return [kernel.array_type(like, (*ids.shape, table.shape[-1]), dtype, ids.sharding.spec)]


def _scatter_type(
    updates: ShapedArray, ids: ShapedArray, *, rows: Any, stack_ndim: int, dtype: Any, **_: Any
) -> list[Any]:
    shape = (*ids.shape[:stack_ndim], rows, updates.shape[-1])
    _check_sizes(shape, ids)
    return [kernel.array_type(updates, shape, dtype, tuple(updates.sharding.spec)[:stack_ndim])]


def _padding_attribute(padding_id: int | None) -> dict[str, Any]:
    return {"padding_id": np.int64(_NO_PADDING if padding_id is None else padding_id)}


def _gather_call(*_: ShapedArray, padding_id: int | None, linear: bool, **__: Any) -> kernel.Call:
    return kernel.Call({**_padding_attribute(padding_id), "linear": linear})


def _scatter_call(updates: ShapedArray, ids: ShapedArray, **params: Any) -> kernel.Call:
    (table,) = _scatter_type(updates, ids, **params)
    width = table.shape[-1]
    most = min_dim(_MAX_SLICES, _MAX_SLICE_COLUMNS // max_dim(width, 1))
    slices = max_dim(min_dim(ids.size // _MIN_SLICE_LENGTH, most), 1)
    scratch = [
        ShapedArray((2, ids.size, 2), np.int32),
        ShapedArray((backends.cpu.sort_counters,), np.int32),
        ShapedArray(table.shape[:-1], np.uint8),
        ShapedArray((slices, 2, width), np.float32),
    ]
    return kernel.Call(_padding_attribute(params["padding_id"]), scratch)


def _dense_scatter(updates: Array, ids: Array, **params: Any) -> list[Array]:
    (table,) = _scatter_type(jax.typeof(updates), jax.typeof(ids), **params)
    zeros, _ = kernel.vary_together(jnp.zeros(table.shape, table.dtype), updates)
    lookup = {"dtype": updates.dtype, "padding_id": params["padding_id"], "linear": True}
    return list(jax.vjp(lambda t: _dense.gather(t, ids, **lookup), zeros)[1](updates))


gather_p = kernel.define(
    "jaxlp_gather",
    result_types=_gather_type,
    call=_gather_call,
    dense=lambda *operands, **params: [_dense.gather(*operands, **params)],
)
scatter_sum_p = kernel.define(
    "jaxlp_scatter_sum", result_types=_scatter_type, call=_scatter_call, dense=_dense_scatter
)


def _gather_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    table, ids = primals
    tangent = gather(ad.instantiate_zeros(tangents[0]), ids, **{**params, "linear": True})
    return [gather(table, ids, **params)], [tangent]


def _scatter_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    updates, ids = primals
    tangent = _scatter_sum(ad.instantiate_zeros(tangents[0]), ids, **params)
    return [_scatter_sum(updates, ids, **params)], [tangent]


def _gather_transpose(
    cotangents: Sequence[Any], table: Any, ids: Array, *, padding_id: int | None, **_: Any
) -> list[Any]:
    gradient = _scatter_sum(
        ad.instantiate_zeros(cotangents[0]),
        ids,
        rows=table.aval.shape[-2],
        stack_ndim=table.aval.ndim - 2,
        dtype=table.aval.dtype,
        padding_id=padding_id,
    )
    return [kernel.sharded_like(table.aval, gradient), None]


def _scatter_transpose(
    cotangents: Sequence[Any], updates: Any, ids: Array, *, padding_id: int | None, **_: Any
) -> list[Any]:
    table = ad.instantiate_zeros(cotangents[0])
    rows = gather(table, ids, dtype=updates.aval.dtype, padding_id=padding_id, linear=True)
    return [kernel.sharded_like(updates.aval, rows), None]


def _gather_batch(
    axis_data: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> Any:
    (table, ids), (table_dim, ids_dim) = operands, dims
    if table_dim is not None:
        table = kernel.batch_first(axis_data, table, table_dim)
        return [gather(table, kernel.batch_first(axis_data, ids, ids_dim), **params)], [0]
    if ids_dim is None:
        return [gather(table, ids, **params)], [None]
    # With a shared table, the mapped axis is one more axis of tokens.
    after_stack = table.ndim - 2
    return [gather(table, jnp.moveaxis(ids, ids_dim, after_stack), **params)], [after_stack]


def _scatter_batch(
    axis_data: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> Any:
    if all(dim is None for dim in dims):
        return [_scatter_sum(*operands, **params)], [None]
    updates, ids = (
        kernel.batch_first(axis_data, *pair) for pair in zip(operands, dims, strict=True)
    )
    return [_scatter_sum(updates, ids, **{**params, "stack_ndim": params["stack_ndim"] + 1})], [0]


ad.primitive_jvps[gather_p] = _gather_jvp
ad.primitive_jvps[scatter_sum_p] = _scatter_jvp
ad.primitive_transposes[gather_p] = _gather_transpose
ad.primitive_transposes[scatter_sum_p] = _scatter_transpose
batching.fancy_primitive_batchers[gather_p] = _gather_batch
batching.fancy_primitive_batchers[scatter_sum_p] = _scatter_batch
