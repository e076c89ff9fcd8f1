"""What the loss means: one formula over the statistics of each row, whoever computed them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._dense import NO_LABEL, SKIP_ROW, RowOptions, Statistics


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


def loss_from_statistics(
    statistics: Callable[[Array], Statistics],
    classes: int,
    labels: Array,
    weights: Array | None,
    class_weights: Array | None,
    options: LossOptions,
) -> Array | tuple[Array, Aux]:
    """`statistics` maps labels, with SKIP_ROW and NO_LABEL among them, to the rows' statistics."""
    kept = jnp.full_like(labels, True, bool)
    if options.ignore_index is not None:
        kept = labels != options.ignore_index
    if weights is not None and weights.dtype == bool:
        kept, weights = kept & weights, None
    valid = (labels >= 0) & (labels < classes)
    stats = statistics(jnp.where(kept, jnp.where(valid, labels, NO_LABEL), SKIP_ROW))
    dtype = stats.max.dtype

    # A bad label's NaN is a factor, so that it reaches the row's tangent and gradient too.
    poison = jnp.where(kept & ~valid, jnp.array(jnp.nan, dtype), 1)
    nll, log_sum = _log_softmax_terms(stats, has_label=valid | ~kept)
    nll, lse = nll * poison, stats.max + log_sum

    class_weight: Array | float = 1.0
    if class_weights is not None:
        at_label = class_weights.at[labels].get(mode="clip", out_sharding=_sharding_of(labels))
        class_weight = jnp.where(valid, at_label, 1)
    smoothing = options.label_smoothing
    loss = (1 - smoothing) * class_weight * nll if smoothing < 1 else jnp.zeros_like(nll)
    if smoothing:
        all_classes = classes if class_weights is None else class_weights.sum()
        loss += smoothing / classes * (all_classes * log_sum + stats.sums.gap) * poison
    if options.z_loss:
        loss += options.z_loss * class_weight * lse**2

    weight = kept.astype(dtype) if weights is None else jnp.where(kept, weights.astype(dtype), 0)
    loss = jnp.where(kept, weight * loss, 0)
    if options.reduction == "sum":
        loss = loss.sum()
    elif options.reduction == "mean":
        total = jnp.where(kept, weight * class_weight, 0).sum()
        loss = loss.sum() / jnp.where(total == 0, jnp.inf, total)  # 0, unless the sum is NaN.
    if not options.return_aux:
        return loss
    return loss, Aux(nll, lse, jnp.where(kept & jnp.isfinite(lse), stats.argmax, -1))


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


def _sharding_of(array: Array) -> jax.NamedSharding | None:
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None
