"""The output projection and the loss as one function."""

import dataclasses
from collections.abc import Hashable
from typing import Literal, Unpack, overload

from jax import Array

from jaxlp._core.arguments import Data
from jaxlp._loss.arguments import LinearKeywords, check_head
from jaxlp._loss.cross_entropy import cross_entropy
from jaxlp._loss.results import Aux, Loss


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
    """`cross_entropy(Logits(hidden, head, ...), labels, ...)`, which never holds all logits.

    A scalar loss and its gradients take three matrix products, or two with a frozen head, and
    `reduction="none"` takes one more. `Logits` and `cross_entropy` describe the arguments.

    Example:
      >>> hidden, head = jnp.ones((3, 2), jnp.bfloat16), jnp.zeros((4, 2))
      >>> print(f"{jaxlp.linear_cross_entropy(hidden, head, [0, 1, 3]):.4f}")
      1.3863
    """
    logits = check_head(hidden, head, bias, layout, chunk_size)
    return cross_entropy(
        dataclasses.replace(
            logits, softcap=softcap, logit_scale=logit_scale, num_classes=num_classes
        ),
        labels,
        reduction=reduction,
        ignore_index=ignore_index,
        weights=weights,
        class_weights=class_weights,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        return_aux=return_aux,
        vocab_axis_name=vocab_axis_name,
        temperature=temperature,
        mask=mask,
    )
