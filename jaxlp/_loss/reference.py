"""What the functions of logits mean. These hold all the logits, on every device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp import _loss
from jaxlp._core.arguments import Data, compiled, flag, specifies
from jaxlp._core.arithmetic import (
    UNDERFLOW,
    capped,
    columns,
    exp_excess,
    exp_or_zero,
    in_each_row,
    nan_unless,
    rounded_value,
    scaled,
    shallow,
    times,
)
from jaxlp._core.records import floats_of, omit, overlaid, pick
from jaxlp._core.sharding.specs import out_sharding, resharded, spec_of
from jaxlp._core.types import Size, sum_dtype
from jaxlp._core.weighting import factored
from jaxlp._loss import arguments
from jaxlp._loss.dense import Dense
from jaxlp._loss.head.head import AnyLogits
from jaxlp._loss.logits import Logits
from jaxlp._loss.results import Aux, LogProbs, Loss
from jaxlp._loss.tokens import Tokens
from jaxlp._loss.users_function import UsersFunction
from jaxlp._rows.quantized import Quantized
from jaxlp._rows.reference_quantized import as_floats


@specifies(_loss.cross_entropy)
def cross_entropy(logits: Logits | Data, labels: Data, **keywords: Any) -> Loss:
    return _cross_entropy(*arguments.check_loss(logits, labels, **keywords))


@specifies(_loss.linear_cross_entropy)
def linear_cross_entropy(hidden: Data, head: Data | Quantized, **keywords: Any) -> Loss:
    names = [field.name for field in dataclasses.fields(Logits) if field.kw_only]
    logits = arguments.check_head(hidden, head, **pick(keywords, names))
    return cross_entropy(logits, **omit(keywords, names))


@specifies(_loss.log_probs)
def log_probs(**keywords: Any) -> LogProbs:
    return _log_probs(arguments.check_log_probs(**keywords))


@specifies(_loss.divergence)
def divergence(**keywords: Any) -> Array:
    return _divergence(*arguments.check_divergence(**keywords))


@specifies(_loss.top_k)
def top_k(**keywords: Any) -> tuple[Array, Array]:
    return _top_k(*arguments.check_top_k(**keywords))


@specifies(_loss.fisher_product)
def fisher_product(logits: Logits | Data, **keywords: Any) -> Logits | Array:
    found = _fisher_product(arguments.check_fisher_product(logits, **keywords))
    return arguments.as_gradient_of(logits, found)


@specifies(_loss.map_logits)
def map_logits(function: Callable[..., Any], has_aux: bool, **keywords: Any) -> Any:
    tokens, arrays = arguments.check_map_logits(**keywords)
    checked, _ = UsersFunction.of(function, tokens, arrays, flag("has_aux", has_aux))
    rows = (_z(side, tokens) for side in tokens.sides)
    inputs = [next(rows) if array is None else array for array in arrays]
    if checked.loss_dtype is None:
        return _for_kept_tokens(function, tokens.kept, inputs)

    def with_aux(*own: Array) -> tuple[Array, Any]:
        return function(*own) if has_aux else (function(*own), None)

    first_look, _ = _for_kept_tokens(with_aux, tokens.kept, inputs)
    dropped = (tokens.weights("sum") == 0) & ~jnp.isfinite(first_look)
    tokens = tokens.passing(mask=tokens.kept & ~dropped)
    losses, aux = _for_kept_tokens(with_aux, tokens.kept, inputs)
    loss, _ = _reduced(losses.astype(checked.loss_dtype), tokens)
    return (loss, aux) if has_aux else loss


def _for_kept_tokens(function: Callable[..., Any], kept: Array, inputs: list[Array]) -> Any:
    def zeros(*own: Array) -> Any:
        return jax.tree.map(jnp.zeros_like, function(*own))

    def one(is_kept: Array, *own: Array) -> Any:
        return jax.lax.cond(is_kept, lambda: function(*own), lambda: zeros(*own))

    mapped: Callable[..., Any] = one
    for _ in kept.shape:
        mapped = jax.vmap(mapped)
    alike = (resharded(x, (*spec_of(kept), *[None] * (x.ndim - kept.ndim))) for x in inputs)
    return compiled()(mapped)(kept, *alike)


@compiled()
def _z(logits: AnyLogits, tokens: Tokens) -> Array:
    """Whole rows, without their padding."""
    classes, shaping = logits.classes, logits.shaping
    x = _with_masks(_all_classes(logits, tokens.kept), logits, tokens.kept)
    x = whole_rows(x)[..., : classes.total]
    finite = jnp.where(x == -jnp.inf, 0, x)
    if shaping.softcap is None:
        return jnp.where(x == -jnp.inf, x, finite * shaping.scale)
    return jnp.where(x == -jnp.inf, x, capped(finite, shaping.scale, shaping.softcap))


@compiled()
def _fisher_product(tokens: Tokens) -> AnyLogits:
    """The Fisher matrix is the expected outer product of the surprise's gradient."""
    logits, tangent = tokens.sides

    def surprise(moved: AnyLogits) -> Array:
        return plain_softmax(overlaid(logits, moved), tokens).surprise

    floats = floats_of(logits)
    direction = jax.tree.unflatten(jax.tree.structure(floats), jax.tree.leaves(floats_of(tangent)))
    found, slopes = jax.jvp(surprise, (floats,), (direction,))
    weights = resharded(tokens.weights(tokens.reduction), spec_of(found)[:-1])
    _, pull = jax.vjp(surprise, floats)
    (product,) = pull(weights[..., None] * exp_or_zero(-found) * slopes)
    return product


