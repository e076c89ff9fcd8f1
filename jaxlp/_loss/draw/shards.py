"""A draw whose classes are split over devices. Only tallies cross between them.

The devices find each filter's cut together, a digit of the logits' order at a time. That tells each
how many of its own classes survive. One point then picks a device, and a class within it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import MAX_COUNT
from jaxlp._core.arithmetic import columns
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.specs import MeshAxes
from jaxlp._core.sharding.split import side_by_side
from jaxlp._core.types import INT32
from jaxlp._loss.draw import kernels
from jaxlp._loss.draw.operands import DIGIT_BITS, DIGITS, Drawing, Drawn, Filters, Tally
from jaxlp._loss.on_rows import NO_LABEL
from jaxlp._loss.seeking import located
from jaxlp._loss.softmax.shards import own_operands


class _Survivors(NamedTuple):
    """Beside the pivot."""

    own_count: Array
    total: Tally


def draw_together(shard: Shard, x: Drawing) -> Drawn:
    """Every device gets the results."""
    classes = x.rows.classes
    pivots = classes.local(x.top.argmax, NO_LABEL)
    own = dataclasses.replace(
        x, rows=own_operands(x.rows), top=dataclasses.replace(x.top, argmax=pivots)
    )

    # The filters become a count of this device's classes. A first call only weighs those.
    own = dataclasses.replace(own, filters=Filters(x.filters.depth, _own_count(shard, own)))
    weighed = kernels.sample(shard, own)
    weights = side_by_side(weighed.weights[..., None], classes.axes)
    weight = weights.sum(-1)

    # The point as a weight, from where the pivot ends. It falls on one device.
    coarse, fine = x.points[..., 0] * (1 + weight) - 1, x.points[..., 1] * (1 + weight)
    is_other = (coarse + fine >= 0) & (weight > 0)
    device, within = located(weights, jnp.maximum(coarse, 0)[..., None])

    # The kernel takes it as a share of this device's own line, which may start with the pivot.
    has_pivot = pivots != NO_LABEL
    points = jnp.stack([within[..., 0] + has_pivot, fine], -1)
    points /= jnp.maximum(weighed.weights + has_pivot, jnp.finfo(weight.dtype).tiny)[..., None]
    drawn = kernels.sample(shard, dataclasses.replace(own, points=points))

    # Every device has drawn, and only the one that holds the point counts.
    is_here = device[..., 0] == jax.lax.axis_index(classes.axes)
    ids, logits = (jnp.where(is_here, a, 0) for a in (drawn.ids + classes.start, drawn.logits))
    ids, logits, others = jax.lax.psum((ids, logits, weighed.others), classes.axes)
    ids, logits = jnp.where(is_other, ids, x.top.argmax), jnp.where(is_other, logits, x.top.max)
    return Drawn(ids, logits, others, weight)


def _own_count(shard: Shard, x: Drawing) -> Array:
    """How many of this device's classes `most` and `top_p` leave."""
    most, top_p = x.filters.most, x.filters.top_p
    everything = Tally(jnp.full_like(x.top.argmax, MAX_COUNT), jnp.full_like(x.rest, jnp.inf))
    if most is None and top_p is None:
        return everything.counts
    no_prefix = jnp.zeros_like(x.rest, f"int{8 * x.rest.dtype.itemsize}")
    first = kernels.tally(shard, x, no_prefix, 0)
    if most is None:
        goal, weight = everything, jax.lax.psum(first.weights.sum(-1), x.rows.classes.axes)
    else:
        goal = Tally(most, everything.weights)
        survivors = _search(shard, x, goal, first, no_prefix)
        if top_p is None:
            return survivors.own_count
        weight = survivors.total.weights
    assert top_p is not None
    to_keep = jnp.where(top_p < 1, top_p * (1 + weight) - 1, jnp.inf)
    return _search(shard, x, Tally(goal.counts, to_keep), first, no_prefix).own_count


def _search(shard: Shard, x: Drawing, goal: Tally, own: Tally, prefixes: Array) -> _Survivors:
    """The fewest that reach the goal's count or its weight. `own` tallies the first digit."""
    over = x.rows.classes.axes
    above = _Survivors(jnp.zeros_like(goal.counts), jax.tree.map(jnp.zeros_like, goal))
    for known_digits in range(8 * prefixes.dtype.itemsize // DIGIT_BITS):
        if known_digits > 0:
            own = kernels.tally(shard, x, prefixes, known_digits)
        bins = _Survivors(own.counts, jax.lax.psum(own, over))
        place = _first_to_reach(goal, above.total, bins.total)
        above = jax.tree.map(jnp.add, above, _summed_where(columns(own.counts) < place, bins))
        ties = _summed_where(columns(own.counts) == place, bins)
        prefixes = prefixes * DIGITS + (DIGITS - 1 - place[..., 0])
    return jax.tree.map(jnp.add, above, _first_ties(goal, above.total, ties, over))


def _first_to_reach(goal: Tally, above: Tally, bins: Tally) -> Array:
    """As `[..., 1]`. If no bin reaches the goal, it is the last that is not empty."""
    needed = jax.tree.map(lambda wanted, had: (wanted - had)[..., None], goal, above)
    through = jax.tree.map(lambda array: jnp.cumsum(array, -1), bins)
    reaches = (through.counts >= needed.counts) | (through.weights >= needed.weights)
    places, is_filled = columns(bins.counts), bins.counts > 0
    first = jnp.where(reaches & is_filled, places, DIGITS).min(-1, keepdims=True)
    return jnp.minimum(first, jnp.where(is_filled, places, 0).max(-1, keepdims=True))


def _summed_where(where: Array, bins: _Survivors) -> _Survivors:
    return jax.tree.map(lambda array: jnp.where(where, array, 0).sum(-1, array.dtype), bins)


def _first_ties(goal: Tally, above: Tally, ties: _Survivors, over: MeshAxes) -> _Survivors:
    """As many classes with one logit as the goal still needs, from the lowest class on."""
    each = ties.total.weights / jnp.maximum(ties.total.counts, 1)
    lacking = goal.weights - above.weights
    for_weight = jnp.where(lacking < ties.total.weights, jnp.ceil(lacking / each), jnp.inf)
    for_count = jnp.minimum(goal.counts - above.counts, ties.total.counts)
    count = jnp.where(for_weight < for_count, jnp.maximum(for_weight, 0).astype(INT32), for_count)

    on_each = side_by_side(ties.own_count[..., None], over)
    earlier = jnp.where(columns(on_each) < jax.lax.axis_index(over), on_each, 0).sum(-1, INT32)
    return _Survivors(jnp.clip(count - earlier, 0, ties.own_count), Tally(count, count * each))
