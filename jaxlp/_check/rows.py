"""Checks of the kernels that read and write a table's rows."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlp._check import oracle
from jaxlp._check.check import STOCHASTIC_ROUNDINGS, Check, Draw, Trial, pulled_back
from jaxlp._check.oracle import f64
from jaxlp._rows import TableSet, add_rows, embedding, embedding_bag, set_rows, take_rows
from jaxlp._rows.tables.optimizers import adagrad, adam

_ROWS, _WIDTH = 500, 72
_BAGS, _BAG_LENGTH = 60, 7
_FEW_IDS = 700
_MANY_IDS = 20_000  # A GPU sorts this many in another way.


def _table_and_ids(draw: Draw, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    return draw.normal(_ROWS, _WIDTH), draw.ids(*shape, below=_ROWS)


def _lookup(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _FEW_IDS)
    return Trial(embedding, (table, ids), f64(table)[ids], roundings=0)


def _lookup_gradient(draw: Draw, count: int = _FEW_IDS) -> Trial:
    table, ids = _table_and_ids(draw, count)
    cotangent = draw.normal(count, _WIDTH)
    exact = oracle.summed(table.shape, ids, cotangent)
    return Trial(pulled_back(embedding), (cotangent, table, ids), exact)


def _lookup_gradient_of_many_ids(draw: Draw) -> Trial:
    return _lookup_gradient(draw, _MANY_IDS)


def _distinct_rows(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _FEW_IDS)
    rows, places = np.unique(ids, return_inverse=True)
    program = functools.partial(take_rows, size=len(rows))
    return Trial(program, (table, ids), (rows, f64(table)[rows], places), roundings=0)


def _updates(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _FEW_IDS)
    updates = draw.normal(_FEW_IDS, _WIDTH, dtype=np.float32)
    return Trial(add_rows, (table, ids, updates), oracle.added(table, ids, updates))


def _updates_rounded_stochastically(draw: Draw) -> Trial:
    def program(*inputs: Array) -> Array:
        return add_rows(*inputs, key=jax.random.key(0))

    return _updates(draw)._replace(program=program, roundings=STOCHASTIC_ROUNDINGS)


def _stored_values(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _FEW_IDS)
    values = draw.normal(_FEW_IDS, _WIDTH)
    exact = f64(table)
    for row, value in zip(ids, values, strict=True):
        exact[row] = value
    return Trial(set_rows, (table, ids, values), exact, roundings=0)


def _ragged_bags(draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """Offsets that cut `_FEW_IDS` slots into bags, some of them empty, and each slot's bag."""
    bag_of_slot = np.sort(draw.ids(_FEW_IDS, below=_BAGS))
    offsets = np.searchsorted(bag_of_slot, np.arange(_BAGS + 1))
    return offsets.astype(np.int32), bag_of_slot


def _ragged_weighted_bags(draw: Draw) -> Trial:
    def program(table: Array, ids: Array, offsets: Array, weights: Array) -> Array:
        return embedding_bag(table, ids, offsets, weights=weights)

    table, ids = _table_and_ids(draw, _FEW_IDS)
    offsets, bag_of_slot = _ragged_bags(draw)
    weights = draw.factors(_FEW_IDS)
    exact = oracle.summed((_BAGS, _WIDTH), bag_of_slot, weights[:, None] * f64(table)[ids])
    return Trial(program, (table, ids, offsets, weights), exact)


def _gradient_of_ragged_bags(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _FEW_IDS)
    offsets, bag_of_slot = _ragged_bags(draw)
    cotangent = draw.normal(_BAGS, _WIDTH)
    exact = oracle.summed(table.shape, ids, cotangent[bag_of_slot])
    return Trial(pulled_back(embedding_bag), (cotangent, table, ids, offsets), exact)


def _gradient_of_weights(draw: Draw) -> Trial:
    def pooled(weights: Array, table: Array, ids: Array) -> Array:
        return embedding_bag(table, ids, weights=weights)

    table, ids = _table_and_ids(draw, _BAGS, _BAG_LENGTH)
    weights, cotangent = draw.factors(*ids.shape), draw.normal(_BAGS, _WIDTH)
    exact = (f64(table)[ids] * f64(cotangent)[:, None]).sum(-1)
    return Trial(pulled_back(pooled), (cotangent, weights, table, ids), exact)


