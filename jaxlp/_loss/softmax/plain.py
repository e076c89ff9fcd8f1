"""What the softmax kernels compute, in `jax.numpy`. These also give the higher derivatives.

Labels, picks and class weights are those of this device's classes alone.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import columns, in_each_row, times
from jaxlp._core.records import jvp_of, only, overlaid
from jaxlp._core.types import Size, sum_dtype
from jaxlp._core.weighting import factored
from jaxlp._loss.on_rows import NO_LABEL, Linear
from jaxlp._loss.softmax.rows import Largest, LikeLogits, Point, Rows, Statistics, Sums, Top


def is_read(x: Rows) -> Array:
    """Where the logits are neither padding nor in an ignored row."""
    limit = x.classes.real_length if x.class_limit is None else x.class_limit[0]
    return (columns(x.logits) < limit) & x.query.kept[..., None]


def sums(point: Point) -> Sums:
    """The labels hold each row's pivot."""
    x, query, top = point.rows, point.rows.query, point.top.max
    read = is_read(x)
    u = x.shaping.applied(x.logits, read, top)
    at_pivot = read & (columns(u) == query.labels[..., None])
    depth = jnp.where(read, top[..., None] - u, 0)
    exponentials, live_depth = query.scales.decay(depth)
    terms = jnp.where(read & ~at_pivot, exponentials, 0)
    weights = _class_weights(query.class_weights, u)

    gap = times(weights, depth).sum(-1) if query.smoothing else jnp.zeros_like(top)
    found = Sums(rest=terms.sum(-1), pivot_logit=jnp.where(at_pivot, u, 0).sum(-1), gap=gap)
    if query.around_top:
        found = dataclasses.replace(found, moment=(terms * live_depth).sum(-1))
    if query.picks is not None:
        found = dataclasses.replace(found, picked=_picked(jnp.where(read, u, 0), query.picks))
    if not x.has_targets:
        return found
    shares = weights * jnp.where(read, x.matrices.targets, 0).astype(u.dtype)
    shares = jnp.where((shares == 0) & (u == -jnp.inf), 0, shares)  # Then it is a constant.
    others = jnp.where(at_pivot, 0, shares)
    return dataclasses.replace(
        found,
        target_mass=others.sum(-1),
        target_gap=factored(others, depth).sum(-1),
        pivot_target=jnp.where(at_pivot, shares, 0).sum(-1),
    )


def _class_weights(weights: Array | None, u: Array) -> Array:
    if weights is None:
        return jnp.ones((), u.dtype)
    weights = jnp.expand_dims(weights, range(weights.ndim - 1, u.ndim - 1))
    padding = u.shape[-1] - weights.shape[-1]
    return jnp.pad(weights, [(0, 0)] * (u.ndim - 1) + [(0, padding)])


def _picked(u: Array, picks: Array) -> Array:
    if picks.shape[-1] == 1:  # XLA fuses this with the other sums.
        return jnp.where(columns(u) == picks, u, 0).sum(-1, keepdims=True)
    here = (picks >= 0) & (picks < u.shape[-1])
    return jnp.where(here, in_each_row(u, jnp.where(here, picks, 0)), 0)


def _top(x: Rows) -> Top:
    u = x.shaping.applied(jax.lax.stop_gradient(x.logits), is_read(x))
    largest = u.max(-1, initial=-jnp.inf)
    top = jnp.where(x.query.kept, jnp.maximum(largest, jnp.finfo(u.dtype).min), 0)
    if not x.query.around_top:
        return Top(top)
    argmax = jax.lax.argmax(u, u.ndim - 1, jnp.int32)
    return Top(top, jnp.where(largest == -jnp.inf, NO_LABEL, argmax))


def softmax(x: Rows) -> Statistics:
    top = _top(x)
    return Statistics(top, sums(Point(x, top).around_pivots()))


def softmax_with_tangent(x: Rows, tangents: LikeLogits) -> tuple[Statistics, Sums]:
    y, dy = jvp_of(lambda moved: softmax(_with(x, moved)), x.matrices, tangents)
    return y, dy.sums


def tangent(point: Point, tangents: LikeLogits) -> Sums:
    def run(moved: LikeLogits) -> Sums:
        return sums(Point(_with(point.rows, moved), point.top))

    _, found = jvp_of(run, point.rows.matrices, tangents)
    return found


def gradient(x: Linear[Point, Sums], buffers: LikeLogits) -> LikeLogits:
    """In the one of the matrices that has a buffer."""
    rows = x.point.rows

    def run(moved: LikeLogits) -> Sums:
        return only(sums(Point(_with(rows, moved), x.point.top)), x.direction)

    _, pull = jax.vjp(run, only(rows.matrices, buffers))
    (found,) = pull(x.direction)
    return jax.tree.map(lambda array, buffer: array.astype(buffer.dtype), found, buffers)


def curvature(x: Linear[Point, Sums], dx: Linear[Point, Sums], buffers: LikeLogits) -> LikeLogits:
    """Its two terms largely cancel, so they are added before they are rounded."""
    rows = x.point.rows
    wide = sum_dtype(rows.logits.dtype)

    def run(moved: tuple[Array, Sums]) -> Array:
        logits, cotangents = moved
        point = Point(_with(rows, LikeLogits(logits)), x.point.top)
        return gradient(Linear(point, cotangents), LikeLogits(logits)).logits

    tangents = dx.point.rows.logits.astype(wide), dx.direction
    _, found = jvp_of(run, (rows.logits.astype(wide), x.direction), tangents)
    return LikeLogits(found.astype(buffers.logits.dtype))


def _with(x: Rows, moved: LikeLogits) -> Rows:
    return dataclasses.replace(x, matrices=overlaid(x.matrices, moved))


def largest(x: Rows, k: Size) -> Largest:
    u = x.shaping.applied(x.logits, is_read(x))
    return first_of(Largest(u, columns(u)), k)


def first_of(candidates: Largest, k: Size) -> Largest:
    """The `k` largest. Of equals, the earlier comes first."""
    values = jnp.where(candidates.values == 0, 0, candidates.values)  # -0 would come after 0.
    top, places = jax.lax.top_k(values, k)
    return Largest(top, in_each_row(candidates.classes, places))
