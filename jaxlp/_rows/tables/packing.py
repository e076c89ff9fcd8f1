"""Copies tables into their group's matrix and out of it. See group.py for the order of its rows.

On one device that is a transposition. XLA would gather a split matrix to transpose it, so there a
loop moves a few rows at a time, from the devices that have them to the devices that keep them.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import ceil_div, positions
from jaxlp._core.records import Other, Record
from jaxlp._core.sharding.specs import resharded, varying_axes, varying_over
from jaxlp._core.types import Arrays
from jaxlp._rows.bags.plain import striped
from jaxlp._rows.sums.kernels import MAX_COMPILED_COPIES, MAX_CONSTANT_IDS
from jaxlp._rows.sums.operations import rows_or_zeros
from jaxlp._rows.sums.updates import SetRows, Write
from jaxlp._rows.tables.group import STRIPE_BITS, STRIPES, Carried, Group, stored_rows
from jaxlp._rows.tables.places import Place, zeros_beside

# Every device holds the rows that are on their way, so a move takes only a fraction of its share.
_MOVES_PER_SHARE = 16

_Renumber = Callable[[Array], Array]


def packed(group: Group, arrays: Arrays, dtype: np.dtype, place: Place | None) -> Array:
    """The group's matrix, from its tables. `place` is None where nothing is split."""
    if place is None:
        by_xla = functools.partial(_transposed_in, group, dtype)
        by_kernels = functools.partial(_written_by_kernels, group, dtype)
        return _copied(group, by_xla, by_kernels, jax.tree.map(resharded, arrays))

    matrix = zeros_beside(arrays[group.largest], group.shape, dtype, place)
    for name, span in group.spans().items():
        stored = functools.partial(stored_rows, span=span, row_count=group.row_count)
        # XLA would otherwise let a smaller table's split of the columns spread to the matrix.
        on_the_way = None if name == group.largest else place.replicated()
        matrix = _moved(len(span), arrays[name], _same, matrix, stored, place, on_the_way)
    return matrix


def unpacked(group: Group, matrix: Array, place: Place | None) -> Arrays:
    """The group's tables, each as near to `place` as it fits."""
    if place is None:
        by_xla = functools.partial(_transposed_out, group)
        return _copied(group, by_xla, functools.partial(_read_by_kernels, group), resharded(matrix))
    arrays = {}
    for name, span in group.spans().items():
        shape = (len(span), group.width)
        zeros = zeros_beside(matrix, shape, matrix.dtype, place.fitted(shape))
        stored = functools.partial(stored_rows, span=span, row_count=group.row_count)
        arrays[name] = _moved(len(span), matrix, stored, zeros, _same, place.fitted(shape))
    return arrays


def carried_over(carried: Carried, origin: Array, target: Array, place: Place | None) -> Array:
    """Copies the rows that two groups share, from one's tables or moments into the other's."""
    if origin.ndim == 1:
        place = place and place.of_one_column()
        return carried_over(carried, origin[:, None], target[:, None], place)[:, 0]
    if place is None:
        origin = resharded(origin)
    in_origin = functools.partial(carried.stored_in, carried.origin)
    in_target = functools.partial(carried.stored_in, carried.target)
    return _moved(carried.count, origin, in_origin, target, in_target, place)


def _copied(
    group: Group,
    by_xla: Callable[[Record], Other],
    by_kernels: Callable[[Record], Other],
    x: Record,
) -> Other:
    """Copies by kernels where XLA would take long to compile, but never for a derivative.

    The transpose of each kernel's call would write a whole matrix.
    """
    if len(group.tables) <= MAX_COMPILED_COPIES:
        return by_xla(x)
    copy = jax.custom_jvp(lambda x: jax.lax.platform_dependent(x, cpu=by_kernels, default=by_xla))
    copy.defjvp(lambda primals, tangents: (copy(*primals), by_xla(*tangents)))
    return copy(x)


def _transposed_in(group: Group, dtype: np.dtype, arrays: Arrays) -> Array:
    zeros = jnp.zeros((group.row_count - group.used_count, group.width), dtype)
    joined = jnp.concatenate([*(arrays[name].astype(dtype) for name, _ in group.tables), zeros])
    return joined.reshape(-1, STRIPES, group.width).swapaxes(0, 1).reshape(group.shape)


def _transposed_out(group: Group, matrix: Array) -> Arrays:
    stripes = matrix.reshape(STRIPES, -1, group.width)
    arrays = {}
    for name, span in group.spans().items():
        turns = stripes[:, span.start // STRIPES : math.ceil(span.stop / STRIPES)]
        skipped = span.start % STRIPES
        arrays[name] = turns.swapaxes(0, 1).reshape(-1, group.width)[skipped : skipped + len(span)]
    return arrays


def _written_by_kernels(group: Group, dtype: np.dtype, arrays: Arrays) -> Array:
    matrix = jnp.zeros(group.shape, dtype)
    for name, span in group.spans().items():
        table = arrays[name]
        if table.dtype != dtype:
            # The cast runs backwards, since XLA would compile a constant that counts up from 0.
            table = rows_or_zeros(table, _ids_in(range(len(span))[::-1]), dtype)
            span = span[::-1]
        matrix = SetRows()(Write(matrix, _ids_in(span, group), table))
    return matrix


def _read_by_kernels(group: Group, matrix: Array) -> Arrays:
    return {
        name: rows_or_zeros(matrix, _ids_in(span, group), matrix.dtype)
        for name, span in group.spans().items()
    }


def _ids_in(span: range, group: Group | None = None) -> Array:
    """The ids in a range, or where a group's matrix stores those rows."""
    xp: ModuleType = np if len(span) <= MAX_CONSTANT_IDS else jnp
    ids = xp.arange(span.start, span.stop, span.step, dtype=np.int32)
    return jnp.asarray(striped(ids, group.row_count, STRIPE_BITS) if group else ids)


def _same(ids: Array) -> Array:
    return ids


def _moved(
    count: int,
    origin: Array,
    in_origin: _Renumber,
    target: Array,
    in_target: _Renumber,
    place: Place | None,
    on_the_way: Place | None = None,
) -> Array:
    """For each `i` below `count`, stores `origin[in_origin(i)]` at `target[in_target(i)]`."""
    if count == 0:
        return target
    length = ceil_div(count, _MOVES_PER_SHARE * (place.sharding.mesh.size if place else 1))

    def move(target: Array, first: Array) -> tuple[Array, None]:
        ids = first + positions((length,), 0)
        values = rows_or_zeros(origin, in_origin(ids), target.dtype)
        if on_the_way:
            values = on_the_way.applied(values)
        target = SetRows()(Write(target, in_target(ids), values))
        return place.applied(target) if place else target, None

    firsts = positions((ceil_div(count, length),), 0) * length
    target, _ = jax.lax.scan(move, varying_over(varying_axes(origin), target), firsts)
    return target
