"""An early gradient that stops at the logits.

With few tokens or few classes, the logits' gradient takes less room than the f32 gradients of the
head and the hidden states. The backward pass then takes the two products that are left.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.loop.body import VOCABULARY, Chunk, Modes
from jaxlp._core.loop.loop import in_chunks
from jaxlp._core.records import emptied, is_empty, jvp_of, only
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.types import Size, is_symbolic
from jaxlp._loss.dense import Dense, Gradient
from jaxlp._loss.function import PerToken
from jaxlp._loss.head.body import Applying, Inputs, OnLogits
from jaxlp._loss.head.head import AnyLogits


def with_gradient(
    body: Applying, x: Inputs, weights: Array, moving: Inputs
) -> tuple[PerToken, Array] | None:
    """If one head alone moves, and the gradient of its logits is the smaller."""
    side = moving.only_side
    if side is None or side not in body.heads or body.class_axes[side] != VOCABULARY:
        return None
    head: Any = x.logits[side]
    logits = x.kept.size * head.classes.length * head.gradient_dtype.itemsize
    gradients = 4 * sum(array.size for array in jax.tree.leaves(only(x, moving)))
    if is_symbolic(logits, gradients) or logits >= gradients:
        return None
    keeping = _Keeping(body.class_axes, body.heads, body.may_ignore, body.function, side)
    found = in_chunks(keeping, dataclasses.replace(x, weights=weights), x.chunk_size)
    return PerToken(found.loss, found.aux), found.logits


def slope(x: Inputs, gradient: Array, dx: Inputs) -> Array:
    """`<gradient, tangent of the logits>`. Its transpose is the two products."""
    (side,) = dx.moving_sides

    def inner_product(head: AnyLogits) -> Array:
        logits = head, Dense(gradient, head.classes)
        return in_chunks(_AlongLogits.of(logits, True), Inputs(x.kept, logits), chunk_size=None)

    _, found = jvp_of(inner_product, x.logits[side], dx.logits[side])
    return found


@dataclasses.dataclass(frozen=True)
class _Keeping(Applying):
    moving: int

    def results(self, x: Inputs) -> PerToken:
        head = x.logits[self.moving]
        gradient = jax.ShapeDtypeStruct((1, head.classes.length), head.gradient_dtype)
        return dataclasses.replace(super().results(x), logits=gradient)  # type: ignore[arg-type]

    def values(self, chunk: Chunk, x: Inputs) -> PerToken:
        assert x.weights is not None
        chunk = dataclasses.replace(chunk, modes=[])  # This gradient is a result, and has no units.
        sides = (side if i == self.moving else emptied(side) for i, side in enumerate(x.logits))
        wanted = Inputs(x.kept, tuple(sides))
        results, d_logits, _ = self.pull_function(chunk, x, PerToken(x.weights), wanted)
        return dataclasses.replace(results, logits=d_logits[self.moving].values)

    def pull(self, *_: object) -> None:  # type: ignore[override]
        """That of the function would leave out `logits`."""


@dataclasses.dataclass(frozen=True)
class _AlongLogits(OnLogits):
    """The inner product of a head's logits with those of an array."""

    def results(self, x: Inputs) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), x.logits[0].wide)

    def floats_held(self, shard: Shard, modes: Modes) -> Size:
        only_pulled = modes[:1] == ["reverse"]  # Then the logits are never made.
        return self.copies_held(shard, modes) if only_pulled else super().floats_held(shard, modes)

    def values(self, chunk: Chunk, x: Inputs) -> Array:
        head, array = self.on_shard(chunk, x)
        made = head.logits(chunk, x.kept).values
        counts = x.kept[:, None] & head.classes.is_real(made.shape, -1)
        given = array.values.astype(made.dtype)
        return (jnp.where(counts, given, 0) * jnp.where(counts, made, 0)).sum()

    def pull(
        self, chunk: Chunk, x: Inputs, cotangents: Array, wanted: Inputs, totals: Inputs
    ) -> tuple[Array, Inputs] | None:
        """By hand, so that the cotangent scales f32 sums and nothing is rounded twice."""
        if not is_empty(wanted.logits[1]):
            return None
        head, array = self.on_shard(chunk, x)
        gradient = Gradient(array.values)
        found = head.pull(x.kept, gradient, wanted.logits[0], totals.logits[0], scale=cotangents)
        return self.values(chunk, x), Inputs(x.kept, (found, wanted.logits[1]))
