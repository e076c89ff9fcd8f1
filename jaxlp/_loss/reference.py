"""What the functions of logits mean. These hold all the logits, on every device."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp import _loss
from jaxlp._core.arguments import Data, compiled, specifies
from jaxlp._core.arithmetic import scaled, times
from jaxlp._core.specs import resharded, spec_of
from jaxlp._core.types import sum_dtype
from jaxlp._loss import arguments
from jaxlp._loss.arguments import Options
from jaxlp._loss.cross_entropy import weighted
from jaxlp._loss.distribution import nan_unless
from jaxlp._loss.logits import Logits, Source
from jaxlp._loss.pair_plain import divergence_terms
from jaxlp._loss.plain import capped, columns, first_of, in_each_row
from jaxlp._loss.results import Aux, LogProbs, Loss
from jaxlp._loss.tokens import Tokens


@specifies(_loss.cross_entropy)
def cross_entropy(logits: Logits | Data, labels: Data, **keywords: Any) -> Loss:
    return _cross_entropy(*arguments.check_loss(logits, labels, **keywords))


@specifies(_loss.linear_cross_entropy)
def linear_cross_entropy(
    hidden: Data,
    head: Data,
    bias: Data | None,
    layout: str,
    chunk_size: int | None,
    **keywords: Any,
) -> Loss:
    logits = arguments.check_head(hidden, head, bias, layout, chunk_size)
    shaping = {name: keywords.pop(name) for name in ("softcap", "logit_scale", "num_classes")}
    return cross_entropy(dataclasses.replace(logits, **shaping), **keywords)


@specifies(_loss.log_probs)
def log_probs(**keywords: Any) -> LogProbs:
    return _log_probs(arguments.check_log_probs(**keywords))


@specifies(_loss.divergence)
def divergence(reduction: str, **keywords: Any) -> Array:
    return _divergence(
        *arguments.check_divergence(**keywords), arguments.check_reduction(reduction)
    )


@specifies(_loss.top_k)
def top_k(
    logits: Logits | Data, k: int, temperature: Data, vocab_axis_name: Hashable | None
) -> tuple[Array, Array]:
    return _top_k(*arguments.check_top_k(logits, k, temperature, vocab_axis_name))


@compiled("options")
def _cross_entropy(tokens: Tokens, options: Options) -> Loss:
    classes = tokens.source.classes
    kept = tokens.kept
    softmax = _softmax(tokens.source, tokens)
    surprise = softmax.surprise
    real = columns(surprise) < classes.total

    valid = jnp.ones_like(kept)
    if "targets" in tokens.given:
        q = classes.gathered(tokens.array("targets").astype(surprise.dtype), axis=-1)
        q = jnp.where(real & kept[..., None], q, 0)
        q = jnp.where((q == 0) & (surprise == jnp.inf), 0, q)
    else:
        valid = classes.contains(tokens.labels) | ~kept
        q = (real & (columns(surprise) == tokens.labels[..., None])).astype(surprise.dtype)
    c = jnp.ones(classes.total, q.dtype) if tokens.class_weights is None else tokens.class_weights
    c = jax.lax.broadcast_to_rank(jnp.pad(c, (0, q.shape[-1] - classes.total)), q.ndim)
    e, z_loss = (
        tokens.scalar(n) if n in tokens.given else 0.0 for n in ("label_smoothing", "z_loss")
    )

    loss = times((1 - e) * c * q + e / classes.total * c, surprise).sum(-1)
    if "z_loss" in tokens.given:
        loss += z_loss * (c * q).sum(-1) * softmax.lse**2
    # A bad label has no term of its own. Its NaN reaches the whole row's gradient through `lse`.
    poison = nan_unless(valid, jnp.where(valid, 0, softmax.lse))
    loss = jnp.where(kept, nan_unless((e >= 0) & (e <= 1), loss + poison), 0)
    loss = weighted(loss, tokens.weights(options.reduction), options.reduction)
    if not options.return_aux:
        return loss
    nll = times(q, surprise).sum(-1) + poison
    nll, lse, entropy = (jnp.where(kept, x, 0) for x in (nll, softmax.lse, softmax.entropy))
    return loss, Aux(nll, lse, jnp.where(kept & jnp.isfinite(lse), softmax.argmax, -1), entropy)


@compiled()
def _log_probs(tokens: Tokens) -> LogProbs:
    softmax = _softmax(tokens.source, tokens)
    entropy, lse = (jnp.where(tokens.kept, x, 0) for x in (softmax.entropy, softmax.lse))
    if "ids" not in tokens.given:
        return LogProbs(None, entropy, lse)
    ids = tokens.picks
    asked = tokens.kept[..., None] & (ids != tokens.skip_label)
    is_class = tokens.source.classes.contains(ids)
    values = -in_each_row(softmax.surprise, jnp.where(is_class, ids, 0))
    values = jnp.where(asked, nan_unless(is_class | ~asked, values), 0)
    return LogProbs(values.reshape(tokens.array("ids").shape), entropy, lse)


@compiled("beta", "reduction")
def _divergence(tokens: Tokens, teacher: Source, beta: float, reduction: str) -> Array:
    classes = tokens.source.classes.total
    dtype = sum_dtype(tokens.source.wide, teacher.wide)
    log_s, log_t = (
        -_whole_rows(_softmax(side, tokens).surprise)[..., :classes].astype(dtype)
        for side in (tokens.source, teacher)
    )
    if beta > 0.5:
        log_s, log_t, beta = log_t, log_s, 1 - beta
    finite_s, finite_t = (jnp.where(log == -jnp.inf, 0, log) for log in (log_s, log_t))
    terms = divergence_terms(log_s, log_t, finite_s - finite_t, beta)["divergence"]
    losses = jnp.where(tokens.kept, terms.sum(-1), 0)
    return weighted(losses, tokens.weights(reduction), reduction)


@compiled("k")
def _top_k(tokens: Tokens, k: int) -> tuple[Array, Array]:
    softmax = _softmax(tokens.source, tokens)
    order = _whole_rows(softmax.order)
    ids = first_of(order, columns(order), k)["classes"]
    values = -in_each_row(softmax.surprise, ids)
    return values, jnp.where(jnp.isnan(softmax.lse)[..., None], -1, ids)


def _whole_rows(array: Array) -> Array:
    return resharded(array, (*spec_of(array)[:-1], None))


class _Softmax(NamedTuple):
    surprise: Array  # `lse - z`, which is infinite in the padding.
    lse: Array
    entropy: Array
    argmax: Array
    order: Array  # Constants that rise with `z`.


def _softmax(source: Source, tokens: Tokens) -> _Softmax:
    """It is measured from the largest logit, whose own term in the sum is then exactly 1, so that
    results near zero keep their digits. In a confident row, so do their derivatives."""
    x = source.classes.gathered(source.unshaped(tokens.kept), axis=-1)
    masked = (x == -jnp.inf) | (columns(x) >= source.classes.total)
    x = jnp.where(masked, 0, x)
    scale = source.shaping.scale
    if source.shaping.softcap is not None:
        x = capped(x, scale, source.shaping.softcap)
        scale = 1
    row_scale = tokens.row_scale().get("row_scale")

    order = jax.lax.stop_gradient(jnp.where(masked, -jnp.inf, jnp.sign(scale) * x))
    argmax = jax.lax.argmax(order, x.ndim - 1, jnp.int32)
    on_top = (columns(x) == argmax[..., None]) & ~masked

    def below(top: Array) -> Array:
        return jnp.where(masked, -jnp.inf, scaled(row_scale, scale * (x - top)))

    top = jnp.where(on_top, x, 0).sum(-1, keepdims=True)
    confident = jnp.exp(below(top)).sum(-1, keepdims=True) < 2
    top = jnp.where(confident, top, jax.lax.stop_gradient(top))
    z = jnp.where(confident & on_top, 0, below(top))
    top = scaled(row_scale, scale * top)
    log_sum = jnp.log1p((jnp.exp(z) - on_top.astype(z.dtype)).sum(-1, keepdims=True))
    log_sum = nan_unless(jnp.isfinite(top) & on_top.any(-1, keepdims=True), log_sum)

    surprise = log_sum - z
    entropy = times(jnp.exp(-surprise), surprise).sum(-1)
    return _Softmax(surprise, (log_sum + top)[..., 0], entropy, argmax, order)
