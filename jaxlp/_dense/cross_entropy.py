"""The statistics of rows of logits."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._types import MeshAxes, positions, sum_dtype

SKIP_ROW = -1
NO_LABEL = -2


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The options of the loss that its kernels see."""

    num_classes: int | None
    scale: float
    softcap: float | None
    smoothing: bool
    vocab_axes: MeshAxes = ()


class Classes(NamedTuple):
    """What a row's statistics depend on, beside its logits."""

    labels: Array  # With SKIP_ROW and NO_LABEL among them.
    weights: Array  # Empty, or some of the logits' leading axes and then the classes.
    limit: Array  # Empty, or the number of classes if it is not known when tracing.


class Sums(NamedTuple):
    """The differentiable statistics of each row of shaped logits `z`, given its maximum."""

    rest: Array  # sum(exp(z - max)) without the label's term
    label_logit: Array
    gap: Array  # sum(class_weights * (max - z)) under smoothing, otherwise 0


class Statistics(NamedTuple):
    max: Array  # A constant to differentiation.
    sums: Sums
    argmax: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _shape(x: Array, options: RowOptions) -> Array:
    cap = options.softcap
    z = x * options.scale if cap is None else cap * jnp.tanh(x * (options.scale / cap))
    return jnp.where(x == -jnp.inf, x, z)


@_shape.defjvp
def _shape_jvp(
    options: RowOptions, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    masked = x == -jnp.inf
    slope = jnp.where(masked, 0, jnp.full_like(x, options.scale))
    if options.softcap is not None:
        # 1 - tanh**2 would lose all its digits as the cap saturates.
        twice = jnp.where(masked, 0, x) * (2 * options.scale / options.softcap)
        slope *= 4 * jax.nn.sigmoid(twice) * jax.nn.sigmoid(-twice)
    return _shape(x, options), slope * dx


def _columns(logits: Array) -> Array:
    """Sharded like the logits, or XLA might gather a mask of their size."""
    return jnp.zeros_like(logits, jnp.int32) + positions(logits.shape, -1)


def _shaped_logits(logits: Array, classes: Classes, options: RowOptions) -> tuple[Array, Array]:
    """Returns `z` and where it counts. Elsewhere it is 0, whatever the logits hold."""
    x = logits.astype(sum_dtype(logits.dtype))
    counts = (classes.labels != SKIP_ROW)[..., None]
    for limit in (options.num_classes, *classes.limit):
        if limit is not None:
            counts &= _columns(x) < limit
    return _shape(jnp.where(counts, x, 0), options), counts


def row_sums(logits: Array, classes: Classes, row_max: Array, options: RowOptions) -> Sums:
    z, counts = _shaped_logits(logits, classes, options)
    at_label = _columns(z) == classes.labels[..., None]
    below = jnp.where(counts, z - row_max[..., None], 0)
    rest = jnp.where(counts & ~at_label, jnp.exp(below), 0).sum(-1)
    gap = jnp.zeros_like(rest)
    if options.smoothing:
        if (size := classes.weights.shape[-1]) != 0:
            weights = jnp.expand_dims(classes.weights, range(classes.weights.ndim - 1, z.ndim - 1))
            below *= jnp.pad(weights, [(0, 0)] * (z.ndim - 1) + [(0, z.shape[-1] - size)])
        gap = -below.sum(-1)
    return Sums(rest, jnp.where(at_label, z, 0).sum(-1), gap)


def row_statistics(logits: Array, classes: Classes, options: RowOptions) -> Statistics:
    z, counts = _shaped_logits(jax.lax.stop_gradient(logits), classes, options)
    z = jnp.where(counts, z, -jnp.inf)
    row_max = jnp.where(classes.labels == SKIP_ROW, 0, z.max(-1, initial=jnp.finfo(z.dtype).min))
    argmax = jax.lax.argmax(z, z.ndim - 1, jnp.int32)
    return Statistics(row_max, row_sums(logits, classes, row_max, options), argmax)
