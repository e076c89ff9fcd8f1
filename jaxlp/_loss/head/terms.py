"""Each token's results from the loop, and the gradient that their sum can find on the way."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import added_up, with_rank
from jaxlp._core.loop.body import TOKENS
from jaxlp._core.loop.loop import in_chunks
from jaxlp._core.records import emptied, only
from jaxlp._core.sharding.signature import Operand
from jaxlp._core.sharding.specs import plainly_typed, resharded, spec_of, with_spec
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import sum_dtype
from jaxlp._loss.function import PerToken, Terms
from jaxlp._loss.head import few_tokens, sampled
from jaxlp._loss.head.body import Applying, Inputs


@dataclasses.dataclass(frozen=True)
class InChunks(Terms[Inputs]):
    """It keeps whichever is smaller: the f32 gradients, or the gradient of a head's logits.

    Of a sampled head it keeps the samples.
    """

    body: Applying

    def __call__(self, x: Inputs) -> PerToken:
        return in_chunks(self.body, x, x.chunk_size)

    def with_gradient(self, x: Inputs, weights: Array, moving: Inputs) -> tuple[PerToken, Any]:
        is_exact = not sampled.sampled_heads(moving)
        if found := is_exact and few_tokens.with_gradient(self.body, x, weights, moving):
            return found

        def wide(array: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((), sum_dtype(weights.dtype, array.dtype))

        wanted = jax.tree.map(wide, only(x, moving))
        each, gradient = sampled.with_samples(self.body, x, PerToken(weights), wanted)
        return each, dataclasses.replace(gradient, weights=None if is_exact else weights)

    def slope(self, x: Inputs, gradient: Any, dx: Inputs) -> Array:
        if not isinstance(gradient, Inputs):
            return few_tokens.slope(x, gradient, dx)
        drawn = sampled.sampled_heads(dx)
        terms = [sampled.slope(self.body, x, gradient, dx)] if drawn else []
        for i in drawn:
            dx = dx.with_side(i, emptied(dx.logits[i]))
        axes = only(self.body.axes(x), dx)

        def read(tangents: Any, operands: Any, classes: Split | None = None) -> Any:
            return jax.tree.map(
                functools.partial(self._where_read, x.kept, classes), tangents, operands
            )

        sides = map(read, dx.logits, axes.logits, (side.classes for side in x.logits))
        tangents = jax.tree.leaves((*sides, read(dx.given, axes.given)))
        terms += map(_inner_product, jax.tree.leaves(only(gradient, dx)), tangents)
        return added_up(term.astype(x.logits[0].wide) for term in terms)

    def _where_read(
        self, kept: Array, classes: Split | None, tangent: Array, operand: Operand
    ) -> Array:
        """Ignored tokens and padding have a zero gradient, which would still multiply a NaN."""
        for place, axis in enumerate(operand.axes, start=-len(operand.axes)):
            if axis == TOKENS:
                kept = resharded(kept, spec_of(tangent)[: kept.ndim])
                tangent = _only(with_rank(kept, tangent.ndim), tangent)
            elif axis in self.body.class_axes and classes and classes.is_padded:
                tangent = _only(classes.is_real(tangent.shape, place), tangent)
        return tangent


def _inner_product(constant: Array, other: Array) -> Array:
    products = resharded(constant, spec_of(other)) * other.astype(constant.dtype)
    return plainly_typed(products.sum())


def _only(where: Array, array: Array) -> Array:
    """Zeros elsewhere. `jnp.where` cannot broadcast beside a `reduced` array."""
    where = with_spec(jnp.broadcast_to(where, array.shape), jax.typeof(array).sharding.spec)
    return jnp.where(where, array, jnp.zeros_like(array))
