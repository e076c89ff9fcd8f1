"""A row-wise step where several devices split the columns, so that no kernel sees a whole row.

It takes two passes. The first finds each row's mean square, which the devices add up. The second
steps the weights. A row that any device could not keep finite is then put back on all of them.

A kernel does not write the moment of a row that it leaves as it is. Moments are never negative, so
each pass starts from negated ones, and one that is still negative marks such a row.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.split import Split
from jaxlp._rows.sums.kernels import distinct, gather, set_rows
from jaxlp._rows.sums.updates import AfterReading, Taken
from jaxlp._rows.tables.kernels import step_rows
from jaxlp._rows.tables.operands import Update
from jaxlp._rows.tables.optimizers import Moment, Rule, Trained
from jaxlp._rows.tables.plain import moving_ids
from jaxlp._rows.types import PADDING, Source

_MEASURE = Rule(second=Moment(decay=0, gain=1), eps=1, row_wise=True)
_NEGATE = Moment(decay=-1, gain=0)


def step_some_columns(shard: Shard, x: Update) -> Trained:
    moment, moments = x.rule.second, x.old.second_moments
    assert moment is not None and moments is not None
    width = shard.split("width")
    with_columns = x.gradient.of_bags, replace(x.old, second_moments=None)
    gradients, matrices = jax.tree.map(lambda a: shard.unpad(a, ("width",), 0), with_columns)
    x = replace(x, gradient=replace(x.gradient, of_bags=gradients))
    ids, _ = distinct(shard, moving_ids(x.gradient), len(moments))
    ids = ids[: min_dim(len(moments), ids.size)]

    # The first pass has a rate of 0, so no weight moves.
    old_moments = _read(shard, moments, ids)
    marked = Trained(matrices.tables, None, set_rows(shard, moments, ids, -abs(old_moments)))
    still = jnp.zeros_like(x.factors)
    measured = step_rows(shard, replace(x, old=marked, rule=_MEASURE, factors=still, seeds=None))
    assert measured.second_moments is not None
    own_means = _read(shard, measured.second_moments, ids)
    own_squares = jnp.where(jnp.signbit(own_means), jnp.inf, own_means * width.length)
    new_moments = moment.stepped(old_moments, width.sum(own_squares) / width.total)

    # The second pass only flips the signs of the new moments, and steps the weights by them.
    matrices = replace(matrices, tables=measured.tables)
    before = jax.tree.map(lambda matrix: _read(shard, matrix, ids), matrices)
    for rows in jax.tree.leaves(before):
        ids = AfterReading()(Taken(ids, rows))
    moments = set_rows(shard, measured.second_moments, ids, -abs(new_moments))
    marked = replace(matrices, second_moments=moments)
    moved = step_rows(shard, replace(x, old=marked, rule=replace(x.rule, second=_NEGATE)))
    assert moved.second_moments is not None

    stays = _on_any_device(width, jnp.signbit(_read(shard, moved.second_moments, ids)))
    staying = jnp.where(stays, ids, PADDING)
    before = replace(before, second_moments=old_moments)
    return jax.tree.map(lambda new, rows: set_rows(shard, new, staying, rows), moved, before)


def _read(shard: Shard, array: Array, ids: Array) -> Array:
    """Some rows of a matrix or a vector, and zeros for the filler."""
    rows = gather(shard, Source(array.reshape(len(array), -1), ids), array.dtype, linear=True)
    return rows.reshape(*ids.shape, *array.shape[1:])


def _on_any_device(width: Split, flags: Array) -> Array:
    """Whether any device has each flag. They cross as bits, and each device combines a share."""
    devices = jax.lax.axis_size(width.axes)
    words = flags.size // (32 * devices) + 1  # XLA cannot gather an empty array.
    padded = jnp.pad(flags, (0, 32 * words * devices - flags.size))
    shares = jnp.packbits(padded).view(jnp.uint32).reshape(devices, words)
    of_each = jax.lax.all_to_all(shares, width.axes, split_axis=0, concat_axis=0)
    combined = jax.lax.all_gather(jnp.bitwise_or.reduce(of_each), width.axes, tiled=True)
    return jnp.unpackbits(combined.view(jnp.uint8), count=flags.size).astype(bool)
