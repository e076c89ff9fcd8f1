"""The signature of each operation in rows.py, and how one shard of it runs."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray, max_dim, min_dim

from jaxlp import _arguments
from jaxlp._dense import rows as dense
from jaxlp._dense.rows import PADDING, Side, Target, left_out
from jaxlp._primitives import backends
from jaxlp._primitives.signature import Names, Result, Shard, Signature, token_names
from jaxlp._vocabulary import Share

# A sum cuts its sorted slots into slices, each with two rows of f32 scratch. More slices mean more
# threads at work. The order of the additions follows from these numbers.
_MIN_SLICE_LENGTH = 32
_MAX_SLICES = 16384
_MAX_SLICE_COLUMNS = 2**20


def _slot_names(ids: Any) -> Names:
    _arguments.check_count("ids", math.prod(ids.shape[:-1]), "ids")
    return (*token_names(ids.ndim - 1), None)


def _matrix_names(shape: tuple[Any, ...], rows: str) -> Names:
    _arguments.check_count("table", math.prod(shape[:-1]), "rows")
    return (*token_names(len(shape) - 2), rows, "width")


def _localize(
    shard: Shard, rows: str, ids: Array, side: Side, read_padding: bool = False
) -> tuple[Array, Side]:
    """Ids into this shard's rows. Slots that are another shard's, or nobody's, become padding."""
    slots = _slot_names(ids)
    if ids.shape[-1] == 0 or not (shard.axes(rows) or any(map(shard.is_padded, slots))):
        return ids, side
    share = Share(shard.axes(rows), shard.length(rows), shard.sizes[rows])
    ids = share.ids(ids, side.padding_id, read_padding=read_padding)
    return shard.unpad(ids, slots, PADDING), Side(PADDING)


def _padding_id(side: Side) -> np.int64:
    return np.int64(2**32 if side.padding_id is None else side.padding_id)


def _sort_scratch(slots: Any) -> list[backends.Type]:
    return [((2, slots, 3), np.int32), ((backends.cpu.sort_counters,), np.int32)]


def _flat(per_slot: Array) -> Array:
    return per_slot.reshape(math.prod(per_slot.shape))


