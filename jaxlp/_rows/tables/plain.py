"""What the kernels of a group's gradient compute, in `jax.numpy`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.types import sum_dtype
from jaxlp._rows.bags.plain import locate_slots, pool_rows
from jaxlp._rows.rounding import rounded
from jaxlp._rows.sums.plain import distinct, set_rows
from jaxlp._rows.tables.group import in_matrix
from jaxlp._rows.tables.operands import Gradient, Update
from jaxlp._rows.tables.optimizers import Trained
from jaxlp._rows.types import PADDING, BagSource, Side


def step_rows(x: Update) -> Trained:
    ids, moved = stepped_rows(x)
    return jax.tree.map(lambda old, rows: set_rows(old, ids, rows), x.old, moved)


def stepped_rows(x: Update) -> tuple[Array, Trained]:
    """The distinct ids that the features name, then filler, and the new rows for those ids."""
    table = x.old.tables
    ids, places = distinct(moving_ids(x.gradient), len(table))
    gradient = _gradient_at(places, x.gradient, sum_dtype(table.dtype, x.gradient.of_bags[0].dtype))
    taken = jax.tree.map(lambda old: old[jnp.minimum(ids, len(old) - 1)], x.old)

    def stored(gradient: Array) -> Trained:
        exact = x.rule.stepped(taken, gradient, x.factors)
        exact = replace(exact, tables=rounded(exact.tables, table.dtype, x.seeds, ids[:, None]))
        return jax.tree.map(lambda new, old: new.astype(old.dtype), exact, taken)

    def new_or_old(new: Array, old: Array) -> Array:
        return jnp.where(moves if old.ndim == 2 else moves[:, 0], new, old)

    moves = _moving_elements(jax.lax.stop_gradient(stored(gradient)), x.rule.row_wise)
    # Without the gradients that are left out, no derivative is 0 times infinity.
    return ids, jax.tree.map(new_or_old, stored(jnp.where(moves, gradient, 0)), taken)


def row_squares(x: Gradient) -> Array:
    """Terms whose sum is that of the gradient's squares."""
    _, places = distinct(moving_ids(x), x.row_count)
    return (_gradient_at(places, x, sum_dtype(x.of_bags[0].dtype)) ** 2).sum(-1)


def moving_ids(x: Gradient) -> Array:
    """For the slots of each feature in turn, the row that each moves, counted from `first_row`."""
    of_each = []
    for feature in x.features:
        ids = in_matrix(feature, x.row_count).ids
        if feature.offsets is not None:
            ids = jnp.where(locate_slots(feature.offsets, ids.shape[-1]) >= 0, ids, PADDING)
        of_each.append(ids.ravel())
    return jnp.concatenate(of_each) - (0 if x.first_row is None else x.first_row)


def _gradient_at(places: Array, x: Gradient, wide: np.dtype) -> Array:
    """The gradient of a table of the distinct rows, in which each slot has its place."""
    of_each = jax.lax.split(places, [feature.ids.size for feature in x.features])
    features = []
    for feature, own in zip(x.features, of_each, strict=True):
        # Any other id without a row, unlike padding, still counts in a divisor.
        ids = jnp.where(feature.ids == PADDING, PADDING, own.reshape(feature.ids.shape))
        features.append(replace(feature, ids=ids, span=None))
    zeros = jnp.zeros((places.size, x.width), wide)
    _, pull = jax.vjp(lambda t: pool_rows(BagSource(t, Side(PADDING)), features, wide), zeros)
    return pull(tuple(gradient.astype(wide) for gradient in x.of_bags))[0]


def _moving_elements(moved: Trained, row_wise: bool) -> Array:
    """Where the weight and its moments are all finite, or with `row_wise` the whole row's are."""
    finite = jnp.ones(moved.tables.shape, bool)
    for values in jax.tree.leaves(moved):
        info = jnp.finfo(values.dtype)
        # XLA may skip a cast to 16 bits that is undone, but it never skips this.
        wide = values.astype(sum_dtype(values.dtype))
        is_finite = jnp.isfinite(jax.lax.reduce_precision(wide, info.nexp, info.nmant))
        finite &= is_finite if values.ndim == 2 else is_finite[:, None]
    return finite.all(-1, keepdims=True) if row_wise else finite
