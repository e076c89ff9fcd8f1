"""The loss as one formula over the statistics of each row, whoever computed them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import mean_of, times
from jaxlp._core.types import Arrays, resharded, rows_at
from jaxlp._loss.arguments import Options, Targets
from jaxlp._loss.types import NO_LABEL, SKIP_ROW, Labels, Statistics


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aux:
    """Per-token by-products of the loss. Ignored tokens hold 0, 0 and -1.

    Attributes:
      nll: `lse - z[label]`, without weights, smoothing or z-loss. Differentiable.
      lse: `logsumexp(z)`. Differentiable.
      argmax: the first class with the largest `z`, or -1 where `lse` is not finite.
    """

    nll: Array
    lse: Array
    argmax: Array


jax.export.register_pytree_node_serialization(
    Aux,
    serialized_name="jaxlp.Aux",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)

Loss = Array | tuple[Array, Aux]


class Tokens(NamedTuple):
    """What the loss knows of each token, beside its logits."""

    labels: Labels  # SKIP_ROW where ignored, and NO_LABEL where out of range.
    weights: Array  # 0 where ignored.

    @classmethod
    def of(cls, targets: Targets, options: Options, dtype: np.dtype) -> "Tokens":
        labels, weights, class_weights = targets
        classes = options.rows.classes
        kept = jnp.full_like(labels, True, bool)
        if options.ignore_index is not None:
            kept &= labels != options.ignore_index
        weights = jax.lax.broadcast_to_rank(True if weights is None else weights, labels.ndim)
        if weights.dtype == bool:
            kept &= weights
        labels = jnp.where(kept, jnp.where(classes.contains(labels), labels, NO_LABEL), SKIP_ROW)
        weights = jnp.where(kept, weights.astype(dtype), 0)
        if class_weights is not None:
            class_weights = resharded(jax.lax.stop_gradient(class_weights).astype(dtype))
            class_weights = classes.agreed(class_weights, jnp.nan)
        labels = classes.agreed(labels, NO_LABEL)
        return cls(Labels(labels, class_weights), classes.agreed(weights, jnp.nan))

    @property
    def kept(self) -> Array:
        return self.labels.labels != SKIP_ROW

    def finish(self, loss: Array, per_token: Arrays, options: Options) -> Loss:
        """`loss` is weighted, and summed unless the reduction is "none"."""
        if options.reduction == "mean":
            loss = mean_of(loss, (self.weights * _label_weights(self.labels)).sum())
        if not options.return_aux:
            return loss
        lse = per_token["lse"]
        argmax = jnp.where(self.kept & jnp.isfinite(lse), per_token["argmax"], -1)
        return loss, Aux(per_token["nll"], lse, argmax)


def token_losses(statistics: Statistics, labels: Labels, options: Options) -> Arrays:
    """Each token's `loss` before its weight, with its `nll`, `lse` and `argmax`."""
    nll, log_sum = log_softmax_terms(statistics, labels)
    lse = statistics.max + log_sum

    label_weights = _label_weights(labels)
    smoothing = options.label_smoothing
    loss = jnp.zeros_like(nll)
    if smoothing < 1:
        loss += (1 - smoothing) * times(label_weights, nll)
    if smoothing > 0:
        classes = options.rows.classes.total
        all_weights = classes if labels.class_weights is None else labels.class_weights.sum()
        spread = all_weights * log_sum + statistics.sums.gap  # sum(class_weights * (lse - z))
        loss += smoothing / classes * spread * _poison(labels, nll.dtype)
    if options.z_loss:
        loss += options.z_loss * label_weights * lse * lse
    loss = jnp.where(labels.labels == SKIP_ROW, 0, loss)
    return {"loss": loss, "nll": nll, "lse": lse, "argmax": statistics.argmax}


def _label_weights(labels: Labels) -> Array:
    """A bad label counts as 1."""
    if labels.class_weights is None:
        return jnp.array(1.0)
    at_label = rows_at(labels.class_weights, jnp.maximum(labels.labels, 0))
    return jnp.where(labels.labels >= 0, at_label, 1)


def log_softmax_terms(statistics: Statistics, labels: Labels) -> tuple[Array, Array]:
    """Returns `lse - z[y]` and `lse - max`, with derivatives that do not cancel.

    Sums are measured from the label's logit where that is the maximum. Its own term is then exactly
    1, and a loss near zero is `log1p(rest)`, with all its digits.
    """
    rest, label_logit, _ = statistics.sums
    margin = jnp.where(labels.labels != NO_LABEL, label_logit - statistics.max, -jnp.inf)
    on_top = margin == 0
    shift = jnp.where(on_top, margin, 0)
    below = jnp.where(on_top, 0, margin)
    log_sum = jnp.log1p(rest * jnp.exp(-shift) + (jnp.exp(below) - 1))
    return (log_sum - below) * _poison(labels, log_sum.dtype), log_sum + shift


def _poison(labels: Labels, dtype: np.dtype) -> Array:
    """A bad label's NaN is a factor, so that it reaches the row's tangent and gradient too."""
    return jnp.where(labels.labels == NO_LABEL, jnp.array(jnp.nan, dtype), 1)
