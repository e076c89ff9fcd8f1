"""A softmax whose classes are split over devices: each one's operands, and merging its results."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import times, with_rank
from jaxlp._core.sharding.specs import MeshAxes
from jaxlp._core.sharding.split import Split
from jaxlp._loss.on_rows import NO_LABEL
from jaxlp._loss.softmax.rows import Query, Rows, Statistics, Sums, Top


def own_operands(x: Rows) -> Rows:
    """In terms of this device's classes alone."""
    classes, query = x.classes, x.query
    if not classes.axes:
        return x
    elsewhere = jnp.where(query.kept, NO_LABEL, query.skip_label)
    x = x.asking(labels=classes.local(query.labels, elsewhere))
    if query.picks is not None:
        x = x.asking(picks=classes.local(query.picks, NO_LABEL))
    if (weights := query.class_weights) is not None:
        padding = [(0, 0)] * (weights.ndim - 1) + [(0, classes.padded_total - classes.total)]
        padded = jnp.pad(weights, padding)
        own = jax.lax.dynamic_slice_in_dim(padded, classes.start, classes.length, -1)
        x = x.asking(class_weights=own)
    return dataclasses.replace(x, class_limit=classes.real_length[None])


def in_all_classes(own_classes: Array, classes: Split) -> Array:
    """From this device's numbers for its classes to everyone's."""
    if not classes.axes:
        return own_classes
    return jnp.where(own_classes == NO_LABEL, NO_LABEL, own_classes + classes.start)


def total_weight(query: Query, count: Array | int, like: Array) -> Array:
    """The sum of the class weights of each row, or `count` if there are none."""
    weights = query.class_weights
    weight = jnp.asarray(count) if weights is None else weights.sum(-1)
    return with_rank(weight.astype(like.dtype), like.ndim)


def merged(own: Statistics, x: Rows, over: MeshAxes) -> Statistics:
    """The statistics of the devices along `over`, from each one's own. Differentiable."""
    own = own.held()
    if not over:
        return own
    top, sums = Top(jax.lax.pmax(own.top.max, over)), own.sums
    rise = top.max - own.top.max
    if x.query.around_top:
        top = Top(top.max, jax.lax.pmin(jnp.where(rise == 0, own.top.argmax, NO_LABEL), over))
        beaten = (own.top.argmax != top.argmax) & (own.top.argmax != NO_LABEL)
        sums = _with_pivot_in_sums(own, x.query, beaten)
    return Statistics(top, _summed(_raised(sums, x, rise), over))


def _with_pivot_in_sums(own: Statistics, query: Query, beaten: Array) -> Sums:
    """Where another device has the larger logit, this one's pivot becomes an ordinary class."""
    sums = own.sums
    # The pivot is the maximum, so this is 0. It carries the pivot's derivative into the sums.
    depth = jnp.where(beaten, own.top.max - sums.pivot_logit, 0)
    term = jnp.where(beaten, jnp.exp(-query.scales.tempered(depth)), 0)
    sums = dataclasses.replace(
        sums,
        rest=sums.rest + term,
        moment=sums.moment + term * depth,
        pivot_logit=jnp.where(beaten, 0, sums.pivot_logit),
    )
    if sums.pivot_target is None:
        return sums
    share = jnp.where(beaten, sums.pivot_target, 0)
    return dataclasses.replace(
        sums,
        target_mass=sums.target_mass + share,
        target_gap=sums.target_gap + share * depth,
        pivot_target=jnp.where(beaten, 0, sums.pivot_target),
    )


def _raised(sums: Sums, x: Rows, rise: Array) -> Sums:
    """Measured from a maximum that is higher by `rise`."""
    factor, live_rise = x.query.scales.decay(rise)
    sums = dataclasses.replace(sums, rest=sums.rest * factor)
    if x.query.around_top:
        sums = dataclasses.replace(sums, moment=sums.moment * factor + sums.rest * live_rise)
    if x.query.smoothing:
        weight = total_weight(own_operands(x).query, x.classes.real_length, rise)
        sums = dataclasses.replace(sums, gap=sums.gap + times(weight, rise))
    if x.has_targets:
        sums = dataclasses.replace(sums, target_gap=sums.target_gap + times(sums.target_mass, rise))
    return sums


def _summed(sums: Sums, over: MeshAxes) -> Sums:
    """In one collective."""
    rank = sums.rest.ndim
    arrays, structure = jax.tree.flatten(sums)
    columns = [array[..., None] if array.ndim == rank else array for array in arrays]
    total = jax.lax.psum(jnp.concatenate(columns, -1), over)
    parts = jax.lax.split(total, [array.shape[-1] for array in columns], axis=rank)
    return jax.tree.unflatten(structure, map(jnp.reshape, parts, map(jnp.shape, arrays)))