@compiled("return_aux")
def _cross_entropy(tokens: Tokens, return_aux: bool) -> Loss:
    classes = tokens.logits.classes
    kept = tokens.kept
    softmax = plain_softmax(tokens.logits, tokens)
    surprise = softmax.surprise
    real = columns(surprise) < classes.total

    valid = jnp.ones_like(kept)
    if tokens.passed.labels is None:
        q = classes.gathered(tokens.sides[1].rows.astype(surprise.dtype), axis=-1)
        q = jnp.where(real & kept[..., None], q, 0)
        q = jnp.where((q == 0) & (surprise == jnp.inf), 0, q)
    else:
        valid = classes.contains(tokens.labels) | ~kept
        q = (real & (columns(surprise) == tokens.labels[..., None])).astype(surprise.dtype)
    c = jnp.ones(classes.total, q.dtype) if tokens.class_weights is None else tokens.class_weights
    c = jax.lax.broadcast_to_rank(jnp.pad(c, (0, q.shape[-1] - classes.total)), q.ndim)

    loss = factored(c * q, surprise).sum(-1)
    if tokens.passed.label_smoothing is not None:
        e = tokens.agreed(tokens.passed.label_smoothing)
        spread = times(c, surprise).sum(-1) / classes.total
        loss = nan_unless((e >= 0) & (e <= 1), factored(1 - e, loss) + factored(e, spread))
    if tokens.passed.z_loss is not None:
        loss += tokens.agreed(tokens.passed.z_loss) * (c * q).sum(-1) * softmax.lse**2
    # A bad label has no term of its own. Its NaN reaches the whole row's gradient through `lse`.
    poison = nan_unless(valid, jnp.where(valid, 0, softmax.lse))
    loss, kept = _reduced(loss + poison, tokens)
    if not return_aux:
        return loss
    nll = factored(q, surprise).sum(-1) + poison
    nll, lse, entropy = (jnp.where(kept, x, 0) for x in (nll, softmax.lse, softmax.entropy))
    return loss, Aux(nll, lse, jnp.where(kept & jnp.isfinite(lse), softmax.argmax, -1), entropy)


@compiled()
def _log_probs(tokens: Tokens) -> LogProbs:
    softmax = plain_softmax(tokens.logits, tokens)
    entropy, lse = (jnp.where(tokens.kept, x, 0) for x in (softmax.entropy, softmax.lse))
    ids = tokens.picks
    if ids is None or tokens.passed.ids is None:
        return LogProbs(None, entropy, lse)
    asked = tokens.kept[..., None] & (ids != tokens.skip_label)
    is_class = tokens.logits.classes.contains(ids)
    values = -in_each_row(softmax.surprise, jnp.where(is_class, ids, 0))
    values = jnp.where(asked, nan_unless(is_class | ~asked, values), 0)
    return LogProbs(values.reshape(tokens.passed.ids.shape), entropy, lse)


@compiled("beta")
def _divergence(tokens: Tokens, beta: float) -> Array:
    classes = tokens.logits.classes.total
    dtype = sum_dtype(*(side.wide for side in tokens.sides))
    log_s, log_t = (
        -whole_rows(plain_softmax(side, tokens).surprise)[..., :classes].astype(dtype)
        for side in tokens.sides
    )
    loss, _ = _reduced(_between(log_s, log_t, beta), tokens)
    return loss


