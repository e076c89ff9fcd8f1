"""What a `TableSet` means. This takes a dense gradient of all the tables, and steps every row."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp import _rows
from jaxlp._core.arithmetic import positions
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.types import F32, Arrays, Shape, sum_dtype
from jaxlp._rows.reference import embedding_bag
from jaxlp._rows.reference_rounding import rounded, seeds_of_step
from jaxlp._rows.tables.group import STRIPES, Carried, Group
from jaxlp._rows.tables.optimizers import Moment, Rates, Rule, Trained
from jaxlp._rows.types import BAD_ID, PADDING, Feature


def _stored_rows(ids: Array, span: range | None, row_count: int) -> Array:
    """Where a group's matrix holds these rows of one table. Padding stays, and bad ids stay bad."""
    assert span is not None
    turn, stripe = jnp.divmod(span.start + ids, STRIPES)
    stored = stripe * (row_count // STRIPES) + turn
    is_inside = (ids >= 0) & (ids < len(span))
    return jnp.where(is_inside, stored, jnp.where(ids == PADDING, ids, BAD_ID))


def _all_stored_rows(group: Group, span: range) -> Array:
    return _stored_rows(positions((len(span),), 0), span, group.row_count)


def _packed(group: Group, arrays: Arrays, dtype: np.dtype, place: object) -> Array:
    matrix = jnp.zeros(group.shape, dtype)
    for name, span in group.spans().items():
        table = resharded(arrays[name]).astype(dtype)
        matrix = matrix.at[_all_stored_rows(group, span)].set(table, unique_indices=True)
    return matrix


def _unpacked(group: Group, matrix: Array, place: object) -> Arrays:
    whole = resharded(matrix)
    return {name: whole[_all_stored_rows(group, span)] for name, span in group.spans().items()}


def _carried_over(carried: Carried, origin: Array, target: Array, place: object) -> Array:
    origin, target = resharded(origin), resharded(target)
    spans = carried.target.spans()
    for name, span in carried.origin.spans().items():
        if name in spans:
            rows = origin[_all_stored_rows(carried.origin, span)].astype(target.dtype)
            places = _all_stored_rows(carried.target, spans[name][: len(span)])
            target = target.at[places].set(rows, unique_indices=True)
    return target


def _pool_features(table: Array, features: Sequence[Feature], dtype: np.dtype) -> Sequence[Array]:
    def pool(f: Feature) -> Array:
        ids = _stored_rows(f.ids, f.span, table.shape[0])
        return embedding_bag(
            table, ids, f.offsets, mode=f.mode, weights=f.weights, dtype=dtype, padding_idx=PADDING
        )

    return [pool(feature) for feature in features]


def _dense_gradient(
    shape: Shape, wide: np.dtype, features: Sequence[Feature], gradients: Sequence[Array]
) -> Array:
    pooled, pull = jax.vjp(lambda x: _pool_features(x, features, wide), jnp.zeros(shape, wide))
    pairs = zip(gradients, pooled, strict=True)
    (gradient,) = pull([resharded(term.astype(wide), spec_of(x)) for term, x in pairs])
    return gradient


def _sum_of_squares(group: Group, features: Sequence[Feature], gradients: Sequence[Array]) -> Array:
    wide = sum_dtype(gradients[0].dtype)
    return (_dense_gradient(group.shape, wide, features, gradients) ** 2).sum()


def _step_rows(
    old: Trained,
    rule: Rule,
    features: Sequence[Feature],
    gradients: Sequence[Array],
    rates: Rates,
    step_count: Array,
    seeds: Array | None,
) -> Trained:
    table = old.tables
    wide = sum_dtype(table.dtype, gradients[0].dtype)
    pulled = functools.partial(_dense_gradient, table.shape, wide)
    plain_sums = [replace(feature, weights=None, mode="sum") for feature in features]
    uses = pulled(plain_sums, [jnp.ones_like(gradient) for gradient in gradients])
    gradient = pulled(features, gradients)
    whole = jax.tree.map(resharded, old)
    if seeds is not None:
        seeds = seeds_of_step(seeds, step_count, table.shape[1])

    def stored(gradient: Array) -> Trained:
        exact = _stepped(whole, rule, gradient, rates, step_count)
        tables = rounded(exact.tables, table.dtype, seeds, positions(table.shape, 0))
        return jax.tree.map(lambda new, x: new.astype(x.dtype), replace(exact, tables=tables), old)

    moves = (uses > 0) & jnp.isfinite(gradient)
    for values in jax.tree.leaves(jax.lax.stop_gradient(stored(gradient))):
        moves &= _is_finite(values).reshape(len(table), -1)
    if rule.row_wise:
        moves = moves.all(-1, keepdims=True)

    def chosen(new: Array, old: Array) -> Array:
        where = moves if old.ndim == 2 else moves[:, 0]
        return resharded(jnp.where(where, new, resharded(old)), spec_of(old))

    # Without the gradients that are left out, no derivative is 0 times infinity.
    return jax.tree.map(chosen, stored(jnp.where(moves, gradient, 0)), old)


def _stepped(old: Trained, rule: Rule, gradient: Array, rates: Rates, step_count: Array) -> Trained:
    """The formulas of `jaxlp.optim`, for every row."""
    wide = gradient.dtype
    old = jax.tree.map(lambda x: x.astype(wide), old)

    def unbiased(moment: Moment, average: Array) -> Array:
        if moment.decay in (0, 1):
            return average
        steps = step_count.astype(F32) + 1
        return average / -jnp.expm1(steps * math.log(moment.decay)).astype(wide)

    update, first, second = gradient, old.first_moments, old.second_moments
    if rule.first and first is not None:
        first = rule.first.decay * first + rule.first.gain * gradient
        update = unbiased(rule.first, first)
    if rule.second and second is not None:
        squares = (gradient**2).mean(-1) if rule.row_wise else gradient**2
        second = rule.second.decay * second + rule.second.gain * squares
        squares = unbiased(rule.second, second).reshape(len(gradient), -1)
        # The root of 0 has no derivative.
        root = jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))) + rule.eps
        update *= jnp.where(root == 0, 0, 1 / jnp.where(root == 0, 1, root))
    update += rates.weight_decay.astype(wide) * old.tables
    return Trained(old.tables - rates.learning_rate.astype(wide) * update, first, second)


def _is_finite(values: Array) -> Array:
    """Tests the bits, since XLA may test a 16-bit value before it has rounded it."""
    info = jnp.finfo(values.dtype)
    exponent = (values.view(f"uint{info.bits}") >> info.nmant) % 2**info.nexp
    return exponent != 2**info.nexp - 1


class TableSet(_rows.TableSet):
    __doc__ = _rows.TableSet.__doc__
    _packed = staticmethod(_packed)
    _unpacked = staticmethod(_unpacked)
    _pool_features = staticmethod(_pool_features)
    _step_rows = staticmethod(_step_rows)
    _carried_over = staticmethod(_carried_over)
    _sum_of_squares = staticmethod(_sum_of_squares)
