"""The output projection and the loss as one function."""

from collections.abc import Hashable
from typing import Literal, Unpack, overload

from jax import Array

from jaxlp._core.arguments import Data
from jaxlp._loss.arguments import LinearKeywords, check_head
from jaxlp._loss.cross_entropy import cross_entropy
from jaxlp._loss.results import Aux, Loss
from jaxlp._rows.quantized import Quantized


@overload
def linear_cross_entropy(
    hidden: Data,
    head: Data | Quantized,
    labels: Data,
    *,
    return_aux: Literal[False] = False,
    **options: Unpack[LinearKeywords],
) -> Array: ...
@overload
def linear_cross_entropy(
    hidden: Data,
    head: Data | Quantized,
    labels: Data,
    *,
    return_aux: Literal[True],
    **options: Unpack[LinearKeywords],
) -> tuple[Array, Aux]: ...
@overload
def linear_cross_entropy(
    hidden: Data,
    head: Data | Quantized,
    labels: Data,
    *,
    return_aux: bool,
    **options: Unpack[LinearKeywords],
) -> Loss: ...
def linear_cross_entropy(
    hidden: Data,
    head: Data | Quantized,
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
    gradient_samples: int | None = None,
    key: Array | None = None,
) -> Loss:
    """Computes the cross-entropy of an output layer, without holding all its logits.

    It makes the logits for a chunk of tokens at a time, and has the meaning of::

        cross_entropy(hidden @ head.T + bias, labels, ...)

    The products take `hidden`'s dtype and accumulate in f32, and the logits stay in f32. A summed
    or averaged loss and its gradients take three matrix products, or two with a frozen head.
    `reduction="none"` takes one more. The keywords that are not listed here, and the edge cases,
    are those of `cross_entropy`.

    Args:
      hidden: `[..., D]` floats, the hidden state of each token.
      head: `[V, D]` or `[D, V]` floats, or a `Quantized`. It may be in f32 beside 16-bit hidden
        states, and then gets an f32 gradient.
      labels: `[...]` integers, or `[..., V]` soft targets.
      bias: `[V]` floats to add to the logits. `logit_scale` and `temperature` scale them too.
      layout: `"vd"` for a `[V, D]` head such as an embedding table, or `"dv"` for a `[D, V]` head
        such as the kernel of a Flax `Dense` layer.
      chunk_size: How many tokens' logits to hold at once. `Logits` gives the default.
      gradient_samples: How many classes of each token a first gradient may use, as in `Logits`.
        That gradient is random but unbiased, and saves two of the products. By default it is exact.
      key: One PRNG key, which `gradient_samples` needs. Each step of training needs a new one.

    Returns:
      The loss in f32, or in f64 for f64 inputs. With `return_aux`, the pair `(loss, aux)`.

    Example:
      >>> hidden, head = jnp.ones((3, 2), jnp.bfloat16), jnp.zeros((4, 2))
      >>> loss_and_gradient = jax.value_and_grad(jaxlp.linear_cross_entropy, argnums=1)
      >>> loss, gradient = loss_and_gradient(hidden, head, jnp.array([0, 1, 3]))
      >>> print(f"{loss:.4f}", gradient.shape, gradient.dtype)  # The loss is log(4).
      1.3863 (4, 2) float32
    """
    logits = check_head(
        hidden,
        head,
        bias=bias,
        layout=layout,
        logit_scale=logit_scale,
        softcap=softcap,
        num_classes=num_classes,
        chunk_size=chunk_size,
        gradient_samples=gradient_samples,
        key=key,
    )
    return cross_entropy(
        logits,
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
