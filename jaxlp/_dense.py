"""What the kernels compute, in `jax.numpy`. See cc/*/args.h for the definitions.

This serves `jaxlp.reference`, platforms without kernels, and the second derivatives of the loss.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

SKIP_ROW = -1
NO_LABEL = -2


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The options of the loss that its kernels see."""

    num_classes: int | None
    scale: float
    softcap: float | None
    smoothing: bool


class Sums(NamedTuple):
    """The differentiable statistics of each row of shaped logits `z`, given its maximum."""

    rest: Array  # sum(exp(z - max)) without the label's term
    label_logit: Array
    gap: Array  # sum(class_weights * (max - z)) under smoothing, otherwise 0


class Statistics(NamedTuple):
    max: Array  # A constant to differentiation.
    sums: Sums
    argmax: Array


def sum_dtype(*dtypes: Any) -> Any:
    return jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32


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


def _shaped_logits(logits: Array, labels: Array, options: RowOptions) -> Array:
    x = logits[..., : options.num_classes].astype(sum_dtype(logits.dtype))
    return _shape(jnp.where((labels == SKIP_ROW)[..., None], 0, x), options)


def row_sums(
    logits: Array, labels: Array, class_weights: Array, row_max: Array, options: RowOptions
) -> Sums:
    """`class_weights` is empty, or has some of the logits' leading axes and then the classes."""
    z = _shaped_logits(logits, labels, options)
    at_label = jax.lax.broadcasted_iota(jnp.int32, z.shape, z.ndim - 1) == labels[..., None]
    below = z - row_max[..., None]
    rest = jnp.where(at_label, 0, jnp.exp(below)).sum(-1)
    gap = jnp.zeros_like(rest)
    if options.smoothing:
        if class_weights.shape[-1] != 0:
            below *= jnp.expand_dims(class_weights, range(class_weights.ndim - 1, z.ndim - 1))
        gap = -below.sum(-1)
    sums = rest, jnp.where(at_label, z, 0).sum(-1), gap
    return Sums(*(jnp.where(labels == SKIP_ROW, 0, value) for value in sums))


def row_statistics(
    logits: Array, labels: Array, class_weights: Array, options: RowOptions, find_argmax: bool
) -> Statistics:
    z = _shaped_logits(jax.lax.stop_gradient(logits), labels, options)
    row_max = z.max(-1, initial=jnp.finfo(z.dtype).min)
    argmax = jax.lax.argmax(z, z.ndim - 1, jnp.int32) if find_argmax else labels
    return Statistics(row_max, row_sums(logits, labels, class_weights, row_max, options), argmax)


def gather(table: Array, ids: Array, *, dtype: Any, padding_id: int | None, linear: bool) -> Array:
    """Axes of `table` before its last two are also the first axes of `ids`."""
    if table.ndim > 2:
        one = functools.partial(gather, dtype=dtype, padding_id=padding_id, linear=linear)
        return jax.vmap(one)(table, ids)
    in_table = ((ids >= 0) & (ids < table.shape[0]))[..., None]
    padding = jnp.zeros_like(in_table) if padding_id is None else (ids == padding_id)[..., None]
    # Widening first makes the transpose sum in f32.
    wide = table.astype(sum_dtype(table.dtype, dtype))
    if table.shape[0] == 0:
        wide = jnp.pad(wide, ((0, 1), (0, 0)))
    spec = jax.P(*jax.typeof(ids).sharding.spec, None)
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    rows = wide.at[ids].get(mode="clip", out_sharding=spec if explicit else None).astype(dtype)
    if linear:
        return jnp.where(in_table & ~padding, rows, 0)
    if padding_id is not None:
        rows = jnp.where(padding, jax.lax.stop_gradient(rows), rows)
    return jnp.where(in_table, rows, jnp.where(padding, 0, jnp.array(jnp.nan, dtype)))