def _between(log_s: Array, log_t: Array, beta: float) -> Array:
    s, t = exp_or_zero(log_s), exp_or_zero(log_t)
    if beta in (0, 1):
        p, q, log_p, log_q = (t, s, log_t, log_s) if beta == 0 else (s, t, log_s, log_t)
        impossible = ((p > 0) & (log_q == -jnp.inf)).any(-1)
        finite_q = jnp.where(log_q == -jnp.inf, _floored(log_q), log_q)
        return _kl(p, q, finite_q - _floored(log_p)) + jnp.where(impossible, jnp.inf, 0)
    mixture = beta * t + (1 - beta) * s
    s_over_t = _floored(log_s) - _floored(log_t)
    from_teacher = _kl(t, mixture, _log_mixed(beta, 1 - beta, s_over_t))
    from_student = _kl(s, mixture, _log_mixed(1 - beta, beta, -s_over_t))
    return beta * from_teacher + (1 - beta) * from_student


def _kl(p: Array, q: Array, log_q_over_p: Array) -> Array:
    """As the sum of `q - p - p * log(q / p)`, in which no term is negative."""
    r = jnp.where(p == 0, 1, log_q_over_p)
    small = abs(r) < 0.5
    return jnp.where(small, p * exp_excess(jnp.where(small, r, 0)), q - p - p * r).sum(-1)


def _floored(log: Array) -> Array:
    """The logarithm of a probability, as a finite constant where that is 0."""
    return jnp.where(log < -2 * UNDERFLOW, -2 * UNDERFLOW, log)


def _log_mixed(own: float, other: float, r: Array) -> Array:
    """`log(own + other * exp(r))`, for shares that add up to 1."""
    small = abs(r) < 1
    near = jnp.log1p(other * jnp.expm1(jnp.where(small, r, 0)))
    return jnp.where(small, near, jnp.logaddexp(math.log(own), math.log(other) + r))


def _reduced(losses: Array, tokens: Tokens) -> tuple[Array, Array]:
    """The result, and which tokens count in it."""
    weightless = resharded(tokens.weights("sum") == 0, spec_of(losses))
    kept = resharded(tokens.kept, spec_of(losses)) & ~(weightless & jnp.isinf(losses))
    counted = tokens.passing(mask=kept)
    weights = resharded(counted.weights(tokens.reduction), spec_of(losses))
    terms = factored(weights, jnp.where(kept, losses, 0))
    return terms if tokens.reduction == "none" else terms.sum(), kept


@compiled("k")
def _top_k(tokens: Tokens, k: Size) -> tuple[Array, Array]:
    softmax = plain_softmax(tokens.logits, tokens)
    order = whole_rows(softmax.order)
    _, ids = jax.lax.top_k(jnp.where(order == 0, 0, order), k)  # It would put -0 after 0.
    values = -in_each_row(softmax.surprise, ids)
    kept = resharded(tokens.kept, spec_of(ids)[:-1])[..., None]
    return jnp.where(kept, values, 0), jnp.where(kept & ~jnp.isnan(softmax.lse)[..., None], ids, -1)


def whole_rows(array: Array) -> Array:
    return resharded(array, (*spec_of(array)[:-1], None))


def _all_classes(logits: AnyLogits, kept: Array) -> Array:
    """Every device's logits, before their masks, scale and cap."""
    return logits.classes.gathered(_unshaped(logits, kept), axis=-1)


def _masked_or_nan(logits: AnyLogits, kept: Array) -> Array:
    """A row in which the masks leave no class is NaN, and so is its gradient."""
    unmasked = _all_classes(logits, kept)
    x = _with_masks(unmasked, logits, kept)
    is_real = columns(x) < logits.classes.total
    is_empty = resharded(kept, spec_of(x)[:-1]) & ~(is_real & (x != -jnp.inf)).any(-1)
    is_sound = ~(is_empty[..., None] & is_real)
    return jnp.where(is_sound, x, nan_unless(is_sound, resharded(unmasked, spec_of(x))))


