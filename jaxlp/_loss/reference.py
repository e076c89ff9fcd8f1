"""What the losses mean. These hold all the logits, on every device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp import _loss
from jaxlp._core.arguments import Data, compiled, specifies
from jaxlp._core.arithmetic import mean_of, positions, times
from jaxlp._core.types import out_sharding, spec_of, sum_dtype
from jaxlp._loss.arguments import (
    Head,
    Options,
    Targets,
    check_chunk_size,
    check_head,
    check_logits,
    check_loss,
)
from jaxlp._loss.formula import Aux, Loss, Tokens
from jaxlp._loss.plain import capped
from jaxlp._loss.types import NO_LABEL, Projection, RowOptions


@specifies(_loss.cross_entropy)
def cross_entropy(logits: Data, labels: Data, **keywords: Any) -> Loss:
    logits = check_logits(logits)
    return _cross_entropy(logits, *check_loss(logits, logits.shape[-1], labels, **keywords))


@specifies(_loss.linear_cross_entropy)
def linear_cross_entropy(
    hidden: Data,
    head: Data,
    labels: Data,
    bias: Data | None,
    layout: str,
    chunk_size: int | None,
    **keywords: Any,
) -> Loss:
    parameters, projection = check_head(hidden, head, bias, layout)
    check_chunk_size(chunk_size)
    columns = parameters.head.shape[projection.class_axis("head")]
    targets, options = check_loss(parameters.hidden, columns, labels, **keywords)
    return _cross_entropy(_logits(parameters, targets, projection, options), targets, options)


@compiled("options")
def _cross_entropy(logits: Array, targets: Targets, options: Options) -> Loss:
    dtype = sum_dtype(logits.dtype)
    classes = options.rows.classes
    tokens = Tokens.of(targets, options, dtype)
    labels, class_weights = tokens.labels

    x = classes.gathered(logits.astype(dtype), axis=-1)
    columns = jnp.zeros_like(x, jnp.int32) + positions(x.shape, -1)
    x = jnp.where(tokens.kept[..., None], x, 0)
    x = jnp.where(columns < classes.total, x, -jnp.inf)
    at_label = columns == labels[..., None]
    surprise, lse, argmax = _log_softmax(x, columns, at_label, options.rows)

    c = jnp.ones(classes.total, dtype) if class_weights is None else class_weights
    c = jax.lax.broadcast_to_rank(jnp.pad(c, (0, x.shape[-1] - classes.total)), x.ndim)
    bad = labels == NO_LABEL
    c_label = jnp.where(bad, 1, jnp.where(at_label, c, 0).sum(-1))
    # A bad label has no term of its own. Its NaN reaches the whole row's gradient through `lse`.
    poison = jnp.where(bad, jnp.array(jnp.nan, dtype), 0) * jnp.where(bad, lse, 0)
    nll = jnp.where(at_label, surprise, 0).sum(-1) + poison

    e = options.label_smoothing
    loss = poison
    if e < 1:
        loss += (1 - e) * times(c_label, nll)
    if e > 0:
        loss += e / classes.total * times(c, surprise).sum(-1)
    if options.z_loss:
        loss += options.z_loss * c_label * lse * lse
    loss = tokens.weights * jnp.where(tokens.kept, loss, 0)

    if options.reduction != "none":
        loss = loss.sum()
    if options.reduction == "mean":
        loss = mean_of(loss, (tokens.weights * c_label).sum())
    if not options.return_aux:
        return loss
    argmax = jnp.where(tokens.kept & jnp.isfinite(lse), argmax, -1)
    return loss, Aux(nll, jnp.where(tokens.kept, lse, 0), argmax)


def _log_softmax(
    x: Array, columns: Array, at_label: Array, options: RowOptions
) -> tuple[Array, Array, Array]:
    """`lse - z`, `lse` and the argmax.

    They are measured from the largest logit, whose own term in the sum is then exactly 1, so that
    a loss near zero keeps its digits. Where that logit is the label's, so do the derivatives.
    """
    masked = x == -jnp.inf
    x = jnp.where(masked, 0, x)
    scale = options.scale
    if options.softcap is not None:
        x = capped(x, scale, options.softcap)
        scale = 1
    argmax = jax.lax.argmax(jnp.where(masked, -jnp.inf, scale * x), x.ndim - 1, jnp.int32)
    on_top = (columns == argmax[..., None]) & ~masked
    top = jnp.where(on_top, x, 0).sum(-1, keepdims=True)
    right = on_top & at_label
    top = jnp.where(right.any(-1, keepdims=True), top, jax.lax.stop_gradient(top))

    below = jnp.where(right, 0, jnp.where(masked, -jnp.inf, scale * (x - top)))
    log_sum = jnp.log1p((jnp.exp(below) - on_top.astype(x.dtype)).sum(-1, keepdims=True))
    has_distribution = jnp.isfinite(scale * top) & on_top.any(-1, keepdims=True)
    log_sum = log_sum * jnp.where(has_distribution, 1, jnp.array(jnp.nan, x.dtype))
    return log_sum - below, (log_sum + scale * top)[..., 0], argmax


@compiled("projection", "options")
def _logits(parameters: Head, targets: Targets, projection: Projection, options: Options) -> Array:
    dtype = sum_dtype(projection.dtype)
    hidden, head, bias = parameters
    # Ignored tokens and padding may hold anything.
    kept = Tokens.of(targets, options, dtype).kept
    hidden = jnp.where(kept[..., None], hidden, 0).astype(dtype)
    real = options.rows.classes.is_real(head.shape, projection.class_axis("head"))
    head = _rounded(jnp.where(real, head, 0).astype(dtype), projection.dtype)
    logits = jnp.einsum(
        f"...d,{projection.layout}->...v",
        hidden,
        head,
        precision=projection.precision,
        out_sharding=out_sharding(spec_of(kept), kept, hidden, head),
    )
    if bias is None:
        return logits
    return logits + jax.lax.broadcast_to_rank(bias.astype(dtype), logits.ndim)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Array, dtype: np.dtype) -> Array:
    """Rounds a value, but not its gradient. Without the barrier, XLA may skip that."""
    return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(primals[0], dtype), tangents[0]))
