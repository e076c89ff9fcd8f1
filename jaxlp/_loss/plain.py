"""What the softmax kernels compute, in `jax.numpy`. These also give the higher derivatives.

Labels, picks and class weights are those of this device's classes alone.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import at_most, capped, columns, in_each_row, times
from jaxlp._core.types import Arrays, Size, jvp_of, pick, sum_dtype
from jaxlp._core.weighting import factored
from jaxlp._loss.temperature import decay
from jaxlp._loss.types import NO_LABEL, SUMS, TANGENT, RowOptions, Shaping


def is_read(logits: Array, x: Arrays, options: RowOptions) -> Array:
    """Where the logits are neither padding nor in an ignored row."""
    limit = x["class_limit"][0] if "class_limit" in x else options.classes.real_length
    read = columns(logits) < limit
    return read & (x["labels"] != options.skip_label)[..., None] if "labels" in x else read


def shaped(logits: Array, read: Array, shaping: Shaping, row_max: Array | None = None) -> Array:
    """`u`, which is `-inf` where it is not read."""
    live = read & (logits != -jnp.inf)
    u = jnp.where(live, logits, 0).astype(sum_dtype(logits.dtype))
    u = u * shaping.scale if shaping.softcap is None else capped(u, shaping.scale, shaping.softcap)
    if row_max is not None and shaping != Shaping():
        # This changes no value. But XLA can no longer fuse `scale * x - row_max` into one
        # instruction, which would skip a rounding that the maximum has had.
        u = at_most(u, row_max[..., None])
    return jnp.where(live, u, -jnp.inf)


def sums(x: Arrays, options: RowOptions) -> Arrays:
    """From the operands of a softmax and `max`. The labels hold each row's pivot."""
    read = is_read(x["logits"], x, options)
    u = shaped(x["logits"], read, options.shaping, x["max"])
    at_pivot = read & (columns(u) == x["labels"][..., None])
    depth = jnp.where(read, x["max"][..., None] - u, 0)
    exponentials, live_depth = decay(x, depth)
    terms = jnp.where(read & ~at_pivot, exponentials, 0)
    weights = _class_weights(x, u)

    found = {"rest": terms.sum(-1), "pivot_logit": jnp.where(at_pivot, u, 0).sum(-1)}
    found["gap"] = times(weights, depth).sum(-1) if options.smoothing else jnp.zeros_like(x["max"])
    if options.around_top:
        found["moment"] = (terms * live_depth).sum(-1)
    if "picks" in x:
        found["picked"] = _picked(jnp.where(read, u, 0), x["picks"])
    if "targets" in x:
        shares = weights * jnp.where(read, x["targets"], 0).astype(u.dtype)
        shares = jnp.where((shares == 0) & (u == -jnp.inf), 0, shares)  # Then it is a constant.
        others = jnp.where(at_pivot, 0, shares)
        found["target_mass"] = others.sum(-1)
        found["target_gap"] = factored(others, depth).sum(-1)
        found["pivot_target"] = jnp.where(at_pivot, shares, 0).sum(-1)
    return found


def _class_weights(x: Arrays, u: Array) -> Array:
    if "class_weights" not in x:
        return jnp.ones((), u.dtype)
    weights = x["class_weights"]
    weights = jnp.expand_dims(weights, range(weights.ndim - 1, u.ndim - 1))
    padding = u.shape[-1] - weights.shape[-1]
    return jnp.pad(weights, [(0, 0)] * (u.ndim - 1) + [(0, padding)])


def _picked(u: Array, picks: Array) -> Array:
    if picks.shape[-1] == 1:  # XLA fuses this with the other sums.
        return jnp.where(columns(u) == picks, u, 0).sum(-1, keepdims=True)
    here = (picks >= 0) & (picks < u.shape[-1])
    return jnp.where(here, in_each_row(u, jnp.where(here, picks, 0)), 0)


def _constants(x: Arrays, options: RowOptions) -> Arrays:
    logits = jax.lax.stop_gradient(x["logits"])
    u = shaped(logits, is_read(logits, x, options), options.shaping)
    top = u.max(-1, initial=-jnp.inf)
    skipped = x["labels"] == options.skip_label
    found = {"max": jnp.where(skipped, 0, jnp.maximum(top, jnp.finfo(u.dtype).min))}
    if options.around_top:
        argmax = jax.lax.argmax(u, u.ndim - 1, jnp.int32)
        found["argmax"] = jnp.where(top == -jnp.inf, NO_LABEL, argmax)
    return found


def with_pivots(x: Arrays, constants: Arrays, options: RowOptions) -> Arrays:
    """What `sums` and `gradient` take, given the softmax's `max` and `argmax`."""
    pivots = x["labels"]
    if options.around_top:
        pivots = jnp.where(pivots == options.skip_label, pivots, constants["argmax"])
    return x | {"labels": pivots, "max": constants["max"]}


def softmax(x: Arrays, options: RowOptions) -> Arrays:
    constants = _constants(x, options)
    return constants | sums(with_pivots(x, constants, options), options)


def softmax_with_tangent(x: Arrays, options: RowOptions) -> Arrays:
    x, dx = TANGENT.parted(x)
    y, dy = jvp_of(lambda x: softmax(x, options), x, dx)
    return TANGENT.joined(y, pick(dy, SUMS))


def gradient(x: Arrays, options: RowOptions, of: str, dtype: np.dtype) -> Array:
    cotangents = pick(x, SUMS)
    _, pull = jax.vjp(lambda moved: pick(sums(x | {of: moved}, options), cotangents), x[of])
    (found,) = pull(cotangents)
    return found.astype(dtype)


def curvature(x: Arrays, options: RowOptions, dtype: np.dtype) -> Array:
    """Its two terms largely cancel, so they are added before they are rounded."""
    x, dx = TANGENT.parted(x)
    wide = sum_dtype(x["logits"].dtype)
    x["logits"] = x["logits"].astype(wide)
    dx["logits"] = dx["logits"].astype(wide)
    _, found = jvp_of(lambda x: {"gradient": gradient(x, options, "logits", wide)}, x, dx)
    return found["gradient"].astype(dtype)


def largest(x: Arrays, options: RowOptions, k: Size) -> Arrays:
    u = shaped(x["logits"], is_read(x["logits"], x, options), options.shaping)
    return first_of(u, columns(u), k)


def first_of(u: Array, classes: Array, k: Size) -> Arrays:
    """The `k` largest of `u` as `top`, with their `classes`. Of equals, the earlier comes first."""
    top, places = jax.lax.top_k(jnp.where(u == 0, 0, u), k)  # It would put -0 after 0.
    return {"top": top, "classes": in_each_row(classes, places)}
