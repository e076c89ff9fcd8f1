"""The output projection and the loss as one operation."""

import dataclasses
from collections.abc import Hashable
from typing import Literal, Unpack, overload

from jax import Array

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.body import KEPT, DTypes
from jaxlp._core.total import TOTAL
from jaxlp._core.types import INT32, Arrays, sum_dtype
from jaxlp._loss.arguments import (
    Head,
    LinearKeywords,
    Options,
    Targets,
    check_chunk_size,
    check_head,
    check_loss,
)
from jaxlp._loss.formula import Aux, Loss, Tokens, token_losses
from jaxlp._loss.head import HeadLoss
from jaxlp._loss.over_head import over_head
from jaxlp._loss.types import Labels, Statistics


@overload
def linear_cross_entropy(
    hidden: Data,
    head: Data,
    labels: Data,
    *,
    return_aux: Literal[False] = False,
    **options: Unpack[LinearKeywords],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: Data,
    head: Data,
    labels: Data,
    *,
    return_aux: Literal[True],
    **options: Unpack[LinearKeywords],
) -> tuple[Array, Aux]: ...
@overload
def linear_cross_entropy(
    hidden: Data, head: Data, labels: Data, *, return_aux: bool, **options: Unpack[LinearKeywords]
) -> Loss: ...
def linear_cross_entropy(
    hidden: Data,
    head: Data,
    labels: Data,
    *,
    bias: Data | None = None,
    layout: str = "vd",
    chunk_size: int | None = None,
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
    """`cross_entropy(hidden @ head.T + bias, labels)`, without the logits ever whole in memory.

    Products take `hidden`'s dtype and accumulate in f32, and the logits stay f32. A scalar loss and
    its gradients take three products, or two with a frozen head; `reduction="none"` takes one more.

    Args:
      hidden: `[..., D]` floats.
      head: `[V, D]` or `[D, V]` floats. It may be an f32 master, which then gets an f32 gradient.
      labels: `[...]` integers.
      bias: `[V]` floats.
      layout: `"vd"`, as an embedding table is, or `"dv"`, as a Flax `Dense` kernel is.
      chunk_size: how many tokens' f32 logits to hold at once. By default they take up to 1.5 GiB
        on a GPU and 208 MiB on a CPU.

    The other arguments and the result are those of `cross_entropy`.

    Example:
      >>> hidden, head = jnp.ones((3, 2), jnp.bfloat16), jnp.zeros((4, 2))
      >>> print(f"{jaxlp.linear_cross_entropy(hidden, head, [0, 1, 3]):.4f}")
      1.3863
    """
    parameters, projection = check_head(hidden, head, bias, layout)
    targets, options = check_loss(
        parameters.hidden,
        parameters.head.shape[projection.class_axis("head")],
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
    body = _CrossEntropy(projection, options.rows, options)
    return _loss(parameters, targets, body, check_chunk_size(chunk_size))


@dataclasses.dataclass(frozen=True)
class _CrossEntropy(HeadLoss):
    options: Options

    @property
    def results(self) -> DTypes:
        wide = sum_dtype(self.projection.dtype)
        if not self.options.return_aux:
            return {"loss": wide}
        return {"loss": wide, "nll": wide, "lse": wide, "argmax": INT32}

    def formula(self, statistics: Statistics, labels: Labels, x: Arrays) -> Arrays:
        return token_losses(statistics, labels, self.options)


@compiled("body", "chunk_size")
def _loss(parameters: Head, targets: Targets, body: _CrossEntropy, chunk_size: int | None) -> Loss:
    options = body.options
    tokens = Tokens.of(targets, options, body.results["loss"])
    x = {**parameters._asdict(), **tokens.labels._asdict(), KEPT: tokens.kept}
    if options.reduction == "none":
        per_token = over_head(body, x, chunk_size)
        return tokens.finish(tokens.weights * per_token["loss"], per_token, options)
    found = over_head(body, x, chunk_size, weights=tokens.weights)
    return tokens.finish(found[TOTAL], found, options)