def _means_of_limited_rows(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _BAGS, _BAG_LENGTH)
    limit = _WIDTH**0.5  # About half of the rows are longer.
    rows = f64(table)[ids]
    limited = rows * np.minimum(1, limit / np.linalg.norm(rows, axis=-1, keepdims=True))
    program = functools.partial(embedding_bag, mode="mean", max_norm=limit)
    return Trial(program, (table, ids), limited.mean(1))


_max_bags = functools.partial(embedding_bag, mode="max")


def _maxima_of_bags(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _BAGS, _BAG_LENGTH)
    return Trial(_max_bags, (table, ids), f64(table)[ids].max(1), roundings=0)


def _gradient_of_maxima(draw: Draw) -> Trial:
    table, ids = _table_and_ids(draw, _BAGS, _BAG_LENGTH)
    cotangent = draw.normal(_BAGS, _WIDTH)
    is_first_max = f64(table)[ids].argmax(1, keepdims=True) == np.arange(_BAG_LENGTH)[:, None]
    exact = oracle.summed(table.shape, ids, is_first_max * f64(cotangent)[:, None])
    return Trial(pulled_back(_max_bags), (cotangent, table, ids), exact)


def _step_inputs(draw: Draw) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """A table, bags and their gradients, and then the table's gradient."""
    table, ids = _table_and_ids(draw, _BAGS, _BAG_LENGTH)
    gradients = draw.normal(_BAGS, _WIDTH, dtype=np.float32)
    return (table, ids, gradients), oracle.summed(table.shape, ids, gradients[:, None])


def stepped(tables: TableSet, table: Array, ids: Array, gradients: Array, steps: int = 1) -> Array:
    state: Any = tables.from_arrays({"table": table})
    for _ in range(steps):
        state = tables.update(state, {"table": ids}, {"table": gradients}, jax.random.key(0))
    return tables.to_arrays(state)["table"]


# In both steps `eps` is large, since otherwise the size of the gradient would not show.
def _adagrad_step(draw: Draw) -> Trial:
    inputs, gradient = _step_inputs(draw)
    tables = TableSet({"table": (_ROWS, _WIDTH)}, optimizer=adagrad(0.5, eps=1, row_wise=True))
    root = np.sqrt((gradient**2).mean(-1, keepdims=True))
    exact = f64(inputs[0]) - 0.5 * gradient / (root + 1)
    return Trial(functools.partial(stepped, tables), inputs, exact, STOCHASTIC_ROUNDINGS)


def _two_adam_steps_in_f32(draw: Draw) -> Trial:
    inputs, gradient = _step_inputs(draw)
    tables = TableSet({"table": (_ROWS, _WIDTH)}, optimizer=adam(0.5, eps=1), dtype=np.float32)
    # The corrected moments of a constant gradient are that gradient and its square.
    exact = f64(inputs[0]) - 2 * 0.5 * gradient / (np.abs(gradient) + 1)
    return Trial(functools.partial(stepped, tables, steps=2), inputs, exact)


def _norm_of_a_tables_gradient(draw: Draw) -> Trial:
    (_, ids, gradients), gradient = _step_inputs(draw)
    tables = TableSet({"table": (_ROWS, _WIDTH)}, optimizer=adam(0.5))
    return Trial(
        tables.gradient_norm, ({"table": ids}, {"table": gradients}), np.linalg.norm(gradient)
    )


CHECKS = (
    Check("jaxlp_gather", _lookup),
    Check("jaxlp_sum_rows", _lookup_gradient),
    Check("jaxlp_sum_rows", _lookup_gradient_of_many_ids),
    Check("jaxlp_distinct", _distinct_rows),
    Check("jaxlp_add_rows", _updates),
    Check("jaxlp_add_rows", _updates_rounded_stochastically),
    Check("jaxlp_set_rows", _stored_values),
    Check("jaxlp_pool_rows", _ragged_weighted_bags, exported_on_cpu=True),
    Check("jaxlp_pool_rows_on_cpu", _ragged_weighted_bags),
    Check("jaxlp_locate_slots", _gradient_of_ragged_bags),
    Check("jaxlp_dot_rows", _gradient_of_weights),
    Check("jaxlp_shrink_rows", _means_of_limited_rows),
    Check("jaxlp_max_rows", _maxima_of_bags, exported_on_cpu=True),
    Check("jaxlp_max_rows_on_cpu", _maxima_of_bags),
    Check("jaxlp_spread_picks", _gradient_of_maxima),
    Check("jaxlp_step_rows", _adagrad_step),
    Check("jaxlp_step_rows", _two_adam_steps_in_f32),
    Check("jaxlp_row_squares", _norm_of_a_tables_gradient),
)
