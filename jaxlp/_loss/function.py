"""What every loss is: a plain function of some tokens' rows of logits."""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self

import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import with_rank
from jaxlp._core.loop.body import TOKENS, VOCABULARY
from jaxlp._core.operation.base import X
from jaxlp._core.records import along, record
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.types import Size
from jaxlp._loss.dense import Dense, Gradient

Sides = tuple[Dense, ...]  # One for each set of logits, such as a student's and a teacher's.


class Given(Protocol):
    """A function's other inputs, in a record that declares their axes."""

    def only(self, kept: Array) -> Self:
        """With the other tokens ignored, whatever they hold."""


@record
class PerToken:
    """A function's results. Devices that share the classes have the same `loss` and `aux`."""

    loss: Array = along(TOKENS, default=None)
    aux: Any = along(TOKENS, ..., default=None)
    logits: Array = along(TOKENS, VOCABULARY, default=None)


@dataclasses.dataclass(frozen=True, repr=False)
class RowFunction:
    """`values` is all that a function needs. The rest makes it faster.

    Attributes:
      with_gradient: also takes the results' cotangents and the number of one side, and gives the
        results and that side's gradient. It returns None where it is no quicker than `jax.vjp`.
      floats_held: about how many f32 values it holds for each token. The kernels hold none.
      is_users: `values` is a user's code.
      may_wait: a GPU's host may wait for it, to learn how many tokens the loop can skip.
    """

    values: Callable[[Sides, Any], PerToken]
    with_gradient: Callable[[Sides, Any, PerToken, int], tuple[PerToken, Gradient] | None] = (
        lambda *_: None
    )
    floats_held: Size = 0
    is_users: bool = False
    may_wait: bool = True

    def __repr__(self) -> str:
        """The same in every process, since it goes into the key of the compilation cache."""
        return getattr(self.values, "__name__", "users_function")


class Terms(Generic[X]):
    """A way to find each token's results. A subclass is a frozen dataclass."""

    is_rounded = False  # Said of the gradient that it finds.

    def __call__(self, x: X) -> PerToken:
        raise NotImplementedError

    def with_gradient(self, x: X, weights: Array, moving: X) -> tuple[PerToken, Any] | None:
        """With the gradient of the weighted sum, in any form. None, if that would not pay."""
        raise NotImplementedError

    def slope(self, x: X, gradient: Any, dx: X) -> Array:
        """The tangent of the weighted sum. Transposing it gives the gradient back."""
        raise NotImplementedError


def where_kept(kept: Array, array: Array, otherwise: Array | int = 0) -> Array:
    kept = resharded(kept, spec_of(array)[: kept.ndim])
    otherwise = jnp.asarray(otherwise, array.dtype)
    return jnp.where(with_rank(kept, array.ndim), array, otherwise)
