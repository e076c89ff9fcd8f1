"""What the functions return."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_OMITTED: Any = object()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aux:
    """Per-token by-products of the loss. Ignored tokens hold 0, and -1 for `argmax`.

    Attributes:
      nll: `lse - z[label]`, without weights, smoothing or z-loss. Differentiable.
      lse: `logsumexp(z)`. Differentiable.
      argmax: the first class with the largest `z`, or -1 where `lse` is not finite.
      entropy: that of `softmax(z)`, in nats. Differentiable.
    """

    nll: Array
    lse: Array
    argmax: Array
    entropy: Array = _OMITTED

    def __post_init__(self) -> None:
        # An `Aux` of three specs, or of three arrays to start a loop with, has to match a real one.
        if self.entropy is _OMITTED:
            is_array = isinstance(self.lse, Array | np.ndarray)
            with jax.debug_nans(False):
                filler = jnp.full_like(self.lse, jnp.nan) if is_array else self.lse
            object.__setattr__(self, "entropy", filler)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogProbs:
    """All three are differentiable. Ignored tokens and ids hold 0.

    Attributes:
      values: `z[ids] - lse`, shaped like `ids`, or `None` without ids.
      entropy: that of each token's `softmax(z)`, in nats.
      lse: each token's `logsumexp(z)`.
    """

    values: Array | None
    entropy: Array
    lse: Array


Loss = Array | tuple[Array, Aux]


def _register(result: type, name: str) -> None:
    """A function that was exported before a field existed returns `None` for it."""
    count = len(dataclasses.fields(result))
    jax.export.register_pytree_node_serialization(
        result,
        serialized_name=name,
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
        from_children=lambda _, stored: result(*stored, *[None] * (count - len(stored))),
    )


_register(Aux, "jaxlp.Aux")
_register(LogProbs, "jaxlp.LogProbs")
