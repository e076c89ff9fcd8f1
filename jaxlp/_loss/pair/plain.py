"""What the kernels of a divergence compute, in `jax.numpy`. These also give the higher derivatives.

S is the softmax of a pair's own side, and T that of the other.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import UNDERFLOW, exp_excess, exp_or_zero
from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.records import jvp_of, only
from jaxlp._loss.dense import Dense
from jaxlp._loss.pair.rows import Both, Normalizer, Pair, PairSums, Pulls
from jaxlp._loss.softmax.plain import is_read


def _generalized_kl(p: Array, q: Array, log_ratio: Array) -> Array:
    """`q - p - p * log(q / p)`, given that logarithm. It is never negative, and does not cancel."""
    near = abs(log_ratio) < 0.5
    return jnp.where(near, p * exp_excess(jnp.where(near, log_ratio, 0)), q - p - p * log_ratio)


def _terms(log_s: Array, log_t: Array, log_ratio: Array, beta: float) -> PairSums:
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
        return PairSums(divergence, Pulls(excess, impossible - t * log_ratio), excess)

    # The logarithms of the mixture over each, by way of the larger, so that nothing overflows.
    s_is_larger = log_ratio > 0
    drop = jnp.where(s_is_larger, -log_ratio, log_ratio)
    over_larger = jnp.log1p(jnp.where(s_is_larger, beta, 1 - beta) * jnp.expm1(drop))
    over_s = jnp.where(s_is_larger, over_larger, over_larger - drop)
    over_t = jnp.where(s_is_larger, over_larger - drop, over_larger)
    mixture = beta * t + (1 - beta) * s
    divergence = beta * _generalized_kl(t, mixture, over_t)
    divergence += (1 - beta) * _generalized_kl(s, mixture, over_s)
    return PairSums(divergence, Pulls((beta - 1) * s * over_s, -beta * t * over_t), excess)


def _shaped(x: Pair, logits: Both) -> Both:
    """`u` of both sides, as wide as the narrower."""
    width = min_dim(logits.own.shape[-1], logits.other.shape[-1])

    def shaped(side: Dense, values: Array, normalizer: Normalizer) -> Array:
        side = dataclasses.replace(side, values=values[..., :width])
        return side.shaping.applied(side.values, is_read(x.rows(side)), normalizer.max)

    own, other = x.normalizers
    return Both(shaped(x.own, logits.own, own), shaped(x.other, logits.other, other))


def _logarithms(x: Pair, shaped: Both) -> tuple[Array, Array, Array]:
    """Of S, of T, and of their ratio."""
    own, other = jax.tree.map(lambda each: each[..., None], x.normalizers)
    tempered = x.query.scales.tempered
    log_s = tempered(shaped.own - own.max) - jnp.log(own.total)
    log_t = tempered(shaped.other - other.max) - jnp.log(other.total)

    # Logits that are almost equal are best subtracted from each other, before anything else.
    u = jax.tree.map(lambda side: jnp.where(side == -jnp.inf, 0, side), shaped)
    if_close = (u.own - u.other) - (own.max - other.max)
    if_far = (u.own - own.max) - (u.other - other.max)
    apart = jnp.where(abs(own.max - other.max) < 1, if_close, if_far)
    return log_s, log_t, tempered(apart) - jnp.log1p((own.total - other.total) / other.total)


def sums(x: Pair) -> PairSums:
    terms = _terms(*_logarithms(x, _shaped(x, x.logits)), x.beta)
    return jax.tree.map(lambda term: term.sum(-1), terms)


def tangent(x: Pair, tangents: Both) -> Array:
    u, du = jvp_of(lambda logits: _shaped(x, logits), x.logits, tangents)
    log_s, log_t, log_ratio = _logarithms(x, u)
    terms = _terms(log_s, log_t, log_ratio, x.beta).pulls

    def along(direction: Array, term: Array, pull: Array, log: Array) -> Array:
        return ((term - pull[..., None] * exp_or_zero(log)) * direction).sum(-1)

    slope = jnp.zeros_like(x.pulls.own)
    if tangents.own is not None:
        slope += along(du.own, terms.own, x.pulls.own, log_s)
    if tangents.other is not None:
        slope += along(du.other, terms.other, x.pulls.other, log_t)
    return x.query.scales.tempered(slope)


def gradient(x: Pair, cotangent: Array, buffers: Both) -> Both:
    """In the one side that has a buffer."""
    zeros = jax.tree.map(jnp.zeros_like, only(x.logits, buffers))
    _, pull = jax.vjp(lambda direction: tangent(x, direction), zeros)
    (found,) = pull(cotangent)
    return jax.tree.map(lambda array, buffer: array.astype(buffer.dtype), found, buffers)
