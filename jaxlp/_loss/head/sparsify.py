"""Turns rows of a gradient into a few ids and values. cc/loss/sparsify/args.h defines how."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.operation.kernel import Buffer, Kernel, call
from jaxlp._core.records import record
from jaxlp._core.sharding.specs import MeshAxes
from jaxlp._core.sharding.split import side_by_side
from jaxlp._core.types import F32, INT32, is_symbolic, sum_dtype
from jaxlp._loss.seeking import located

MOST_SLOTS = 2**20

_ROUNDS = 2  # That lower the threshold.
_MARGIN = 1 + 2**-10


@record
class Samples:
    """A class may take several slots. One whose value is 0 is empty."""

    ids: Array
    values: Array


def _custom_call(gradient: Array, starts: Array, slots: int) -> Samples:
    shape = (*starts.shape, slots)
    results = Samples(Buffer(shape, INT32), Buffer(shape, F32))
    return call(sparsify.target, {"gradient": gradient, "starts": starts}, results, {})


def plain(gradient: Array, starts: Array, slots: int, over: MeshAxes = ()) -> Samples:
    """If the devices along `over` split the rows, each fills the slots of its own columns."""
    gradient = gradient.astype(sum_dtype(gradient.dtype))
    starts = starts.astype(gradient.dtype)
    large, positive, negative = _weights(gradient, _threshold(gradient, slots, over))
    for_large = jnp.minimum(_total(large, over), slots)
    totals = _total(positive, over), _total(negative, over)
    for_positive, for_negative = _shares(slots - for_large, *totals)

    slot = positions((*starts.shape, slots), -1).astype(gradient.dtype)
    ids, is_here = _seek(large, slot + 0.5, over)
    values = jnp.take_along_axis(gradient, ids, -1, mode="clip")
    found = _only(is_here & (slot < for_large), Samples(ids, values))
    slot -= for_large
    for sign, weights, total, count in (
        (1, positive, totals[0], for_positive),
        (-1, negative, totals[1], for_negative),
    ):
        spacing = total / jnp.maximum(count, 1)
        ids, is_here = _seek(weights, (slot + starts[:, None]) * spacing, over)
        picked = _only(is_here & (slot >= 0) & (slot < count), Samples(ids, sign * spacing))
        found = jax.tree.map(jnp.add, found, picked)
        slot -= count
    return found


def _weights(gradient: Array, threshold: Array) -> tuple[Array, Array, Array]:
    """Large entries are counted, and the others are weighed."""
    is_small = abs(gradient) < threshold
    small = jnp.where(is_small, gradient, 0)
    return (~is_small).astype(gradient.dtype), jnp.maximum(small, 0), jnp.maximum(-small, 0)


def _total(weights: Array, over: MeshAxes) -> Array:
    return side_by_side(weights.sum(-1, keepdims=True), over).sum(-1, keepdims=True)


def _threshold(gradient: Array, slots: int, over: MeshAxes) -> Array:
    threshold = jnp.full_like(gradient[:, :1], jnp.inf)
    smallest = jnp.finfo(gradient.dtype).tiny
    for _ in range(_ROUNDS):
        large, positive, negative = _weights(gradient, threshold)
        points = slots - 2 - _total(large, over)
        spacing = _total(positive + negative, over) / jnp.maximum(points, 1) * _MARGIN
        threshold = jnp.where(points > 0, jnp.clip(spacing, smallest, threshold), threshold)
    width = gradient.shape[-1] * (jax.lax.axis_size(over) if over else 1)
    fits = jnp.asarray(width) <= slots if is_symbolic(width) else width <= slots
    return jnp.where(fits, smallest, threshold)


def _shares(points: Array, positive: Array, negative: Array) -> tuple[Array, Array]:
    """Of the points, for each sign."""
    total = positive + negative
    share = jnp.where(jnp.isfinite(total), positive / jnp.where(total > 0, total, 1), 1)
    most = jnp.where(negative > 0, jnp.maximum(points - 1, 0), points)
    for_positive = jnp.where(positive > 0, jnp.clip(jnp.floor(points * share + 0.5), 1, most), 0)
    return for_positive, jnp.where(negative > 0, points - for_positive, 0)


def _seek(weights: Array, points: Array, over: MeshAxes) -> tuple[Array, Array]:
    """The column in which each point falls, and whether that is this device's."""
    if not over:
        return located(weights, points)[0], jnp.ones_like(points, bool)
    device, within = located(side_by_side(weights.sum(-1, keepdims=True), over), points)
    return located(weights, within)[0], device == jax.lax.axis_index(over)


def _only(where: Array, samples: Samples) -> Samples:
    return jax.tree.map(lambda array: jnp.where(where, array, 0), samples)


sparsify = Kernel("jaxlp_sparsify", _custom_call, plain)
