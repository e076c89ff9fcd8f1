"""The custom calls of a divergence, each beside its stand-in. See cc/loss/divergence_args.h.

S is the softmax of `logits` and T that of `other_logits`, given the `max` and `total` of each.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import exp_excess, scaled
from jaxlp._core.kernel import Buffer, Kernel, call
from jaxlp._core.types import F32, Arrays, omit, pick
from jaxlp._loss import kernels, plain
from jaxlp._loss.types import OTHER, TANGENT, RowOptions

PULLS = ("pull", "other_pull")
PAIR_SUMS = ("divergence", *PULLS, "excess")
_OPERANDS = (
    *("logits", "other_logits", "labels", "class_limit", "row_scale"),
    *("max", "total", "other_max", "other_total"),
)


@dataclasses.dataclass(frozen=True)
class PairOptions:
    """`beta`, from 0 to below 1, is the weight of T in the mixture."""

    rows: RowOptions
    other_rows: RowOptions
    beta: float

    @property
    def unrounded(self) -> "PairOptions":
        return PairOptions(self.rows.unrounded, self.other_rows.unrounded, self.beta)


def generalized_kl(p: Array, q: Array, log_ratio: Array) -> Array:
    """`q - p - p * log(q / p)`, given that logarithm. It is never negative, and does not cancel."""
    near = abs(log_ratio) < 0.5
    return jnp.where(near, p * exp_excess(jnp.where(near, log_ratio, 0)), q - p - p * log_ratio)


def divergence_terms(log_s: Array, log_t: Array, log_ratio: Array, beta: float) -> Arrays:
    """Each class's terms of PAIR_SUMS. `log_ratio` is `log_s - log_t`, where both are finite."""
    s = jnp.exp(log_s)
    t = jnp.exp(log_t)
    far = 1e4  # Its exponential is 0 or infinite, as that of an infinite ratio would be.
    log_ratio = jnp.where(log_s == -jnp.inf, -far, jnp.where(log_t == -jnp.inf, far, log_ratio))
    limit = jnp.finfo(log_ratio.dtype).max
    log_ratio = jnp.clip(log_ratio, -limit, limit)
    near = abs(log_ratio) < 0.5
    excess = jnp.where(near, t * jnp.expm1(jnp.where(near, log_ratio, 0)), s - t)
    if beta == 0:
        impossible = jnp.where((log_s == -jnp.inf) & (t > 0), jnp.inf, 0)
        divergence = generalized_kl(t, s, log_ratio) + impossible
        terms = divergence, excess, impossible - t * log_ratio, excess
        return dict(zip(PAIR_SUMS, terms, strict=True))

    # The logarithms of the mixture over each, by way of the larger, so that nothing overflows.
    s_is_larger = log_ratio > 0
    drop = jnp.where(s_is_larger, -log_ratio, log_ratio)
    over_larger = jnp.log1p(jnp.where(s_is_larger, beta, 1 - beta) * jnp.expm1(drop))
    over_s = jnp.where(s_is_larger, over_larger, over_larger - drop)
    over_t = jnp.where(s_is_larger, over_larger - drop, over_larger)
    mixture = beta * t + (1 - beta) * s
    divergence = beta * generalized_kl(t, mixture, over_t)
    divergence += (1 - beta) * generalized_kl(s, mixture, over_s)
    terms = divergence, (beta - 1) * s * over_s, -beta * t * over_t, excess
    return dict(zip(PAIR_SUMS, terms, strict=True))