def _shape_for(ids: Array, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """Kernels get no axes of size 1, because XLA copies an array to give it one."""
    return shape if ids.shape[-1] != 0 else (*shape[:-2], shape[-1])


def _for_kernel(matrices: Array, ids: Array) -> Array:
    return matrices.reshape(_shape_for(ids, matrices.shape))


def _call_sum(
    matrices: Array,
    from_ids: Array,
    to_ids: Array,
    weights: Array,
    *table_and_seeds: Array,
    sides: tuple[Side, Side],
    shape: tuple[Any, ...],
    dtype: Any,
    linear: bool,
) -> Array:
    slots, width = math.prod(to_ids.shape[:-1]), shape[-1]
    most = min_dim(_MAX_SLICES, _MAX_SLICE_COLUMNS // max_dim(width, 1))
    slices = max_dim(min_dim(slots // _MIN_SLICE_LENGTH, most), 1)
    touched = [] if table_and_seeds else [((math.prod(shape[:-1]),), np.uint8)]
    (sums,) = backends.call(
        "add_rows" if table_and_seeds else "sum_rows",
        [
            _for_kernel(matrices, from_ids),
            *map(_flat, (from_ids, to_ids, weights)),
            *table_and_seeds,
        ],
        [(_shape_for(to_ids, shape), dtype)],
        [*_sort_scratch(slots), ((2 * slices, width), np.float32), *touched],
        aliases={4: 0} if table_and_seeds else None,
        from_padding_id=_padding_id(sides[0]),
        to_padding_id=_padding_id(sides[1]),
        ascending=sides[1].bags,
        linear=linear,
    )
    return sums.reshape(shape)


def gather_signature(table: ShapedArray, ids: ShapedArray, *, dtype: Any, **_: Any) -> Signature:
    slots = _slot_names(ids)
    result = Result((*ids.shape[:-1], table.shape[-1]), dtype, (*slots[:-1], "width"))
    return Signature([_matrix_names(table.shape, "rows"), slots], [result])


def run_gather(
    shard: Shard, table: Array, ids: Array, *, side: Side, dtype: Any, linear: bool
) -> list[Array]:
    ids, side = _localize(shard, "rows", ids, side, read_padding=not linear)
    if shard.kernels:
        result = (*ids.shape[:-1], table.shape[-1]), dtype
        (rows,) = backends.call(
            "gather", [table, _flat(ids)], [result], padding_id=_padding_id(side), linear=linear
        )
    else:
        rows = dense.gather(table, ids, side=side, dtype=dtype, linear=linear)
    return [shard.sum(rows, ["rows"])]  # Exact in any dtype: all terms but one are zeros.


def sum_signature(
    matrices: ShapedArray, *slots: ShapedArray, target: Target, **_: Any
) -> Signature:
    shape = (*slots[0].shape[: target.stack_ndim], target.rows, matrices.shape[-1])
    return Signature(
        [_matrix_names(matrices.shape, "from"), *map(_slot_names, slots)],
        [Result(shape, target.dtype, _matrix_names(shape, "to"))],
        hints=dict(zip(("to", "width"), target.spec, strict=True)),
    )


def run_sum(
    shard: Shard,
    matrices: Array,
    from_ids: Array,
    to_ids: Array,
    weights: Array,
    *,
    sides: tuple[Side, Side],
    target: Target,
    linear: bool,
) -> list[Array]:
    summed = ["from", *_slot_names(from_ids)[target.stack_ndim :]]
    # Parts of bags cross devices in f32, and parts of a table's gradient in its own dtype.
    dtype = np.float32 if sides[1].bags and shard.axes(*summed) else target.dtype
    from_ids, source = _localize(shard, "from", from_ids, sides[0])
    to_ids, sink = _localize(shard, "to", to_ids, sides[1])
    operands = matrices, from_ids, to_ids, weights
    if shard.kernels:
        shape = (*to_ids.shape[: target.stack_ndim], shard.length("to"), matrices.shape[-1])
        sums = _call_sum(*operands, sides=(source, sink), shape=shape, dtype=dtype, linear=linear)
    else:
        local = dataclasses.replace(target, rows=shard.length("to"), dtype=dtype)
        sums = dense.sum_rows(*operands, sides=(source, sink), target=local, linear=linear)
    return [shard.sum(sums, summed).astype(target.dtype)]


def dot_signature(left: ShapedArray, right: ShapedArray, *ids: ShapedArray, **_: Any) -> Signature:
    slots = _slot_names(ids[0])
    operands = [
        _matrix_names(left.shape, "left"),
        _matrix_names(right.shape, "right"),
        slots,
        slots,
    ]
    return Signature(operands, [Result((*ids[0].shape[:-1], 1), np.float32, slots)])


def run_dot(
    shard: Shard, left: Array, right: Array, *ids: Array, sides: tuple[Side, Side]
) -> list[Array]:
    left_ids, left_side = _localize(shard, "left", ids[0], sides[0])
    right_ids, right_side = _localize(shard, "right", ids[1], sides[1])
    left, right = (shard.unpad(x, (*(x.ndim - 1) * [None], "width"), 0) for x in (left, right))
    if shard.kernels:
        slots = left_ids.shape[:-1]
        dots = backends.call(
            "dot_rows",
            [
                _for_kernel(left, left_ids),
                _for_kernel(right, right_ids),
                _flat(left_ids),
                _flat(right_ids),
            ],
            [(slots, np.float32)],
            left_padding_id=_padding_id(left_side),
            right_padding_id=_padding_id(right_side),
        )[0][..., None]
    else:
        dots = dense.dot_rows(left, right, left_ids, right_ids, sides=(left_side, right_side))
    return [shard.sum(dots, ["left", "right", "width"])]


def add_signature(table: ShapedArray, ids: ShapedArray, *_: ShapedArray) -> Signature:
    # Every shard of the table sees all the updates, so that repeats are summed before rounding.
    names = _matrix_names(table.shape, "rows")
    slots = (*names[:-2], *(None for _ in _slot_names(ids)[table.ndim - 2 :]))
    operands = [names, slots, (*slots, "width"), (*names[:-2], None)]
    return Signature(operands, [Result(table.shape, table.dtype, names)])


def run_add(shard: Shard, table: Array, ids: Array, updates: Array, seeds: Array) -> list[Array]:
    if shard.axes("rows"):
        ids = Share(shard.axes("rows"), table.shape[-2], shard.sizes["rows"]).ids(ids, None)
    if seeds.shape[-1] != 0:
        corner = jnp.array([shard.start("rows"), shard.start("width")], jnp.int32)
        seeds += jnp.broadcast_to(corner, seeds.shape)
    if not shard.kernels:
        return [dense.add_rows(table, ids, updates, seeds)]
    operands = updates, left_out(ids), ids, left_out(ids, np.float32), table, seeds
    return [
        _call_sum(
            *operands, sides=(Side(), Side()), shape=table.shape, dtype=table.dtype, linear=True
        )
    ]


def distinct_signature(ids: ShapedArray, **_: Any) -> Signature:
    names = (*token_names(ids.ndim - 1), None)
    return Signature([names], 2 * [Result(ids.shape, np.int32, names)])


def run_distinct(shard: Shard, ids: Array, *, rows: Any) -> list[Array]:
    if not shard.has_kernel("distinct"):  # On a GPU, XLA's own radix sort does this well.
        return list(dense.distinct(ids, rows=rows))
    operands = (
        ids,
        jnp.zeros((rows, 0), jnp.int32),
    )  # Sizes travel as shapes, to allow symbolic ones.
    return backends.call(
        "distinct", operands, 2 * [(ids.shape, np.int32)], _sort_scratch(ids.shape[-1])
    )
