"""What the kernels compute, in `jax.numpy`. These also give the second derivatives.

Labels and class weights are those of this device's classes alone.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.split import Split
from jaxlp._core.types import BF16, Arrays, sum_dtype
from jaxlp._loss.types import SKIP_ROW, Labels, Projection, RowOptions, Statistics, Sums


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def capped(x: Array, scale: float, cap: float) -> Array:
    """`cap * tanh(scale * x / cap)`."""
    angle = x * (scale / cap)
    return jnp.where(abs(angle) < 1e-9, x * scale, cap * jnp.tanh(angle))  # It may underflow.


@capped.defjvp
def _capped_jvp(
    scale: float, cap: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    # 1 - tanh**2 would lose all its digits as the cap saturates.
    twice = x * (2 * scale / cap)
    slope = 4 * scale * jax.nn.sigmoid(twice) * jax.nn.sigmoid(-twice)
    return capped(x, scale, cap), slope * dx


@jax.custom_jvp
def _at_most(z: Array, row_max: Array) -> Array:
    """Changes no value. But XLA can no longer fuse `scale * x - row_max` into one instruction,
    which would skip a rounding that the maximum has had."""
    return jnp.minimum(z, row_max)


_at_most.defjvps(lambda tangent, *_: tangent, None)


def _columns(logits: Array) -> Array:
    """Sharded like the logits, or XLA might gather a mask of their size."""
    return jnp.zeros_like(logits, jnp.int32) + positions(logits.shape, -1)


def _shaped(logits: Array, labels: Array, options: RowOptions) -> tuple[Array, Array]:
    """Returns `z` and where it counts. Elsewhere it is 0, whatever the logits hold."""
    counts = (labels != SKIP_ROW)[..., None] & (_columns(logits) < options.classes.real_length)
    masked = counts & (logits == -jnp.inf)
    x = jnp.where(counts & ~masked, logits, 0).astype(sum_dtype(logits.dtype))
    z = x * options.scale if options.softcap is None else capped(x, options.scale, options.softcap)
    return jnp.where(masked, -jnp.inf, z), counts


def sums(logits: Array, labels: Labels, row_max: Array, options: RowOptions) -> Sums:
    z, counts = _shaped(logits, labels.labels, options)
    if options.scale != 1 or options.softcap is not None:
        z = _at_most(z, row_max[..., None])
    at_label = _columns(z) == labels.labels[..., None]
    below = jnp.where(counts, z - row_max[..., None], 0)
    rest = jnp.where(counts & ~at_label, jnp.exp(below), 0).sum(-1)
    label_logit = jnp.where(at_label, z, 0).sum(-1)
    if not options.smoothing:
        return Sums(rest, label_logit, gap=jnp.zeros_like(rest))
    if labels.class_weights is not None:
        weights = labels.class_weights
        weights = jnp.expand_dims(weights, range(weights.ndim - 1, z.ndim - 1))
        padding = z.shape[-1] - weights.shape[-1]
        weights = jnp.pad(weights, [(0, 0)] * (z.ndim - 1) + [(0, padding)])
        below = weights * jnp.where(weights == 0, 0, below)
    return Sums(rest, label_logit, gap=-below.sum(-1))


def statistics(logits: Array, labels: Labels, options: RowOptions, find_argmax: bool) -> Statistics:
    z, counts = _shaped(logits, labels.labels, options)
    z = jnp.where(counts, z, -jnp.inf)
    row_max = jnp.where(labels.labels == SKIP_ROW, 0, z.max(-1, initial=jnp.finfo(z.dtype).min))
    argmax = jax.lax.argmax(z, z.ndim - 1, jnp.int32)
    return Statistics(row_max, sums(logits, labels, row_max, options), argmax)


def tangent(
    logits: Array, labels: Labels, row_max: Array, d_logits: Array, options: RowOptions
) -> Sums:
    _, d_sums = jax.jvp(lambda x: sums(x, labels, row_max, options), (logits,), (d_logits,))
    return d_sums


def gradient(
    logits: Array,
    labels: Labels,
    row_max: Array,
    cotangents: Sums,
    options: RowOptions,
    dtype: np.dtype,
) -> Array:
    _, pull = jax.vjp(lambda x: sums(x, labels, row_max, options), logits)
    (d_logits,) = pull(cotangents)
    return d_logits.astype(dtype)


def product(
    result: str, x: Arrays, projection: Projection, classes: Split, dtype: np.dtype
) -> Array:
    """See `Product`. XLA reads all of the head, so its padding has to be finite."""
    subscripts = {"logits": "tv", "hidden": "td", "head": projection.layout}
    left, right = (name for name in subscripts if name != result)
    kept = x["kept"][:, None]
    if result == "head":
        x = x | {"hidden": jnp.where(kept, x["hidden"], 0)}
    wide = sum_dtype(projection.dtype)
    exact = projection.dtype == BF16 or x[left].dtype == x[right].dtype == projection.dtype
    operands = (x[name].astype(projection.dtype if exact else wide) for name in (left, right))
    found = jnp.einsum(
        f"{subscripts[left]},{subscripts[right]}->{subscripts[result]}",
        *operands,
        precision=projection.precision,
        preferred_element_type=wide,
    )
    if "scale" in x:
        found *= x["scale"]
    if result == "hidden":
        found = jnp.where(kept, found, 0)
    if "addend" in x:
        found += x["addend"]
    return found.astype(dtype)
