"""Softmax cross-entropy, with integer labels or soft targets."""

import dataclasses
from collections.abc import Hashable
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.modes import may_meet_a_known_one
from jaxlp._core.specs import resharded, spec_of
from jaxlp._core.total import TOTAL, WEIGHTS
from jaxlp._core.types import F64, Arrays, omit, pick
from jaxlp._core.weighting import is_dropped, over_the_rest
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
    """Computes the softmax cross-entropy between logits and labels, in f32.

    By default, this is the mean over the tokens of `logsumexp(logits) - logits[y]`, where `y` is a
    token's label. Pass bf16 or fp16 logits as they are, without a cast. With every option, a
    token's loss over `K` classes is::

        z = softcap * tanh(logit_scale * logits / softcap) / temperature
        lse = logsumexp(z)
        loss = weights * ((1 - e) * c[y] * (lse - z[y])
                          + e / K * sum(c * (lse - z))
                          + z_loss * c[y] * lse**2)

    Here `e` is `label_smoothing` and `c` is `class_weights`. Without a cap, `z` is
    `logit_scale * logits / temperature`. With soft targets `q`, each term in `y` becomes its sum
    over the classes, weighted by `q`.

    Args:
      logits: `[..., V]` floats, or a `Logits`. The leading axes are the tokens.
      labels: `[...]` integers, which give each token's class. Or `[..., V]` floats, which are soft
        targets. Those are differentiable and need not sum to 1.
      reduction: `"mean"`, `"sum"`, or `"none"` for each token's loss. The mean divides by the sum
        of `abs(weights) * c[y]` over the tokens that are not ignored, or by that of `abs(weights)`
        for soft targets. It is 0 if that sum is.
      ignore_index: The label that marks a token as ignored, or `None` for no such label.
      weights: Differentiable factors that broadcast to the tokens. Bool weights act as a mask.
      class_weights: `[K]` constant factors, which are 1 by default.
      label_smoothing: The share of the target that is spread evenly over the classes, in `[0, 1]`.
        It may be traced, and is differentiable.
      z_loss: The factor of the penalty on `lse**2`. It may be traced, and is differentiable.
      softcap: A positive bound on the size of the logits, or `None` for no cap.
      logit_scale: A constant factor on the logits.
      num_classes: `K`, which is `V` by default. Later columns are padding, and are not read. A
        `Logits` has its own `softcap`, `logit_scale` and `num_classes`, so they are refused here
        beside one.
      return_aux: Whether to return an `Aux` too, with statistics of each token.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns. Integer labels,
        `num_classes` and `class_weights` then refer to the whole vocabulary, and soft targets are
        split like the logits.
      temperature: Positive divisors that broadcast to the tokens. They may be traced, and are
        differentiable.
      mask: An array of any dtype that broadcasts to the tokens. Where it is 0, a token is ignored.

    Returns:
      The loss in f32, or in f64 for f64 logits. With `return_aux`, the pair `(loss, aux)`.

    Edge cases:
      - An ignored token has a loss and derivatives of exactly 0, whatever its row and label hold.
      - A token whose weight is 0 is ignored too, if its label is bad or its loss is infinite.
      - Any other label outside `[0, K)` gives a NaN loss, and a NaN gradient for its row.
      - A logit of `-inf` masks its class, also under a cap. The loss is `+inf` if the label, the
        smoothing or a soft target gives that class any weight. So its derivative in
        `label_smoothing` is not finite, even at 0.
      - A NaN or `+inf` in `z`, or a row that is all `-inf`, gives NaN.

    Example:
      >>> logits = jnp.array([[2.0, 0.0, 0.0], [0.0, 1.0, 0.0]], jnp.bfloat16)
      >>> print(f"{jaxlp.cross_entropy(logits, jnp.array([0, 2])):.4f}")
      0.8955
      >>> print(f"{jaxlp.cross_entropy(logits, jnp.array([0, -100])):.4f}")  # One is ignored.
      0.2395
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
    if whole_rows and options.reduction != "none" and may_meet_a_known_one(source.rows):
        return _in_one_pass(tokens, options)
    return _loss(tokens, options)


def _in_one_pass(tokens: Tokens, options: Options) -> Loss:
    """Not compiled as a whole, because `jit` would hide that the cotangent is 1."""
    with jax.disable_jit(False):
        x = _operands(tokens, options) | _targets(tokens)
        found = SummedLoss(_row_options(tokens, options))(logits=tokens.source.rows, **x)
        if not options.return_aux and not tokens.has_weights:
            return found[TOTAL]
        share, aux = _from_statistics(omit(found, [TOTAL]), tokens, options)
        loss = over_the_rest(found[TOTAL], share)
    return loss if aux is None else (loss, aux)


@compiled("options")
def _from_statistics(
    statistics: Arrays, tokens: Tokens, options: Options
) -> tuple[Array | None, Aux | None]:
    x = _operands(tokens, options) | _targets(tokens)
    distribution = Distribution(held_constant(statistics), x, _row_options(tokens, options))
    found = token_losses(distribution, options.return_aux)
    share = tokens.dropped_share(jax.lax.stop_gradient(found["loss"]), options.reduction)
    return share, _aux(found, tokens) if options.return_aux else None


@compiled("options")
def _loss(tokens: Tokens, options: Options) -> Loss:
    source = tokens.source
    rows = _row_options(tokens, options)
    x = _operands(tokens, options) | _targets(tokens)
    weights = x.pop(WEIGHTS)
    if source.projection is None:
        x["logits"] = own_logits(source)
        found = token_losses(Distribution(softmax(x, rows), x, rows), options.return_aux)
    else:
        body = HeadCrossEntropy(source.projection, rows, options.return_aux)
        summed_with = None if options.reduction == "none" else weights
        found = over_head(body, source, x, weights=summed_with)
    loss = tokens.reduced(found, options.reduction)
    return (loss, _aux(found, tokens)) if options.return_aux else loss


def _row_options(tokens: Tokens, options: Options) -> RowOptions:
    return tokens.row_options(around_top=options.return_aux or "targets" in tokens.given)


@compiled("options")
def _operands(tokens: Tokens, options: Options) -> Arrays:
    x = tokens.row_operands() | loss_factors(tokens)
    if options.return_aux and "labels" in tokens.given:
        x["picks"] = x["labels"][..., None]
    return x | {WEIGHTS: tokens.weights(options.reduction)}


def _targets(tokens: Tokens) -> Arrays:
    if "targets" not in tokens.given:
        return {}
    targets = tokens.given["targets"]
    return {"targets": targets.astype(tokens.source.wide) if targets.dtype == F64 else targets}


def _aux(found: Arrays, tokens: Tokens) -> Aux:
    if "targets" in tokens.given and "class_weights" in tokens.given:  # `nll` has no weights.
        given = pick(tokens.given, ["targets", "temperature"]) | {"mask": tokens.kept}
        nll = _loss(dataclasses.replace(tokens, given=given), Options("none", return_aux=False))
        assert isinstance(nll, Array)
        found = found | {"nll": nll}
    kept = resharded(tokens.kept, spec_of(found["lse"]))
    kept &= ~is_dropped(tokens.weights("sum"), found["loss"])
    floats = {name: jnp.where(kept, found[name], 0) for name in ("nll", "lse", "entropy")}
    return Aux(**floats, argmax=jnp.where(kept, found["argmax"], -1))
