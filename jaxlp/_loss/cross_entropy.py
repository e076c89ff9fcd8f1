"""Softmax cross-entropy with integer labels."""

from collections.abc import Hashable
from typing import Literal, Unpack, overload

from jax import Array

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.types import sum_dtype, varying_axes, varying_over
from jaxlp._loss.arguments import (
    Keywords,
    Options,
    Targets,
    check_logits,
    check_loss,
)
from jaxlp._loss.formula import Aux, Loss, Tokens, token_losses
from jaxlp._loss.statistics import row_statistics


@overload
def cross_entropy(
    logits: Data, labels: Data, *, return_aux: Literal[False] = False, **options: Unpack[Keywords]
) -> Array: ...
@overload
def cross_entropy(
    logits: Data, labels: Data, *, return_aux: Literal[True], **options: Unpack[Keywords]
) -> tuple[Array, Aux]: ...
@overload
def cross_entropy(
    logits: Data, labels: Data, *, return_aux: bool, **options: Unpack[Keywords]
) -> Loss: ...
def cross_entropy(
    logits: Data,
    labels: Data,
    *,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    weights: Data | None = None,
    class_weights: Data | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    num_classes: int | None = None,
    return_aux: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> Loss:
    """Softmax cross-entropy with integer labels, computed in f32.

    With `z = softcap * tanh(logit_scale * logits / softcap)`, `lse = logsumexp(z)`,
    `e = label_smoothing`, `c = class_weights` and `K` classes, a token with label `y` has the loss

        weights * ((1 - e) * c[y] * (lse - z[y]) + e / K * sum(c * (lse - z))
                   + z_loss * c[y] * lse**2)

    Args:
      logits: `[..., V]` floats. `-inf` masks a class, also under a cap.
      labels: `[...]` integers. A label outside `[0, K)` gives a NaN loss and gradient for its row.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the sum of `weights * c[y]` over
        the tokens that are not ignored, and is 0 if that sum is.
      ignore_index: a label whose tokens have zero loss and gradient. Their rows are not read.
      weights: broadcasts to `labels`. Numbers are differentiable factors; `False` ignores a token.
      class_weights: `[K]` constants.
      label_smoothing: in `[0, 1]`.
      z_loss: the weight of the penalty on `lse**2`.
      softcap: a positive bound on `z`, or `None` for `z = logit_scale * logits`.
      logit_scale: a factor on the logits.
      num_classes: `K`, by default `V`. Later columns are padding: unread, with zero gradient.
      return_aux: whether to return each token's `nll`, `lse` and `argmax` too.
      vocab_axis_name: inside `shard_map`, the mesh axis that splits the columns. `labels`,
        `num_classes` and `class_weights` then refer to the whole vocabulary.

    Returns:
      The f32 loss (f64 for f64 logits), or `(loss, aux)`.

    Example:
      >>> logits = jnp.array([[20, 14], [0, 0]], jnp.bfloat16)
      >>> print(f"{jaxlp.cross_entropy(logits, [0, -100]):.6f}")
      0.002476
    """
    logits = check_logits(logits)
    targets, options = check_loss(
        logits,
        logits.shape[-1],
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
    )
    return _loss(logits, targets, options)


@compiled("options")
def _loss(logits: Array, targets: Targets, options: Options) -> Loss:
    tokens = Tokens.of(targets, options, sum_dtype(logits.dtype))
    logits = varying_over(varying_axes(options.rows.classes.start), logits)
    statistics = row_statistics(logits, tokens.labels, options.rows, options.return_aux)
    per_token = token_losses(statistics, tokens.labels, options)
    losses = tokens.weights * per_token["loss"]
    return tokens.finish(
        losses if options.reduction == "none" else losses.sum(), per_token, options
    )
