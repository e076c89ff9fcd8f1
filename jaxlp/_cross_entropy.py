"""Softmax cross-entropy with integer labels."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxlp import _arguments, _loss, _loss_arguments, _route
from jaxlp._dense import cross_entropy as dense
from jaxlp._primitives import cross_entropy as primitives
from jaxlp._types import sum_dtype, varying_axes, varying_over


def cross_entropy(
    logits: ArrayLike | Sequence[Any],
    labels: ArrayLike | Sequence[Any],
    *,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    weights: ArrayLike | Sequence[Any] | None = None,
    class_weights: ArrayLike | Sequence[Any] | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    num_classes: int | None = None,
    return_aux: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> Any:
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
    logits = _arguments.float_array("logits", logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., V] with V > 0; got {logits.shape}")
    checked = _loss_arguments.check(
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
    return loss_of_logits(logits, *checked, _route.use_kernels(logits.dtype))


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)
def loss_of_logits(
    logits: Array,
    labels: Array,
    weights: Array | None,
    class_weights: Array | None,
    options: _loss.LossOptions,
    kernels: bool,
) -> Any:
    rows, share = options.rows, primitives.share_of(logits.shape[-1], options.rows)
    targets = _loss.Targets.of(
        labels,
        weights,
        class_weights,
        classes=share.total,
        ignore_index=options.ignore_index,
        dtype=sum_dtype(logits.dtype),
    )
    operands = (
        varying_over(varying_axes(share.start), logits),
        targets.labels,
        targets.class_weights,
    )
    if kernels:
        own = primitives.row_statistics(*operands, rows, options.return_aux)
    else:
        own = share.number(
            dense.row_statistics(
                operands[0], *primitives.localize(share.length, *operands[1:], rows)
            )
        )
    stats = share.merge(own, targets.class_weights, share.axes, rows.smoothing)
    losses, aux = _loss.token_losses(stats, targets, share.total, options)
    loss = _loss.reduce(losses, targets, options.reduction)
    return (loss, aux) if options.return_aux else loss
