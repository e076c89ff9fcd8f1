"""Softmax cross-entropy, with integer labels or soft targets."""

import dataclasses
from collections.abc import Hashable
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.total import TOTAL, WEIGHTS
from jaxlp._core.types import F64, Arrays, omit, pick, resharded, spec_of
from jaxlp._loss.arguments import Keywords, Options, check_loss
from jaxlp._loss.distribution import Distribution
from jaxlp._loss.formula import HeadCrossEntropy, loss_factors, token_losses
from jaxlp._loss.logits import Logits
from jaxlp._loss.one_pass import SummedLoss
from jaxlp._loss.over_head import over_head
from jaxlp._loss.results import Aux, Loss
from jaxlp._loss.softmax import held_constant, softmax
from jaxlp._loss.tokens import Tokens, own_logits
from jaxlp._loss.types import RowOptions


@overload
def cross_entropy(
    logits: Logits | Data,
    labels: Data,
    *,
    return_aux: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Array: ...
@overload
def cross_entropy(
    logits: Logits | Data, labels: Data, *, return_aux: Literal[True], **options: Unpack[Keywords]
) -> tuple[Array, Aux]: ...
@overload
def cross_entropy(
    logits: Logits | Data, labels: Data, *, return_aux: bool, **options: Unpack[Keywords]
) -> Loss: ...
def cross_entropy(
    logits: Logits | Data,
    labels: Data,
    *,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    weights: Data | None = None,
    class_weights: Data | None = None,
    label_smoothing: Data = 0.0,
    z_loss: Data = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    num_classes: int | None = None,
    return_aux: bool = False,
    vocab_axis_name: Hashable | None = None,
    temperature: Data = 1.0,
    mask: Data | None = None,
) -> Loss:
    """Softmax cross-entropy, computed in f32.

    With `z = softcap * tanh(logit_scale * logits / softcap) / temperature`, `lse = logsumexp(z)`,
    `e = label_smoothing`, `c = class_weights` and `K` classes, a token with label `y` has the loss

        weights * ((1 - e) * c[y] * (lse - z[y]) + e / K * sum(c * (lse - z))
                   + z_loss * c[y] * lse**2)

    With soft targets `q`, each term in `y` becomes its sum over the classes, weighted by `q`.

    Args:
      logits: `[..., V]` floats or a `Logits`. `-inf` masks a class, also under a cap.
      labels: `[...]` integers. A label outside `[0, K)` gives a NaN loss and gradient for its row.
        Or `[..., V]` floats: soft targets, which are differentiable and need not sum to 1.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of `weights * c[y]` over
        the tokens that are not ignored (of `weights` for soft targets), and is 0 if that sum is.
      ignore_index: a label whose tokens have zero loss and gradient. Their rows are not read.
      weights: broadcasts to the tokens. Numbers are differentiable factors, and `False` ignores
        a token.
      class_weights: `[K]` constants.
      label_smoothing: in `[0, 1]`. It may be traced, and is differentiable.
      z_loss: the weight of the penalty on `lse**2`. It may be traced, and is differentiable.
      softcap: as in `Logits`, for an array.
      logit_scale: as in `Logits`, for an array.
      num_classes: as in `Logits`, for an array.
      return_aux: whether to return each token's `nll`, `lse`, `argmax` and `entropy` too.
      vocab_axis_name: inside `shard_map`, the mesh axis that splits the columns. Integer labels,
        `num_classes` and `class_weights` then refer to the whole vocabulary.
      temperature: positive, and broadcasts to the tokens. It may be traced, and is differentiable.
      mask: broadcasts to the tokens. Where it is 0, the token is ignored.

    Returns:
      The f32 loss (f64 for f64 logits), or `(loss, aux)`.

    Example:
      >>> logits = jnp.array([[20, 14], [0, 0]], jnp.bfloat16)
      >>> print(f"{jaxlp.cross_entropy(logits, [0, -100]):.6f}")
      0.002476
    """
    tokens, options = check_loss(
        logits,
        labels,
        reduction=reduction,
        ignore_index=ignore_index,
        weights=weights,
        class_weights=class_weights,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        logit_scale=logit_scale,
        num_classes=num_classes,
        return_aux=return_aux,
        vocab_axis_name=vocab_axis_name,
        temperature=temperature,
        mask=mask,
    )
    source = tokens.source
    whole_rows = source.projection is None and not source.classes.axes
    summed = options.reduction != "none" and "targets" not in tokens.given
    if whole_rows and summed and isinstance(source.rows, jax.core.Tracer):
        return _in_one_pass(tokens, options)
    return _loss(tokens, options)


def _in_one_pass(tokens: Tokens, options: Options) -> Loss:
    """Not compiled as a whole, because `jit` would hide that the cotangent is 1."""
    x = _operands(tokens, options)
    with jax.disable_jit(False):
        found = SummedLoss(_row_options(tokens, options))(logits=tokens.source.rows, **x)
    if not options.return_aux:
        return found[TOTAL]
    return found[TOTAL], _aux_of_statistics(omit(found, [TOTAL]), tokens, options)


@compiled("options")
def _aux_of_statistics(statistics: Arrays, tokens: Tokens, options: Options) -> Aux:
    rows = _row_options(tokens, options)
    distribution = Distribution(held_constant(statistics), _operands(tokens, options), rows)
    return _aux(token_losses(distribution, return_aux=True), tokens)


@compiled("options")
def _loss(tokens: Tokens, options: Options) -> Loss:
    source = tokens.source
    rows = _row_options(tokens, options)
    x = _operands(tokens, options)
    weights = x.pop(WEIGHTS)
    if "targets" in tokens.given:
        targets = tokens.array("targets")
        x["targets"] = targets.astype(source.wide) if targets.dtype == F64 else targets

    if source.projection is None:
        x["logits"] = own_logits(source)
        found = token_losses(Distribution(softmax(x, rows), x, rows), options.return_aux)
    else:
        body = HeadCrossEntropy(source.projection, rows, options.return_aux)
        summed_with = None if options.reduction == "none" else weights
        found = over_head(body, source, x, weights=summed_with)
    loss = found[TOTAL] if TOTAL in found else weighted(found["loss"], weights, options.reduction)
    return (loss, _aux(found, tokens)) if options.return_aux else loss


def weighted(losses: Array, weights: Array, reduction: str) -> Array:
    losses *= resharded(weights, spec_of(losses))
    return losses if reduction == "none" else losses.sum()


def _row_options(tokens: Tokens, options: Options) -> RowOptions:
    return tokens.row_options(around_top=options.return_aux or "targets" in tokens.given)


@compiled("options")
def _operands(tokens: Tokens, options: Options) -> Arrays:
    x = tokens.row_operands() | loss_factors(tokens)
    if options.return_aux and "labels" in tokens.given:
        x["picks"] = x["labels"][..., None]
    return x | {WEIGHTS: tokens.weights(options.reduction)}


def _aux(found: Arrays, tokens: Tokens) -> Aux:
    if "targets" in tokens.given and "class_weights" in tokens.given:  # `nll` has no weights.
        given = pick(tokens.given, ["targets", "temperature"]) | {"mask": tokens.kept}
        nll = _loss(dataclasses.replace(tokens, given=given), Options("none", return_aux=False))
        assert isinstance(nll, Array)
        found = found | {"nll": nll}
    kept = resharded(tokens.kept, spec_of(found["lse"]))
    floats = {name: jnp.where(kept, found[name], 0) for name in ("nll", "lse", "entropy")}
    return Aux(**floats, argmax=jnp.where(kept, found["argmax"], -1))
