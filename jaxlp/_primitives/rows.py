"""Gathers, sums and inner products of the rows that slots name. See _dense/rows.py for the shapes.

`sum_rows` and `dot_rows` are the three ways to differentiate one trilinear form,

    sum over slots i of  weights[i] * <left[left_ids[i]], right[right_ids[i]]>

so their derivatives of every order are again these two. `gather` is a sum with one slot a row.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxlp._dense.rows import Side, Target, left_out
from jaxlp._primitives import row_kernels
from jaxlp._primitives.operation import Batch, Operation, is_zero

Sides = tuple[Side, Side]

_gather = Operation("gather", row_kernels.gather_signature, row_kernels.run_gather)
_sum = Operation("sum_rows", row_kernels.sum_signature, row_kernels.run_sum)
_dot = Operation("dot_rows", row_kernels.dot_signature, row_kernels.run_dot)
_add = Operation("add_rows", row_kernels.add_signature, row_kernels.run_add)
_distinct = Operation("distinct", row_kernels.distinct_signature, row_kernels.run_distinct)


def gather(table: Array, ids: Array, *, side: Side, dtype: Any, linear: bool) -> Array:
    return _gather(table, ids, side=side, dtype=dtype, linear=linear)[0]


def sum_rows(*operands: Array, sides: Sides, target: Target, linear: bool) -> Array:
    return _sum(*operands, sides=sides, target=target, linear=linear)[0]


def inner_product(constant: Array, matrix: Array) -> Array:
    """In f32. Its transpose scales and rounds `constant` in a kernel, which asks for huge pages."""
    ids, sides = jnp.zeros((matrix.shape[0], 0), jnp.int32), (Side(bags=True), Side(bags=True))
    return _dot(constant[:, None], matrix[:, None], ids, ids, sides=sides)[0].sum()


def add_rows(table: Array, ids: Array, updates: Array, seeds: Array) -> Array:
    return _add(table, ids, updates, seeds)[0]


def distinct(ids: Array, *, rows: Any) -> Sequence[Array]:
    return _distinct(ids, rows=rows)


def _sum_into(primal: ShapedArray, *operands: Array, sides: Sides) -> Array:
    """The cotangent of the matrices `primal`."""
    target = Target(
        primal.ndim - 2, primal.shape[-2], primal.dtype, tuple(primal.sharding.spec)[-2:]
    )
    return sum_rows(*operands, sides=sides, target=target, linear=True)


@_gather.def_jvp
def _gather_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    table, ids = primals
    d_rows = _gather(ad.instantiate_zeros(tangents[0]), ids, **{**params, "linear": True})
    return _gather(table, ids, **params), d_rows


@_gather.def_transpose
def _gather_transpose(
    cotangents: Sequence[Any], table: Any, ids: Array, *, side: Side, **_: Any
) -> Any:
    rows = ad.instantiate_zeros(cotangents[0])[..., None, :]
    operands = rows, left_out(ids), ids, left_out(ids, np.float32)
    return {0: _sum_into(table.aval, *operands, sides=(Side(bags=True), side))}


@_sum.def_jvp
def _sum_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, sides: Sides, target: Target, linear: bool
) -> Any:
    (matrices, *ids, weights), (d_matrices, *_, d_weights) = primals, tangents
    pairs = [] if is_zero(d_matrices) else [(d_matrices, weights)]
    if not is_zero(d_weights) and weights.shape[-1] != 0:
        pairs.append((matrices, d_weights))
    # Two terms are added before they are rounded.
    wide = dataclasses.replace(target, dtype=np.float32) if len(pairs) == 2 else target
    terms = [sum_rows(m, *ids, w, sides=sides, target=wide, linear=True) for m, w in pairs]
    value = sum_rows(*primals, sides=sides, target=target, linear=linear)
    return [value], [
        sum(terms[1:], terms[0]).astype(target.dtype) if terms else jnp.zeros_like(value)
    ]


@_sum.def_transpose
def _sum_transpose(
    cotangents: Sequence[Any],
    matrices: Any,
    from_ids: Array,
    to_ids: Array,
    weights: Any,
    *,
    sides: Sides,
    **_: Any,
) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    if ad.is_undefined_primal(matrices):
        return {
            0: _sum_into(matrices.aval, cotangent, to_ids, from_ids, weights, sides=sides[::-1])
        }
    return {3: _dot(matrices, cotangent, from_ids, to_ids, sides=sides)[0]}


@_dot.def_jvp
def _dot_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, sides: Sides) -> Any:
    (left, right, *ids), (d_left, d_right, *_) = primals, tangents
    pairs = [pair for pair in ((d_left, right), (left, d_right)) if not any(map(is_zero, pair))]
    terms = [_dot(*pair, *ids, sides=sides)[0] for pair in pairs]
    return _dot(*primals, sides=sides), [sum(terms[1:], terms[0])]


@_dot.def_transpose
def _dot_transpose(cotangents: Sequence[Any], *operands: Any, sides: Sides) -> Any:
    weights, ids = ad.instantiate_zeros(cotangents[0]), operands[2:]
    own, other = (0, 1) if ad.is_undefined_primal(operands[0]) else (1, 0)
    arguments = operands[other], ids[other], ids[own], weights
    return {own: _sum_into(operands[own].aval, *arguments, sides=(sides[other], sides[own]))}


@_add.def_jvp
def _add_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    (_, ids, _, seeds), (d_table, _, d_updates, _) = primals, tangents
    d_table, d_updates = map(ad.instantiate_zeros, (d_table, d_updates))
    return _add(*primals), _add(d_table, ids, d_updates, left_out(seeds))


@_add.def_transpose
def _add_transpose(cotangents: Sequence[Any], _table: Any, ids: Array, *_: Any) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    rows = gather(cotangent, ids, side=Side(), dtype=np.float32, linear=True)
    return {0: cotangent, 2: rows[..., None, :]}


def _with_shared_matrices(
    batch: Batch, stack_ndims: Sequence[int], candidates: int
) -> tuple[list[Array], int]:
    """Makes the mapped axis one more axis of slots, without copying a table that is not mapped.

    It goes after that table's stack, which therefore has to be the shortest.
    """
    axis = min(stack_ndims)
    shared = [i for i in range(candidates) if stack_ndims[i] == axis and not batch.is_mapped(i)]
    return batch.along(axis, shared), axis


@_gather.def_batching
def _gather_batch(batch: Batch, **params: Any) -> Any:
    operands, axis = _with_shared_matrices(batch, [batch.ndim(0) - 2], candidates=1)
    return _gather(*operands, **params), axis


@_sum.def_batching
def _sum_batch(batch: Batch, *, target: Target, **params: Any) -> Any:
    operands, axis = _with_shared_matrices(
        batch, [batch.ndim(0) - 2, target.stack_ndim], candidates=1
    )
    target = dataclasses.replace(target, stack_ndim=target.stack_ndim + 1)
    return _sum(*operands, target=target, **params), axis


@_dot.def_batching
def _dot_batch(batch: Batch, **params: Any) -> Any:
    operands, axis = _with_shared_matrices(batch, [batch.ndim(i) - 2 for i in (0, 1)], candidates=2)
    return _dot(*operands, **params), axis


_add.def_batching(lambda batch: (_add(*batch.along(0)), 0))
_distinct.def_batching(lambda batch, rows: (_distinct(*batch.along(0), rows=rows), 0))