def _plain_terms(x: Arrays, options: PairOptions) -> Arrays:
    """Those of `divergence_terms`, and the probabilities as `share` and `other_share`."""
    width = _shared_width(x)
    row_scale = x.get("row_scale")
    sides = {"": options.rows, OTHER.prefix: options.other_rows}
    shaped, logs = {}, {}
    for side, rows in sides.items():
        logits = x[side + "logits"][..., :width]
        read = plain.is_read(logits, x, rows)
        shaped[side] = plain.shaped(logits, read, rows.shaping, x[side + "max"])
        below = shaped[side] - x[side + "max"][..., None]
        logs[side] = scaled(row_scale, below) - jnp.log(x[side + "total"])[..., None]

    # Logits that are almost equal are best subtracted from each other, before anything else.
    u, other_u = (jnp.where(u == -jnp.inf, 0, u) for u in shaped.values())
    top, other_top = x["max"][..., None], x["other_max"][..., None]
    apart = jnp.where(
        abs(top - other_top) < 1,
        (u - other_u) - (top - other_top),
        (u - top) - (other_u - other_top),
    )
    offset = jnp.log1p((x["total"] - x["other_total"]) / x["other_total"])
    log_ratio = scaled(row_scale, apart) - offset[..., None]
    shares = {side + "share": jnp.exp(log) for side, log in logs.items()}
    return divergence_terms(logs[""], logs[OTHER.prefix], log_ratio, options.beta) | shares


def _shared_width(x: Arrays) -> int:
    widths = x["logits"].shape[-1], x["other_logits"].shape[-1]
    return jax.core.min_dim(*widths)


def _plain_sums(x: Arrays, options: PairOptions) -> Arrays:
    return {name: term.sum(-1) for name, term in pick(_plain_terms(x, options), PAIR_SUMS).items()}


def _plain_tangent(x: Arrays, options: PairOptions) -> Array:
    x, dx = TANGENT.parted(x)
    terms = _plain_terms(x, options)
    slope = jnp.zeros_like(x["max"])
    for name, tangent in dx.items():
        side = name.removesuffix("logits")
        rows = options.other_rows if side else options.rows
        read = plain.is_read(x[name], x, rows)
        shape = functools.partial(plain.shaped, read=read, shaping=rows.shaping)
        _, du = jax.jvp(shape, (x[name],), (tangent,))
        pulls = terms[side + "pull"] - x[side + "pull"][..., None] * terms[side + "share"]
        slope += (pulls * du[..., : _shared_width(x)]).sum(-1)
    return slope * x["row_scale"] if "row_scale" in x else slope


def _plain_gradient(x: Arrays, options: PairOptions, of: str, dtype: np.dtype) -> Array:
    def slope(tangent: Array) -> Array:
        return _plain_tangent(x | {TANGENT.prefix + of: tangent}, options)

    _, pull = jax.vjp(slope, jnp.zeros_like(x[of]))
    (found,) = pull(x["slope"])
    return found.astype(dtype)


def _call(
    target: str,
    x: Arrays,
    options: PairOptions,
    more_operands: list[str],
    results: kernels.Buffers,
    **flags: bool,
) -> Arrays:
    other_shaping = kernels.shaping_attributes(options.other_rows.shaping)
    attributes = OTHER.joined(kernels.class_attributes(options.rows), other_shaping)
    attributes["skip_label"] = np.int64(options.rows.skip_label)
    attributes["beta"] = np.float32(options.beta)
    operands = kernels.listed(x, [*_OPERANDS, *more_operands])
    return omit(
        call(target, operands, results | kernels.row_scratch(), attributes | flags), ["scratch"]
    )


def _sums(x: Arrays, options: PairOptions) -> Arrays:
    return _call(sums.target, x, options, [], dict.fromkeys(PAIR_SUMS, Buffer(x["max"].shape, F32)))


def _tangent(x: Arrays, options: PairOptions) -> Array:
    operands = [*PULLS, "d_logits", "d_other_logits"]
    return _call(tangent.target, x, options, operands, {"slope": Buffer(x["max"].shape, F32)})[
        "slope"
    ]


def _gradient(x: Arrays, options: PairOptions, of: str, dtype: np.dtype) -> Array:
    results: kernels.Buffers = {"gradient": Buffer(x[of].shape, dtype)}
    found = _call(gradient.target, x, options, [*PULLS, "slope"], results, of_other=of != "logits")
    return found["gradient"]


sums = Kernel("jaxlp_divergence", _sums, _plain_sums)
tangent = Kernel("jaxlp_divergence_tangent", _tangent, _plain_tangent)
gradient = Kernel("jaxlp_divergence_gradient", _gradient, _plain_gradient)
