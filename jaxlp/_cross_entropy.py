"""Softmax cross-entropy with integer labels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlp import _arguments, _dense, _route
from jaxlp._loss import LossOptions, loss_from_statistics
from jaxlp._primitives import cross_entropy as primitives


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
    ignore_index = _arguments.integer("ignore_index", ignore_index)
    labels, ignore_index = _arguments.indices("labels", labels, ignore_index)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels must have shape {logits.shape[:-1]}, the logits' without the last axis; "
            f"got {labels.shape}"
        )
    _arguments.check_count("logits", logits.shape[-1], "classes")
    _arguments.check_count("logits", labels.size, "rows")

    smoothing = _arguments.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1]; got {label_smoothing}")
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean'; got {reduction!r}")
    rows = _row_options(logits.shape[-1], num_classes, logit_scale, softcap, smoothing > 0)
    z_loss = _arguments.number("z_loss", z_loss)
    return_aux = _arguments.flag("return_aux", return_aux)
    options = LossOptions(rows, reduction, ignore_index, smoothing, z_loss, return_aux)

    if weights is not None:
        weights = _token_weights(weights, labels.shape)
    if class_weights is not None:
        class_weights = _class_weights(class_weights, rows.num_classes or logits.shape[-1])
    return _loss(logits, labels, weights, class_weights, options, _route.use_kernels(logits.dtype))


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)
def _loss(
    logits: Array,
    labels: Array,
    weights: Array | None,
    class_weights: Array | None,
    options: LossOptions,
    kernels: bool,
) -> Any:
    dtype = _dense.sum_dtype(logits.dtype)
    gap_weights = jnp.zeros(0, dtype)
    if class_weights is not None:
        class_weights = jax.lax.stop_gradient(class_weights).astype(dtype)
        if options.rows.smoothing:
            gap_weights = class_weights
    if weights is not None:
        weights = jax.lax.broadcast_to_rank(weights, labels.ndim)
    statistics = primitives.row_statistics if kernels else _dense.row_statistics
    return loss_from_statistics(
        lambda labels: statistics(logits, labels, gap_weights, options.rows, options.return_aux),
        options.rows.num_classes or logits.shape[-1],
        labels,
        weights,
        class_weights,
        options,
    )


def _row_options(
    width: Any, num_classes: Any, logit_scale: Any, softcap: Any, smoothing: bool
) -> _dense.RowOptions:
    num_classes = _arguments.integer("num_classes", num_classes)
    limit = _arguments.MAX_COUNT if jax.export.is_symbolic_dim(width) else width
    if num_classes is not None and not 0 <= num_classes <= limit:
        raise ValueError(
            f"num_classes must be in [1, {width}], the logits' width; got {num_classes}"
        )
    scale = _arguments.number("logit_scale", logit_scale)
    if softcap is not None:
        softcap = _arguments.number("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap must be positive or None; got {softcap}")
    return _dense.RowOptions(num_classes or None, scale, softcap, smoothing)


def _real_array(name: str, value: Any) -> Array:
    array = _arguments.array(name, value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real; got {array.dtype}")
    return array


def _token_weights(value: Any, shape: tuple[Any, ...]) -> Array:
    weights = _real_array("weights", value)
    pairs = zip(reversed(weights.shape), reversed(shape), strict=False)
    if weights.ndim > len(shape) or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(
            f"weights must broadcast to the labels' shape {shape}; got {weights.shape}"
        )
    return weights


def _class_weights(value: Any, classes: Any) -> Array:
    weights = _real_array("class_weights", value)
    if weights.shape != (classes,):
        raise ValueError(f"class_weights must have shape ({classes},); got {weights.shape}")
    return weights
