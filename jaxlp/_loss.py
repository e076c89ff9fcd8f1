"""What the loss means: one formula over the statistics of each row, whoever computed them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._dense.cross_entropy import NO_LABEL, SKIP_ROW, RowOptions, Statistics
from jaxlp._types import out_sharding, spec_of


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


@dataclasses.dataclass(frozen=True)
class LossOptions:
    rows: RowOptions
    reduction: str
    ignore_index: int | None
    label_smoothing: float
    z_loss: float
    return_aux: bool


class Targets(NamedTuple):
    """What the loss knows of each token, beside its logits."""

    labels: Array  # SKIP_ROW where ignored, and NO_LABEL where out of range.
    weights: Array  # 0 where ignored.
    class_weights: Array  # Empty for ones.

    @classmethod
    def of(
        cls,
        labels: Array,
        weights: Array | None,
        class_weights: Array | None,
        *,
        classes: Any,
        ignore_index: int | None,
        dtype: Any,
    ) -> "Targets":
        kept = jnp.full_like(labels, True, bool) if ignore_index is None else labels != ignore_index
        weights = jax.lax.broadcast_to_rank(True if weights is None else weights, labels.ndim)
        if weights.dtype == bool:
            kept &= weights
        valid = (labels >= 0) & (labels < classes)
        return cls(
            jnp.where(kept, jnp.where(valid, labels, NO_LABEL), SKIP_ROW),
            jnp.where(kept, weights.astype(dtype), 0),
            jnp.zeros(0, dtype)
            if class_weights is None
            else jax.lax.stop_gradient(class_weights).astype(dtype),
        )

    def label_weights(self) -> Array | float:
        if self.class_weights.shape == (0,):
            return 1.0
        sharding = out_sharding(spec_of(self.labels), self.labels, self.class_weights)
        at_label = self.class_weights.at[self.labels].get(mode="clip", out_sharding=sharding)
        return jnp.where(self.labels >= 0, at_label, 1)

    def divisor(self, reduction: str) -> Array | float:
        if reduction != "mean":
            return 1.0
        total = (self.weights * self.label_weights()).sum()
        return jnp.where(total == 0, jnp.inf, total)  # So the mean is 0, unless the sum is NaN.


def token_losses(
    stats: Statistics, targets: Targets, classes: Any, options: LossOptions
) -> tuple[Array, Aux]:
    kept, bad = targets.labels != SKIP_ROW, targets.labels == NO_LABEL
    # A bad label's NaN is a factor, so that it reaches the row's tangent and gradient too.
    poison = jnp.where(bad, jnp.array(jnp.nan, stats.max.dtype), 1)
    nll, log_sum = _log_softmax_terms(stats, has_label=~bad)
    nll, lse = nll * poison, stats.max + log_sum

    label_weight, smoothing = targets.label_weights(), options.label_smoothing
    loss = (1 - smoothing) * label_weight * nll if smoothing < 1 else jnp.zeros_like(nll)
    if smoothing:
        all_classes = (
            classes if targets.class_weights.shape == (0,) else targets.class_weights.sum()
        )
        loss += smoothing / classes * (all_classes * log_sum + stats.sums.gap) * poison
    if options.z_loss:
        loss += options.z_loss * label_weight * lse**2
    argmax = jnp.where(kept & jnp.isfinite(lse), stats.argmax, -1)
    return jnp.where(kept, targets.weights * loss, 0), Aux(nll, lse, argmax)


def reduce(losses: Array, targets: Targets, reduction: str) -> Array:
    return losses if reduction == "none" else losses.sum() / targets.divisor(reduction)


def _log_softmax_terms(stats: Statistics, has_label: Array) -> tuple[Array, Array]:
    """Returns `lse - z[y]` and `lse - max`, with derivatives that do not cancel.

    Sums are measured from the label's logit where that is the maximum. Its own term is then exactly
    1, and a loss near zero is `log1p(rest)`, with all its digits.
    """
    margin = jnp.where(has_label, stats.sums.label_logit - stats.max, -jnp.inf)
    on_top = margin == 0
    shift, below = jnp.where(on_top, margin, 0), jnp.where(on_top, 0, margin)
    log_sum = jnp.log1p(stats.sums.rest * jnp.exp(-shift) + (jnp.exp(below) - 1))
    return log_sum - below, log_sum + shift