def _with_masks(x: Array, logits: AnyLogits, kept: Array) -> Array:
    if logits.masks is None:
        return x
    x = whole_rows(x)

    def for_each_token(mask: Array) -> Array:
        return resharded(jnp.broadcast_to(mask, (*x.shape[:-1], mask.shape[-1])), spec_of(x))

    masks = jax.tree.map(for_each_token, logits.masks)
    allowed, excluded, classes = masks.allowed, masks.excluded, columns(x)
    remains = jnp.ones_like(x, bool)
    if allowed is not None:
        remains = (in_each_row(allowed, classes // 32) >> classes % 32) & 1 == 1
    if excluded is not None:
        remains &= (classes[..., None] != excluded[..., None, :]).all(-1)
    x = jnp.where(remains | ~kept[..., None], x, -jnp.inf)
    if excluded is None:
        return x
    is_bad = kept & (excluded >= logits.classes.total).any(-1)
    return x + jnp.where(is_bad, jnp.nan, 0).astype(x.dtype)[..., None]


def _unshaped(logits: AnyLogits, kept: Array) -> Array:
    """All of this device's logits before their scale and cap. Those not `kept` are finite."""
    rows = jnp.where(kept[..., None], logits.rows, 0).astype(logits.wide)
    if isinstance(logits, Dense):
        return rows
    projection = logits.projection
    head = as_floats(logits.matrix)
    real = logits.classes.is_real(head.shape, projection.class_axis)
    head = rounded_value(jnp.where(real, head, 0).astype(logits.wide), projection.dtype)
    found = jnp.einsum(
        f"...d,{projection.layout}->...v",
        rows,
        head,
        precision=projection.precision,
        out_sharding=out_sharding(spec_of(rows)[:-1], rows, head),
    )
    if logits.low_rank is not None:
        u = resharded(
            rounded_value(logits.thin.hidden.astype(logits.wide), projection.dtype),
            (*spec_of(rows)[:-1], None),
        )
        found += _unshaped(dataclasses.replace(logits.thin, hidden=u), kept)
    if logits.bias is None:
        return found
    bias = resharded(logits.bias).astype(logits.wide)
    return found + jax.lax.broadcast_to_rank(bias, found.ndim)


class _Softmax(NamedTuple):
    surprise: Array  # `lse - z`, which is infinite in the padding.
    lse: Array
    entropy: Array
    argmax: Array
    order: Array  # Constants that rise with `z`.


def plain_softmax(logits: AnyLogits, tokens: Tokens) -> _Softmax:
    """It is measured from the largest logit, whose own term in the sum is then exactly 1, so that
    results near zero keep their digits. In a confident row, so do their derivatives."""
    x = _masked_or_nan(logits, tokens.kept)
    masked = (x == -jnp.inf) | (columns(x) >= logits.classes.total)
    x = jnp.where(masked, 0, x)
    scale = logits.shaping.scale
    if logits.shaping.softcap is not None:
        x = capped(x, scale, logits.shaping.softcap)
        scale = 1
    scales = tokens.scales()

    def tempered(u: Array) -> Array:
        return scaled(scales.stretch, scaled(scales.row_scale, u))

    order = jax.lax.stop_gradient(jnp.where(masked, -jnp.inf, jnp.sign(scale) * x))
    argmax = jax.lax.argmax(order, x.ndim - 1, jnp.int32)
    on_top = (columns(x) == argmax[..., None]) & ~masked

    def below(top: Array) -> Array:
        return jnp.where(masked, -jnp.inf, tempered(scale * (x - top)))

    def terms(top: Array) -> Array:
        depth = shallow(scale * (top - x), scales.row_scale)
        return jnp.where(masked, 0, jnp.exp(-tempered(depth)))

    top = jnp.where(on_top, x, 0).sum(-1, keepdims=True)
    confident = terms(top).sum(-1, keepdims=True) < 2
    top = jnp.where(confident, top, jax.lax.stop_gradient(top))
    z = jnp.where(confident & on_top, 0, below(top))
    beyond_one = jnp.where(confident & on_top, 0, terms(top) - on_top.astype(z.dtype))
    log_sum = jnp.log1p(beyond_one.sum(-1, keepdims=True))
    top = tempered(scale * top)
    log_sum = nan_unless(jnp.isfinite(top) & on_top.any(-1, keepdims=True), log_sum)

    surprise = log_sum - z
    # A mask as large as the lowest float would overflow a derivative before it met its 0.
    counted = jnp.where(surprise > UNDERFLOW, 0, surprise)
    entropy = (jnp.exp(-counted) * counted).sum(-1)
    return _Softmax(surprise, (log_sum + top)[..., 0], entropy, argmax, order)
