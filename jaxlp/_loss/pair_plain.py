"""What the kernels of a divergence compute, in `jax.numpy`. These also give the higher derivatives.

S is the softmax of `logits` and T that of `other_logits`, given the `max` and `total` of each.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import UNDERFLOW, exp_excess, exp_or_zero
from jaxlp._core.types import Arrays, jvp_of
from jaxlp._loss import plain
from jaxlp._loss.temperature import tempered
from jaxlp._loss.types import OTHER, TANGENT, PairOptions


def _generalized_kl(p: Array, q: Array, log_ratio: Array) -> Array:
    """`q - p - p * log(q / p)`, given that logarithm. It is never negative, and does not cancel."""
    near = abs(log_ratio) < 0.5
    return jnp.where(near, p * exp_excess(jnp.where(near, log_ratio, 0)), q - p - p * log_ratio)


def _terms(log_s: Array, log_t: Array, log_ratio: Array, beta: float) -> Arrays:
    """Each class's term of each sum. `log_ratio` is `log_s - log_t`, where both are finite."""
    s = exp_or_zero(log_s)
    t = exp_or_zero(log_t)
    far = 1e4  # Its exponential is 0 or infinite, as that of an infinite ratio would be.
    # A KL grows with the ratio however small S is. Otherwise an underflow is like a mask.
    s_is_absent = log_s == -jnp.inf if beta == 0 else log_s < -UNDERFLOW
    log_ratio = jnp.where(log_t < -UNDERFLOW, far, jnp.where(s_is_absent, -far, log_ratio))
    limit = jnp.finfo(log_ratio.dtype).max
    log_ratio = jnp.clip(log_ratio, -limit, limit)
    near = abs(log_ratio) < 0.5
    excess = jnp.where(near, t * jnp.expm1(jnp.where(near, log_ratio, 0)), s - t)
    if beta == 0:
        impossible = jnp.where((log_s == -jnp.inf) & (t > 0), jnp.inf, 0)
        divergence = _generalized_kl(t, s, log_ratio) + impossible
        pulls = {"pull": excess, "other_pull": impossible - t * log_ratio}
        return {"divergence": divergence, **pulls, "excess": excess}

    # The logarithms of the mixture over each, by way of the larger, so that nothing overflows.
    s_is_larger = log_ratio > 0
    drop = jnp.where(s_is_larger, -log_ratio, log_ratio)
    over_larger = jnp.log1p(jnp.where(s_is_larger, beta, 1 - beta) * jnp.expm1(drop))
    over_s = jnp.where(s_is_larger, over_larger, over_larger - drop)
    over_t = jnp.where(s_is_larger, over_larger - drop, over_larger)
    mixture = beta * t + (1 - beta) * s
    divergence = beta * _generalized_kl(t, mixture, over_t)
    divergence += (1 - beta) * _generalized_kl(s, mixture, over_s)
    pulls = {"pull": (beta - 1) * s * over_s, "other_pull": -beta * t * over_t}
    return {"divergence": divergence, **pulls, "excess": excess}


def _shaped(x: Arrays, options: PairOptions) -> Arrays:
    """`u` of both sides, by the name of their logits, and as wide as the narrower."""
    width = jax.core.min_dim(x["logits"].shape[-1], x["other_logits"].shape[-1])
    found = {}
    for prefix, rows in (("", options.rows), (OTHER.prefix, options.other_rows)):
        logits = x[prefix + "logits"][..., :width]
        read = plain.is_read(logits, x, rows)
        found[prefix + "logits"] = plain.shaped(logits, read, rows.shaping, x[prefix + "max"])
    return found


def _logarithms(x: Arrays, shaped: Arrays) -> tuple[Array, Array, Array]:
    """Of S, of T, and of their ratio."""
    u, top, total = shaped["logits"], x["max"][..., None], x["total"][..., None]
    other_u = shaped["other_logits"]
    other_top = x["other_max"][..., None]
    other_total = x["other_total"][..., None]
    log_s = tempered(x, u - top) - jnp.log(total)
    log_t = tempered(x, other_u - other_top) - jnp.log(other_total)

    # Logits that are almost equal are best subtracted from each other, before anything else.
    u, other_u = (jnp.where(side == -jnp.inf, 0, side) for side in (u, other_u))
    if_close = (u - other_u) - (top - other_top)
    apart = jnp.where(abs(top - other_top) < 1, if_close, (u - top) - (other_u - other_top))
    return log_s, log_t, tempered(x, apart) - jnp.log1p((total - other_total) / other_total)


def sums(x: Arrays, options: PairOptions) -> Arrays:
    terms = _terms(*_logarithms(x, _shaped(x, options)), options.beta)
    return {name: term.sum(-1) for name, term in terms.items()}


def tangent(x: Arrays, options: PairOptions) -> Array:
    x, dx = TANGENT.parted(x)
    u, du = jvp_of(lambda x: _shaped(x, options), x, dx)
    log_s, log_t, log_ratio = _logarithms(x, u)
    terms = _terms(log_s, log_t, log_ratio, options.beta)
    slope = jnp.zeros_like(x["max"])
    for name, pull, log in (("logits", "pull", log_s), ("other_logits", "other_pull", log_t)):
        if name in dx:
            slope += ((terms[pull] - x[pull][..., None] * exp_or_zero(log)) * du[name]).sum(-1)
    return tempered(x, slope)


def gradient(x: Arrays, options: PairOptions, of: str, dtype: np.dtype) -> Array:
    def slope(direction: Array) -> Array:
        return tangent(x | {TANGENT.prefix + of: direction}, options)

    _, pull = jax.vjp(slope, jnp.zeros_like(x[of]))
    (found,) = pull(x["slope"])
    return found.astype(dtype)
